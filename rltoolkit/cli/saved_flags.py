"""The flags that choose a saved policy, which `evaluate` and `export` share."""

import dataclasses
import pathlib
from typing import TYPE_CHECKING, Any, Literal

from rltoolkit.agents import registry
from rltoolkit.cli.user_code import locate
from rltoolkit.errors import InputError
from rltoolkit.fields import Checked, param
from rltoolkit.run_folder import agent_values, folders

if TYPE_CHECKING:
    from rltoolkit.experiments import Policy

_NEEDED = ["agent_name", "agent", "env_name", "custom_networks", "spec", "population", "tuned"]
_NEEDED += ["num_envs", "max_num_actor_steps", "eval_max_steps"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyFlags(Checked):
    checkpoint: Literal["last", "best"] = param("last", "The latest policy, or the one that evaluated best.")
    member: int | None = param(None, "The member of a population. None: its best.", low=0)
    agent: str | None = param(None, "The run's agent, or its class, as module:name, if it is not built in.")
    network_factory: str | None = param(None, "The run's network factory, as module:name, if it had one.")


class SavedRun:
    """A run folder holds no code, so any that the run had of its own comes from the flags."""

    def __init__(self, folder: str, flags: PolicyFlags) -> None:
        self.folder, self._flags = pathlib.Path(folder).expanduser(), flags
        self.record = record = folders.read_record(self.folder)
        if missing := [key for key in _NEEDED if key not in record]:
            raise InputError(f"{self.folder / folders.CONFIG} is not a run's config: it has no {missing[0]}.")
        if record["agent_name"].startswith("custom:") and not flags.agent:
            name = record["agent_name"].removeprefix("custom:")
            raise InputError(f"The run's agent is not built in. Say where it is defined: --agent=MODULE:{name}.")
        if record["custom_networks"] and not flags.network_factory:
            raise InputError("The run has networks of its own. Say where they are: --network_factory=MODULE:NAME.")

    def agent(self) -> Any:
        flags, record = self._flags, self.record
        found = locate(flags.agent, "--agent") if flags.agent else registry.agent_class(record["agent_name"])
        if not dataclasses.is_dataclass(found):
            raise InputError(f"--agent must name an agent or its class, but {flags.agent} is {found!r:.80}.")
        if not isinstance(found, type):
            return found
        fix = "Name the run's own instance of the agent: --agent=MODULE:INSTANCE."
        return agent_values.rebuild(found, record["agent"], fix)

    def policy(self, agent: Any) -> "Policy":
        from rltoolkit.experiments import load_policy

        flags = self._flags
        factory = locate(flags.network_factory, "--network_factory") if flags.network_factory else None
        return load_policy(
            self.folder, checkpoint=flags.checkpoint, member=flags.member, agent=agent, network_factory=factory
        )
