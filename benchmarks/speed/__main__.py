"""Runs rltoolkit beside its peers, in alternating runs, and prints a table. Run nothing else meanwhile.

    python benchmarks/speed W1

Each peer runs with one thread and with its default, and is credited with the better.
"""

import argparse
import json
import statistics
import sys

from measure import HERE, Measurement, Side, measure
from workloads import ROWS, Row

RESULTS = HERE.parent / "results" / "speed.json"


def sides(row: Row, bursts: bool) -> list[Side]:
    peers = [Side(row.peer, json.dumps(row.peer_workload), 0, one_thread, bursts) for one_thread in (False, True)]
    return [Side("ours", json.dumps(row.workload), row.num_actors), *peers]


def summarise(runs: list[Measurement]) -> dict:
    speeds = [run.steps_per_second for run in runs]
    medians = Measurement(*map(statistics.median, zip(*runs, strict=True)))
    return {name: round(value, 4) for name, value in medians._asdict().items()} | {"runs": [round(s) for s in speeds]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[""], help="the rows whose names contain any of these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="the length of each timed window")
    parser.add_argument("--bursts", action="store_true", help="peers make their updates in bursts as long as ours")
    parser.add_argument("--record", action="store_true", help=f"store the figures in results/{RESULTS.name}")
    arguments = parser.parse_args()
    rows = {name: row for name, row in ROWS.items() if any(part in name for part in arguments.rows)}
    if not rows:
        parser.error(f"No row matches. The rows are: {'; '.join(ROWS)}")

    runs: dict[Side, list[Measurement]] = {side: [] for row in rows.values() for side in sides(row, arguments.bursts)}
    for _ in range(arguments.repeats):
        for side, results in runs.items():
            results.append(measure(side, arguments.seconds))
            print(side._replace(workload=json.loads(side.workload)["num_envs"]), results[-1], file=sys.stderr)

    print("| workload | steps/s (range) | peer's steps/s (range) | ratio | target | GB | peer's GB |")
    print("| --- " * 7 + "|")
    figures, fair = {}, True
    for name, row in rows.items():
        ours, *peers = [summarise(runs[side]) for side in sides(row, arguments.bursts)]
        peer = max(peers, key=lambda side: side["steps_per_second"])
        ratio = ours["steps_per_second"] / peer["steps_per_second"]
        speeds = [f"{s['steps_per_second']:,.0f} ({min(s['runs']):,}–{max(s['runs']):,})" for s in (ours, peer)]
        target = f"{row.target}, {'met' if ratio >= row.target else 'missed'}"
        memory = f"{ours['memory_gb']:.2f} | {peer['memory_gb']:.2f}"
        print(f"| {name} | {speeds[0]} | {row.peer.upper()} {speeds[1]} | {ratio:.2f} | {target} | {memory} |")
        figures[name + ", peer in bursts" * arguments.bursts] = {"ours": ours, row.peer: peer, "ratio": round(ratio, 2)}
        if not 0.95 < ours["updates_per_step"] / peer["updates_per_step"] < 1.1:
            fair = False
            print(f"{name}: the updates per env step differ: {ours} against {peer}", file=sys.stderr)
    if arguments.record:
        stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(stored | figures, indent=1, ensure_ascii=False) + "\n")
    sys.exit(not fair)


if __name__ == "__main__":
    main()
