import haiku as hk
import jax
import numpy as np

from rltoolkit.networks import gru, over_time
from rltoolkit.specs import FIRST, IDLE, LAST, MID

RNG = np.random.default_rng(0)
FEATURES, CARRY = RNG.normal(size=(5, 2, 3)).astype(np.float32), RNG.normal(size=(2, 4)).astype(np.float32)
TYPES = np.array([[MID, LAST, FIRST, MID, MID], [IDLE, MID, IDLE, MID, IDLE]], np.int8).T


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_the_unroll_resets_at_first_and_holds_through_idle():
    core = hk.transform(gru)
    params = jax.jit(core.init)(jax.random.key(0), FEATURES, TYPES, CARRY)
    outputs, carry = jax.jit(core.apply)(params, None, FEATURES, TYPES, CARRY)

    params = jax.device_get(params)
    for slot, state in enumerate(CARRY):
        for t, kind in enumerate(TYPES[:, slot]):
            state = np.zeros(4) if kind == FIRST else state
            if kind != IDLE:
                x = (FEATURES[t, slot] @ params["gru/inputs"]["w"] + params["gru/inputs"]["b"]).reshape(3, 4)
                h = (state @ params["gru"]["w"]).reshape(3, 4)
                reset, keep = sigmoid(x[:2] + h[:2])
                state = keep * state + (1 - keep) * np.tanh(x[2] + reset * h[2])
            np.testing.assert_allclose(outputs[t, slot], state, atol=1e-5)
        np.testing.assert_allclose(carry[slot], state, atol=1e-5)


def test_over_time_makes_one_call_on_the_merged_axes():
    shapes = []

    def double(inputs):
        shapes.append(inputs["x"].shape)
        return 2 * inputs["x"]

    np.testing.assert_array_equal(over_time(double, {"x": FEATURES}), 2 * FEATURES)
    assert shapes == [(10, 3)]
