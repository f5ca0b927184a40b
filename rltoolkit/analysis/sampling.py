"""Random values that fit a spec."""

import numpy as np
import tree

from rltoolkit.specs import ArraySpec, Tree


def sample(specs: Tree, count: int, random: np.random.Generator) -> Tree:
    """Leaves [count, ...]: uniform between bounds, and elsewhere normal, with each row on a scale of its own."""

    def leaf(spec: ArraySpec) -> np.ndarray:
        shape, scales = (count, *spec.shape), 10 ** random.uniform(-1, 0.5, (count, *[1] * len(spec.shape)))
        low, high = np.where(spec.bounded, spec.minimum, 0), np.where(spec.bounded, spec.maximum, 0)
        is_float = spec.dtype.kind == "f"
        between = random.uniform(low, high, shape) if is_float else np.floor(random.uniform(low, high + 1, shape))
        values = np.where(spec.bounded, between, random.normal(size=shape) * scales)
        values = np.clip(np.abs(values) if spec.dtype.kind == "u" else values, spec.minimum, spec.maximum)
        return values.astype(spec.dtype)

    return tree.map_structure(leaf, specs)
