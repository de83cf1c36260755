"""`simulate` and the sweeps, from Python."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict, Unpack

import xarray as xr

from relutail import devices
from relutail.files.folder import ResultFolder
from relutail.gate.inputs import Sampler
from relutail.gate.sweeps import paper_sweep
from relutail.outputs import save_all
from relutail.study import Progress, Study
from relutail.tables.gate import WARNING, warnings_of


class Options(TypedDict, total=False):
    """The keywords that `simulate` describes."""

    d: int | Iterable[int]
    b: int | Iterable[int]
    lr: float | Iterable[float]
    algorithm: str | Iterable[str]
    task: str
    replicas: int
    k1: int
    steps: int
    window: int
    start: str
    noise: float
    teacher_norm: float
    theta: float
    mixture_mean: float
    mixture_sigma0: float
    mixture_sigma1: float
    inputs: str | Sampler
    momentum: float
    optimizer: Any
    engine: str
    seed: int
    out: str | os.PathLike[str]
    overwrite: bool
    progress: Progress


def simulate(
    *, samples: bool | str | os.PathLike[str] = False, **options: Unpack[Options]
) -> xr.Dataset:
    """Train many replicas of one gate, w ← w − (lr/b) Σ rᵢ xᵢ, and measure their tail.

    >>> round(float(simulate(d=100, b=10).alpha), 1)
    1.2

    Keywords, with their defaults:
        d=100, b=10, lr=0.005: the dimension, batch size and step size.
        algorithm="sgd", or "linear-update", which gates on label > theta=0.
        task="realizable", "mixture", "noisy" or "regression".
        replicas=625, steps=8000; window=1000 (500 in the mixture) last iterates are averaged.
        k1=⌊√replicas⌋: the block size of the block-sum estimator.
        start="ones" ("normal" in the mixture), or "independent".
        noise=1: the label noise's σ. teacher_norm: rescale every teacher to this norm.
        mixture_mean=1, mixture_sigma0=2, mixture_sigma1=1.
        inputs="normal", "uniform", "laplace", "student-t", or a JAX function (key, shape).
        momentum=0. optimizer: an Optax optimiser, or a function of lr such as `optax.adam`.
        engine="auto", "direct" or "reduced". seed=0.
        samples: True adds the raw sample to the result; a path writes it to that .npz.
        out: a folder to save in and carry on from. overwrite=False: start afresh there.
        progress: called with (work done, all work) as the run goes.
    """
    wanted = samples if isinstance(samples, bool) else samples is not None and Path(samples)
    return _run(dict(options), single=True, samples=wanted)


def sweep(**options: Unpack[Options]) -> xr.Dataset:
    """`simulate` at every combination of `d`, `b`, `lr` and `algorithm`, which may be lists.

    The result always has those four dimensions.
    """
    return _run(dict(options))


def sweep_dim(**options: Unpack[Options]) -> xr.Dataset:
    """The paper's `sweep` of both algorithms over d."""
    return _run(paper_sweep("sweep-dim", dict(options)))


def sweep_batch(**options: Unpack[Options]) -> xr.Dataset:
    """The paper's `sweep` of both algorithms over b."""
    return _run(paper_sweep("sweep-batch", dict(options)))


def _run(options: dict[str, Any], single: bool = False, samples: bool | Path = False) -> xr.Dataset:
    out, overwrite, progress = (options.pop(key, None) for key in ("out", "overwrite", "progress"))
    study = Study(options, single, samples)
    if out is None or not devices.is_leader():
        result = study.run(None, progress, bool(overwrite))
    else:
        with ResultFolder(out, "gate", study.identity, bool(overwrite)) as folder:
            result = study.run(folder, progress, bool(overwrite))
            save_all(study.everything(), folder)
    for warning in warnings_of(result):
        warnings.warn(warning.removeprefix(WARNING), stacklevel=3)
    return result
