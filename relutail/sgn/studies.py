"""The study: train a network, and probe its gradient noise every so many steps."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import xarray as xr
from scipy import stats

from relutail import checks, devices, jobs
from relutail.checks import InputError
from relutail.memory import check_device_memory
from relutail.notes import Note
from relutail.options import Progress, Saving, keywords_of, settle, table, without_older_values
from relutail.results import sgn as layout
from relutail.results.format import stamp
from relutail.sgn.datasets import load_examples
from relutail.sgn.extra import from_extra
from relutail.sgn.gradients import Advance, example_bytes
from relutail.sgn.normality import Normality, normality
from relutail.sgn.options import Study
from relutail.sgn.protocol import Protocol, Streams, run_protocol, sketch_for

_CHECKPOINT = "checkpoint.npz"
_MAX_PROBES = 2000
_STABLE_INDICES = 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.7, 1.8, 1.85, 1.9, 1.95, 1.98, 2.0
_STABLE_SAMPLES = 200


@table
class _Keywords(Study, Saving):
    pass


@keywords_of(_Keywords)
def study(**options: Any) -> xr.Dataset:
    """What `relutail sgn` computes. `out`, `overwrite` and `progress` are as for `simulate`.

    If training diverges, the result ends at the last probe before, and its attribute
    `diverged_at` gives the step.
    """
    saving = Saving.taken_from(options)
    return jobs.run(StudyJob(options), saving)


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

        self._gpu_warning = devices.start()
        with from_extra():
            from relutail.sgn.networks import NETWORKS
            from relutail.sgn.training import Trainer
        checks.choice("model", o.model, NETWORKS)
        examples = load_examples(o.dataset, o.data_dir, o.examples)
        protocol.check_examples(len(examples.labels))
        with devices.own_settings():
            self._trainer = Trainer(o.model, o.batch_norm, examples, o.b, o.lr, o.seed)
            needed = max(real_sizes) * example_bytes(self._trainer.problem(o.batch_norm))
        batch = f"A batch of {max(real_sizes):,} through {o.model}"
        check_device_memory(needed, batch, "Use smaller batches.")

        # All that decides a probe's numbers. `steps` does not, so a run can be made longer.
        self._config: dict[str, Any] = {
            n: v for n, v in vars(o).items() if n not in ("data_dir", "steps")
        } | {
            "dataset": Path(o.dataset).name,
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
            for step in wanted:
                self._result = result = self._extend(result, step, advance)
                if "diverged_at" in result.attrs:
                    break
                worth_keeping = context.saving and step > 0
                context.changed({_CHECKPOINT: trainer.checkpoint(run)} if worth_keeping else {})
        return result

    def to_save(self) -> xr.Dataset | None:
        return self._result

    def _no_probes(self) -> xr.Dataset:
        rng, protocol = Streams(self.options.seed).stream("stable"), self._protocol
        shape = protocol.minibatches, min(protocol.directions, _STABLE_SAMPLES)

        def sanity_check(alpha: float) -> Normality:
            return normality(stats.levy_stable.rvs(alpha, 0, size=shape, random_state=rng))

        return layout.empty(protocol.sizes, {a: sanity_check(a) for a in _STABLE_INDICES})

    def _extend(self, result: xr.Dataset, step: int, advance: Advance) -> xr.Dataset:
        if (diverged_at := self._trainer.train_until(step, advance)) is not None:
            return result.assign_attrs(diverged_at=diverged_at)
        loss, accuracy = self._trainer.evaluate()
        if self._trainer.has_diverged(loss):
            return result.assign_attrs(diverged_at=step)
        problem, streams = (
            self._trainer.problem(self._training_mode),
            Streams(self.options.seed, step),
        )
        sketch = sketch_for(problem.params, self._protocol.directions, streams)
        separable = not self._training_mode
        found = run_protocol(problem, sketch, self._protocol, streams, separable, advance)
        return layout.extended(
            result, vars(found) | {"step": step, "loss": loss, "accuracy": accuracy}
        )

    def _stamp(self, result: xr.Dataset) -> xr.Dataset:
        treatment = "training" if self._training_mode else "frozen"
        leaves = jax.tree.leaves(self._trainer.problem(False).params)
        result = result.copy()
        result.attrs = {
            "method": self._protocol.method,
            "batch_norm": treatment if self.options.batch_norm else "none",
            "parameters": sum(leaf.size for leaf in leaves),
        }
        config = {**self._config, **self.extent}
        return stamp(result, "sgn", config, devices.describe_devices())

    def _counter(self, probes: int, report: Progress) -> Advance:
        """Progress, counted in examples sent through backpropagation."""
        each = 0 if self._training_mode else self._config["examples"]
        if self._protocol.method == "minibatch":
            each += self._protocol.minibatches * sum(self._protocol.sizes)
        total = (self.options.steps - self._trainer.step) * self.options.b + probes * each
        done = 0.0

        def advance(examples: float) -> None:
            nonlocal done
            done += examples
            report(done, total)

        return advance


def _schedule(steps: int, every: int) -> list[int]:
    """The start, every multiple of `every`, and the end."""
    if steps // every > _MAX_PROBES:
        raise InputError(
            f"{steps:,} steps with every = {every:,} make more than the limit of "
            f"{_MAX_PROBES:,} probes. Raise every."
        )
    return [*range(0, steps, every), steps]
