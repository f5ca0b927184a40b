"""Agents that hold agents."""

import copy
import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import rltoolkit
from rltoolkit import InputError, agents, core, environments, experiments, replay
from rltoolkit.agents import AddOn, param, ppo
from rltoolkit.core import addon
from tests import toy
from tests.population import members


@dataclasses.dataclass(frozen=True)
class Bonus(AddOn):
    """Adds to every reward that the held agent learns from."""

    bonus: float = param(1000.0, "", low=0, tune=(1000, 2000))
    bonus_noise: float = param(0.0, "", tune=(0, 1))
    exploration_settings = ("bonus_noise",)

    def update(self, networks, state, batch, key, context):
        step = batch.step._replace(reward=batch.step.reward + self.bonus)
        return super().update(networks, state, batch._replace(step=step), key, context)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shy(members.Bidder):
    """Bids 0 in a greedy evaluation, and otherwise its `bid`."""

    greedy_evaluation: bool | None = param(None, "")
    daring: float = param(0.0, "", tune=(0, 1))
    exploration_settings = ("daring",)

    def act(self, networks, policy, carry, step, key, context, *, evaluation):
        action, carry, extras = super().act(networks, policy, carry, step, key, context, evaluation=evaluation)
        return (jnp.zeros_like(action) if evaluation and self.greedy_evaluation else action), carry, extras


def test_an_add_on_trains_resumes_and_loads_with_the_held_agents_priorities(tmp_path):
    class Ranked(toy.Tally):
        def replay(self, spec):
            return dataclasses.replace(super().replay(spec), sampler=replay.Prioritized(from_actor=True))

        def priorities(self, networks, policy, batch, key, context):
            return jnp.full(batch.probability.shape, 7.0)

    agent = Bonus(Ranked(prioritized=True, samples_per_insert=0.5), bonus=3)
    experiments.run_experiment(toy.config(tmp_path, steps=200, agent=agent))
    result = experiments.run_experiment(toy.config(tmp_path, steps=400, agent=agent))
    assert result.summary["resumed_from_step"] >= 200
    assert set(toy.saved_replay(tmp_path)["priorities"].tolist()) == {7, 1 + 3 + 1}  # new windows, and drawn ones
    assert rltoolkit.load_policy(tmp_path, agent=agent)(np.zeros(2)) in (0, 1)


def test_a_population_tunes_an_add_on_and_its_agent_and_evaluates_them_both_ways(tmp_path):
    agent = Bonus(Shy(max_lag=0, bid=50))
    result = experiments.run_experiment(members.config(tmp_path, 1200, agent=agent, population_fraction=0))
    values = [line["hyperparameters"] for line in members.decisions(tmp_path)[-4:]]
    assert set(values[0]) == {"bonus", "bid"}  # and no setting for exploration, of either
    assert len({each["bonus"] for each in values}) == len({each["bid"] for each in values}) == 4
    for member, own in enumerate(values):
        assert members.state(tmp_path, member)["reward"] == pytest.approx(int(own["bid"]) - 200 + own["bonus"])

    best = int(values[result.summary["best_member"]]["bid"])
    assert (result.summary["eval_mode"], result.summary["eval_greedy_return_mean"]) == ("sampled", -600)
    assert rltoolkit.load_policy(tmp_path, agent=agent)(np.zeros(2)) == best > 0


def test_add_ons_pass_on_the_optional_members_and_can_be_copied():
    inner, spec = ppo.PPO(), environments.to_batched(toy.Env()).spec
    agent = AddOn(Bonus(inner))
    assert isinstance(agent, agents.Agent)
    assert core.Model(agent, spec, num_slots=4096).table == inner.sized_for(4096).replay(spec)
    assert inner.sized_for(4096).replay(spec) != inner.sized_for(1).replay(spec)
    assert (agent.greedy_evaluation, agent.default_num_envs) == (inner.greedy_evaluation, inner.default_num_envs)
    assert pickle.loads(pickle.dumps(agent)) == copy.deepcopy(agent) == agent
    assert addon.with_values(agent, {"bonus": 1, "discount": 0.5}) == AddOn(Bonus(ppo.PPO(discount=0.5), bonus=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bonus(toy.Tally), r"Bonus must be given an agent, as in Bonus\(dqn.DQN\(\)\)"),
        (lambda: Bonus("dqn"), "must be given an agent"),
        (lambda: Bonus(toy.Tally(), bonus=-1), "Bonus.bonus must be at least 0"),
        (lambda: Bonus(AddOn(Bonus(toy.Tally()))), "both have a hyperparameter named 'bonus'"),
        (lambda: addon.with_values(Bonus(Shy()), {"bid": 100}), "Shy.bid must be at most 99"),
        (lambda: addon.with_values(Bonus(Shy()), {"bids": 1}), "Did you mean 'bid'"),
        (lambda: Bonus(toy.Tally()).priorities(*[None] * 5), "Tally asks for Prioritized.*has no method"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_loss_that_nothing_would_call_is_refused():
    class OwnLoss(AddOn):
        def loss(self, *arguments):
            raise NotImplementedError

    with pytest.raises(InputError, match=r"OwnLoss\.loss would never be called.*Subclass PPO"):
        OwnLoss(ppo.PPO())


@pytest.mark.parametrize("body", [{"learning_rate": 0.5}, {"cost": param(0.1, "")}])
def test_a_field_that_dataclasses_would_ignore_is_refused(body):
    with pytest.raises(InputError, match=f"{min(body)} in the body of Undecorated would be ignored"):
        type("Undecorated", (ppo.PPO,), body)()


def test_a_model_refuses_a_class_or_an_env():
    with pytest.raises(InputError, match="agent must be an agent"):
        core.Model(ppo.PPO, environments.to_batched(toy.Env()).spec)
    with pytest.raises(InputError, match="env_spec must be a spec"):
        core.Model(ppo.PPO(), toy.Env())


def test_an_update_must_return_an_update(tmp_path):
    class ReturnsPair(AddOn):
        def update(self, networks, state, batch, key, context):
            return state, {}

    config = experiments.ExperimentConfig(
        agent=ReturnsPair(ppo.PPO()), environment_factory=lambda seed: toy.Env(), num_envs=1, workdir=tmp_path
    )
    with pytest.raises(InputError, match=r"must return agents\.Update"):
        experiments.run_experiment(config)
