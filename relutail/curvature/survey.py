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
from relutail.curvature import mean_loss, premise, sharpness, subspace
from relutail.curvature.edge import AtBatchSize, Edge, as_fields
from relutail.curvature.second_moment import Setting
from relutail.curvature.sketch import Sketch
from relutail.memory import check_host_memory
from relutail.notes import Note
from relutail.theory.particles import WithError

MOST_EXAMPLES = 100_000
FEWEST_DIRECTIONS, MOST_DIRECTIONS = 8, 1024
_WORK = 2**33  # examples × parameters × directions, by default
_TABLE = 2**27  # examples × directions², by default
_DRAWS = 2048  # with dropout, examples are repeated with other masks up to this many
_WORKING_VECTORS = 4  # that one Hessian-vector product holds at the least
_STRONGLY_NEGATIVE = 0.05  # of the sharpness
_LARGEST_STEP = 1e9  # lr × sharpness

_LINEARISED = (
    "These figures are for SGD linearised at params, with batches drawn with replacement. α is a "
    "Monte Carlo estimate of the root in Kesten's theorem; a real network's tail may end sooner."
)


class Effort(NamedTuple):
    directions: int | None = None  # at most; None goes by the size of the model and the data
    examples: int = MOST_EXAMPLES  # of more than this, a random part is used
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
    rows, notes = _rows(model, random, effort, rng)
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
    sketch = Sketch(products, rows, unit, lambda: report(next(passes) / (most + probes), 2))
    setting = Setting(momentum, decay / unit, max(-spectrum.bottom / unit, 0))
    if subspace.takes_all(model.size, most):
        found = subspace.whole_space(sketch, model.size, setting, sizes)
    else:
        # PyTorch's masks go by the place in a chunk, so there the rows must stay as they are.
        sketch.probe(probes, not random, rng)
        found = subspace.grown(sketch, spectrum.vectors, setting, sizes, most, rng)
    notes += _negative_curvature(min(spectrum.bottom, unit * found.moment.lowest) + decay, unit)
    reach = math.inf
    if effort.thorough:
        heats = min(lrs) / max(sizes) / (1 - momentum), max(lrs) / min(sizes) / (1 - momentum)
        held = premise.examine(
            products, rows, spectrum, found.moment, sketch.directions, heats, rng
        )
        notes, reach = notes + held.notes(), held.reach

    edges: list[Edge] = []
    pull, budget = decay * products.weights(), effort.batch_work // model.size
    for b in sizes:
        particles = AtBatchSize(found, b, unit, model.size, effort.particles, seed)
        own = np.random.default_rng([seed, b])
        along = sharpness.batch_sharpness(products, rows, b, pull, budget, own)
        shared = as_fields(
            sharpness=WithError(unit + decay, spectrum.top.error),
            batch_sharpness=WithError(along.value + decay, along.error),
            lr_infinite_variance=particles.lr_infinite_variance,
            **({"lr_diverges": particles.lr_diverges()} if effort.thorough else {}),
        )
        missing = _missing(shared, effort.thorough)
        for lr in lrs:
            fields, said = particles.at(lr)
            said += _spread(lr / b / (1 - momentum), reach)
            texts = sorted([*notes, *said, *missing], key=lambda note: note.kind != "warning")
            count = len(sketch.directions)
            edges.append(
                Edge(lr, b, **shared, **fields, directions=count, notes=(*map(str, texts),))
            )
            report(1 + len(edges) / (len(lrs) * len(sizes)), 2)
    return edges


def _rows(
    model: Model, random: bool, effort: Effort, rng: np.random.Generator
) -> tuple[np.ndarray, list[Note]]:
    count, notes = model.examples, [Note(_LINEARISED), *map(Note, model.notes)]
    if random:
        masks = math.ceil(min(_DRAWS, effort.examples) / count)
        count *= masks
        text = (
            f"The loss draws random numbers, as dropout does. {count:,} draws, {masks:,} for each "
            "example, stand for all. The errors leave that out: try another seed."
        )
        notes.append(Note(text))
    if count <= effort.examples:
        return np.arange(count), notes
    text = (
        f"The curvature is that of {effort.examples:,} random examples of {count:,}. The errors "
        "leave that out: where a few sharp examples rule, the figures may be off by a factor of 2."
    )
    return np.sort(rng.choice(count, effort.examples, replace=False)), [
        *notes,
        Note(text, "warning"),
    ]


def _room(products: Products, examples: int, asked: int | None) -> tuple[int, int]:
    """How many directions and probes there may be."""
    size = products.size
    usual = min(max(_WORK // (examples * size), 32), math.isqrt(_TABLE // examples), 512)
    most = min(asked or usual, max(size, FEWEST_DIRECTIONS))
    probes = 0 if subspace.takes_all(size, most) else int(np.clip(most // 4, 8, 64))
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
        reasons["lr_diverges"] = "The particles found no step size at which SGD diverges."
    return [Note(text) for name, text in reasons.items() if name not in fields]
