"""`rltoolkit graph`."""

import dataclasses
from collections.abc import Sequence

from rltoolkit import extras
from rltoolkit.cli import flag_parser, requests
from rltoolkit.cli.commands import train
from rltoolkit.fields import Checked, param

_USAGE = """usage: rltoolkit graph NAME [FLAGS]

Shows the nodes that `rltoolkit train` would run with these flags. It launches nothing, and changes no run folder."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    output: str | None = param(None, "A .png, .svg or .pdf picture, or Graphviz source as .dot. None: print text.")


def command(argv: Sequence[str]) -> None:
    own = flag_parser.flags_of(Options)
    agent_name, rest = train.split_agent(argv, _USAGE, own)
    request = requests.read(agent_name, rest, _USAGE, own)
    output, flags = request.chosen.get("output"), train.make_flags(request.without("output").resuming())
    from rltoolkit.analysis import diagram, output_files
    from rltoolkit.experiments import launchers, preflight
    from rltoolkit.nodes.graph import make_graph
    from rltoolkit.nodes.plan import LOCAL

    config, launch = train.make_config(flags), flags._launch
    if launch.run_distributed:
        launch_type = launch.lp_launch_type or "local_mp"
        launcher = launchers.choose_launcher(launch.launcher, launch.ray_address, launch_type)
        # As if on a cluster, so that this machine's limits do not refuse a graph that is meant for others.
        plan = preflight.make_plan(config, launcher, launch.num_actors or 2, on_cluster=True)
    else:
        plan = preflight.make_plan(config, LOCAL)
    graph, title = make_graph(config, plan), plan.title.removesuffix(f" in {plan.workdir}")
    if output is None:
        return print(diagram.as_text(graph, title))
    with output_files.named(output, [*output_files.PICTURES, ".dot"]) as file:
        path = file.partial
        if path.suffix == ".dot":
            path.write_text(diagram.as_dot(graph, title) + "\n", "utf-8")
        else:
            extras.require("plot", "A picture of the graph")
            diagram.draw(graph, title, path)
    return print(f"Wrote {output}.")
