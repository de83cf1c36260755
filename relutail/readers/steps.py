"""Steps that repeat or go back: a restart, an export in another order, or several runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from relutail.checks import InputError
from relutail.readers import names
from relutail.readers.names import listed, quoted

_RUN = re.compile(
    r"(run|trial|experiment|exp|model|worker|replica)([_ ]?(id|name))?|((local|global)_)?rank"
    r"|seed|fold|split|phase|mode|layer|name|optimi[sz]er"
)
_QUANTITY = re.compile(r"tag|key|metric|variable")
_ALL_KEPT = "All {:,} values were read, in the order of their rows and without their steps."


@dataclass(frozen=True)
class Order:
    kept: np.ndarray  # places among the rows given
    steps: np.ndarray | None  # strictly increasing; None if the rows are not one run's
    remarks: tuple[str, ...] = ()


def tells_rows_apart(name: str) -> bool:
    """Whether a column of this name may explain why steps repeat."""
    plain = names.folded(name)
    return bool(_RUN.fullmatch(plain) or _QUANTITY.fullmatch(plain)) or names.is_epoch(name)


def arrange(
    steps: np.ndarray, values: np.ndarray, groups: Mapping[str, np.ndarray], is_log: bool
) -> Order:
    """One value a step, in order; or every value, if that would throw good ones away."""
    if (steps == np.round(steps)).all() and np.abs(steps).max() < 2**63:
        steps = steps.astype(np.int64)
    n, change = len(steps), np.diff(steps)
    everything = np.arange(n)
    if (change > 0).all():
        return Order(everything, steps)

    remarks: tuple[str, ...] = ()
    written = everything
    if (change < 0).sum() > 3 * (change > 0).sum():
        written, change = everything[::-1], -change[::-1]
        remarks = ("The rows run from the last step to the first, and were reversed.",)
    distinct, from_end, which = np.unique(
        steps[written[::-1]], return_index=True, return_inverse=True
    )
    last = written[::-1][from_end]
    lost = n - len(last)
    if not lost:
        return Order(last, distinct, remarks or ("The rows were sorted by their steps.",))

    for name, labels in groups.items():
        if cause := _explained_by(name, labels[written[::-1]], which, lost):
            return Order(everything, None, (cause,))
    ties, returns = (change == 0).sum(), (change < 0).sum()
    scattered = ties > max(1, n / 20) or returns > max(3, n / 20)
    if scattered or (lost > n / 2 and not is_log):
        if np.array_equal(values[written[::-1]], values[last][which], equal_nan=True):
            copies = f"Rows that repeat both a step and its value were left out: {lost:,}."
            return Order(last, distinct, (*remarks, copies))
        several = (
            f"There are several values a step, on {len(distinct):,} steps. {_ALL_KEPT.format(n)} "
            "If they come from several runs or ranks, pass the rows of one."
        )
        return Order(everything, None, (several,))
    return Order(last, distinct, (*remarks, _restarts(steps[written], lost)))


def _explained_by(name: str, labels: np.ndarray, which: np.ndarray, lost: int) -> str | None:
    """A remark, if most rows that share a step differ in the column `name`."""
    kinds, kind = np.unique(labels.astype(str), return_inverse=True)
    n = len(labels)
    if n - len(np.unique(which * len(kinds) + kind)) > lost / 2:
        return None
    if _QUANTITY.fullmatch(names.folded(name)):
        raise InputError(
            f"The rows hold different quantities, named in {quoted(name)}: {listed(kinds)}. "
            "Pass the rows of one, or give each a column of its own."
        )
    if names.is_epoch(name):
        return f"The steps start again in each epoch. {_ALL_KEPT.format(n)}"
    return (
        f"The rows mix {len(kinds):,} values of {quoted(name)}, whose steps overlap. "
        f"{_ALL_KEPT.format(n)} To follow one run, pass its rows alone."
    )


def _restarts(steps: np.ndarray, lost: int) -> str:
    places = np.flatnonzero(np.diff(steps) <= 0)
    where = ", ".join(f"from step {steps[at]:,} to {steps[at + 1]:,}" for at in places[:3])
    times = "once" if len(places) == 1 else f"{len(places):,} times"
    remark = (
        f"The run restarted {times}, going back {where}{', …' * (len(places) > 3)}. "
        f"The last value of each repeated step was kept, and {lost:,} of {len(steps):,} left out."
    )
    if steps[-1] < steps.max():
        remark += f" The values after step {steps[-1]:,} are from before the last restart."
    if lost >= len(steps) / 2:
        remark += " If these are separate runs, pass each alone."
    return remark
