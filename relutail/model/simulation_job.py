"""A model's replicas as a job, which saves its state as it goes and carries on from it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from relutail import devices, jobs, pacing
from relutail.checks import InputError
from relutail.diagnosis.model_health import health_of, with_slow_divergence
from relutail.diagnosis.model_row import Diagnosis, diagnose
from relutail.diagnosis.model_tail import allowing_for_rare_draws, checked, judged_norms
from relutail.notes import Note
from relutail.replicas.directions import Directions
from relutail.replicas.far_tail import ModelClimb, course_for, obstacle
from relutail.replicas.options import labels
from relutail.replicas.sample import last_iterates, sample_of
from relutail.replicas.setup import Setup, digests
from relutail.replicas.training import Training
from relutail.results.checkpoints import packed, unpacked
from relutail.results.format import config_of
from relutail.results.gate.cells import Record
from relutail.results.model_simulate.record import result_of
from relutail.version import __version__

_UNFINISHED = {"verdict": "inconclusive", "reason": "Unfinished: the same call carries on."}
_FROM_THE_START = (
    "The sample is w less its start, so alpha and drift include the way that the replicas "
    "travelled together. The paper measures from the solution: give that as centre."
)
_COARSE = (
    "The loss computes in 16-bit floats. Their round-off adds to the gradient's noise, and cannot "
    "be told from it."
)


class SimulationJob(jobs.Job):
    kind, name = "model-simulate", "model.simulate"

    def __init__(self, setup: Setup, centre: Any, samples: bool, saving: bool) -> None:
        self._setup, self._samples = setup, samples
        self._sizes = {
            path: leaf[0].size for path, leaf in zip(setup.paths, setup.starts.centre, strict=True)
        }
        self.identity = labels(setup.run) | {
            "centre": centre if isinstance(centre, str) else "given",
            "examples": setup.examples,
            "parameters": sum(self._sizes.values()),
            "probe": setup.probed,
        }
        self.identity |= digests(setup, not isinstance(centre, str)) if saving else {}
        self._finished: xr.Dataset | None = None

    @property
    def _file(self) -> str:
        """Another version's state may mean something else, so it has another name."""
        return f"checkpoint-{jobs.digest([self.identity, __version__])[:16]}.npz"

    def resume(self, saved: xr.Dataset, path: Path, tell: Callable[[Note], None]) -> None:
        # A folder may have no digest of the gradient. The loss's will do if it fixes the gradient.
        if "rules_digest" not in config_of(saved) and not self._setup.own_rules:
            del self.identity["rules_digest"]
        super().resume(saved, path, tell)
        self._finished = None if "unfinished" in saved.attrs else saved

    def run(self, context: jobs.Context) -> xr.Dataset:
        request = self.identity, self._samples
        leaders, self._finished = devices.from_leader((request, self._finished))
        if request != leaders:
            raise InputError("The processes were given different options. Give all the same.")
        if self._finished is not None and not self._samples:
            return self._finished
        context.changed({})  # the folder is this run's from now on
        snapshot = devices.from_leader(unpacked(context.read, self._file))
        # Looks at another probe would not make one curve with this run's.
        if snapshot and not np.array_equal(snapshot.get("sharp", []), self._setup.sharp):
            snapshot = None
        run, plan = self._setup.run, self._setup.plan
        training, done = Training(self._setup, snapshot), 0
        plain = int((run.steps - training.done).sum())
        climbing = plan.far_work

        def advanced(steps: int) -> None:
            nonlocal done
            done += steps
            context.report(done, plain + climbing)

        def checkpoint(work: Training | ModelClimb) -> None:
            if context.saving:
                context.changed({self._file: packed(work.snapshot())})

        training.run(advanced, partial(checkpoint, training))
        sample, far = sample_of(training), None
        health = health_of(sample, training.loss_fell)
        directions = Directions(training, health.finite)
        health = with_slow_divergence(health, directions)
        if run.far_tail and health.has_a_tail_to_follow:
            course = course_for(self._setup, directions.walks(remembering=True))
            if (far := obstacle(training, course)) is None:
                climb = ModelClimb(training, np.flatnonzero(health.finite), course, snapshot)
                checkpoints, most = pacing.Timer(), 0.0
                for share in climb.stretches():
                    context.report(plain + (most := max(most, share)) * climbing, plain + climbing)
                    checkpoints.run_if_due(partial(checkpoint, climb))
                far = climb.finish()
            far = allowing_for_rare_draws(far, self._setup, course, directions)
            far = checked(far, judged_norms(sample)[0], directions)
        if run.far_tail:
            context.report(plain + climbing, plain + climbing)

        self._finished = self._result(diagnose(sample, health, far, directions))
        context.changed({self._file: None})
        if not self._samples:
            return self._finished
        rows = {"average": sample.average, "last": last_iterates(training)}
        return self._finished.assign({n: (("replica", "coordinate"), v) for n, v in rows.items()})

    def to_save(self) -> xr.Dataset:
        if self._finished is not None:
            return self._finished
        return self._result(Diagnosis(_UNFINISHED, [], {"step": np.zeros(1, int)}, {}, {}))

    def _result(self, found: Diagnosis) -> xr.Dataset:
        notes = [Note(_COARSE, "warning")] * self._setup.coarse + found.notes
        if self.identity["centre"] == "start" and found.values.get("drift", 0) > 0.1:
            notes.append(Note(_FROM_THE_START))
        values = found.values | {"device": devices.describe_devices()}
        layers = {
            path: {"parameters": size} | found.layers.get(path, {})
            for path, size in self._sizes.items()
        }
        return result_of(Record(self.identity, values, notes, found.curve, found.survival), layers)
