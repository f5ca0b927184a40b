import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rltoolkit.core.xla import compiler, ops


def test_the_size_of_a_program_counts_the_passes_of_its_loops():
    def program(small, large):
        return jax.lax.scan(lambda x, _: (x @ x, None), small, length=8)[0], large @ large

    jaxpr = jax.make_jaxpr(program)(np.ones((4, 4)), np.ones((8, 8)))
    assert compiler._typical_product(jaxpr) == (4**3 + 8**3) / 2  # the two do equal work


def test_an_error_in_the_function_is_raised_before_the_compile_goes_to_the_background():
    with pytest.raises(TypeError, match="incompatible shapes"):
        compiler.in_background(jnp.add, np.ones(2), np.ones(3))
    assert compiler.in_background(jnp.add, np.ones(2), np.ones(2))(np.ones(2), np.arange(2.0)).tolist() == [1, 2]


def test_one_bad_number_is_found_among_large_and_huge_ones():
    def finite(bad):
        matrix = np.full((200, 100), 1e30, np.float32)
        matrix[150, 7] = bad
        return bool(check({"matrix": matrix, "count": np.int32(3), "none": None}))

    check = compiler.now(ops.all_finite, {"matrix": np.ones((200, 100)), "count": np.int32(3), "none": None})
    assert [finite(bad) for bad in (1.0, np.nan, np.inf, -np.inf)] == [True, False, False, False]


def test_the_total_of_a_large_array():
    values = np.random.default_rng(0).random((8, 64, 40), np.float32)
    assert jax.jit(ops.total)(values) == pytest.approx(values.sum(dtype=float), rel=1e-5)
