"""Where and when the power tail sets in. These are first-order estimates of ours, checked against
simulations; they use the Lyapunov exponent λ but not the predicted index."""

import math

from relutail.gate.options import Cell
from relutail.gate.tasks import TASKS


def label_bias(
    cell: Cell, lyapunov: float, teacher_norm: float, log_radius: float, alpha: float
) -> float:
    """An allowance for the relative bias of Hill's `alpha`, taken above ‖e‖ = exp(`log_radius`).

    Far out, log ‖e‖ is a random walk with drift λ, and α is proportional to that drift. Nearer in,
    label noise adds an outward drift ∝ 1/‖e‖², and a ReLU teacher an inward one ∝ 1/‖e‖.
    """
    lr, gated, inverse = (
        cell.lr / (1 - cell.momentum),
        TASKS[cell.task].gated,
        math.exp(-log_radius),
    )
    label_variance = (cell.noise**2 + teacher_norm**2 / 2) / 2 if gated else cell.noise**2
    outward = (lr * inverse) ** 2 * (cell.d + alpha - 1) * label_variance / (2 * cell.b)
    inward = lr * teacher_norm * inverse / (2 * math.pi) if gated else 0.0
    outward *= alpha / (alpha + 2)  # the mean over what lies beyond the radius
    inward *= alpha / (alpha + 1) if cell.algorithm == "sgd" else 0.0
    return (abs(inward - outward) + min(inward, outward) / 2) / abs(lyapunov)


def settling_steps(lyapunov: float, log_height: float, alpha: float) -> float:
    """The steps that the tail needs to fill up to `log_height` above the median of log ‖e‖.

    The rare paths that make the tail climb at the speed |λ| at which the others fall.
    """
    return max(5.0, 2.5 * (log_height + 1 / alpha)) / abs(lyapunov)
