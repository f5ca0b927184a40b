"""Whether a graph fits a cluster, and if not, what is missing."""

import collections
from collections.abc import Mapping, Sequence

from rltoolkit.errors import InputError
from rltoolkit.launch.graph import Needs, NodeSpec

Amounts = Mapping[str, float]  # by Ray's name for each resource


def amounts(needs: Needs) -> dict[str, float]:
    wanted = {"GPU": needs.accelerators, "memory": needs.memory, "CPU": needs.cpus}
    return {resource: amount for resource, amount in wanted.items() if amount}


def describe(wanted: Amounts) -> str:
    parts = [
        f"{amount / 1e9:,.1f} GB of memory" if name == "memory" else f"{amount:g} {name}{'s' * (amount != 1)}"
        for name, amount in wanted.items()
    ]
    return " and ".join(parts)


def check(nodes: Sequence[NodeSpec], hosts: Mapping[str, Amounts], home: str) -> None:
    """Packs the nodes, largest first, onto hosts with these resources. `home` is the launcher's host."""
    free = {host: collections.Counter(resources) for host, resources in hosts.items()}
    homeless: dict[str, list[NodeSpec]] = collections.defaultdict(list)
    for node in sorted(nodes, key=_size, reverse=True):
        wanted = amounts(node.needs)
        rooms = [free[home]] if node.needs.beside_launcher else free.values()
        room = next((r for r in rooms if all(r[name] >= amount - 1e-6 for name, amount in wanted.items())), None)
        if room is None:
            lacking = {name: amount for name, amount in wanted.items() if all(r[name] < amount for r in rooms)}
            homeless[describe(lacking or wanted)].append(node)
        else:
            room.subtract(wanted)
    if homeless:
        asked = sum((collections.Counter(amounts(node.needs)) for node in nodes), collections.Counter[str]())
        offered = {name: sum(host.get(name, 0) for host in hosts.values()) for name in asked}
        lines = [f"  no host has {lack} left for {_names(specs)}" for lack, specs in homeless.items()]
        raise InputError(
            "\n".join(["The run does not fit the Ray cluster:", *lines])
            + f"\nIt needs {describe(asked)} in all. The cluster has {describe(offered)} on {len(hosts)} "
            f"host{'s' * (len(hosts) > 1)}. Add hosts, or use fewer actors or a smaller replay."
        )


def _size(node: NodeSpec) -> tuple[float, ...]:
    needs = node.needs
    return needs.beside_launcher, needs.accelerators, not node.replaceable, needs.cpus, needs.memory


def _names(nodes: Sequence[NodeSpec]) -> str:
    more = f" and {len(nodes) - 3} more" if len(nodes) > 3 else ""
    return ", ".join(node.name for node in nodes[:3]) + more
