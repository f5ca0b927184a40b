import copy

import dm_env
import numpy as np
import pytest
import tree
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from rltoolkit import InputError
from rltoolkit.arrays import flatten_like
from rltoolkit.core.actions import ActionCodec
from rltoolkit.environments import to_batched
from rltoolkit.environments.factories import make_batch
from rltoolkit.environments.spaces import environment_spec
from rltoolkit.specs import ArraySpec
from tests.scripted import Fixed

ONE = spaces.Discrete(1)
SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
BOUNDS = st.sampled_from([(-1, 1), (2, 6), (0.1, 0.3), (3, 3), (0, np.inf), (-np.inf, -2), (-np.inf, np.inf)])
LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(ramp(shape) + 1, start=start * ramp(shape)),
        SHAPES,
        st.integers(-2, 2),
    ),
    st.builds(spaces.MultiBinary, SHAPES),
    st.builds(
        lambda bounds, *rest: spaces.Box(*bounds, *rest), BOUNDS, SHAPES, st.sampled_from([np.float32, np.float64])
    ),
    st.builds(spaces.Box, st.just(1), st.just(255), SHAPES, st.sampled_from([np.uint8, np.int64])),
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("cab"), parts, min_size=1).map(lambda d: spaces.Dict(list(d.items())))
    ),
    max_leaves=5,
)


def ramp(shape):
    return np.arange(np.prod(shape)).reshape(shape)


def two(observations, actions, vector):
    envs = [Fixed(copy.deepcopy(observations), actions) for _ in range(2)]
    envs[1].observation_space.seed(1)
    if vector:
        return envs, make_batch(lambda seed: SyncVectorEnv([lambda env=env: env for env in envs]), [0])
    return envs, make_batch(lambda seed: envs[seed], [0, 1])


@given(SPACES, st.booleans())
def test_observations_of_any_space_arrive_as_their_spec_says(space, vector):
    envs, batch = two(space, ONE, vector)
    batch.reset()
    specs, found = batch.spec.observations, batch.step(np.zeros(2, int)).observation
    tree.assert_same_structure(specs, found)
    for slot, env in enumerate(envs):
        given_out = flatten_like(specs, env.observations[-1], "")
        for spec, leaf, original in zip(tree.flatten(specs), tree.flatten(found), given_out, strict=True):
            assert leaf.dtype == spec.dtype and leaf.dtype.itemsize <= 4 and leaf.shape == (2, *spec.shape)
            np.testing.assert_allclose(leaf[slot], original, rtol=1e-6)


@given(SPACES, st.booleans())
def test_every_action_of_an_agent_lies_in_the_space(space, vector):
    envs, batch = two(ONE, space, vector)
    codec = ActionCodec(batch.spec.actions)

    def lowest_and_highest(spec):
        far = np.full(spec.shape, 9)  # as an unsquashed policy may choose
        return np.array([spec.minimum, spec.maximum] if spec.discrete else [-far, far], spec.dtype)

    batch.reset()
    batch.step(codec.decode(tree.map_structure(lowest_and_highest, codec.specs)))  # the envs check their actions
    low, high = (flatten_like(batch.spec.actions, env.actions[0], "") for env in envs)
    for spec, lowest, highest in zip(tree.flatten(batch.spec.actions), low, high, strict=True):
        assert np.isfinite([lowest, highest]).all()
        if spec.bounded.all():
            np.testing.assert_array_equal([lowest, highest], [spec.minimum, spec.maximum])


@pytest.mark.parametrize("reward", [2, 2.0, np.float64(2), np.float32(2), np.int64(2), np.array(2.0)])
def test_rewards_are_cast_images_stay_bytes_and_actions_keep_their_dtype(reward):
    env = Fixed(spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Box(2, 6, (1,), np.float64), reward)
    batch = to_batched(env)
    batch.reset()
    step = batch.step(ActionCodec(batch.spec.actions).decode(np.zeros((1, 1), np.float32)))
    assert (step.reward.dtype, step.reward.tolist(), step.observation.dtype) == (np.float32, [2], np.uint8)
    assert (env.actions[0].dtype, env.actions[0].tolist()) == (np.float64, [4])


def test_dm_env_specs_are_read():
    specs = dm_env.specs
    observations = {"b": specs.Array((2,), np.float64), "a": [specs.BoundedArray((), np.uint8, 0, 9)]}
    spec = environment_spec(observations, (specs.DiscreteArray(3), specs.BoundedArray((2,), np.int32, -1, 1)))
    assert spec.observations == {"a": (ArraySpec((), np.uint8, 0, 9),), "b": ArraySpec((2,), np.float64)}
    assert spec.actions == (ArraySpec((), np.int32, 0, 2, True), ArraySpec((2,), np.int32, -1, 1, True))


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Text(5), ONE, "no fixed numeric shape"),
        (spaces.Dict(items=spaces.Sequence(ONE)), ONE, "no fixed numeric shape"),
        (dm_env.specs.StringArray(()), ONE, "no fixed numeric shape"),
        (ONE, spaces.OneOf([ONE, ONE]), "no fixed numeric shape"),
        (ONE, dm_env.specs.Array((), np.int32), "Give it bounds"),
    ],
)
def test_a_space_that_cannot_be_stored_is_refused(observations, actions, message):
    with pytest.raises(InputError, match=message):
        environment_spec(observations, actions)
