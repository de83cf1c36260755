"""How a run is cut: its replicas into blocks that fit a cache or a card, its steps into calls."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from relutail import devices
from relutail.adapters import jax_trace
from relutail.ensemble.population import ENSEMBLES
from relutail.ensemble.run import SLOTS
from relutail.memory import check_device_memory, check_host_memory
from relutail.replicas.dynamics import State
from relutail.replicas.options import Run

CACHE_BYTES = 2**22  # of a block's intermediate arrays on a CPU, most of which XLA fuses away
_CARD_BYTES = 2**31
_WIDEST_ON_A_CPU = 128
_FEWEST_RECORDS, _MOST_RECORDS = 16, 128
_EXAMPLES_FOR_EACH_PROBED = 16  # that training sees, to keep the watching cheap
_BYTES_A_CALL = 2**34  # a few seconds' work, after which Ctrl-C is heard
_FAR_BYTES, _USUAL_FAR_STEPS, _MOST_FAR_STEPS = 1e13, 20_000, 4_000_000
_FAR_COPIES = 8  # of each slot's state: its entrant, the round's start, and those on the host
_USUAL_PERIOD = 4  # steps between the far tail's looks at the probe


class Plan(NamedTuple):
    step_bytes: int  # of one replica's intermediate arrays
    look_bytes: int
    widest: int  # the replicas that one device may take at once
    width: int  # as many as it does, in blocks of equal size
    loops: bool  # whether a call takes many steps: on a CPU, a convolution is slow in a loop
    records: np.ndarray  # the steps after which the probe is looked at, from 0 to the last
    stops: np.ndarray  # the steps at which a call ends
    steps_a_call: int  # at most
    far_work: float  # a guess, in plain replicas' steps. It serves only to show progress

    def far_steps(self, slots: int, stride: int) -> int:
        """How many each slot can afford, if the far tail takes `stride` of them as one."""
        slot_bytes = self.step_bytes + self.look_bytes / max(stride, _USUAL_PERIOD)
        affordable = _FAR_BYTES / (slot_bytes * ENSEMBLES * slots)
        return int(np.clip(affordable, _USUAL_FAR_STEPS, _MOST_FAR_STEPS))


def make_plan(run: Run, state: State, step: Any, look: Any, probed: int) -> Plan:
    """`step` and `look` are one replica's traced programs. Refuses what would not fit."""
    (step_bytes, convolves), (look_bytes, _) = _survey(step), _survey(look)
    if devices.on_accelerator():
        widest = _CARD_BYTES // max(step_bytes, look_bytes)
    else:  # `vmap` over a convolution's weights makes a grouped one, which a CPU runs slowly
        widest = 1 if convolves else min(CACHE_BYTES // step_bytes, _WIDEST_ON_A_CPU)
    widest, share = max(widest, 1), -(-run.replicas // jax.device_count())
    blocks = -(-share // widest)
    blocks += blocks % 2 * (not devices.on_accelerator())  # so that no core waits for the last
    width = -(-share // blocks)

    affordable = run.steps * run.b // (_EXAMPLES_FOR_EACH_PROBED * probed)
    count = int(np.clip(affordable, _FEWEST_RECORDS, _MOST_RECORDS))
    records = np.unique(np.arange(count + 1) * run.steps // count)
    longest = max(_BYTES_A_CALL // (width * step_bytes), 1 + run.steps // 10**6)
    # Calls are as nearly equal as they can be, since an accelerator's all take as long.
    fixed = np.union1d(records, [run.steps - run.window])
    gap = int(np.diff(fixed).max())
    a_call = -(-gap // -(-gap // longest))
    stops = np.concatenate([[*range(a + a_call, b, a_call), b] for a, b in pairwise(fixed)])

    slot_bytes = ENSEMBLES * (step_bytes + look_bytes / _USUAL_PERIOD)
    slots, steps = run.far_slots or SLOTS, min(run.far_steps or math.inf, _USUAL_FAR_STEPS)
    work = run.far_tail * steps * slots * slot_bytes / step_bytes
    _check_memory(run, state, max(step_bytes, look_bytes), ENSEMBLES * slots)
    loops = devices.on_accelerator() or not convolves
    return Plan(step_bytes, look_bytes, widest, width, loops, records, stops, a_call, work)


def _survey(program: Any) -> tuple[int, bool]:
    """The bytes of all its intermediate arrays, and whether it has a convolution."""
    sizes, names = list[int](), set[str]()

    def visit(equation: Any, *_: Any) -> None:
        names.add(equation.primitive.name)
        if not {"jaxpr", "call_jaxpr", "branches"} & equation.params.keys():
            sizes.extend(bytes_of(var.aval) for var in equation.outvars)

    jax_trace.reached(program.jaxpr, [False] * len(program.jaxpr.invars), visit)
    return sum(sizes), "conv_general_dilated" in names


def bytes_of(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arrays)


def _check_memory(run: Run, state: State, working: int, slots: int) -> None:
    size = sum(leaf.size for leaf in jax.tree.leaves(state.weights))
    # Beside the state: the start, three arrays for the window, and the float64 sample, twice.
    kept = bytes_of(state) + 4 * bytes_of(state.weights) + 16 * size + 16 * _MOST_RECORDS
    what = f"A run of {run.replicas:,} replicas with {size:,} parameters"
    check_host_memory(run.replicas * kept, what, "Lower replicas, or freeze some of the layers.")
    check_device_memory(
        working * devices.threads() // 2, "One replica's gradient", "Lower b or probe."
    )
    if run.far_tail:
        check_device_memory(
            slots * _FAR_COPIES * bytes_of(state),
            f"The far tail, with {slots:,} copies of {size:,} parameters,",
            "Lower far_slots, or use relutail.model.predict.",
        )
