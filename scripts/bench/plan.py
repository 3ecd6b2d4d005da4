"""Compares the estimates of `conclave plan` with real runs, and prints a Markdown table.

The rates always come from one small shape, on as many ranks as the run has. They are measured just
before each run, so that a slowdown of the machine affects both.
"""

import json
import statistics
import tempfile
from pathlib import Path

from steps import CONFIGS, bench_step, conclave

CASES = [
    ("bench-coarse", 1, []),
    ("bench-fine", 2, ["parallel.expert=2"]),
    ("bench-fine", 2, ["parallel.expert=1"]),
    ("bench-vocab", 1, []),
    ("bench-coarse", 2, ["parallel.expert=2", "train.recompute=true", "model.num_layers=8"]),
    ("bench-fine", 1, ["model.context_length=1024", "train.batch_size=8"]),
    ("default", 2, ["parallel.expert=2", "train.batch_size=8", "model.vocab_size=50257"]),
]
STEPS, WARMUP = 8, 3


def compare(name: str, ranks: int, overrides: list[str], folder: Path) -> str:
    run = [CONFIGS / f"{name}.yaml", *overrides, "parallel.device=cpu", f"train.steps={STEPS}"]
    run += [f"data.train={CONFIGS.parent / 'core'}", "data.tokenizer=bytes", "train.log_every=1"]
    run += ["data.validation_fraction=0", f"output={folder}/run"]
    (folder / "step.json").write_text(json.dumps(bench_step("coarse", (ranks, []))))
    (folder / "link.json").write_text(json.dumps(conclave(2, "bench", "all-to-all")))
    rates = [f"--rates={folder}/step.json", f"--rates={folder}/link.json"]
    plan = conclave(1, "plan", *run, f"--ranks={ranks}", *rates)

    real_bytes = conclave(ranks, "train", *run)["peak_device_bytes"]
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()[WARMUP:]
    real_seconds = statistics.median(json.loads(line)["step_seconds"] for line in lines)
    planned_bytes, seconds = plan["peak_bytes_per_rank"], plan["estimated_step_seconds"]
    return (
        f"| `{' '.join([name, *overrides])}` | {ranks} "
        f"| {planned_bytes >> 20:,} | {real_bytes >> 20:,} | {planned_bytes / real_bytes - 1:+.0%} "
        f"| {seconds:.2f} | {real_seconds:.2f} | {seconds / real_seconds - 1:+.0%} |"
    )


def main() -> None:
    print("| Configuration | Ranks | MiB planned | Real | Error | Seconds planned | Real | Error |")
    print("| --- " * 8 + "|")
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(*case, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
