"""A convolution whose gradient stays fast inside a loop on a CPU.

JAX writes that gradient as convolutions in other layouts. XLA's CPU back end converts those to its fast one only
outside loops, and inside one they are ten times slower. Here the conversions are written out.
"""

import functools

import haiku as hk
import jax

from rltoolkit.specs import Array

_channels_last = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def conv2d(image: Array, channels: int, kernel: int, stride: int = 1, padding: int = 0) -> Array:
    """Has the parameters of `hk.Conv2D`, under the same names, and gives the same results."""
    with hk.name_scope("conv2_d"):
        shape = (kernel, kernel, image.shape[-1], channels)
        w = hk.get_parameter("w", shape, init=hk.initializers.TruncatedNormal((kernel**2 * shape[2]) ** -0.5))
        return _convolve(image, w, stride, padding) + hk.get_parameter("b", (channels,), init=jax.numpy.zeros)


def _plain(image: Array, w: Array, stride: int, padding: int) -> Array:
    return _channels_last(image, w, (stride, stride), [(padding, padding)] * 2)


def _forward(image: Array, w: Array, stride: int, padding: int) -> tuple[Array, tuple[Array, Array]]:
    return _plain(image, w, stride, padding), (image, w)


def _backward(stride: int, padding: int, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    image, w = inputs
    if jax.default_backend() != "cpu":
        return jax.vjp(lambda image, w: _plain(image, w, stride, padding), image, w)[1](gradient)
    margin, strides = len(w) - 1 - padding, (stride, stride)
    unseen = [(side + 2 * padding - len(w)) % stride for side in image.shape[1:3]]  # pixels past the last stride
    of_image = _channels_last(
        gradient, w[::-1, ::-1].swapaxes(2, 3), (1, 1), [(margin, margin + n) for n in unseen], lhs_dilation=strides
    )
    # The batch takes the place of the channels, so that the convolution sums over it.
    by_channel, kernel = image.transpose(3, 1, 2, 0), gradient.transpose(1, 2, 0, 3)
    of_w = _channels_last(by_channel, kernel, (1, 1), [(padding, padding - n) for n in unseen], rhs_dilation=strides)
    return of_image, of_w.transpose(1, 2, 0, 3)


_convolve = jax.custom_vjp(_plain, nondiff_argnums=(2, 3))
_convolve.defvjp(_forward, _backward)
