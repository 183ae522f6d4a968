"""Sampling and pruning, by Optuna.

The trials' directories are the only storage. Each decision is made on an in-memory
Optuna study that is built from them, so a search that resumes has no state to restore.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from halfsight.tuning.objective import Objective
from halfsight.tuning.space import Domain, Range, Space, Values, contains
from halfsight.tuning.trial import Trial

_RANDOM_TRIAL_COUNT = 8
_MIN_TRIALS_FOR_PRUNING = 4
_FIRST_PRUNING_STAGE = 8
# Proposals that the caller may reject, from the model and then from a uniform prior.
_MODEL_PROPOSAL_COUNT = 5
_RANDOM_PROPOSAL_COUNT = 500
_SIGNIFICANT_DIGITS = 3


def propose_values(space: Space, trials: Sequence[Trial]) -> Iterator[Values]:
    """Yield candidates for the next trial, which are a function of the arguments.

    Args:
        space: The validated space.
        trials: All earlier trials. TPE avoids the values of the unfinished ones.
    """
    distributions = {name: _make_distribution(x) for name, x in space.items()}
    # TPE uses only the order of the values, so ranks stand for the ranking keys.
    keys = sorted({trial.ranking_key for trial in trials})
    ranks = {key: float(rank) for rank, key in enumerate(keys)}
    history = [
        create_trial(
            state=TrialState.RUNNING if is_unfinished else TrialState.COMPLETE,
            value=None if is_unfinished else ranks[trial.ranking_key],
            params={name: _encode(space[name], x) for name, x in trial.values.items()},
            distributions=distributions,
        )
        for trial in trials
        for is_unfinished in [trial.state == "unfinished"]
        # The first trial's values may lie outside the space.
        if all(contains(space[name], x) for name, x in trial.values.items())
    ]
    model = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIAL_COUNT, seed=len(trials)
    )
    prior = optuna.samplers.RandomSampler(seed=len(trials))
    for study, count in (
        (_make_study(history, model), _MODEL_PROPOSAL_COUNT),
        (_make_study([], prior), _RANDOM_PROPOSAL_COUNT),
    ):
        for _ in range(count):
            parameters = study.ask(distributions).params
            yield {name: _decode(space[name], parameters[name]) for name in space}


def should_prune(trial: Trial, trials: Sequence[Trial], objective: Objective) -> bool:
    """Return whether the best score of `trial` is below the median at its last stage.

    The median is over those of `trials` that are complete.
    """

    def convert_trial(trial: Trial) -> FrozenTrial:
        scores = dict(enumerate(map(objective.orient, trial.stage_scores), 1))
        return create_trial(value=0.0, intermediate_values=scores)

    study = _make_study([convert_trial(x) for x in trials if x.state == "complete"])
    pruner = optuna.pruners.MedianPruner(
        n_startup_trials=_MIN_TRIALS_FOR_PRUNING, n_warmup_steps=_FIRST_PRUNING_STAGE
    )
    return bool(pruner.prune(study, convert_trial(trial)))


def _make_study(
    trials: Sequence[FrozenTrial], sampler: optuna.samplers.BaseSampler | None = None
) -> optuna.Study:
    # Optuna logs the creation of each study.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study


def _make_distribution(domain: Domain) -> BaseDistribution:
    if not isinstance(domain, Range):
        # Optuna's choices must be scalars, and an option's may be lists.
        return CategoricalDistribution(range(len(domain)))
    if isinstance(domain.low, int) and isinstance(domain.high, int):
        return IntDistribution(domain.low, domain.high, log=domain.log)
    if domain.log_complement:
        return FloatDistribution(1 - domain.high, 1 - domain.low, log=True)
    return FloatDistribution(domain.low, domain.high, log=domain.log)


def _encode(domain: Domain, value: Any) -> Any:
    if not isinstance(domain, Range):
        return domain.index(value)
    return 1 - value if domain.log_complement else value


def _decode(domain: Domain, parameter: Any) -> Any:
    if not isinstance(domain, Range):
        return domain[parameter]
    if isinstance(parameter, int):
        return parameter
    # Further digits would only make the results harder to read.
    scale = min(abs(parameter) or math.inf, domain.high - domain.low)
    digits = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale))
    value = 1 - parameter if domain.log_complement else parameter
    return float(min(max(round(value, digits), domain.low), domain.high))
