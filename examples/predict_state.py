"""An auxiliary loss that makes each agent's features predict the global state.

halfsight train qmix battle/3m \
    --method.auxiliary-loss examples/predict_state.py:PredictState
"""

import equinox as eqx
import jax

import halfsight as hs


class PredictState(hs.AuxiliaryLoss):
    """The squared error of a decoder from an agent's features to the normalised state.

    Args:
        hidden_size: The size of the decoder's hidden layer.
    """

    decoder: eqx.nn.MLP

    def __init__(
        self, spec: hs.Spec, feature_size: int, key: jax.Array, *, hidden_size: int = 32
    ) -> None:
        self.decoder = eqx.nn.MLP(
            feature_size, spec.state_size, hidden_size, depth=1, key=key
        )

    def __call__(self, features: jax.Array, context: hs.AuxiliaryContext) -> jax.Array:
        predictions = jax.vmap(self.decoder)(features)
        return ((predictions - context.state[None]) ** 2).mean(-1)
