"""`rltoolkit graph`."""

import dataclasses
from collections.abc import Sequence

from rltoolkit import _extras
from rltoolkit._fields import Checked, param
from rltoolkit.cli import _flags, _request, _train

_USAGE = """usage: rltoolkit graph NAME [FLAGS]

Shows the nodes that `rltoolkit train` would run with these flags. It launches nothing, and changes no run folder."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    output: str | None = param(None, "A .png, .svg or .pdf picture, or Graphviz source as .dot. None: print text.")


def command(argv: Sequence[str]) -> None:
    own = _flags.flags_of(Options)
    agent_name, rest = _train.split_agent(argv, _USAGE, own)
    request = _request.read(agent_name, rest, _USAGE, own)
    output, flags = request.chosen.get("output"), _train.make_flags(request.without("output").resuming())
    from rltoolkit.experiments import _graph, _launchers, _plan, _preflight
    from rltoolkit.tools import _diagram, _output

    config, launch = _train.make_config(flags), flags._launch
    if launch.run_distributed:
        launch_type = launch.lp_launch_type or "local_mp"
        launcher = _launchers.choose_launcher(launch.launcher, launch.ray_address, launch_type)
        # As if on a cluster, so that this machine's limits do not refuse a graph that is meant for others.
        plan = _preflight.make_plan(config, launcher, launch.num_actors or 2, on_cluster=True)
    else:
        plan = _preflight.make_plan(config, _plan.LOCAL)
    graph, title = _graph.make_graph(config, plan), plan.title.removesuffix(f" in {plan.workdir}")
    if output is None:
        return print(_diagram.as_text(graph, title))
    with _output.named(output, [*_output.PICTURES, ".dot"]) as file:
        path = file.partial
        if path.suffix == ".dot":
            path.write_text(_diagram.as_dot(graph, title) + "\n", "utf-8")
        else:
            _extras.require("plot", "A picture of the graph")
            _diagram.draw(graph, title, path)
    return print(f"Wrote {output}.")
