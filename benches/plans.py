"""Time fewmul's plans against each other: each kind of fusion, tuning, and one thread."""

import argparse
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from arguments import check_names, new_parser
from cases import NETWORKS, SHAPES, export_missing, model_path, sample_input
from engines import Loader, Runner, Shape, load_fewmul
from method import check_and_time
from report import (
    Result,
    Results,
    as_records,
    cell,
    heading,
    left_out_notes,
    ratio,
    table,
    take_standard_output,
    write_json,
)

import fewmul

MANY_THREADS = 64


def load_on_one_thread(model: Path, shape: Shape, threads: int) -> Runner:
    return load_fewmul(model, shape, 1, fusion="search")


PLANS: dict[str, Loader] = {
    "none": partial(load_fewmul, fusion="none"),
    "greedy": partial(load_fewmul, fusion="greedy"),
    "search": partial(load_fewmul, fusion="search"),
    "tuned": partial(load_fewmul, fusion="search", tune=True),
    "one thread": load_on_one_thread,
}
RATIOS = (("none", "search"), ("greedy", "search"), ("search", "tuned"), ("one thread", "search"))


@dataclass
class Tasks:
    """How much work the steps have for many threads. Times are the cost model's estimates."""

    fewest: int
    step_with_fewest: str
    time_weighted: float
    share_of_time_with_too_few: float


def count_tasks(model: Path) -> Tasks:
    steps = fewmul.InferenceSession(model, threads=MANY_THREADS).explain()["steps"]
    # A step that takes no time, such as a Concat in place, needs no threads.
    steps = [step for step in steps if step["estimated_seconds"] != 0]
    timed = [(step["tasks"], step["estimated_seconds"] or 0.0) for step in steps]
    total = sum(seconds for _, seconds in timed)
    narrowest = min(steps, key=lambda step: step["tasks"])
    return Tasks(
        narrowest["tasks"],
        "+".join(narrowest["operators"]),
        sum(tasks * seconds for tasks, seconds in timed) / total,
        sum(seconds for tasks, seconds in timed if tasks < MANY_THREADS) / total,
    )


def measure(case: str, args: argparse.Namespace) -> dict[str, Result]:
    print(f"measuring {case}", file=sys.stderr)
    inputs = [sample_input(case, index) for index in range(2)]
    return check_and_time(model_path(case), inputs, PLANS, args.threads, args.rounds, args.calls)


def as_markdown(results: Results, tasks: dict[str, Tasks], threads: int) -> str:
    times = [
        [
            case,
            *(cell(row[plan].median_ms, ".2f") for plan in PLANS),
            *(cell(ratio(row[a].median_ms, row[b].median_ms), ".2f") for a, b in RATIOS),
        ]
        for case, row in results.items()
    ]
    counts = [
        [
            case,
            f"{count.fewest} ({count.step_with_fewest})",
            f"{count.time_weighted:.0f}",
            f"{count.share_of_time_with_too_few:.1%}",
        ]
        for case, count in tasks.items()
    ]
    parts = [
        heading(["fewmul"], threads),
        "Median milliseconds:",
        table(["case", *PLANS, *(f"{a} / {b}" for a, b in RATIOS)], times),
        f"A step's tasks when planned for {MANY_THREADS} threads, with the estimated times:",
        table(["case", "fewest", "mean by time", f"time in steps of under {MANY_THREADS}"], counts),
        left_out_notes(results),
    ]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=NETWORKS, help=f"default: {' '.join(NETWORKS)}")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, SHAPES)
    export_missing(args.cases)
    with take_standard_output() as output:
        results = {case: measure(case, args) for case in args.cases}
        # After all timing, so that these threads never run beside a timed plan.
        tasks = {case: count_tasks(model_path(case)) for case in args.cases}
        print(as_markdown(results, tasks, args.threads), file=output)
    cases = {
        case: {"plans": as_records(row), "tasks": asdict(tasks[case])}
        for case, row in results.items()
    }
    write_json(args.json, ["fewmul"], args.threads, cases=cases)
    if failed := [case for case, row in results.items() if any(r.left_out for r in row.values())]:
        sys.exit(f"a plan failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
