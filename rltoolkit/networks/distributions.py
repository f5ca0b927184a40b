"""One distribution over any tree of actions: each element is an independent categorical or Gaussian."""

import math
from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.errors import InputError
from rltoolkit.specs import Array, ArraySpec, Tree

# Finite, so that a state with no legal action, such as a final one, gives a uniform choice and no NaN.
_ILLEGAL = -1e8  # the logit of a category that the mask forbids
_ABSENT = -1e9  # of one that only pads an element to the width of the widest
_LOG_STD_RANGE = (-10.0, 2.0)  # an entropy bonus would raise an action that has no effect without limit


def policy_head(features: Array, specs: Tree, initial_std: float = 1.0) -> Tree:
    """The parameters of an `ActionDistribution`. It starts close to uniform, or centred on 0.

    Args:
        features: [B, F].
        specs: The actions. The result has an array for each spec.
        initial_std: The standard deviation of continuous actions at the start. It is one for all states.
    """

    def head(spec: ArraySpec) -> Array:
        shape = (*spec.shape, int(np.max(spec.num_values))) if spec.discrete else spec.shape
        linear = hk.Linear(math.prod(shape), w_init=hk.initializers.VarianceScaling(1e-4), name="policy")
        outputs = linear(features).reshape(len(features), *shape)
        if spec.discrete:
            return outputs
        log_std = hk.Bias(output_size=shape, b_init=hk.initializers.Constant(math.log(initial_std)), name="log_std")
        return jnp.stack([outputs, log_std(jnp.zeros_like(outputs))], axis=-1)

    return jax.tree.map(head, specs)


class ActionDistribution:
    """A distribution over any tree of actions, in which each element is an independent categorical or Gaussian.

    Samples are not clipped to the bounds: the actor does that on their way to the env.

    Args:
        specs: The actions, with discrete ones counting from 0.
        parameters: An array [..., *spec.shape, K] for each spec. The last axis holds logits, as many as the
            widest element needs, or a mean and a log standard deviation.
        legal: [..., A] bool, for every category of every discrete element in turn.
    """

    def __init__(self, specs: Tree, parameters: Tree, legal: Array | None = None) -> None:
        leaves, self._structure = jax.tree.flatten(specs)
        counts = [int(np.sum(spec.num_values)) if spec.discrete else 0 for spec in leaves]
        if legal is not None and legal.shape[-1] != sum(counts):
            raise InputError(
                f"The action_mask has {legal.shape[-1]} entries, but the actions {specs} have {sum(counts)} "
                "categories. Give it one entry for each category of each discrete action."
            )
        masks = [None] * len(leaves) if legal is None else jnp.split(legal, np.cumsum(counts)[:-1], axis=-1)
        self._parts = [
            _Categorical(spec, values, mask) if spec.discrete else _Gaussian(spec, values)
            for spec, values, mask in zip(leaves, jax.tree.leaves(parameters), masks, strict=True)
        ]
        self._axes = [tuple(range(-len(spec.shape), 0)) for spec in leaves]

    def sample(self, key: Array) -> Tree:
        """Random actions, [..., *spec.shape] for each spec."""
        keys = [key] if len(self._parts) == 1 else jax.random.split(key, len(self._parts))
        samples = [part.sample(key) for part, key in zip(self._parts, keys, strict=True)]
        return jax.tree.unflatten(self._structure, samples)

    def sample_with(self, key: Array, noise: Sequence[Array]) -> Tree:
        """As `sample`, but each continuous action in turn takes its standard normal noise from `noise`."""
        given, keys = iter(noise), jax.random.split(key, len(self._parts))
        samples = [
            part.at(next(given)) if isinstance(part, _Gaussian) else part.sample(key)
            for part, key in zip(self._parts, keys, strict=True)
        ]
        return jax.tree.unflatten(self._structure, samples)

    def mode(self) -> Tree:
        """The likeliest actions."""
        return jax.tree.unflatten(self._structure, [part.mode() for part in self._parts])

    def log_prob(self, action: Tree) -> Array:
        """The log probability or density [...] of each whole action."""
        return self._total([part.log_prob(a) for part, a in zip(self._parts, jax.tree.leaves(action), strict=True)])

    def entropy(self) -> Array:
        """The entropy [...], summed over the action's elements."""
        return self._total([part.entropy() for part in self._parts])

    def stiffness(self, min_std: Array | float) -> Array:
        """A penalty [...] for continuous actions that have stopped exploring, summed over their elements.

        It is the squared distance by which a mean lies past its bounds, where all samples are clipped to one action,
        plus the log of the factor by which a standard deviation lies below `min_std` [].
        """
        return self._total([part.stiffness(min_std) for part in self._parts])

    def _total(self, elements: list[Array]) -> Array:
        return sum(values.sum(axes) for values, axes in zip(elements, self._axes, strict=True))


class _Categorical:
    def __init__(self, spec: ArraySpec, logits: Array, legal: Array | None) -> None:
        exists = np.arange(logits.shape[-1]) < np.asarray(spec.num_values)[..., None]
        if legal is not None:
            position = np.cumsum(exists).reshape(exists.shape) - 1
            logits = jnp.where(legal[..., position], logits, _ILLEGAL)
        self._log_p = jax.nn.log_softmax(logits if exists.all() else jnp.where(exists, logits, _ABSENT))

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self._log_p)

    def mode(self) -> Array:
        return jnp.argmax(self._log_p, axis=-1)

    def log_prob(self, action: Array) -> Array:
        """Without a gather, whose gradient is a slow scatter."""
        return jnp.sum(self._log_p * jax.nn.one_hot(action, self._log_p.shape[-1]), axis=-1)

    def entropy(self) -> Array:
        return -jnp.sum(jnp.exp(self._log_p) * self._log_p, axis=-1)

    def stiffness(self, min_std: Array | float) -> Array:
        return jnp.zeros(self._log_p.shape[:-1])


class _Gaussian:
    def __init__(self, spec: ArraySpec, parameters: Array) -> None:
        self._spec = spec
        self._mean, self._log_std = parameters[..., 0], jnp.clip(parameters[..., 1], *_LOG_STD_RANGE)

    def sample(self, key: Array) -> Array:
        return self.at(jax.random.normal(key, self._mean.shape))

    def at(self, noise: Array) -> Array:
        return self._mean + jnp.exp(self._log_std) * noise

    def mode(self) -> Array:
        return self._mean

    def log_prob(self, action: Array) -> Array:
        deviation = (action - self._mean) * jnp.exp(-self._log_std)
        return -0.5 * deviation**2 - self._log_std - 0.5 * math.log(2 * math.pi)

    def entropy(self) -> Array:
        return self._log_std + 0.5 * math.log(2 * math.pi * math.e)

    def stiffness(self, min_std: Array | float) -> Array:
        overshoot = self._mean - jnp.clip(self._mean, self._spec.minimum, self._spec.maximum)
        return overshoot**2 + jax.nn.relu(jnp.log(min_std) - self._log_std)
