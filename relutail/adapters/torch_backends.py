"""PyTorch's choice of kernels, which we change for the length of a call and then put back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32, which is cuDNN's default and keeps only 10 bits, nor bfloat16 in float32's place.

    PyTorch has an older and, since 2.9, a newer set of switches. It raises on reading an older one
    that disagrees with a newer, so the older are used wherever they can still be read.
    """
    cudnn = torch.backends.cudnn
    older = (
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        (lambda: cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32"), False),
    )
    newer = _newer_switches()
    with ExitStack() as undo:
        undo.callback(_set_each, newer, [switch.fp32_precision for switch in newer])
        for read, write, full in older:
            with suppress(RuntimeError):
                if (before := read()) != full:
                    write(full)
                    undo.callback(write, before)
        for switch in newer:
            if switch.fp32_precision != "none":
                _set_each([switch], ["ieee"])
        yield


@contextmanager
def twice_differentiable(module: torch.nn.Module) -> Iterator[None]:
    """Without cuDNN if the model is recurrent. Its recurrent kernels have no second derivative,
    and in `eval` mode no first."""
    cudnn = torch.backends.cudnn
    before = cudnn.enabled
    cudnn.enabled = before and not any(isinstance(m, torch.nn.RNNBase) for m in module.modules())
    try:
        yield
    finally:
        cudnn.enabled = before


def _newer_switches() -> list[Any]:
    """From the general to the particular, since one that is not set follows those above it."""
    if not hasattr(backends := torch.backends, "fp32_precision"):
        return []
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    on_a_gpu = [cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    return [backends, *on_a_gpu, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _set_each(switches: Sequence[Any], values: Sequence[str]) -> None:
    """Only where it differs, so that a switch that follows another goes on doing so."""
    for switch, value in zip(switches, values, strict=True):
        if switch.fp32_precision != value:
            switch.fp32_precision = value
