import numpy as np

from rltoolkit.specs import IDLE


def scramble_padding(batch):
    """The batch with random numbers wherever it has no step. Observations and actions are single arrays."""
    rng, idle = np.random.default_rng(0), batch.step.step_type == IDLE
    assert idle.any()

    def scramble(values, where):
        values = values.copy()
        values[where] = rng.uniform(1, 3, values[where].shape)
        return values

    step = batch.step._replace(**{name: scramble(getattr(batch.step, name), idle) for name in batch.step._fields[1:]})
    return batch._replace(step=step, action=scramble(batch.action, ~batch.mask))
