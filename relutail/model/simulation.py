"""`model.simulate`: the paper's experiment on any JAX model."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import xarray as xr

from relutail import checks, devices, jobs
from relutail.model.simulation_job import SimulationJob
from relutail.options import Progress, Saving, options_of
from relutail.replicas.options import Run, make_run
from relutail.replicas.setup import set_up
from relutail.results.model_simulate.record import record_of


def simulate(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    *,
    lr: float | Callable[[Any], Any] | None = None,
    b: int = 32,
    replicas: int = 256,
    steps: int = 2000,
    window: int | None = None,
    k1: int | None = None,
    optimizer: Any = None,
    centre: Any = "start",
    probe: int | None = None,
    far_tail: bool = False,
    far_steps: int | None = None,
    far_slots: int | None = None,
    seed: int = 0,
    samples: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress | bool | None = None,
) -> xr.Dataset:
    """Train many replicas of a JAX model, each on its own batches, and measure their tail.

    The result has the paper's block-sum `alpha` of the late iterates, with `alpha_centred` and
    `drift`, whole and for each layer. Its `verdict` is of the gradient's norm, and so is
    `alpha_tail`, which `far_tail=True` measures.

    >>> import numpy as np
    >>> x, y = np.split(np.random.default_rng(0).normal(size=(100, 6)), [5], axis=1)
    >>> def loss(w, batch):
    ...     return ((batch[0] @ w - batch[1]) ** 2).mean() / 2
    >>> run = simulate(loss, np.ones((5, 1)), (x, y), lr=0.05, b=8)
    >>> round(float(run.alpha), 1), round(float(run.alpha_centred))
    (1.0, 2)

    Args:
        loss: `loss(params, batch)` is the batch's mean loss. A third, required argument is given
            a fresh random key at each step of each replica.
        params: where all replicas start: a pytree of arrays, or an NNX or Equinox module. A
            function of a random key gives each replica its own.
        data: arrays with the examples first, drawn with replacement; or a sampler
            `(key, b) -> batch`.
        lr: the step size, or an Optax schedule.
        b: the batch size.
        window: the last iterates that a replica averages. By default, an eighth of the steps.
        k1: the block size of the paper's estimator. By default √replicas.
        optimizer: an Optax optimiser, its name, or a function of lr that makes one.
        centre: what the sample is measured from: "start", "zero", weights in the form of
            `params`, or a function from a replica's first params to those.
        probe: the number of fixed examples on which the gradient's norm is watched. By default
            128 or four batches, whichever is more. Half are the sharpest of all the examples.
        far_tail: also follow the tail far past what the replicas see, with a weighted ensemble.
        far_steps: about the most steps that the ensemble may take.
        far_slots: the copies of the model in each of its eight ensembles.
        samples: add each replica's `average` and `last` iterate, less the centre.
        out: a folder to save in and carry on from; `overwrite=True` starts afresh there.
        progress: a function of (work done, all work) in place of the bar, or False for neither.
    """
    given = locals()
    run = make_run({name: given[name] for name in options_of(Run)})
    if line := devices.start():
        warnings.warn(line, stacklevel=2)
    saving = Saving(out=out, overwrite=overwrite, progress=progress)
    with devices.own_settings(), devices.without_mesh():
        setup = set_up(loss, params, data, centre, run)
        job = SimulationJob(setup, centre, checks.switch("samples", samples), out is not None)
        result = jobs.run(
            job, saving if devices.is_leader() else Saving(progress=progress or False)
        )
    for note in record_of(result).notes:
        if note.kind == "warning":
            warnings.warn(note.text, stacklevel=2)
    return result
