"""Running sums that stay accurate in float32, however many terms they have."""

from jaxtyping import Array, Float

Floats = Float[Array, "*shape"]


def add_compensated(
    running_sum: Floats, residual: Floats, term: Floats
) -> tuple[Floats, Floats]:
    """Add `term` by Kahan summation, and return the new sum and residual.

    `residual` starts at zero, and carries what rounding has left out of the sum.
    """
    corrected_term = term + residual
    new_sum = running_sum + corrected_term
    return new_sum, corrected_term - (new_sum - running_sum)
