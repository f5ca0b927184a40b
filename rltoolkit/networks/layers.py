"""Haiku's convolution and dense layer, with their gradients written in the forms that a CPU computes fastest.

Parameters, their names and the results are those of `hk.Conv2D` and `hk.Linear`. They have no forward-mode rule,
so `jax.jvp` needs Haiku's own layers. Only a gradient asks which back end JAX has: asking starts it, and the launcher
traces the forward pass.
"""

import functools

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit.specs import Array

_CACHED_FLOATS = 2**18  # about what a core's own cache holds
_channels_last = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def linear(features: Array, size: int) -> Array:
    with hk.name_scope("linear"):
        inputs = features.shape[-1]
        w = hk.get_parameter("w", (inputs, size), init=hk.initializers.TruncatedNormal(max(1, inputs) ** -0.5))
        return matmul(features, w) + hk.get_parameter("b", (size,), init=jnp.zeros)


def conv2d(image: Array, channels: int, kernel: int, stride: int = 1, padding: int = 0) -> Array:
    with hk.name_scope("conv2_d"):
        shape = (kernel, kernel, image.shape[-1], channels)
        w = hk.get_parameter("w", shape, init=hk.initializers.TruncatedNormal((kernel**2 * shape[2]) ** -0.5))
        return _convolve(image, w, hk.get_parameter("b", (channels,), init=jnp.zeros), stride, padding)


def matmul(features: Array, w: Array) -> Array:
    """`features @ w`, for features [B, F]."""
    few_by_large = len(features) <= 64 and w.size > _CACHED_FLOATS
    return _few_by_large(features, w) if few_by_large else features @ w


def _matmul_backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Transposes the few rows and not the large matrix, which is five times as fast."""
    (features, w), keep = inputs, jax.lax.optimization_barrier
    if jax.default_backend() != "cpu":
        return gradient @ w.T, features.T @ gradient
    return keep(w @ keep(gradient.T)).T, features.T @ gradient


_few_by_large = jax.custom_vjp(lambda features, w: features @ w)
_few_by_large.defvjp(lambda features, w: (features @ w, (features, w)), _matmul_backward)


def _plain(image: Array, w: Array, b: Array, stride: int, padding: int) -> Array:
    return _channels_last(image, w, (stride, stride), [(padding, padding)] * 2) + b


def _convolve_backward(stride: int, padding: int, inputs: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    """JAX's own rule uses other layouts, which XLA converts to its fast one only outside loops."""
    if jax.default_backend() != "cpu":
        return jax.vjp(functools.partial(_plain, stride=stride, padding=padding), *inputs)[1](gradient)
    image, w, b = inputs
    margin, strides = len(w) - 1 - padding, (stride, stride)
    unseen = [(side + 2 * padding - len(w)) % stride for side in image.shape[1:3]]  # pixels past the last stride
    of_image = _channels_last(
        gradient, w[::-1, ::-1].swapaxes(2, 3), (1, 1), [(margin, margin + n) for n in unseen], lhs_dilation=strides
    )
    of_b = jax.lax.optimization_barrier(gradient.reshape(-1, len(b))).sum(axis=0)  # read in order

    def of_w(pair: tuple[Array, Array]) -> Array:
        """The batch takes the place of the channels, so that the convolution sums over it."""
        by_channel, kernel = pair[0].transpose(3, 1, 2, 0), pair[1].transpose(1, 2, 0, 3)
        margins = [(padding, padding - n) for n in unseen]
        return _channels_last(by_channel, kernel, (1, 1), margins, rhs_dilation=strides).transpose(1, 2, 0, 3)

    # That transposition is several times faster on a few images at a time.
    few = next((n for n in range(16, 7, -1) if len(image) % n == 0), None)
    if few is None or image.size <= _CACHED_FLOATS or jax.device_count() > 1:
        return of_image, of_w((image, gradient)), of_b
    groups = tuple(each.reshape(-1, few, *each.shape[1:]) for each in (image, gradient))
    return of_image, jax.lax.map(of_w, groups).sum(axis=0), of_b


_convolve = jax.custom_vjp(_plain, nondiff_argnums=(3, 4))
_convolve.defvjp(lambda *arguments: (_plain(*arguments), arguments[:3]), _convolve_backward)
