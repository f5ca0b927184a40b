import jax
import numpy as np

from rltoolkit.agents import categorical_projection, quantile_loss


def test_projection_splits_mass_between_neighbours_and_clips_at_the_ends():
    atoms, masses = np.float32([-5, 0.25, 1, 2, 9]), np.float32([0.1, 0.4, 0.1, 0.2, 0.2])
    np.testing.assert_allclose(categorical_projection(atoms, masses, np.float32([0, 1, 3])), [0.4, 0.3, 0.3], rtol=1e-6)


def test_projection_matches_rlax_over_leading_axes(rlax):
    rng = np.random.default_rng(0)
    atoms, masses, support = rng.normal(0, 2, (2, 3, 7)), rng.dirichlet(np.ones(7), (2, 3)), np.sort(rng.normal(size=5))
    oracle = jax.vmap(jax.vmap(lambda z, p: rlax.categorical_l2_project(z, p, support)))
    np.testing.assert_allclose(
        jax.jit(categorical_projection)(atoms, masses, support), jax.jit(oracle)(atoms, masses), atol=1e-6
    )


def test_quantile_loss_is_least_at_the_midpoint_quantiles():
    slope = jax.jit(jax.grad(lambda quantiles: quantile_loss(quantiles, np.arange(8.0), 0.01)))
    np.testing.assert_allclose(slope(np.float32([1.5, 5.5])), 0, atol=1e-8)
    assert np.sign(slope(np.float32([2.5, 4.5]))).tolist() == [1, -1]
