"""An experiment's graph as text, as Graphviz source or as a picture. Nodes of one kind are shown once."""

import math
import pathlib
from typing import NamedTuple

from rltoolkit.launch.graph import Graph


class _Group(NamedTuple):
    label: str
    about: str
    calls: list[str]  # other groups


def _groups(graph: Graph) -> dict[str, _Group]:
    group_of, groups = {node.name: node.group for node in graph.nodes}, {}
    for name in dict.fromkeys(group_of.values()):
        nodes = [node for node in graph.nodes if node.group == name]
        calls = dict.fromkeys(group_of[peer] for node in nodes for peer in node.peers)
        about = "restarts alone" if nodes[0].replaceable else "restarts with all others"
        groups[name] = _Group(f"{name} × {len(nodes)}" if len(nodes) > 1 else name, about, list(calls))
    return groups


def as_text(graph: Graph, title: str) -> str:
    groups = _groups(graph).values()
    width = max(len(group.label) for group in groups)
    calls = [", ".join(group.calls) for group in groups]
    lines = [
        f"  {group.label:<{width}}  calls {called:<{max(map(len, calls))}}  ({group.about})"
        for group, called in zip(groups, calls, strict=True)
    ]
    return "\n".join([title, *lines])


def as_dot(graph: Graph, title: str) -> str:
    lines = ['label="{}"'.format(title.replace("\\", "\\\\").replace('"', '\\"')), "node [shape=box, style=rounded]"]
    for name, group in _groups(graph).items():
        lines += [f'"{name}" [label="{group.label}"]', *[f'"{name}" -> "{other}"' for other in group.calls]]
    return "\n".join(["digraph {", *[f"  {line};" for line in lines], "}"])


def draw(graph: Graph, title: str, path: pathlib.Path) -> None:
    """The groups stand in a ring, with the leader on top. Calls to and from the leader are grey."""
    from matplotlib.figure import Figure

    groups, leader = _groups(graph), graph.nodes[0].group
    figure = Figure((7, 5), dpi=130, layout="constrained")
    panel = figure.add_subplot(xlim=(-1.45, 1.45), ylim=(-1.2, 1.25))
    panel.set_axis_off()
    panel.set_title(title, size=10, parse_math=False)
    figure.supxlabel(
        "An arrow is a call. Green nodes restart alone; a blue one's failure restarts them all.", size=9, color="0.4"
    )
    boxes = {}
    for index, (name, group) in enumerate(groups.items()):
        angle, colour = 2 * math.pi * index / len(groups), "#d9f0d3" if group.about == "restarts alone" else "#d6e6f5"
        box = {"boxstyle": "round,pad=0.7", "facecolor": colour, "edgecolor": "0.3"}
        boxes[name] = panel.text(math.sin(angle), math.cos(angle), group.label, ha="center", va="center", bbox=box)
    for name, group in groups.items():
        for other in [each for each in group.calls if each != name]:
            arrow = {
                "arrowstyle": "-|>",
                "color": "0.7" if leader in (name, other) else "0.15",
                "patchA": boxes[name].get_bbox_patch(),
                "patchB": boxes[other].get_bbox_patch(),
                "connectionstyle": f"arc3,rad={0.12 * (name in groups[other].calls)}",
            }
            panel.annotate("", boxes[other].get_position(), boxes[name].get_position(), arrowprops=arrow, zorder=4)
    figure.savefig(path)
