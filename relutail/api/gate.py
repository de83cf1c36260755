"""`simulate` and the sweeps."""

import os
import warnings
from pathlib import Path
from typing import Any

import xarray as xr

from relutail import devices, jobs
from relutail.api.choose_job import choose_job
from relutail.gate.options import Cell
from relutail.gate.sweeps import paper_sweep
from relutail.options import Saving, keywords_of, table


@table
class _SweepKeywords(Cell, Saving):
    pass


@table
class _SimulateKeywords(_SweepKeywords):
    samples: bool | str | os.PathLike[str] | None = False


@keywords_of(_SimulateKeywords)
def simulate(*, samples: Any = False, **options: Any) -> xr.Dataset:
    """Train many replicas of one gate, w ← w − (lr/b) Σ rᵢ xᵢ, and measure their tail.

    >>> round(float(simulate(d=100, b=10).alpha), 1)
    1.2

    `samples=True` adds the raw sample to the result, and a path writes it to that .npz. `out` is
    a folder to save in and carry on from; `overwrite=True` starts afresh there. `progress` is a
    function of (work done, all work) to call in place of the bar, or False for neither.
    `inputs` may also be a JAX function (key, shape), and `optimizer` an Optax optimiser or a
    function of lr that makes one.
    """
    return _run("simulate", options, samples if isinstance(samples, bool | None) else Path(samples))


@keywords_of(_SweepKeywords)
def sweep(**options: Any) -> xr.Dataset:
    """`simulate` at every combination of the options that are given as lists.

    The result has the dimensions `algorithm`, `lr`, `b` and `d`, and one for each other list.

    >>> sweep(d=[5, 20], seed=[0, 1, 2], replicas=64).alpha.dims
    ('algorithm', 'lr', 'b', 'd', 'seed')
    """
    return _run("sweep", options)


@keywords_of(_SweepKeywords)
def sweep_dim(**options: Any) -> xr.Dataset:
    """The paper's `sweep`. Its defaults differ: both algorithms, and d from 10 to 1,000.

    >>> sweep_dim(d=[10, 100]).alpha.sel(algorithm="sgd").values.round(1).ravel()
    array([1.1, 1.2])
    """
    return _run("sweep", paper_sweep("sweep-dim", options))


@keywords_of(_SweepKeywords)
def sweep_batch(**options: Any) -> xr.Dataset:
    """The paper's `sweep`. Its defaults differ: both algorithms, and b from 4 to 700.

    >>> sweep_batch(b=[4, 8]).alpha.sel(algorithm="sgd").values.round(1).ravel()
    array([1.5, 1.3])
    """
    return _run("sweep", paper_sweep("sweep-batch", options))


def _run(command: str, options: dict[str, Any], samples: bool | Path | None = False) -> xr.Dataset:
    saving = Saving.taken_from(options)
    out = None if saving.out is None else Path(saving.out)
    job = choose_job(command, options, samples or False, saving.overwrite, lambda _: out)
    if not devices.is_leader():
        saving = Saving(progress=saving.progress or False)
    result = jobs.run(job, saving)
    for note in job.warnings:
        warnings.warn(note.text, stacklevel=3)
    return result
