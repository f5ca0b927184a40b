import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from rltoolkit import agents
from rltoolkit.agents import ppo
from rltoolkit.networks import default_torso
from rltoolkit.specs import IDLE, ArraySpec
from tests.agents.unrolls import collect, counters

including = jax.jit(agents.Moments.including)


def test_moments_match_numpy_however_large_the_mean():
    rng = np.random.default_rng(0)
    values = rng.normal([1000, 0], [0.1, 50], (20, 8, 4, 2)).astype(np.float32)
    masks = rng.random((20, 8, 4)) < 0.7
    masks[[0, 7]] = False
    moments = agents.initial_moments((2,))
    for part, mask in zip(np.where(masks[..., None], values, np.nan), masks, strict=True):
        moments = including(moments, part, mask)
    assert moments.count == masks.sum()
    np.testing.assert_allclose(moments.mean, values[masks].mean(axis=0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(moments.std, values[masks].std(axis=0, dtype=float), rtol=1e-3)


def test_only_quantities_of_unknown_scale_are_normalised_and_clipped():
    specs = {
        "constant": ArraySpec((), np.float32),
        "count": ArraySpec((), np.int32),
        "kind": ArraySpec((), np.int32, 0, 9, discrete=True),
        "pixel": ArraySpec((), np.uint8, 0, 255),
    }
    seen = {"constant": np.float32([7, 7]), "count": np.int32([10, 14]), "kind": np.int32([0, 9])}
    moments = [
        each and including(each, seen[name], np.ones(2, bool))
        for name, each in zip(specs, agents.observation_moments(specs), strict=True)
    ]
    observation = {**seen, "constant": np.float32([7, 8]), "pixel": np.uint8([3, 200])}
    result = agents.normalize_observations(tuple(moments), observation)
    assert {name: values.tolist() for name, values in result.items()} == {
        "constant": [0, 10],
        "count": [-1, 1],
        "kind": [0, 9],
        "pixel": [3, 200],
    }
    assert result["pixel"].dtype == np.uint8


def test_pixels_are_normalised_on_request_and_then_reach_the_torso_as_floats():
    spec, pixels = ArraySpec((2,), np.uint8, 0, 255), np.uint8([[10, 51], [250, 51]])
    (moments,) = agents.observation_moments(spec, pixels=True)
    np.testing.assert_allclose(agents.normalize_observations((moments,), pixels), pixels / 255, rtol=1e-6)
    normalized = agents.normalize_observations((including(moments, pixels, np.ones(2, bool)),), pixels)
    torso = default_torso(agents.normalized_specs(spec, quantities=True, pixels=True), [])
    np.testing.assert_allclose(torso(normalized), [[-1, 0], [1, 0]], atol=1e-6)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_observation_counts_once_under_every_autoreset_mode(mode):
    _, state, batches = collect(ppo.PPO(unroll_length=7, hidden_sizes=()), counters(3, 5, mode=mode), num_batches=4)
    moments, rows = state.policy.observations, np.zeros(2, int)
    for batch in batches:
        moments = jax.jit(agents.update_observation_moments)(moments, batch)
        rows += (batch.step.step_type != IDLE).sum(axis=0) - 1

    plain_loop = np.concatenate([np.arange(rows[0]) % 4, np.arange(rows[1]) % 6])  # final observations included
    assert rows.max() >= 26
    assert moments[0].count == len(plain_loop)
    np.testing.assert_allclose([moments[0].mean, moments[0].variance], [[plain_loop.mean()], [plain_loop.var()]], 1e-5)
