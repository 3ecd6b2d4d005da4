"""Measures copies of busy experts, shared sequences and a shared head."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from steps import CONFIGS, Form, Result, conclave, speed_ratio

NO_COPIES = "parallel.spare_experts=0"
REPLICAS = "parallel.expert=1"
LONG = ["model.context_length=8192", "model.num_layers=6", "train.batch_size=1", REPLICAS]


def train(shape: str, form: Form, text: Path) -> tuple[Result, list[Result]]:
    with tempfile.TemporaryDirectory() as folder:
        run = [CONFIGS / f"bench-{shape}.yaml", "parallel.device=cpu", "checkpoint.keep=0"]
        run += [f"data.train={text}", f"output={folder}/run", *form[1]]
        result = conclave(form[0], "train", *run)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return result, [json.loads(line) for line in lines]


def report_copies(args: argparse.Namespace) -> None:
    """The run of configs/sweeps/ranks.yaml, whose routing is skewed in its first steps."""
    common = ["model.vocab_size=257", "train.micro_batch_size=4", "train.steps=16"]
    forms: dict[str, Form] = {
        "one rank": (1, common),
        "two with copies": (2, common),
        "two without": (2, [*common, NO_COPIES]),
        "two with all the experts each": (2, [*common, REPLICAS]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in forms}
    imbalances = {}
    for _ in range(args.rounds):
        for name, form in forms.items():
            lines = train("coarse", form, args.text)[1][2:]
            seconds[name].append(statistics.median(line["step_seconds"] for line in lines))
            imbalances[name] = max(line["rank_imbalance"] for line in lines)
    alone = seconds["one rank"]
    for name, times in list(seconds.items())[1:]:
        ratio = statistics.median(one / two for one, two in zip(alone, times, strict=True))
        print(
            f"{name}: {ratio:.2f}x one rank, or {min(alone) / min(times):.2f}x between the fastest "
            f"rounds; rank_imbalance up to {imbalances[name]:.2f}"
        )


def report_even(args: argparse.Namespace) -> None:
    """Random tokens, and a router that does not learn."""
    common = ["--steps=10", "optimizer.lr=0", "moe.use_noisy_top_k=true"]
    ratio = speed_ratio("coarse", (2, common), (2, [*common, NO_COPIES]), args.rounds)
    print(f"with even routing, the default has {ratio:.1%} of the speed without spare slots")


def report_context(args: argparse.Namespace) -> None:
    common = [REPLICAS, "--steps=3"]
    ratio = speed_ratio("long", (2, [*common, "parallel.context=2"]), (2, common), args.rounds)
    print(f"two ranks to a sequence have {ratio:.0%} of the speed of data parallelism")


def report_memory(args: argparse.Namespace) -> None:
    """Activations are the peak beyond that of the same layout on a very short context."""

    def peaks(ranks: int, more: Sequence[str] = ()) -> tuple[int, int]:
        keys = [*LONG, f"parallel.context={ranks}", "train.steps=2", *more]
        planned = conclave(1, "plan", CONFIGS / "bench-long.yaml", *keys, f"--ranks={ranks}")
        real = train("long", (ranks, keys), args.text)[0]["peak_device_bytes"]
        return real, planned["peak_bytes_per_rank"]

    activations = {}
    for ranks in (1, 2, 4):
        real, planned = peaks(ranks)
        activations[ranks] = real - peaks(ranks, ["model.context_length=16"])[0]
        print(
            f"{ranks} to a sequence: {activations[ranks] / activations[1]:.2f} of one rank's "
            f"activations; {real >> 20} MiB, and the plan is off by {planned / real - 1:+.0%}"
        )


def report_head(args: argparse.Namespace) -> None:
    common = [REPLICAS, "train.batch_size=32", "train.micro_batch_size=4", "--steps=2"]
    ratio = speed_ratio("vocab", (2, [*common, "parallel.pipeline=2"]), (2, common), args.rounds)
    print(f"two stages that share the head have {ratio:.0%} of the speed of data parallelism")


def main() -> None:
    reports = {
        "copies": report_copies,
        "even": report_even,
        "context": report_context,
        "memory": report_memory,
        "head": report_head,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--text", type=Path, default=CONFIGS.parent / "docs", help="to train on")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in args.only:
        reports[name](args)


if __name__ == "__main__":
    main()
