"""The study: train a network, and probe its gradient noise every so many steps."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr
from scipy import stats

from relutail import checks, devices, jobs, pacing
from relutail.adapters.model import Model
from relutail.checks import InputError
from relutail.curvature.edge import SLOW
from relutail.curvature.survey import quick_edge
from relutail.gate.optimizers import is_ready_made
from relutail.memory import check_device_memory
from relutail.notes import Note
from relutail.options import Progress, Saving, keywords_of, settle, table, without_older_values
from relutail.results.format import stamp
from relutail.results.probe.record import of_norms
from relutail.results.sgn import record as layout
from relutail.sgn.datasets import load_examples
from relutail.sgn.extra import from_extra
from relutail.sgn.gradients import Advance, Collector, counter
from relutail.sgn.normality import Normality, normality
from relutail.sgn.options import Study
from relutail.sgn.protocol import Noise, Protocol, run_protocol, warn_of
from relutail.sgn.sources.jax_source import JaxSource
from relutail.sgn.streams import Streams
from relutail.sgn.table import Tabulator

_CHECKPOINT = "checkpoint.npz"
_MAX_PROBES = 2000
_STABLE_INDICES = 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.7, 1.8, 1.85, 1.9, 1.95, 1.98, 2.0
_STABLE_SAMPLES = 200
_CLIPPED = "The prediction is for SGD without clipping, which cuts that tail off."


@table
class _Keywords(Study, Saving):
    pass


@keywords_of(_Keywords)
def study(**options: Any) -> xr.Dataset:
    """What `relutail sgn` computes. `out`, `overwrite` and `progress` are as for `simulate`.

    If training diverges, the result ends at the last probe before, and its attribute
    `diverged_at` gives the step.

    >>> run = study(examples=100, steps=2, probe_b=8, minibatches=50, directions=8, momentum=0.9)
    >>> run.step.values
    array([0, 2])
    """
    saving = Saving.taken_from(options)
    result = jobs.run(StudyJob(options), saving)
    warn_of((note for notes in result.notes.values for note in notes.splitlines()), stacklevel=3)
    if "diverged_at" in result.attrs:
        warnings.warn(f"Training diverged at step {result.attrs['diverged_at']}.", stacklevel=3)
    return result


class StudyJob(jobs.Job):
    """Checked options, with their data and their network."""

    kind = name = "sgn"
    table = Study

    def __init__(self, given: dict[str, Any]) -> None:
        self.options = o = Study(**settle(Study, given))
        protocol = Protocol.checked("probe_b", o.probe_b, o.minibatches, o.directions, o.method)
        self._protocol, self._probe_steps = protocol.ascending(), _schedule(o.steps, o.every)
        self._training_mode = o.batch_norm and o.method == "minibatch"
        real_sizes = [o.b, *protocol.sizes] if o.method == "minibatch" else [o.b]
        if o.batch_norm and min(real_sizes) < 2:
            raise InputError("BatchNorm in training mode needs batches of at least 2 examples.")

        if o.curvature and (o.batch_norm or o.optimizer not in (None, "sgd")):
            raise InputError(
                "curvature predicts for SGD, with or without momentum, on a mean over examples. "
                f"Leave out {'batch_norm' if o.batch_norm else 'optimizer'}, or curvature."
            )

        self._gpu_warning = devices.start()
        with from_extra():
            from relutail.sgn.networks import NETWORKS
            from relutail.sgn.training import Trainer
        checks.choice("model", o.model, NETWORKS)
        if is_ready_made(o.optimizer) and given.get("lr") is not None:
            raise InputError("lr has no effect on a ready-made optimizer. Leave lr out.")
        self._has_code = not isinstance(o.optimizer, str | None)
        examples = load_examples(o.dataset, o.data_dir, o.examples)
        protocol.check_examples(len(examples.labels))
        # An example's errors are spread over a hidden layer's units, but not over many classes.
        self._dense_errors = examples.classes <= 10
        with devices.own_settings():
            self._trainer = Trainer(
                o.model, o.batch_norm, examples, o.b, o.lr, o.seed, o.optimizer, o.momentum, o.clip
            )
            needed = max(real_sizes) * self._trainer.model(o.batch_norm).example_bytes()
        batch = f"A batch of {max(real_sizes):,} through {o.model}"
        check_device_memory(needed, batch, "Use smaller batches.")

        # All that decides a probe's numbers. `steps` does not, so a run can be made longer.
        self._config: dict[str, Any] = {
            n: v for n, v in vars(o).items() if n not in ("data_dir", "steps")
        } | {
            "dataset": Path(o.dataset).name,
            "optimizer": "custom"
            if self._has_code
            else {"sgd": None}.get(o.optimizer, o.optimizer),
            "examples": len(examples.labels),
            "data_sha256": examples.sha256,
            "probe_b": list(self._protocol.sizes),
            "minibatches": protocol.minibatches,
            "directions": protocol.directions,
        }
        self.identity, self.extent = without_older_values(Study, self._config), {"steps": o.steps}
        self._result: xr.Dataset | None = None

    def resume(self, saved: xr.Dataset, path: Path, tell: Callable[[Note], None]) -> None:
        super().resume(saved, path, tell)
        if self._has_code:
            raise InputError(
                f"{path} holds a result, and there is no telling whether it used the same "
                "optimizer. Choose another out, or pass overwrite=True."
            )
        if saved.step.size:
            if (last := int(saved.step[-1])) > self.options.steps:
                raise InputError(
                    f"{path} already holds this run up to step {last}. See it with `relutail "
                    "show`, choose another --out, or pass --overwrite to replace it."
                )
            tell(Note(f"Carrying on: the probes up to step {last} are already in {path}"))
        self._result = self._stamp(saved)

    def run(self, context: jobs.Context) -> xr.Dataset:
        if self._gpu_warning:
            context.tell(Note(self._gpu_warning, "warning"))
        trainer, run = self._trainer, json.dumps(self.identity, sort_keys=True)
        with devices.own_settings():
            resumed = self._result is not None
            result = self._stamp(self._no_probes()) if self._result is None else self._result
            wanted = [step for step in self._probe_steps if step not in result.step]
            if resumed and wanted:
                trainer.restore(context.read(_CHECKPOINT), run, wanted[0])
            advance = self._counter(len(wanted), context.report)
            checkpoints = pacing.Timer()

            def checkpoint() -> None:
                worth_keeping = context.saving and trainer.step > 0
                context.changed({_CHECKPOINT: trainer.checkpoint(run)} if worth_keeping else {})

            def trained(examples: float) -> None:
                checkpoints.run_if_due(checkpoint)
                advance(examples)

            for step in wanted:
                if (diverged_at := trainer.train_until(step, trained)) is not None:
                    self._result = result = result.assign_attrs(diverged_at=diverged_at)
                    break
                self._result = result = self._extend(result, step, advance)
                if "diverged_at" in result.attrs:
                    break
                checkpoints.run(checkpoint)
        return result

    def to_save(self) -> xr.Dataset | None:
        return self._result

    def _no_probes(self) -> xr.Dataset:
        rng, protocol = Streams(self.options.seed).stream("stable"), self._protocol
        shape = protocol.minibatches, min(protocol.directions, _STABLE_SAMPLES)

        def sanity_check(alpha: float) -> Normality:
            return normality(stats.levy_stable.rvs(alpha, 0, size=shape, random_state=rng))

        return layout.empty(
            protocol.sizes, {a: sanity_check(a) for a in _STABLE_INDICES}, self.options.curvature
        )

    def _extend(self, result: xr.Dataset, step: int, advance: Advance) -> xr.Dataset:
        loss, accuracy = self._trainer.evaluate()
        if self._trainer.has_diverged(loss):
            return result.assign_attrs(diverged_at=step)
        model, streams = self._trainer.model(self._training_mode), Streams(self.options.seed, step)
        sketch = self._protocol.sketch(model.shapes, streams, self._dense_errors)
        source, collector = (
            JaxSource(model, sketch),
            Collector(sketch, self._protocol.directions, advance),
        )
        table = None if self._training_mode else Tabulator(source, collector, streams).table()
        noise = Noise(model.paths, model.examples, table, source.batches)
        found = run_protocol(noise, collector, self._protocol, streams)
        training = {"step": step, "loss": loss, "accuracy": accuracy}
        row = vars(found) | of_norms(found.norm_tail) | training
        if (o := self.options).curvature:
            row |= _predicted(model, o, found.notes)
        return layout.extended(result, row)

    def _stamp(self, result: xr.Dataset) -> xr.Dataset:
        treatment = "training" if self._training_mode else "frozen"
        result = result.copy()
        result.attrs = {
            "method": self._protocol.method,
            "batch_norm": treatment if self.options.batch_norm else "none",
            "parameters": self._trainer.model(False).size,
        }
        config = {**self._config, **self.extent}
        return stamp(result, "sgn", config, devices.describe_devices())

    def _counter(self, probes: int, report: Progress) -> Advance:
        """Progress, counted in examples sent through backpropagation."""
        each = 0 if self._training_mode else 2 * self._config["examples"]
        if self._protocol.method == "minibatch":
            each += self._protocol.minibatches * sum(self._protocol.sizes)
        total = (self.options.steps - self._trainer.step) * self.options.b + probes * each
        return counter(total, report)


def _predicted(model: Model, o: Study, notes: tuple[str, ...]) -> dict[str, Any]:
    """At the step size and batch size of training."""
    try:
        edge = quick_edge(model, o.lr, o.b, o.momentum, o.seed)
    except InputError as error:  # such as no curvature at all, which must not end the run
        return {"notes": (*notes, f"No prediction. {error}")}
    found = {name: getattr(edge, name.replace("_theory", "")) for name in layout.CURVATURE}
    said = [note for note in edge.notes if note != SLOW]  # a study gives no Lyapunov exponent
    return found | {"notes": (*notes, *said, *[_CLIPPED] * bool(o.clip))}


def _schedule(steps: int, every: int) -> list[int]:
    """The start, every multiple of `every`, and the end."""
    if steps // every > _MAX_PROBES:
        raise InputError(
            f"{steps:,} steps with every = {every:,} make more than the limit of "
            f"{_MAX_PROBES:,} probes. Raise every."
        )
    return [*range(0, steps, every), steps]
