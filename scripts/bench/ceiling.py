"""Prints each benchmark shape's time by phase and its share of the ceiling, as a Markdown table.

The shapes run in turn on one rank. Each cell is the median over the rounds.
"""

import argparse
import statistics
from collections.abc import Callable

from steps import SHAPES, Result, bench_step

PHASES = ("attention", "router", "experts", "head", "gradient_sync", "optimizer", "other")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=[*SHAPES, "long", "hybrid"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run")
    args = parser.parse_args()
    form = (1, ["--steps=4", *args.set])
    rounds = [[bench_step(shape, form) for shape in args.shapes] for _ in range(args.rounds)]

    def print_row(name: str, value: Callable[[Result], float], style: str) -> None:
        medians = (statistics.median(map(value, runs)) for runs in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(format(median, style) for median in medians)} |")

    def milliseconds(phase: str) -> Callable[[Result], float]:
        return lambda run: 1e3 * float(run["phase_seconds"][phase])

    print(f"| Phase | {' | '.join(f'`{shape}`' for shape in args.shapes)} |")
    print("| --- " * (1 + len(args.shapes)) + "|")
    for phase in PHASES:
        print_row(f"`{phase}`", milliseconds(phase), ",.0f")
    print_row("The ceiling, GFLOP/s", lambda run: run["ceiling_gflops"], ",.0f")
    print_row("Share of the ceiling", lambda run: run["share_of_ceiling"], ".0%")


if __name__ == "__main__":
    main()
