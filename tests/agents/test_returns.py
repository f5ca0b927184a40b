import jax
import numpy as np
import pytest

from rltoolkit import agents
from rltoolkit.agents import Rewards

T, N_STEP, LAMBDA = 9, 3, 0.8
RNG = np.random.default_rng(0)
R, V, Q = (RNG.normal(size=size).astype(np.float32) for size in (T, T + 1, T))
RHO = RNG.uniform(0.2, 2, T).astype(np.float32)
DISCOUNT = np.float32([0.9, 0.9, 0.9, 0.5, 0.9, 0, 0.9, 0.9, 0.9])  # a life is lost at step 5


@jax.jit
def ours(rewards, v, q, rho):
    vtrace_targets, vtrace_advantages = agents.vtrace(rewards, v, rho, LAMBDA)
    return {
        "n_step": agents.n_step_returns(rewards, v, N_STEP),
        "lambda": agents.lambda_returns(rewards, v, LAMBDA),
        "gae": agents.gae(rewards, v, LAMBDA) + v[:-1],
        "vtrace": vtrace_targets,
        "vtrace_q": vtrace_advantages + v[:-1],
        "retrace": agents.retrace(rewards, q, v, rho, LAMBDA),
    }


def oracle(rlax, r, discount, v, q, rho):
    vtrace = rlax.vtrace_td_error_and_advantage(v[:-1], v[1:], r, discount, rho, LAMBDA)
    traces = LAMBDA * jax.numpy.minimum(rho, 1)
    return {
        "n_step": rlax.n_step_bootstrapped_returns(r, discount, v[1:], N_STEP),
        "lambda": rlax.lambda_returns(r, discount, v[1:], LAMBDA),
        "gae": rlax.truncated_generalized_advantage_estimation(r, discount, LAMBDA, v) + v[:-1],
        "vtrace": vtrace.errors + v[:-1],
        "vtrace_q": vtrace.q_estimate,
        "retrace": rlax.general_off_policy_returns_from_q_and_v(q[1:], v[1:], r, discount, traces[1:]),
    }


@pytest.mark.parametrize("spans", [[(0, 9)], [(0, 4), (5, 9)], [(2, 6)]], ids=["whole", "two", "padded"])
def test_each_sub_sequence_gets_what_rlax_gives_it_alone(rlax, spans):
    mask = np.array([any(start <= t < end for start, end in spans) for t in range(T)])
    results = ours(Rewards(R, DISCOUNT, mask), V, Q, RHO)
    for start, end in spans:
        steps = slice(start, end)
        expected = jax.jit(oracle, static_argnums=0)(
            rlax, R[steps], DISCOUNT[steps], V[start : end + 1], Q[steps], RHO[steps]
        )
        for name, values in results.items():
            np.testing.assert_allclose(np.asarray(values)[steps], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("env_discount", "target"), [(1, 19), (0, 1)], ids=["truncated", "terminated"])
def test_an_episode_end_bootstraps_from_its_final_observation(env_discount, target):
    rewards = Rewards(np.float32([1, 0, 1000]), 0.9 * np.float32([env_discount, 1, 1]), np.array([True, False, True]))
    results = ours(rewards, np.float32([5, 20, 100, 100]), np.float32([3, 3, 3]), np.ones(3, np.float32))
    assert {name: float(values[0]) for name, values in results.items()} == pytest.approx(dict.fromkeys(results, target))


@pytest.mark.parametrize(("last", "factors"), [(1, [0.125, 0.125, 0.25, 0.5]), (0, [0.125, 0, 0, 0])])
def test_n_step_returns_shorten_at_the_end_of_an_episode(last, factors):
    rewards = Rewards(np.float32([1, 2, 4, 8, 1000]), 0.5 * np.float32([1, 1, 1, last, 1]), np.arange(5) < 4)
    returns = [np.asarray(agents.n_step_returns(rewards, np.full(6, v, np.float32), 3))[:4] for v in (0, 1)]
    assert returns[0].tolist() == [3, 6, 8, 8]
    assert (returns[1] - returns[0]).tolist() == factors


def test_nothing_at_a_masked_step_reaches_a_real_one():
    mask = np.arange(T) != 4
    r, discount, q, rho = (np.where(mask, values, np.nan) for values in (R, DISCOUNT, Q, RHO))
    clean, spoiled = ours(Rewards(R, DISCOUNT, mask), V, Q, RHO), ours(Rewards(r, discount, mask), V, q, rho)
    for name in clean:
        np.testing.assert_array_equal(np.asarray(spoiled[name])[mask], np.asarray(clean[name])[mask], name)


def test_values_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="one more step"):
        agents.gae(Rewards(R, DISCOUNT, np.ones(T, bool)), V[:, None], LAMBDA)
