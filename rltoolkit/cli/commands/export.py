"""`rltoolkit export`."""

import dataclasses
import pathlib
from collections.abc import Sequence

from rltoolkit import extras
from rltoolkit.cli import flag_parser
from rltoolkit.cli.saved_flags import PolicyFlags, SavedRun
from rltoolkit.errors import InputError
from rltoolkit.fields import param

_USAGE = "usage: rltoolkit export RUN [FLAGS]\n\nWrites a run's policy as an ONNX file, and checks it in onnxruntime."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PolicyFlags):
    output: str | None = param(None, "The .onnx file to write. None: a new one, named after the run.")
    greedy: bool = param(False, "Export even a policy that scored clearly better by sampling its actions.")


def command(argv: Sequence[str]) -> None:
    operands, options = flag_parser.read_command(argv, Options, _USAGE)
    run = SavedRun(flag_parser.only_operand(operands, "run folder", _USAGE), options)
    extras.require("onnx", "Export")
    from rltoolkit.analysis import output_files
    from rltoolkit.analysis.onnx import exporting

    if options.output is None:
        file = output_files.new(pathlib.Path(f"{output_files.name_after(run.folder)}.onnx"))
    else:
        file = output_files.named(options.output, [".onnx"])
    with file as output:
        agent = run.agent()
        if not options.greedy and exporting.does_better_sampling(agent, run.policy(agent)):
            raise InputError(
                "This policy scored clearly better when it sampled its actions, and an exported file always takes the "
                "likeliest one. Deploy it with rltoolkit.load_policy, or pass --greedy to export it anyway."
            )
        policy = run.policy(exporting.greedy(agent))
        about = {key: run.record[key] for key in ("agent_name", "env_name")} | {"actor_steps": policy._progress[0]}
        exported = exporting.export(policy, output.partial, about)
    print(f"Wrote {output.path}. In onnxruntime, {exported.same} of {exported.checked} actions were the policy's.")
    width = max(map(len, [*exported.inputs, *exported.outputs]))
    for role, signature in (("input", exported.inputs), ("output", exported.outputs)):
        for name, form in signature.items():
            print(f"  {role:<6}  {name:<{width}}  {form}")
    if "first" in exported.inputs:
        print("Set `first` at each episode's start, which clears the state. Feed each next_state back as its state.")
    for name, value in exporting.greedy_changes(agent).items():
        print(f"The run acts at random in evaluation. The file does not: it has {name}={flag_parser.as_text(value)}.")
