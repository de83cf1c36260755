"""The networks of Panigrahi et al. To add one, list its layers and name it in `NETWORKS`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from relutail.checks import InputError

Layer = Callable[[jax.Array], jax.Array]
_SMALLEST_SIDE = 10  # LeNet's two stages leave nothing of a smaller image
_MAX_WEIGHTS = 2**27  # in one layer


class Builder:
    """Makes layers in order and follows the shape of one example through them.

    Weights are Xavier-initialised and have no biases; BatchNorm, if asked for, follows each.
    """

    def __init__(self, shape: tuple[int, ...], batch_norm: bool, rng: np.random.Generator) -> None:
        self.shape = shape
        self._batch_norm = batch_norm
        self._rng = rng
        self._unused_keys = nnx.Rngs(0)
        self._weights: dict[str, Any] = {
            "use_bias": False,
            "kernel_init": self._xavier,
            "rngs": self._unused_keys,
        }

    def then(self, layer: Layer) -> Layer:
        """Note what `layer` does to the shape."""
        example = jax.ShapeDtypeStruct((1, *self.shape), jnp.float32)
        self.shape = jax.eval_shape(lambda x: layer(x), example).shape[1:]
        return layer

    def conv(self, channels: int, size: int, stride: int = 1, padding: str = "SAME") -> list[Layer]:
        conv = nnx.Conv(
            self.shape[-1], channels, (size, size), stride, padding=padding, **self._weights
        )
        return [self.then(conv), *self._norm()]

    def dense(self, width: int) -> list[Layer]:
        return [*self.linear(width), *self._norm(), jax.nn.relu]

    def linear(self, width: int) -> list[Layer]:
        flatten = self.then(_flatten)
        return [flatten, self.then(nnx.Linear(self.shape[-1], width, **self._weights))]

    def _norm(self) -> list[Layer]:
        if not self._batch_norm:
            return []
        return [nnx.BatchNorm(self.shape[-1], momentum=0.9, rngs=self._unused_keys)]

    def _xavier(self, _key: jax.Array, shape: tuple[int, ...], _dtype: Any) -> jax.Array:
        if math.prod(shape) > _MAX_WEIGHTS:
            raise InputError(
                f"These inputs would need a layer of {math.prod(shape):,} weights, over the limit "
                f"of {_MAX_WEIGHTS:,}. Make them smaller."
            )
        # JAX's initialisers would take seconds to compile, one for each shape.
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return jax.device_put(self._rng.uniform(-limit, limit, shape).astype(np.float32))


class Residual(nnx.Module):
    """A basic block of ResNet."""

    def __init__(self, net: Builder, channels: int, stride: int) -> None:
        before = net.shape
        self.shortcut = nnx.Sequential(*(net.conv(channels, 1, stride) if stride > 1 else []))
        net.shape = before
        self.path = nnx.Sequential(
            *net.conv(channels, 3, stride), jax.nn.relu, *net.conv(channels, 3)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.path(x) + self.shortcut(x))


def fc3(net: Builder) -> list[Layer]:
    return [*net.dense(512), *net.dense(512)]


def lenet(net: Builder) -> list[Layer]:
    layers = []
    for channels in 6, 16:
        layers += [*net.conv(channels, 3, padding="VALID"), net.then(_halve), jax.nn.relu]
    return [*layers, *net.dense(120), *net.dense(84)]


def alexnet(net: Builder) -> list[Layer]:
    layers = [net.then(_pad_to_32)]
    for size, stride, pooled in (
        (4, 2, True),
        (5, 1, True),
        (3, 1, False),
        (3, 1, False),
        (3, 1, True),
    ):
        layers += net.conv(64, size, stride)
        layers += [net.then(_overlapping_pool), jax.nn.relu] if pooled else [jax.nn.relu]
    return [*layers, *net.dense(448), *net.dense(448)]


def vgg16(net: Builder) -> list[Layer]:
    layers = [net.then(_pad_to_32)]
    for channels, repeats in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(repeats):
            layers += [*net.conv(channels, 3), jax.nn.relu]
        layers.append(net.then(_halve))
    return layers


def resnet18(net: Builder) -> list[Layer]:
    layers = [net.then(_pad_to_32), *net.conv(64, 3), jax.nn.relu]
    for channels, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        layers += [Residual(net, channels, stride), Residual(net, channels, 1)]
    return [*layers, net.then(_average_pool)]


# Each gives the layers below the last, which is linear with an output for each class.
NETWORKS = {network.__name__: network for network in (fc3, lenet, alexnet, vgg16, resnet18)}


def build(
    name: str, shape: tuple[int, ...], classes: int, batch_norm: bool, rng: np.random.Generator
) -> nnx.Module:
    """A new network for examples of this shape."""
    if name != "fc3" and (len(shape) != 3 or min(shape[:2]) < _SMALLEST_SIDE):
        raise InputError(
            f"{name} needs images of at least {_SMALLEST_SIDE} × {_SMALLEST_SIDE}, and an example "
            f"has shape {shape}. Reshape the inputs to (n, height, width), or use model fc3."
        )
    net = Builder(shape, batch_norm, rng)
    return nnx.Sequential(*NETWORKS[name](net), *net.linear(classes))


def _flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


def _pad_to_32(x: jax.Array) -> jax.Array:
    missing = [max(0, 32 - side) for side in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *((m // 2, m - m // 2) for m in missing), (0, 0)], mode="edge")


# The pools avoid `nnx.max_pool`, whose gradient takes longer on a CPU than the rest of LeNet.
def _halve(x: jax.Array) -> jax.Array:
    """2×2 max-pooling."""
    n, height, width, channels = x.shape
    rows, columns = height // 2, width // 2
    return _max_of_windows(
        x[:, : 2 * rows, : 2 * columns].reshape(n, rows, 2, columns, 2, channels)
    )


def _maxima_and_winners(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b, c, d = (windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1))
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return best, jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3)))


def _route_to_winners(winners: jax.Array, errors: jax.Array) -> tuple[jax.Array]:
    won = winners[:, :, None, :, None] == np.arange(4).reshape(1, 1, 2, 1, 2, 1)
    return (jnp.where(won, errors[:, :, None, :, None], 0),)


_max_of_windows = jax.custom_vjp(lambda windows: _maxima_and_winners(windows)[0])
_max_of_windows.defvjp(_maxima_and_winners, _route_to_winners)


def _overlapping_pool(x: jax.Array) -> jax.Array:
    """3×3 max-pooling with stride 2."""
    for axis in 1, 2:
        last = x.shape[axis] - 2
        shifted = (jax.lax.slice_in_dim(x, i, last + i, 2, axis) for i in range(3))
        x = functools.reduce(jnp.maximum, shifted)
    return x


def _average_pool(x: jax.Array) -> jax.Array:
    return x.mean(axis=(1, 2))
