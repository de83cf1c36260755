"""The study: train a network, and probe its gradient noise every so many steps."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
import xarray as xr

from relutail import checks
from relutail.checks import InputError
from relutail.devices import describe_devices
from relutail.files.results import stamp
from relutail.sgn import records
from relutail.sgn.datasets import load_examples
from relutail.sgn.extra import from_extra
from relutail.sgn.gradients import Advance, example_bytes
from relutail.sgn.protocol import MAX_BATCH, Protocol, Streams, run_protocol, sketch_for

_MAX_STEPS = 10**7
_MAX_PROBES = 2000


def study(
    *,
    model: str = "lenet",
    batch_norm: bool = False,
    dataset: str | os.PathLike[str] = "mnist-5k",
    data_dir: str | os.PathLike[str] | None = None,
    examples: int | None = None,
    b: int = 256,
    probe_b: int | Sequence[int] = (32, 256, 4096),
    lr: float = 0.01,
    steps: int = 1000,
    every: int = 100,
    minibatches: int = 1000,
    directions: int = 1000,
    method: str = "per-example",
    seed: int = 0,
) -> xr.Dataset:
    """What `relutail sgn` computes, with no files written. `relutail.plot` draws the result.

    If training diverges, the result ends at the last probe before, and its attribute
    `diverged_at` gives the step.
    """
    for result in Study(**locals()).run():  # noqa: B007 (each result holds those before it)
        pass
    return result


class Study:
    """A checked configuration with its data and its network. The arguments are `study`'s."""

    def __init__(self, **given: Any) -> None:
        self._protocol = Protocol.checked(
            "probe_b", *(given[name] for name in ("probe_b", "minibatches", "directions", "method"))
        ).ascending()
        self.steps = checks.whole("steps", given["steps"], 0, _MAX_STEPS)
        every = checks.whole("every", given["every"])
        self._probe_steps = _schedule(self.steps, every)
        b, lr = checks.whole("b", given["b"], 1, MAX_BATCH), checks.positive("lr", given["lr"])
        self._seed, batch_norm = checks.seed(given["seed"]), given["batch_norm"]
        if not isinstance(batch_norm, bool):
            raise InputError(f"batch_norm must be True or False, not {batch_norm!r}.")
        count = (
            None if given["examples"] is None else checks.whole("examples", given["examples"], 2)
        )
        self._training_mode = batch_norm and self._protocol.method == "minibatch"
        real_sizes = [b, *self._protocol.sizes] if self._protocol.method == "minibatch" else [b]
        if batch_norm and min(real_sizes) < 2:
            raise InputError("BatchNorm in training mode needs batches of at least 2 examples.")

        with from_extra():
            from relutail.sgn.networks import NETWORKS
            from relutail.sgn.training import Trainer
        model = checks.choice("model", given["model"], NETWORKS)
        examples = load_examples(given["dataset"], given["data_dir"], count)
        self._protocol.check_examples(len(examples.labels))
        self._trainer = Trainer(model, batch_norm, examples, b, lr, self._seed)
        self._probed = 0
        with jax.default_matmul_precision("highest"):
            self._check_memory(model, max(real_sizes), batch_norm)
        # All that decides a probe's numbers. `steps` does not, so a run can be made longer.
        self.config: dict[str, Any] = {
            "model": model,
            "batch_norm": batch_norm,
            "dataset": Path(given["dataset"]).name,
            "examples": len(examples.labels),
            "data_sha256": examples.sha256,
            "b": b,
            "probe_b": list(self._protocol.sizes),
            "lr": lr,
            "every": every,
            "minibatches": self._protocol.minibatches,
            "directions": self._protocol.directions,
            "method": self._protocol.method,
            "seed": self._seed,
        }

    def run(
        self,
        previous: xr.Dataset | None = None,
        checkpoint: bytes = b"",
        report: Callable[[float, float], None] = lambda done, total: None,
    ) -> Iterator[xr.Dataset]:
        """Yield the result so far after each probe, carrying on from an earlier run's."""
        made = [] if previous is None else [s for s in self._probe_steps if s in previous.step]
        wanted = self._probe_steps[len(made) :]
        if previous is None:
            result = records.empty(self._protocol, Streams(self._seed))
        else:
            result = previous.sel(step=made)
        result = self._stamp(result)
        if not wanted:
            yield result
            return
        self._trainer.restore(checkpoint, self._identity, wanted[0])
        advance = self._counter(len(wanted), report)
        for step in wanted:
            with jax.default_matmul_precision("highest"):
                result = self._extend(result, step, advance)
            yield result
            if "diverged_at" in result.attrs:
                return

    def checkpoint(self) -> bytes:
        """The network at the probe just made; empty if there is none worth keeping."""
        at_probe = 0 < self._trainer.step == self._probed
        return self._trainer.checkpoint(self._identity) if at_probe else b""

    @property
    def _identity(self) -> str:
        return json.dumps(self.config, sort_keys=True)

    def _extend(self, result: xr.Dataset, step: int, advance: Advance) -> xr.Dataset:
        if (diverged_at := self._trainer.train_until(step, advance)) is not None:
            return result.assign_attrs(diverged_at=diverged_at)
        loss, accuracy = self._trainer.evaluate()
        if self._trainer.has_diverged(loss):
            return result.assign_attrs(diverged_at=step)
        problem, draws = self._trainer.problem(self._training_mode), Streams(self._seed, step)
        sketch = sketch_for(problem.params, self._protocol.directions, draws)
        found = run_protocol(
            problem, sketch, self._protocol, draws, not self._training_mode, advance
        )
        self._probed = step
        return records.extended(result, step, loss, accuracy, found)

    def _stamp(self, result: xr.Dataset) -> xr.Dataset:
        treatment = "training" if self._training_mode else "frozen"
        leaves = jax.tree.leaves(self._trainer.problem(False).params)
        result = result.drop_attrs().assign_attrs(
            method=self._protocol.method,
            batch_norm=treatment if self.config["batch_norm"] else "none",
            parameters=sum(leaf.size for leaf in leaves),
        )
        return stamp(result, "sgn", self.config | {"steps": self.steps}, describe_devices())

    def _counter(self, probes: int, report: Callable[[float, float], None]) -> Advance:
        """Progress, counted in examples sent through backpropagation."""
        each = 0 if self._training_mode else self.config["examples"]
        if self._protocol.method == "minibatch":
            each += self._protocol.minibatches * sum(self._protocol.sizes)
        total = (self.steps - self._trainer.step) * self.config["b"] + probes * each
        done = 0.0

        def advance(examples: float) -> None:
            nonlocal done
            done += examples
            report(done, total)

        return advance

    def _check_memory(self, model: str, b: int, batch_norm: bool) -> None:
        device = jax.local_devices()[0].memory_stats() or {}
        memory = device.get("bytes_limit", psutil.virtual_memory().total)
        each = example_bytes(self._trainer.problem(batch_norm))
        if b * each > memory:
            raise InputError(
                f"A batch of {b:,} through {model} needs about {b * each / 2**30:,.0f} GiB, and "
                f"there is {memory / 2**30:,.0f} GiB. Keep batches below {memory // each:,}."
            )


def _schedule(steps: int, every: int) -> list[int]:
    """The start, every multiple of `every`, and the end."""
    if steps // every > _MAX_PROBES:
        raise InputError(
            f"{steps:,} steps with every = {every:,} make more than the limit of "
            f"{_MAX_PROBES:,} probes. Raise every."
        )
    return [*range(0, steps, every), steps]
