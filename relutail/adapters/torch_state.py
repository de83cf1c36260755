"""PyTorch's hidden state: we seed it, watch it, and leave it as it was."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LEGACY: Any = np.random  # the global generator, which transforms and mixup draw from


def python_generators() -> tuple[Any, Any]:
    name, keys, *rest = _LEGACY.get_state()
    return random.getstate(), (name, tuple(keys.tolist()), *rest)


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), _LEGACY.get_state()
    others = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=device.type):
            yield
    finally:
        random.setstate(python)
        _LEGACY.set_state(numpy)


def seed_generators(seed: int, device: torch.device) -> None:
    """Not by `torch.manual_seed`, which would also reseed devices that we do not restore."""
    random.seed(seed)
    _LEGACY.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def restorer(module: torch.nn.Module) -> Callable[[], None]:
    """A function that puts back what a forward pass may change: modes, attributes and buffers."""
    modes = [(one, one.training, dict(vars(one))) for one in module.modules()]
    held = [(one, *pair) for one in module.modules() for pair in one.named_buffers(recurse=False)]
    changeable = [buffer for _, _, buffer in held]
    # With `max_norm`, an embedding rescales its own weights.
    changeable += [one.get_parameter("weight") for one, *_ in modes if vars(one).get("max_norm")]
    copies = [tensor.detach().clone() for tensor in changeable]

    def restore() -> None:
        for one, training, attributes in modes:
            for name in vars(one).keys() - attributes.keys():
                del vars(one)[name]
            vars(one).update(attributes)
            if one.training != training:
                one.training = training
        for one, name, buffer in held:
            if getattr(one, name) is not buffer:
                setattr(one, name, buffer)
        for tensor, copy in zip(changeable, copies, strict=True):
            tensor.data = copy.clone() if tensor.shape != copy.shape else tensor.data.copy_(copy)

    return restore


class Watch(TorchDispatchMode):
    """Counts the random numbers that are drawn, and finds the coarsest floats that are made."""

    def __init__(self) -> None:
        super().__init__()
        self.draws, self.epsilon = 0, torch.finfo(torch.float32).eps
        self.generators: list[tuple[torch.Generator, torch.Tensor]] = []  # the user's, as found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        before = generator_states() if seeded else None
        if isinstance(own := (kwargs or {}).get("generator"), torch.Generator):
            self.generators.append((own, own.get_state()))
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            # Attention carries the tag even with no dropout.
            if seeded and generator_states() != before:
                self.draws += first.numel()
            if first.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(first.dtype).eps)
        return result

    def rewind(self) -> None:
        """Put the user's own generators back where they were first seen."""
        for generator, state in reversed(self.generators):
            generator.set_state(state)


def generator_states() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    elif torch.backends.mps.is_available():
        states.append(torch.mps.get_rng_state())
    return [state.numpy().tobytes() for state in states]
