"""`rltoolkit evaluate`."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from rltoolkit import extras
from rltoolkit.cli import flag_parser, user_code
from rltoolkit.cli.saved_flags import PolicyFlags, SavedRun
from rltoolkit.errors import InputError, RunError
from rltoolkit.fields import param
from rltoolkit.monitoring import intervals
from rltoolkit.run_folder import folders
from rltoolkit.system import streams

_USAGE = "usage: rltoolkit evaluate RUN [FLAGS]\n\nPlays a run's policy, and gives its mean return."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PolicyFlags):
    episodes: int = param(30, "Episodes to play.", low=1)
    seed: int = param(0, "For the envs, and for a policy that acts at random.", low=0)
    num_envs: int | None = param(None, "Envs to play in at once. None: as in one of the run's actors.", low=1)
    env_name: str | None = param(None, "The env to play in. None: the run's.")
    environment_factory: str | None = param(None, "An env factory to use instead, as module:name.")
    video: str | None = param(None, "An .mp4 or .gif file, in which to film one more episode.")
    video_steps: int = param(2000, "The film ends after this many steps.", low=1)
    json: bool = param(False, "Print the result as a JSON object, with every return.")


def command(argv: Sequence[str]) -> None:
    operands, options = flag_parser.read_command(argv, Options, _USAGE)
    run = SavedRun(flag_parser.only_operand(operands, "run folder", _USAGE), options)
    factory = _factory(run, options)
    from rltoolkit.analysis import evaluation, films, output_files

    with contextlib.ExitStack() as stack:
        if options.video is not None:
            extras.require("video", "--video")
            film = stack.enter_context(output_files.named(options.video, films.SUFFIXES))
            films.prepare_headless()
        policy = run.policy(run.agent())
        if options.video:
            frames, filmed_return = films.film(policy, factory, film.partial, options.video_steps, options.seed)
    if options.video and not options.json:
        print(f"Wrote {options.video}: {frames:,} frames, return {filmed_return:g}.")

    num_envs = min(options.episodes, options.num_envs or run.record["num_envs"] or 1)
    with evaluation.make_envs(factory, num_envs, options.seed) as env:
        played = evaluation.play(policy, env, options.episodes, run.record["eval_max_steps"], options.seed)
    returns = [episode.episode_return for episode in played.episodes]
    score, steps = intervals.estimate(returns), policy._progress[0]
    if options.json:
        interval = None if score.margin is None else [score.mean - score.margin, score.mean + score.margin]
        result = {"actor_steps": steps, "mean": score.mean, "interval_95": interval, "returns": returns}
        print(json.dumps(result | {"cut_off": played.cut_off}))
    else:
        print(f"The {options.checkpoint} policy, from step {steps:,}: {intervals.describe_returns(returns)}.")
        if len(returns) > 1:
            print(f"The returns range from {min(returns):g} to {max(returns):g}.")
        if played.cut_off:
            print(intervals.describe_cut_off(played.cut_off, len(returns)))
    sys.stdout.flush()
    if fault := streams.forgiving(sys.stdout).fault:  # the result is nowhere else
        raise RunError(f"Cannot write the result: {fault.strerror}.")


def _factory(run: SavedRun, options: Options) -> Any:
    if options.environment_factory and options.env_name:
        raise InputError("Give --env_name or --environment_factory, not both.")
    if options.environment_factory:
        return user_code.locate(options.environment_factory, "--environment_factory")
    if options.env_name:
        return user_code.environment(options.env_name)
    if name := run.record["env_name"]:
        user_code.check_recorded_env(name, run.folder / folders.CONFIG)
        return user_code.environment(name)
    raise InputError(
        "The run made its env in code, and a run folder holds none. "
        "Pass --env_name=NAME or --environment_factory=MODULE:NAME."
    )
