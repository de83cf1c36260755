"""The options of a simulation of the user's own model."""

from dataclasses import replace
from functools import partial
from typing import Any

from relutail import checks
from relutail.checks import InputError
from relutail.gate.optimizers import is_ready_made
from relutail.gate.options import Cell
from relutail.options import Option, options_of, settle, table
from relutail.tails.block_sum import block_size

_GATE = options_of(Cell)


def _step_size(name: str, value: Any) -> Any:
    if checks.is_list(value):
        raise InputError(f"simulate takes one value of {name}. Call it once for each.")
    return value if callable(value) else checks.positive(name, value)


@table
class Run:
    lr: Option[Any] = Option(float, None, _step_size, "Step size η, or an Optax schedule.")
    b: Option[int] = replace(_GATE["b"], default=32)
    replicas: Option[int] = Option(
        int, 256, partial(checks.whole, minimum=4, maximum=10**6), "Models trained at once."
    )
    k1: Option[int] = replace(_GATE["k1"])
    steps: Option[int] = replace(_GATE["steps"], default=2000)
    window: Option[int] = replace(_GATE["window"], default=lambda s: max(1, s["steps"] // 8))
    probe: Option[int] = Option(
        int,
        lambda s: max(128, 4 * s["b"]),
        partial(checks.whole, maximum=10**7),
        "The fixed examples on which the gradient's norm is watched.",
    )
    optimizer: Option[Any] = replace(_GATE["optimizer"])
    far_tail: Option[bool] = replace(_GATE["far_tail"])
    far_steps: Option[int | None] = Option(
        int, None, partial(checks.whole, maximum=10**8), "The far tail's bound on its steps."
    )
    far_slots: Option[int | None] = Option(
        int, None, partial(checks.whole, minimum=64, maximum=2**14), "In each of its ensembles."
    )
    seed: Option[int] = replace(_GATE["seed"])


def make_run(given: dict[str, Any]) -> Run:
    """The user's options, with the checks that take several of them."""
    s = settle(Run, given)
    block_size(s["k1"], s["replicas"])
    if s["window"] > s["steps"]:
        raise InputError(
            f"window = {s['window']:,} is longer than the run of {s['steps']:,} steps. "
            "Shorten the window or raise steps."
        )
    if is_ready_made(s["optimizer"]) and s["lr"] is not None:
        raise InputError(
            "lr has no effect on a ready-made optimizer. Leave lr out, or pass a function of "
            "the step size, such as optimizer=optax.adam."
        )
    if s["lr"] is None and not is_ready_made(s["optimizer"]):
        raise InputError("Give lr, the step size; or an optimizer that has one, as optax.sgd(0.1).")
    for name in "far_steps", "far_slots":
        if s[name] is not None and not s["far_tail"]:
            raise InputError(f"{name} is for the far tail. Pass far_tail=True, or leave it out.")
    s["optimizer"] = s["optimizer"] or "sgd"
    return Run(**s)


def labels(run: Run) -> dict[str, Any]:
    """The options as a result keeps them, with a word in place of the user's code."""
    own = {} if isinstance(run.optimizer, str) else {"optimizer": "custom"}
    return vars(run) | own | ({"lr": "schedule"} if callable(run.lr) else {})
