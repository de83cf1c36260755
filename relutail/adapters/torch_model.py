"""The adapter for `torch.nn.Module`. Everything runs on the model's own device."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from relutail.adapters import torch_backends, torch_state
from relutail.adapters.data import failed_on_a_batch
from relutail.adapters.model import Model, Randomness, not_a_mean_loss
from relutail.adapters.torch_data import Examples
from relutail.checks import InputError


class _WithLoss(torch.nn.Module):
    """So that `functional_call` swaps the weights while the user's own loss runs."""

    def __init__(self, model: torch.nn.Module, loss: Callable) -> None:
        super().__init__()
        self.model, self._loss = model, [loss]  # in a list, or a module's weights would be ours

    def forward(self, batch: Any) -> torch.Tensor:
        value = self._loss[0](self.model, batch)
        if not isinstance(value, torch.Tensor) or value.ndim or not value.is_floating_point():
            raise not_a_mean_loss("float tensor", value)
        return value


class TorchModel(Model):
    def __init__(
        self,
        loss: Any,
        module: torch.nn.Module,
        examples: Examples,
        size: int,
        watch: torch_state.Watch,
    ) -> None:
        self.device, self.data, self.examples = device_of(module), examples, examples.count
        self._with_loss, self._restore = _WithLoss(module, loss), torch_state.restorer(module)
        self.notes = examples.notes
        # A tied weight is named once, and gets the gradient of all its uses.
        trained = {n: p for n, p in module.named_parameters() if p.requires_grad and p.numel()}
        # Even those that this batch does not use: another may, as in a mixture of experts.
        self.paths, self.leaves = list(trained), list(trained.values())
        with self.running(0), watch:
            value = self.batch_loss(np.arange(size) % self.examples)
            used = value.requires_grad and torch.autograd.grad(
                value, self.leaves, allow_unused=True
            )
        if all(gradient is None for gradient in used or ()):
            raise InputError(
                "The loss has no gradient: it must use the model that it is given, without "
                "detach() or no_grad()."
            )
        self.shapes = [tuple(leaf.shape) for leaf in self.leaves]
        self.epsilon = watch.epsilon
        norms = (
            m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)
        )
        if any(one.training and one.track_running_stats for one in norms):
            self.batch_norm_remedy = "call model.eval() first"

    @classmethod
    @contextmanager
    def of(
        cls, loss: Any, module: torch.nn.Module, data: Any, size: int, most_examples: int
    ) -> Iterator["TorchModel"]:
        """The user's model, tried on a batch of this size. It is as it was afterwards."""
        if not callable(loss):
            raise InputError(f"loss must be a function loss(model, batch), not {loss!r:.60}.")
        device = device_of(module)
        floats = next(p.dtype for p in module.parameters() if p.requires_grad)
        with (
            torch_state.generators_kept(device),
            torch_backends.full_float32(),
            torch_backends.twice_differentiable(module),
            torch.inference_mode(False),
            torch.enable_grad(),
            ExitStack() as stack,
        ):
            torch_state.seed_generators(0, device)
            watch = torch_state.Watch()
            stack.callback(watch.rewind)
            examples = Examples(data, device, floats, most_examples)
            try:
                model = cls(loss, module, examples, size, watch)
            except InputError:
                raise
            except Exception as error:  # the user's code may fail in any way
                raise failed_on_a_batch(error, size, data) from error
            yield model

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """Around each use of the module, so that no batch sees what another left in it."""
        torch_state.seed_generators(seed, self.device)
        try:
            yield
        finally:
            self._restore()

    @contextmanager
    def nudged(self) -> Iterator[None]:
        # In new storage, so that the user's own is never written to.
        kept = [leaf.data for leaf in self.leaves]
        try:
            for leaf in self.leaves:
                leaf.data = leaf.data * (1 + torch.finfo(leaf.dtype).eps)
            yield
        finally:
            for leaf, data in zip(self.leaves, kept, strict=True):
                leaf.data = data

    def batch_loss(self, rows: np.ndarray) -> torch.Tensor:
        return self._with_loss(self.data.batch(rows))

    def loss_at(self, leaves: Sequence[torch.Tensor], batch: Any) -> torch.Tensor:
        """With other weights, for `torch.func`."""
        weights = {f"model.{path}": leaf for path, leaf in zip(self.paths, leaves, strict=True)}
        return torch.func.functional_call(self._with_loss, weights, (batch,))

    def randomness(self, rows: np.ndarray) -> Randomness:
        ends = []
        for seed in 0, 1:
            with self.running(seed), torch_state.Watch() as watch:
                before = torch_state.python_generators()
                self.batch_loss(rows)
                outside = bool(watch.generators) or torch_state.python_generators() != before
                ends.append(torch_state.generator_states())
        return Randomness(watch.draws, bool(watch.draws) and ends[0] == ends[1], outside)

    def example_bytes(self) -> int:
        def saved_for(size: int) -> int:
            sizes: list[int] = []
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: sizes.append(tensor.numel() * tensor.element_size()), lambda _: None
            )
            with self.running(0), hooks:
                self.batch_loss(np.zeros(size, int))
            return sum(sizes)

        return (saved_for(4) - saved_for(2)) // 2

    def loss_and_gradient(self, rows: np.ndarray, seed: int) -> tuple[float, list[torch.Tensor]]:
        # Plain autograd, which takes every model, and leaves `.grad` alone.
        with self.running(seed):
            value = self.batch_loss(rows)
            return value.item(), [g.to_dense() for g in self._gradient(value)]

    def example_gradients(self, rows: np.ndarray, seed: int) -> list[torch.Tensor]:
        each = torch.func.vmap(torch.func.grad(self.loss_at), (None, 0), randomness="different")
        with self.running(seed), torch.no_grad(), _plain_attention(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # and no remedy
            return each([leaf.detach() for leaf in self.leaves], self.data.singles(rows))

    def hessian_products(self, rows: np.ndarray, vectors: np.ndarray, seed: int) -> np.ndarray:
        with self.running(seed), _plain_attention():
            gradient = self._gradient(self.batch_loss(rows), create_graph=True)
            products = []
            for vector in vectors:
                pairs = zip(gradient, self.unflat(vector), strict=True)
                slope = torch.stack([(g * v).sum() for g, v in pairs]).sum()
                products.append(self.flat(self._gradient(slope, retain_graph=True)))
        return np.stack(products)

    def flat(self, leaves: Sequence[torch.Tensor]) -> np.ndarray:
        joined = torch.cat([leaf.detach().to_dense().ravel() for leaf in leaves]).cpu()
        return joined.to(torch.promote_types(joined.dtype, torch.float32)).numpy()

    def unflat(self, vector: np.ndarray) -> list[torch.Tensor]:
        parts = torch.tensor(vector).split([math.prod(shape) for shape in self.shapes])
        return [
            part.to(leaf).view(leaf.shape) for part, leaf in zip(parts, self.leaves, strict=True)
        ]

    def _gradient(self, value: torch.Tensor, **options: bool) -> Sequence[torch.Tensor]:
        if not value.requires_grad:  # this batch used no weight, or the gradient is constant
            return [torch.zeros_like(leaf) for leaf in self.leaves]
        return torch.autograd.grad(value, self.leaves, materialize_grads=True, **options)  # type: ignore[arg-type]


def _plain_attention() -> AbstractContextManager:
    """The fused kernels have no rule for `vmap`, and no second derivative."""
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)


def device_of(module: torch.nn.Module) -> torch.device:
    places = {p.device for p in module.parameters() if p.requires_grad}
    if not places:
        raise InputError("The model has no parameter that requires a gradient.")
    if len(places) > 1 or next(iter(places)).type == "meta":
        raise InputError(
            f"The model's parameters are on {' and '.join(sorted(map(str, places)))}. Move them "
            "to one real device, with model.to(device)."
        )
    if any(hasattr(p, "device_mesh") for p in module.parameters()):
        raise InputError(
            "The model's parameters are sharded. Load its full state_dict into a plain copy on "
            "one device, and give that."
        )
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise InputError("The model has lazy layers with no weights yet. Run it on a batch first.")
    return places.pop()
