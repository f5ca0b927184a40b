"""Many named scalars in one array. XLA pays for each array that a program returns, however small it is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.specs import Array, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A tree of scalars, which JAX sees as a single array."""

    values: Array  # [..., scalars] float32. A scan adds a leading axis
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    def unpack(self) -> Tree:
        """The tree, with an array [...] for each scalar."""
        return self.structure.unflatten([self.values[..., index] for index in range(self.values.shape[-1])])

    def to_host(self) -> Tree:
        """The tree, with a Python float for each scalar."""
        return self.structure.unflatten(np.asarray(self.values).tolist())


def pack(scalars: Tree) -> Packed:
    leaves, structure = jax.tree.flatten(scalars)
    return Packed(jnp.stack([jnp.asarray(leaf, jnp.float32) for leaf in leaves]), structure)
