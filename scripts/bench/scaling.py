"""Measures scaling to two ranks and to ten times the experts, and memory against PyTorch."""

import argparse
import os
import statistics
import sys
from pathlib import Path

from steps import CONFIGS, SHAPES, Result, bench_step, in_turns


def report_ranks(shape: str, rounds: int) -> str:
    forms = [(2, ["parallel.expert=2"]), (1, []), (2, ["parallel.expert=1"])]
    turns = [[bench_step(shape, form)["step_seconds"] for form in forms] for _ in range(rounds)]
    medians = [statistics.median(turn[1] / turn[i] for turn in turns) for i in (0, 2)]
    # If something slows one core, threads rebalance their work but ranks wait for that core. So the
    # fastest runs are compared too.
    sharded, single, replicated = map(min, zip(*turns, strict=True))
    return (
        f"2 ranks have {medians[0]:.0%} of one rank's speed, or {medians[1]:.0%} with replicas; "
        f"between the fastest turns, {single / sharded:.0%} and {single / replicated:.0%}"
    )


def report_experts(shape: str, rounds: int) -> str:
    def seconds(result: Result) -> float:
        phases: dict[str, float] = result["phase_seconds"]
        return sum(phases.values()) - phases["optimizer"] - phases["gradient_sync"]

    experts = 640 if shape == "fine" else 80
    turns = in_turns(
        shape, (1, ["--steps=5"]), (1, ["--steps=5", f"moe.num_experts={experts}"]), rounds
    )
    growth = statistics.median(seconds(many) / seconds(few) for few, many in turns)
    return f"{experts} experts take {growth:.2f}x the time outside the optimizer and gradient sync"


def report_memory(shape: str, _rounds: int) -> str:
    """Compares peak memory with the PyTorch baseline, in eager bf16 with the default allocator."""
    peer = [sys.executable, str(Path(__file__).with_name("peer.py")), "--precision=bf16"]
    peer += [str(CONFIGS / f"bench-{shape}.yaml"), "--warmup=0", "--steps=3"]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(peer[0], peer, os.environ, file_actions=quiet), 0)
    if status != 0:
        sys.exit("error: the peer failed")
    ours, theirs = bench_step(shape, (1, []))["peak_bytes"] >> 20, usage.ru_maxrss >> 10
    return f"peak memory is {ours:,} MiB, and the peer's {theirs:,} MiB: {ours / theirs:.0%}"


def report_growth(shape: str, _rounds: int) -> str:
    """Reports peak memory over a long run. On two ranks, buffer sizes vary with the routing."""

    def peaks(ranks: int) -> str:
        runs = (bench_step(shape, (ranks, [f"--steps={steps}"])) for steps in (20, 1000))
        return " and ".join(f"{run['peak_bytes'] >> 20:,}" for run in runs)

    return f"in 20 and 1,000 steps, 1 rank peaks at {peaks(1)} MiB, and 2 at {peaks(2)} MiB"


def main() -> None:
    reports = {
        "ranks": report_ranks,
        "experts": report_experts,
        "memory": report_memory,
        "growth": report_growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each form")
    args = parser.parse_args()
    for name in args.only:
        for shape in args.shapes:
            print(f"{shape}: {reports[name](shape, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
