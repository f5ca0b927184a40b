"""Runs rltoolkit beside Stable-Baselines3, SBX and Sample Factory, and prints tables. Run nothing else meanwhile.

    python benchmarks/speed            # every row
    python benchmarks/speed W1 W4      # the rows whose names contain any of these
    python benchmarks/speed --report   # the recorded figures, and docs/speed.png

Each round runs every side once, in turn. The first also tries each of a peer's thread settings, and keeps the best.
"""

import argparse
import json
import sys
import time

import psutil
import report
from measure import HERE, limit, measure
from workloads import MODES, ROWS, Row, Side

RESULTS = HERE.parent / "results" / "speed.json"


def run_side(results: dict, side: Side, seconds: float, seed: int) -> None:
    for mode in [report.best_mode(results, side)] if seed else side.modes:
        try:
            figures = measure(side.toolkit, side.workload, mode, seconds, seed)
        except RuntimeError as error:  # the other runs are still worth having
            print(error, file=sys.stderr)
            results["failed"].append(f"{report.key(side, mode)} failed in round {seed + 1}.")
            continue
        figures = {name: round(value, 3) for name, value in figures.items()}
        results["runs"].setdefault(report.key(side, mode), []).append(figures)
        print(f"round {seed + 1}: {report.key(side, mode)}: {figures}", file=sys.stderr)


def run(rows: dict[str, Row], arguments: argparse.Namespace) -> dict:
    results: dict = {
        "seconds": arguments.seconds,
        "cores": len(psutil.Process().cpu_affinity()),
        "limits": {},
        "runs": {},
        "failed": [],
    }
    deadline = time.monotonic() + 60 * arguments.minutes
    sides = list(dict.fromkeys(side for row in rows.values() for side in row.ours + row.others))
    for side in dict.fromkeys(row.ours[0] for row in rows.values() if row.figure != "steps_per_second"):
        if "cold" not in MODES[side.modes[0]]:
            measure(side.toolkit, side.workload, side.modes[0], seconds=0)  # fills the compilation cache
    limited = {side.workload for row in rows.values() if row.has_limit for side in row.ours}
    for seed in range(arguments.rounds):
        for side in sides:
            if seed and time.monotonic() > deadline:
                return results
            if side.workload in limited - results["limits"].keys():
                results["limits"][side.workload] = {name: round(us, 2) for name, us in limit(side.workload).items()}
            run_side(results, side, arguments.seconds, seed)
            if arguments.record:
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[""], help="the rows whose names contain any of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="the least length of each timed window")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="cut later rounds short after this long")
    parser.add_argument("--record", action="store_true", help=f"replace results/{RESULTS.name}, run by run")
    parser.add_argument("--report", action="store_true", help="run nothing: print the record, and draw its chart")
    arguments = parser.parse_args()
    rows = {name: row for name, row in ROWS.items() if any(part in name for part in arguments.rows)}
    if not rows:
        parser.error(f"No row matches. The rows are: {'; '.join(ROWS)}")
    results = json.loads(RESULTS.read_text()) if arguments.report else run(rows, arguments)
    print(report.tables(results, rows))
    if arguments.report:
        report.draw(results, HERE.parents[1] / "docs" / "speed.png")
    sys.exit("\n".join([*results["failed"], *report.unequal_updates(results)]) or 0)


if __name__ == "__main__":
    main()
