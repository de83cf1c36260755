"""`probe` and `from_gradients`: the gradient noise of the user's own model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from relutail import checks, devices
from relutail import progress as display
from relutail.adapters.choose import adapted
from relutail.adapters.jax_model import JaxModel
from relutail.adapters.model import Model
from relutail.adapters.out_of_memory import in_pieces_that_fit, shortage_behind
from relutail.options import Progress
from relutail.sgn import causes
from relutail.sgn.gradients import Collector, counter
from relutail.sgn.protocol import NO_KURTOSIS, Noise, Protocol, run_protocol, warn_of
from relutail.sgn.record import Probe, at_one_size
from relutail.sgn.round_off import RoundOff
from relutail.sgn.sketch import Sketch
from relutail.sgn.sources.array_source import GivenGradients
from relutail.sgn.sources.jax_source import JaxSource
from relutail.sgn.sources.source import Source
from relutail.sgn.streams import Streams
from relutail.sgn.table import Tabulator

_TRIED_ON = 16  # examples


def probe(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    b: int | Sequence[int] = 256,
    *,
    minibatches: int = 1000,
    directions: int = 1000,
    method: str = "per-example",
    seed: int = 0,
    by_layer: bool = False,
    progress: Progress | bool | None = None,
) -> Probe:
    """Test whether the noise in minibatch gradients is Gaussian, as Panigrahi et al. (2019) do.

    `params` is a pytree of arrays, an NNX or Equinox module, or a `torch.nn.Module`, and is left as
    it was. `loss(params, batch)` returns the batch's mean loss; a JAX loss with a third argument is
    given a fresh key. `data` holds arrays with examples first, or is a PyTorch `Dataset` or
    `DataLoader`.

    Minibatches of `b` examples are drawn with replacement, their gradients are projected on random
    directions, and each direction is tested. Gaussian noise gives a `shapiro_p` of 0.5 and an
    `anderson_accept` of 0.95. A list of batch sizes costs little more than one. `by_layer` also
    tests each trainable array alone.

    Use `method="minibatch"` if examples affect each other's loss, as they do under BatchNorm in
    training mode. In JAX, pass the same function each time, so that it is compiled once.

    >>> x = np.random.default_rng(0).standard_t(5, size=(2000, 20))
    >>> found = probe(lambda w, x: ((x @ w) ** 2).mean(), np.ones(20), x, b=[2, 4096])
    >>> found.anderson_accept > 0.8
    array([False,  True])
    """
    protocol = Protocol.checked("b", b, minibatches, directions, method, by_layer)
    streams, per_example = Streams(checks.seed(seed)), protocol.method == "per-example"
    size = _TRIED_ON if per_example else min(protocol.sizes)

    def probed(most_rows: int) -> Probe:
        with (
            adapted(loss, params, data, size, protocol.most_examples(), most_rows) as model,
            display.shown("probe", progress) as report,
        ):
            return _probe_model(model, protocol, streams, model.batch_size(size), report)

    remedy = "Free some of the device's memory, or freeze some layers"
    whole = '; method="minibatch" takes each batch of b whole, so lower b'
    found = in_pieces_that_fit(probed, f"{remedy}{whole * (not per_example)}.")
    warn_of(found.notes, stacklevel=2)
    return found if checks.is_list(b) else at_one_size(found)


def from_gradients(
    gradients: Any,
    b: int | Sequence[int] = 256,
    *,
    minibatches: int = 1000,
    directions: int = 1000,
    seed: int = 0,
    by_layer: bool = False,
) -> Probe:
    """What `probe` finds, from per-example gradients that you have computed in any framework.

    `gradients` is an examples × parameters array, or a dict or other pytree of arrays with
    examples first, one for each layer. A minibatch's gradient is taken to be the mean of its rows.

    >>> rows = np.random.default_rng(0).standard_normal((500, 8))
    >>> rows[42] *= 100
    >>> from_gradients(rows, b=32, directions=16).noisiest
    (42,)
    """
    protocol = Protocol.checked("b", b, minibatches, directions, "per-example", by_layer)
    streams = Streams(checks.seed(seed))
    devices.start()
    with devices.own_settings(), devices.without_mesh(), ExitStack() as stack:
        given = GivenGradients(gradients)
        if given.from_torch:
            stack.enter_context(devices.on_the_cpu())
        protocol.check_examples(given.examples, len(given.shapes))
        sketch = protocol.sketch(given.shapes, streams)
        collector = Collector(sketch, protocol.directions)
        centre = collector.collect(given.blocks(sketch), 1).mean
        noise = Noise(
            given.paths, given.examples, collector.collect(given.blocks(sketch), 1, centre)
        )
        found = run_protocol(noise, collector, protocol, streams)
    warn_of(found.notes, stacklevel=2)
    return found if checks.is_list(b) else at_one_size(found)


def _probe_model(
    model: Model, protocol: Protocol, streams: Streams, size: int, report: Progress
) -> Probe:
    """`size` is that of the batch that the model was tried on."""
    per_example = protocol.method == "per-example"
    protocol.check_examples(model.examples, len(model.shapes))
    drawn = model.randomness(np.arange(size) % model.examples)
    sketch = protocol.sketch(model.shapes, streams)
    work = (3 if drawn.draws else 2) * model.examples
    work += 0 if per_example else protocol.minibatches * sum(protocol.sizes)
    source = _source(model, sketch)
    collector = Collector(sketch, protocol.directions, counter(work, report))
    tabulator, table, no_table = Tabulator(source, collector, streams), None, NO_KURTOSIS
    try:
        table = tabulator.proven_table()
    except causes.NotAMean as refusal:
        if per_example or shortage_behind(refusal):
            raise
        if refusal.cause == causes.ROUND_OFF:
            no_table = f"No kurtosis: {refusal.cause}."
    round_off = tabulator.round_off() if table else RoundOff.measured(source, streams, size)
    notes = [*model.notes, *[causes.FIXED_DRAWS] * drawn.fixed]
    if table and source.unvectorised:
        notes.append(
            f"The loss cannot be vectorised ({source.unvectorised}), so the examples were "
            "taken one at a time, which is slower and gives the same figures."
        )
    noise = Noise(
        model.paths, model.examples, table, source.checked_batches, notes, no_table, round_off
    )
    return run_protocol(noise, collector, protocol, streams)


def _source(model: Model, sketch: Sketch) -> Source:
    if isinstance(model, JaxModel):
        return JaxSource(model, sketch)
    from relutail.sgn.sources.torch_source import TorchSource

    return TorchSource(model, sketch)  # type: ignore[arg-type]
