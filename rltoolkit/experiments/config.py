"""The description of an experiment."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rltoolkit.agents import Agent
from rltoolkit.errors import InputError
from rltoolkit.fields import Checked, param
from rltoolkit.launch.graph import Limits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    """The part of a config that is plain data. Each field is also a flag."""

    max_num_actor_steps: int = param(100_000, "Env steps in total, over all actors.", low=1)
    seed: int = param(0, "Every random stream of the run derives from it.", low=0)
    num_envs: int | None = param(
        None,
        "Envs in each actor. None: the agent's default_num_envs, or half of it if there are several actors, unless "
        "the factory makes a vector env of a fixed size.",
        low=1,
    )
    replay: Literal["embedded", "reverb"] | None = param(
        None, "The replay back end. None: embedded in one process, Reverb when distributed."
    )
    eval_every: int = param(0, "Env steps between evaluations. 0: at the end only.", low=0)
    eval_episodes: int = param(10, "Episodes in each evaluation.", low=0)
    eval_max_steps: int = param(100_000, "An evaluation episode is cut off after this many steps of each seat.", low=1)
    checkpoint_every: float = param(300.0, "Seconds between checkpoints.", above=0)
    checkpoint_replay: bool = param(True, "Save replay too. Without it, a resumed run refills replay first.")
    keep_checkpoints: int = param(3, "How many of the latest checkpoints to keep.", low=1)
    stall_timeout: float = param(120.0, "Seconds after which a node's step counts as a hang.", above=0)
    startup_timeout: float = param(600.0, "Seconds that starting a node, or a compile, may take.", above=0)
    max_restarts: int = param(3, "Restarts allowed for each node before the run fails. Old ones expire.", low=0)
    env_start_interval: float = param(0.0, "Seconds between making one env and the next, over all nodes.", low=0)
    loggers: tuple[str, ...] = param(("tensorboard",), "Where metrics also go: any of tensorboard, csv and wandb.")
    reward_weights: tuple[str, ...] = param(
        (), "Each KEY:WEIGHT adds WEIGHT times the env's info[KEY] to the reward that is learned from."
    )

    population: int = param(1, "Members to train side by side, whose hyperparameters are tuned as they go.", low=1)
    population_period: int | None = param(
        None, "Env steps, over all members, between selections. None: a twentieth of the run.", low=1
    )
    population_fraction: float = param(
        0.3, "The share of members at the bottom that may copy one of the same share at the top.", low=0, high=0.5
    )
    tune: tuple[str, ...] | None = param(
        None, "What a population tunes, each as NAME, NAME:LOW:HIGH or reward.KEY:LOW:HIGH. None: all but exploration."
    )
    objective: str | None = param(
        None,
        "What ranks members: episode_return, rating, info/KEY or episode/KEY. None: episode_return, or rating if "
        "opponents is members or past.",
    )
    opponents: Literal["self", "mixed", "members", "past"] | None = param(
        None,
        "Who takes the other seats of a multi-agent game: the same policy, any members, other members, or frozen "
        "versions. None: mixed in a population, else self.",
    )

    replay_shards: int = param(1, "When distributed: replay nodes, each with an equal part of the table.", low=1)
    num_learners: int = param(1, "When distributed: learner processes, which split each batch.", low=1)
    inference_node: bool = param(False, "When distributed: one node runs the policy for all actors.")
    inference_deadline: float = param(0.002, "Seconds that the inference node waits for a full batch.", low=0)
    cpus_per_actor: float = param(1.0, "On a cluster: the cores that each actor asks for.", low=0)
    accelerators_per_learner: int = param(0, "On a cluster: GPUs for each learner; an inference node gets one.", low=0)

    def _limits(self, num_envs: int) -> Limits:
        startup_timeout = self.startup_timeout + self.env_start_interval * num_envs
        # Long enough to hold the whole budget of a fault that takes a timeout, or a checkpoint period, to show.
        window = 2 * (self.max_restarts + 1) * max(self.stall_timeout, startup_timeout, self.checkpoint_every)
        return Limits(self.stall_timeout, startup_timeout, self.max_restarts, max(3600, window))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig(Settings):
    """An agent, an environment and a budget. The same config runs in every topology.

    Attributes:
        agent: Such as `dqn.DQN(batch_size=64)`.
        environment_factory: Takes `seed`, and returns a new dm_env, Gymnasium env or vector env, or PettingZoo
            env on every call. If it declares them it is also given `env_index`, which is unique in the run,
            `evaluation`, and `num_envs`, the size that a vector env should have.
        workdir: The run folder. If it holds a run, that run is resumed. None: a new folder under `runs/`.
        network_factory: Takes the agent's `EnvironmentSpec`, and returns a `networks.Torso` or the agent's own
            `Networks`. None: the spec picks the networks.
        logger_factories: Each takes the run folder, and returns a `monitoring.Logger`.
        episode_observers: Each takes the `Trajectory` of a training episode, and returns numbers by name, which
            are logged as `episode/NAME`.
    """

    agent: Agent
    environment_factory: Callable[..., Any]
    workdir: str | os.PathLike[str] | None = None
    network_factory: Callable[..., Any] | None = None
    logger_factories: Sequence[Callable[..., Any]] = ()
    episode_observers: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.agent, type):
            raise InputError(f"agent must be an instance: write {self.agent.__name__}(), with the parentheses.")
        if not (isinstance(self.agent, Agent) and dataclasses.is_dataclass(self.agent)):
            missing = [name for name in vars(Agent) if name[0] != "_" and not hasattr(self.agent, name)]
            lack = f"lacks the methods {', '.join(missing)}" if missing else "is not a dataclass"
            raise InputError(f"agent must be an agent such as dqn.DQN(), but {self.agent!r} {lack}.")
        if not callable(self.environment_factory):
            raise InputError(
                f"environment_factory must be a function that makes a new env, such as "
                f"`lambda seed: gymnasium.make(name)`, but it is {self.environment_factory!r}."
            )
        if not (self.network_factory is None or callable(self.network_factory)):
            raise InputError(f"network_factory must be a function of the spec, but it is {self.network_factory!r}.")
        for name in ("logger_factories", "episode_observers"):
            functions = getattr(self, name)
            if not (isinstance(functions, tuple | list) and all(map(callable, functions))):
                raise InputError(f"{name} must be a list of functions, but it is {functions!r}.")
            object.__setattr__(self, name, tuple(functions))
        if not isinstance(self.workdir, str | os.PathLike | None) or self.workdir == "":
            raise InputError(f"workdir must be a path, but it is {self.workdir!r}.")

    def _settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})
