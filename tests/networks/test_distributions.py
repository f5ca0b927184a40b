import haiku as hk
import jax
import numpy as np
import pytest
from scipy import special, stats

from rltoolkit.errors import InputError
from rltoolkit.networks import ActionDistribution, policy_head
from rltoolkit.specs import ArraySpec

SPECS = {"choice": ArraySpec((2,), np.int32, 0, [1, 2], discrete=True), "push": ArraySpec((1,), np.float32, -1, 1)}
LOGITS = np.float32([[0, 1, 50], [0.5, -1, 2]])  # the first element has no third category
PARAMETERS = {"choice": LOGITS, "push": np.float32([[0.3, np.log(0.5)]])}
DRAWS = 20_000


@jax.jit
def draw(legal):
    parameters, legal = jax.tree.map(lambda x: jax.numpy.broadcast_to(x, (DRAWS, *x.shape)), (PARAMETERS, legal))
    distribution = ActionDistribution(SPECS, parameters, legal)
    action = distribution.sample(jax.random.key(0))
    return action, distribution.log_prob(action), distribution.entropy(), distribution.mode()


@pytest.mark.parametrize(
    ("legal", "chances"),
    [
        (None, [[*special.softmax([0, 1]), 0], special.softmax([0.5, -1, 2])]),
        ([1, 0, 1, 1, 0], [[1, 0, 0], [*special.softmax([0.5, -1]), 0]]),
        ([0, 0, 0, 0, 0], [[1 / 2, 1 / 2, 0], [1 / 3] * 3]),
    ],
    ids=["no mask", "mask", "nothing legal"],
)
def test_samples_probabilities_and_entropy_of_a_mixture(legal, chances):
    action, log_prob, entropy, mode = jax.device_get(draw(legal and np.array(legal, bool)))
    chances, push = np.array(chances), stats.norm(0.3, 0.5)
    frequencies = (action["choice"][..., None] == np.arange(3)).mean(axis=0)
    np.testing.assert_allclose(frequencies, chances, atol=0.01)
    assert not frequencies[chances == 0].any()
    assert (action["push"].mean(), action["push"].std()) == pytest.approx((0.3, 0.5), abs=0.01)
    expected = np.log(chances[[0, 1], action["choice"]]).sum(axis=1) + push.logpdf(action["push"][:, 0])
    np.testing.assert_allclose(log_prob, expected, atol=1e-5)
    np.testing.assert_allclose(entropy, stats.entropy(chances, axis=1).sum() + push.entropy(), atol=1e-5)
    assert mode["choice"][0].tolist() == chances.argmax(axis=1).tolist()
    assert mode["push"][0] == pytest.approx(0.3)


@pytest.mark.parametrize(("min_std", "narrow"), [(0.0, 0), (0.5, 1)])
def test_stiffness_counts_means_past_a_bound_and_deviations_below_a_floor(min_std, narrow):
    limit = np.float32([1, 1, 1, np.inf])
    specs = SPECS | {"push": ArraySpec((4,), np.float32, -limit, limit)}

    def stiffness(push):
        return ActionDistribution(specs, PARAMETERS | {"push": push}).stiffness(min_std)

    push = np.float32([[-3, 0.9, 1.5, 100], np.log([1, 0.1, 0.6, 1])]).T
    value, gradient = jax.jit(jax.value_and_grad(stiffness))(push)
    assert value == pytest.approx(2**2 + 0.5**2 + narrow * np.log(5))
    assert gradient.T.tolist() == [[-4, 0, 1, 0], [0, -narrow, 0, 0]]


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(InputError, match=r"has 3 entries.* have 5 categories"):
        ActionDistribution(SPECS, PARAMETERS, np.ones(3, bool))


def test_a_new_head_is_nearly_uniform_and_centred():
    head, features = hk.transform(lambda x: policy_head(x, SPECS, initial_std=0.25)), np.ones((1, 16), np.float32)
    parameters = jax.jit(lambda key: head.apply(head.init(key, features), None, features))(jax.random.key(0))
    np.testing.assert_allclose(parameters["choice"], np.zeros((1, 2, 3)), atol=0.05)
    np.testing.assert_allclose(parameters["push"], [[[0, np.log(0.25)]]], atol=0.05)
