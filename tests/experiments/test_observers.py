import gymnasium
import numpy as np
import pytest

from rltoolkit import InputError, experiments
from rltoolkit.run_folder import folders
from tests import toy


class Talkative(toy.Env):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"age": self.age, "last_action": action, "remark": "text", "nothing": np.nan}


def vector(mode):
    makers = [lambda: Talkative(length=3), lambda: Talkative(length=3, reward=lambda steps: 1.0)]
    return lambda seed: gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("factory", [lambda seed: Talkative(length=3), *map(vector, gymnasium.vector.AutoresetMode)])
def test_an_episodes_last_info_and_its_observers_numbers_reach_every_logger(tmp_path, factory):
    lines, episodes = [], []

    class Collector:
        write = lines.append

        def close(self):
            lines.append("closed")

    def observer(episode):
        episodes.append(episode)
        return {"last_action": episode.actions[-1], "terminated": episode.terminated}

    settings = {"logger_factories": [lambda workdir: Collector()], "episode_observers": [observer]}
    result = experiments.run_experiment(toy.config(tmp_path, factory, 300, **settings))
    assert lines == [*folders.read_lines(tmp_path), "closed"]
    assert len(episodes) == result.summary["episodes"] == 100
    assert {(e.observations.shape, e.actions.shape, e.rewards.sum()) for e in episodes} == {((4, 2), (3,), 3)}
    assert {name for name in lines[0] if name.startswith("info/")} == {"info/age", "info/last_action"}
    assert (lines[0]["info/age"], lines[0]["episode/terminated"]) == (3, 1)
    assert 0 < lines[0]["info/last_action"] == lines[0]["episode/last_action"] < 1


def test_an_observer_that_returns_no_numbers_is_named(tmp_path):
    with pytest.raises(InputError, match=r"episode observer .*returned 3. Return a dict"):
        experiments.run_experiment(toy.config(tmp_path, episode_observers=[lambda episode: 3]))
