"""Times DPO and GRPO with LoRA on a published model beside TRL, and prints a Markdown table.

Both sides get the same rows and train the same adapters in bf16. A step has the reference's pass,
and under GRPO the sampling and scoring. The reward is a checksum of the completion, so that no
group is left out as having nothing to teach. Each side's first step is left out.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from lora import HERE, ROOT, run

RANK, PAIRS, PROMPTS, SAMPLES, NEW_TOKENS = 16, 4, 4, 8, 64
REWARD = """import json, sys
for line in sys.stdin:
    print(sum(json.loads(line)["completion_ids"]) % 97 / 97)
"""


def write_rows(file: Path, objective: str) -> None:
    """Passages of this manual, of equal lengths in words."""
    words = (ROOT / "docs" / "architecture.md").read_text().split() * 4
    rows = []
    for first in range(0, 32 * 140, 140):
        asked, chosen, rejected = (
            " ".join(words[first + at :][:size]) for at, size in [(0, 20), (20, 60), (80, 60)]
        )
        row = {"prompt": [{"role": "user", "content": f"Explain at length: {asked}"}]}
        if objective == "dpo":
            row["chosen"] = [{"role": "assistant", "content": chosen}]
            row["rejected"] = [{"role": "assistant", "content": rejected}]
        rows.append(json.dumps(row) + "\n")
    file.write_text("".join(rows))


def time_conclave(args: argparse.Namespace, objective: str, rows: Path) -> tuple[list[float], int]:
    output, reward = rows.with_suffix(""), rows.with_name("reward.py")
    reward.write_text(REWARD)
    command = ["conclave", "train", objective, "--json", f"train.init_from={args.model}"]
    command += [f"data.train={rows}", f"output={output}", f"lora.rank={RANK}", "data.shuffle=false"]
    command += [f"train.batch_size={PAIRS if objective == 'dpo' else PROMPTS}", "checkpoint.keep=0"]
    command += [f"train.steps={1 + args.steps}", "train.precision=bf16", "parallel.device=cpu"]
    command += [f"grpo.samples={SAMPLES}", f"grpo.max_tokens={NEW_TOKENS}"]
    command += [f"grpo.reward=command:{sys.executable} {reward}", "data.validation_fraction=0"]
    command += ["lora.targets=[attention]"] * args.attention_only
    _, peak = run([*command, *args.set], {})
    lines = (output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_seconds"] for line in lines], peak


def time_peer(
    args: argparse.Namespace, objective: str, rows: Path, batch: int
) -> tuple[list[float], int]:
    command = [sys.executable, str(HERE / "trl_peer.py"), args.model, objective, str(rows)]
    command += [f"--rank={RANK}", f"--batch={batch}", f"--samples={SAMPLES}"]
    command += [f"--new-tokens={NEW_TOKENS}", f"--steps={1 + args.peer_steps}"]
    command += ["--attention-only"] * args.attention_only
    names = ("accelerate", "peft", "pyarrow", "datasets", "trl")
    extras = ":".join(f"{os.environ['PYTHON_EXTRAS']}/{name}" for name in names)
    result, peak = run(command, {"PYTHONPATH": extras})
    return result["step_seconds"], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--only", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peer-steps", type=int, default=1, help="0 leaves TRL out")
    parser.add_argument("--attention-only", action="store_true", help="no adapters on the experts")
    parser.add_argument("--set", nargs="+", default=[], help="key=value, for Conclave")
    args = parser.parse_args()
    print("| Objective | Program | Seconds a step | Peak memory, GiB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for objective in args.only:
            rows = Path(folder, f"{objective}.jsonl")
            write_rows(rows, objective)
            sides = {"Conclave": time_conclave(args, objective, rows)}
            if args.peer_steps > 0:
                batch = PAIRS if objective == "dpo" else PROMPTS * SAMPLES
                sides["TRL"] = time_peer(args, objective, rows, batch)
            for name, (seconds, peak) in sides.items():
                median = statistics.median(seconds[1:])
                print(f"| {objective} | {name} | {median:.2f} | {peak / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
