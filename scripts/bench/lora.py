"""Times LoRA on a published model beside transformers with PEFT, and prints a Markdown table.

Both sides train the same adapters on the text of this manual. Each one's first step is left out.
Neither saves a checkpoint. Memory is the peak resident size of the process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steps import conclave

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RANK, BATCH, LENGTH = 16, 4, 256


@dataclass(frozen=True)
class Side:
    name: str
    step_seconds: list[float]
    trained_parameters: int
    peak_bytes: int

    @property
    def speed(self) -> float:
        return BATCH * LENGTH / statistics.median(self.step_seconds[1:])


def run(command: list[str], settings: dict[str, str]) -> tuple[dict[str, Any], int]:
    """Returns the JSON that the command prints, and its peak memory."""
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"error: {' '.join(command)} failed")
    return json.loads(output), usage.ru_maxrss * 1024


def ceiling() -> float:
    return 1e9 * float(conclave(1, "bench", "matmul", "--device=cpu")["bf16"]["gflops"])


def time_conclave(args: argparse.Namespace, text: Path, setting: str) -> tuple[Side, float]:
    """Also returns the share of the ceiling, which is the mean of one measured before and after."""
    output = Path(tempfile.mkdtemp(dir=text.parent), "run")
    command = ["conclave", "train", str(ROOT / "configs" / "finetune.yaml"), "--json"]
    command += [f"train.init_from={args.model}", f"data.train={text}", f"output={output}"]
    command += [f"lora.rank={RANK}", f"model.context_length={LENGTH}", "train.precision=bf16"]
    command += [f"train.batch_size={BATCH}", f"train.micro_batch_size={BATCH}"]
    command += [f"train.steps={1 + args.steps}", "train.epochs=null", "parallel.device=cpu"]
    command += ["data.packing=false", "data.validation_fraction=0", "checkpoint.keep=0"]
    command += [setting]
    flops = conclave(1, "plan", *command[2:3], *command[4:], "--ranks=1")["flops_per_token"]
    before = ceiling()
    result, peak = run(command, {})
    lines = (output / "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["step_seconds"] for line in lines]
    side = Side(f"Conclave, {setting}", seconds, result["trained_parameters"], peak)
    return side, side.speed * flops / statistics.mean([before, ceiling()])


def time_peer(args: argparse.Namespace, text: Path, precision: str) -> Side:
    command = [sys.executable, str(HERE / "lora_peer.py"), args.model, str(text)]
    command += [f"--precision={precision}", f"--rank={RANK}", f"--batch={BATCH}"]
    command += [f"--length={LENGTH}", f"--steps={1 + args.peer_steps}"]
    extras = [f"{os.environ['PYTHON_EXTRAS']}/{name}" for name in ("peft", "accelerate")]
    result, peak = run(command, {"PYTHONPATH": os.pathsep.join(extras)})
    return Side(f"transformers with PEFT, {precision}", peak_bytes=peak, **result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=6, help="Conclave's timed steps")
    parser.add_argument("--peer-steps", type=int, default=2, help="the peer's timed steps")
    parser.add_argument("--peer-precision", nargs="*", choices=["bf16", "fp32"], default=["bf16"])
    args = parser.parse_args()
    if min(args.steps, args.peer_steps) < 1:
        parser.error("--steps and --peer-steps must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "manual.txt")
        text.write_text("".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
        ours, share = time_conclave(args, text, "train.recompute=false")
        lean, lean_share = time_conclave(args, text, "train.recompute=true")
        peers = [time_peer(args, text, precision) for precision in args.peer_precision]
    if any(peer.trained_parameters != ours.trained_parameters for peer in peers):
        sys.exit(f"error: the two sides train different adapters: {ours}, {peers}")
    print("| Trainer | Tokens/s | Peak GiB | Conclave's speed | Conclave's memory |")
    print("| --- | --- | --- | --- | --- |")
    for side in [ours, lean, *peers]:
        print(
            f"| {side.name} | {side.speed:.1f} | {side.peak_bytes / 2**30:.1f} |"
            f" {ours.speed / side.speed:.1f} | {ours.peak_bytes / side.peak_bytes:.2f} |"
        )
    print(f"\nConclave reaches {share:.0%} of the ceiling, and {lean_share:.0%} recomputing.")


if __name__ == "__main__":
    main()
