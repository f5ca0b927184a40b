"""The actor node: steps a batch of envs with the newest policy, and writes what happens to replay."""

import math
import time
from typing import Any

from rltoolkit.core.model import Model
from rltoolkit.core.priorities import InitialPriorities
from rltoolkit.core.xla import settings
from rltoolkit.environment_loop import EnvironmentLoop, Episode
from rltoolkit.environments import BatchedEnvironment
from rltoolkit.environments.factories import make_batch
from rltoolkit.environments.observed import Observed
from rltoolkit.errors import InputError
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.launch.graph import Status, Waiting
from rltoolkit.nodes import follower
from rltoolkit.nodes.inference import Remote
from rltoolkit.nodes.messages import ActorReport, EpisodeReport, Turn
from rltoolkit.nodes.plan import LOCAL, Plan
from rltoolkit.nodes.player import Player
from rltoolkit.nodes.replay import connect
from rltoolkit.population.rules import RATING
from rltoolkit.population.seating import Seating
from rltoolkit.replay import Prioritized
from rltoolkit.seeding import seeds

SLICE_SECONDS = 0.2  # a turn is taken in slices, so that a slow env delays neither a stop nor a heartbeat


def make_environment(
    config: ExperimentConfig, plan: Plan, env_seeds: list[int], first_index: int, evaluation: bool
) -> BatchedEnvironment:
    """One node's envs. Staggered starts take their places in one line, in the order of `env_index`."""
    interval = config.env_start_interval
    time.sleep(interval * (bool(first_index) if plan.launcher == LOCAL else first_index))
    env = make_batch(config.environment_factory, env_seeds, first_index, evaluation, interval, plan.spec)
    if (env.spec, env.seats) != (plan.spec, plan.seats) or not (
        evaluation or env.num_envs == plan.num_envs * plan.seats
    ):
        env.close()
        raise InputError(
            f"The factory made {env.num_envs // env.seats} envs of {env.spec} from env_index {first_index}, but "
            f"the run was planned for {plan.num_envs} of {plan.spec}. "
            "Make it give the same spaces and sizes on every call."
        )
    return env


class ActorNode:
    """`policies` is the learner, or the inference node if there is one."""

    @settings.for_run()
    def __init__(
        self, config: ExperimentConfig, plan: Plan, index: int, coordinator: Any, policies: Any, shard: Any
    ) -> None:
        self._name, self._plan, self._coordinator, rules = f"actor_{index}", plan, coordinator, plan.rules
        own_seeds = seeds(config.seed, self._name, coordinator.join(self._name), 1 + plan.num_envs + rules.players)
        seed, env_seeds, others = own_seeds[0], own_seeds[1 : 1 + plan.num_envs], own_seeds[1 + plan.num_envs :]
        model = Model(config.agent, plan.spec, config.network_factory, rules.tuned, plan.num_slots)
        if plan.inference_node:
            sources: list[Any] = [Remote(policies, index) for _ in range(rules.players)]
        else:
            own = range(index, index + 1)
            sources = follower.for_all_players(self._name, model, plan, own, [seed, *others[1:]], policies)
        priorities = None
        if isinstance(plan.table.sampler, Prioritized) and plan.table.sampler.from_actor:
            priorities = InitialPriorities(model, plan.turn_windows, seed)
        self._replays = [connect(plan, shard, member, self._name) for member in range(rules.members)]
        writers = [replay.writer() for replay in self._replays] + [None] * rules.frozen
        self._players = [Player(i, plan, model, sources[i], writers[i], priorities) for i in range(rules.players)]
        self._adders = [player.adder for player in self._players if player.adder]

        env = make_environment(config, plan, env_seeds, index * plan.num_envs, evaluation=False)
        self._env = Observed(env, config.episode_observers)
        self._seating: Seating | None = None
        if rules.players > 1 or rules.values:
            self._seating = Seating(self._players, rules, self._env, others[0])
        adder: Any = self._seating or self._adders[0]
        self._loop = EnvironmentLoop(self._env, self._seating or self._players[0], adder)
        self._loop.reset()  # a slow first reset is start-up, not a hang
        self._turn: Turn | None = None
        self._slices = 0
        self._episodes: list[EpisodeReport] = []
        self._games: list[list[EpisodeReport]] = []

    def step(self) -> Status | Waiting:
        if self._turn is None:
            answer = self._ask(None)
            if not isinstance(answer, Turn):
                return answer
        deadline = time.monotonic() + SLICE_SECONDS
        while not self._turn_is_over():
            if episodes := self._loop.step():
                self._record(episodes)
            if time.monotonic() > deadline:
                self._slices += 1
                asks = self._plan.launcher == LOCAL or self._slices % 5 == 0  # many actors would swamp a coordinator
                return Status.DONE if asks and self._coordinator.is_ending() else Status.WORKING
        self._ask(self._report())
        return Status.WORKED

    def close(self) -> None:
        self._env.close()
        for replay in self._replays:
            replay.close()

    def _ask(self, report: ActorReport | None) -> Turn | Status | Waiting:
        answer = self._coordinator.actor_turn(self._name, report)
        self._turn = answer if isinstance(answer, Turn) else None
        for player in self._players if self._turn else ():
            player.start_turn(answer)
        return answer

    def _turn_is_over(self) -> bool:
        assert self._turn
        if self._loop.steps >= self._turn.budget:
            return True
        return self._plan.table.is_queue and any(adder.inserted for adder in self._adders)

    def _record(self, episodes: list[Episode]) -> None:
        scalars = self._env.scalars().items()
        for slot, episode_return, length in episodes:
            player, version = self._seating.owners[slot] if self._seating else (0, 0)
            if player < self._plan.rules.members:
                own = {name: float(values[slot]) for name, values in scalars if math.isfinite(values[slot])}
                self._episodes.append(EpisodeReport(player, version, episode_return, length, own))
        if self._seating:
            for game in self._seating.ended if self._plan.rules.objective == RATING else ():
                seats = zip([self._seating.owners[slot] for slot in game.slots], game.returns, strict=True)
                self._games.append([EpisodeReport(player, version, won, 0, {}) for (player, version), won in seats])
            self._seating.ended.clear()

    def _report(self) -> ActorReport:
        started = time.perf_counter()
        for adder in self._adders:
            adder.flush()
        seconds = {**self._loop.take_seconds(), "replay": time.perf_counter() - started}
        inserted, versions = [adder.inserted for adder in self._adders], [each.version for each in self._players]
        unseen = self._seating.unseen if self._seating else set()
        report = ActorReport(
            self._loop.steps, inserted, versions[: len(inserted)], self._episodes, self._games, unseen, seconds
        )
        self._loop.steps, self._episodes, self._games = 0, [], []
        for adder in self._adders:
            adder.inserted = 0
        return report
