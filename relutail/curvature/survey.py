"""From an adapted model to its edges: the curvature is measured once, for every lr and b."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relutail.adapters.jax_model import JaxModel
from relutail.adapters.jax_products import JaxProducts
from relutail.adapters.model import Model
from relutail.adapters.products import Products
from relutail.checks import InputError
from relutail.curvature import mean_loss, parts, premise, sharpness, subspace
from relutail.curvature.edge import AtBatchSize, Edge, as_fields
from relutail.curvature.ridge import ridge
from relutail.curvature.second_moment import Setting
from relutail.curvature.sketch import SCOUTS, Sketch
from relutail.memory import check_host_memory
from relutail.notes import Note
from relutail.theory.roots import WithError

MOST_EXAMPLES = 100_000
FEWEST_DIRECTIONS, MOST_DIRECTIONS = 8, 1024
_WORK = 2**33  # examples × parameters × directions, by default
_TABLE = 2**27  # examples × directions², by default
_DRAWS = 2048  # with dropout, examples are repeated with other masks up to this many
_GROUPS = 8  # of those draws, whose scatter gives their error
_WORKING_VECTORS = 4  # that one Hessian-vector product holds at the least
_STRONGLY_NEGATIVE = 0.05  # of the sharpness
_LARGEST_STEP = 1e9  # lr × sharpness

_LINEARISED = (
    "These figures are for SGD linearised at params, with batches drawn with replacement. α is a "
    "numerical root in Kesten's theorem; a real network's tail may end sooner. The errors are for "
    "this data set: another sample of the same law would give other figures."
)


class Effort(NamedTuple):
    directions: int | None = None  # at most; None goes by the size of the model and the data
    particles: float = 1.0  # their share of the usual work
    batch_work: int = 2**29  # examples × parameters, spent on each batch sharpness
    thorough: bool = True  # whether to check the loss and the premise, and find lr_diverges


QUICK = Effort(directions=16, particles=0.25, batch_work=2**26, thorough=False)


def quick_edge(
    model: Model, lr: float, b: int, momentum: float = 0.0, seed: int = 0, effort: Effort = QUICK
) -> Edge:
    """For following a training run. The caller vouches that the loss is a mean over examples."""
    return survey(model, [lr], [b], momentum, 0.0, seed, effort)[0]


def products_of(model: Model, seed: int) -> Products:
    if isinstance(model, JaxModel):
        return JaxProducts(model, seed)
    from relutail.adapters.torch_model import TorchModel
    from relutail.adapters.torch_products import TorchProducts

    assert isinstance(model, TorchModel)
    return TorchProducts(model, seed)


def survey(
    model: Model,
    lrs: Sequence[float],
    sizes: Sequence[int],
    momentum: float,
    decay: float,
    seed: int,
    effort: Effort,
    report: Callable[[float, float], None] = lambda done, total: None,
) -> list[Edge]:
    """An edge for each batch size and, within that, for each step size."""
    rng, random = np.random.default_rng(seed), mean_loss.draws_at_random(model)
    rows, notes = _rows(model, random)
    products = products_of(model, seed)
    most, probes = _room(products, len(rows), effort.directions)
    if effort.thorough:
        mean_loss.check_mean(products, random, rng)
    spectrum = sharpness.spectrum(products, rows, rng)
    unit = spectrum.top.value
    if max(lrs) * (unit + decay) > _LARGEST_STEP:
        raise InputError(f"lr is {max(lrs):g}, and even full-batch descent needs {2 / unit:.3g}.")

    # Progress counts the passes over the data as one half, and the cells as the other.
    passes = iter(range(1, 2 * (most + probes)))
    shared = ridge(products, rows, np.random.default_rng([seed, 0])) if probes else None
    sketch = Sketch(products, rows, unit, shared, lambda: report(next(passes) / (most + probes), 2))
    negative = max(sketch.decay - spectrum.bottom / unit, 0)
    setting = Setting(momentum, decay / unit + sketch.decay, negative)
    if subspace.takes_all(model.size, most):
        found = subspace.whole_space(sketch, model.size, setting, sizes)
    else:
        # PyTorch's masks go by the place in a chunk, so there the rows must stay as they are.
        sketch.probe(probes - SCOUTS, not random, rng)
        found = subspace.grown(sketch, spectrum.vectors, setting, sizes, most, rng)
    top = WithError(unit + decay, spectrum.top.error)
    if random:
        # Whole rounds of masks make a group where there are enough, so that only masks differ.
        draws = rows // model.examples if len(rows) >= _GROUPS * model.examples else rows
        found, unsure = found.with_sampling_error(draws % _GROUPS)
        top = top.widened(unsure * unit)
    lowest = min(spectrum.bottom, unit * (found.moment.lowest + sketch.decay))
    notes += _negative_curvature(lowest + decay, unit) + premise.dead_weights(model, spectrum)
    reach, pull = math.inf, decay * products.weights()
    if effort.thorough:
        heats = min(lrs) / max(sizes) / (1 - momentum), max(lrs) / min(sizes) / (1 - momentum)
        held = premise.examine(
            products, rows, spectrum, found.moment, sketch.directions, pull, heats, rng
        )
        notes, reach = notes + held.notes(), held.reach
        if not held.describes_sgd:
            known = as_fields(sharpness=top) | {"directions": len(sketch.directions)}
            return [Edge(lr, b, **known, notes=_printed(notes)) for b in sizes for lr in lrs]

    edges: list[Edge] = []
    budget = effort.batch_work // model.size
    split = parts.split(found.moment, rng)
    for b in sizes:
        particles = AtBatchSize(found, split, b, unit, model.size, effort.particles, seed)
        own = np.random.default_rng([seed, b])
        along = sharpness.batch_sharpness(products, rows, b, pull, budget, own)
        common = as_fields(
            sharpness=top,
            batch_sharpness=WithError(along.value + decay, along.error),
            lr_infinite_variance=particles.lr_infinite_variance,
            **({"lr_diverges": particles.lr_diverges()} if effort.thorough else {}),
        )
        missing = _missing(common, effort.thorough)
        for lr in lrs:
            fields, said = particles.at(lr)
            said += _spread(lr / b / (1 - momentum), reach)
            texts, count = _printed([*notes, *said, *missing]), len(sketch.directions)
            edges.append(Edge(lr, b, **common, **fields, directions=count, notes=texts))
            report(1 + len(edges) / (len(lrs) * len(sizes)), 2)
    return edges


def _printed(notes: list[Note]) -> tuple[str, ...]:
    return tuple(map(str, sorted(notes, key=lambda note: note.kind != "warning")))


def _rows(model: Model, random: bool) -> tuple[np.ndarray, list[Note]]:
    count, notes = model.examples, [Note(_LINEARISED), *map(Note, model.notes)]
    if random:
        masks = math.ceil(_DRAWS / count)
        count *= masks
        text = (
            f"The loss draws random numbers, as dropout does. {count:,} draws, {masks:,} for each "
            "example, stand for all, and the errors include their sampling error."
        )
        notes.append(Note(text))
    return np.arange(count), notes


def _room(products: Products, examples: int, asked: int | None) -> tuple[int, int]:
    """How many directions and probes there may be."""
    size = products.size
    usual = min(max(_WORK // (examples * size), 32), math.isqrt(_TABLE // examples), 512)
    most = min(asked or usual, max(size, FEWEST_DIRECTIONS))
    probes = 0 if subspace.takes_all(size, most) else SCOUTS + int(np.clip(most // 4, 8, 64))
    vectors = max(5 * (most + probes), sharpness.MOST_LANCZOS_STEPS)
    what = f"The curvature of {size:,} parameters and {examples:,} examples in {most} directions"
    check_host_memory(
        4 * vectors * size + 12 * examples * (most + probes) ** 2,
        what,
        "Lower directions, give fewer examples, or freeze some layers.",
    )
    # The model's device holds the directions and the probes too.
    on_device = np.dtype(products.dtype).itemsize * (most + probes + _WORKING_VECTORS) * size
    products.check_room(on_device, what, "Lower directions, or freeze some layers.")
    return most, probes


def _negative_curvature(lowest: float, unit: float) -> list[Note]:
    text = (
        f"There is strong negative curvature, of {lowest:.3g} or below against a sharpness of "
        f"{unit:.3g}: params are not at a minimum. The figures leave those directions out."
    )
    return [Note(text, "warning")] * (lowest < -_STRONGLY_NEGATIVE * unit)


def _spread(heat: float, reach: float) -> list[Note]:
    text = (
        "The noise is already larger than the quadratic model's reach: at this lr and b, SGD's "
        "usual spread changes the curvature. Expect another tail, or none."
    )
    return [Note(text, "warning")] * (heat > reach)


def _missing(fields: dict[str, float], thorough: bool) -> list[Note]:
    reasons = {
        "batch_sharpness": "The batches' gradients are zero, so there is no batch sharpness."
    }
    if thorough:
        reasons["lr_diverges"] = (
            "The particles could not resolve the step size at which SGD diverges."
        )
    return [Note(text) for name, text in reasons.items() if name not in fields]
