"""Kills a two-rank run with SIGKILL at random times, and compares it with an uninterrupted run.

The run saves after every step, so most kills happen during a save. Each kills one rank or both.
--seed makes the random choices repeatable.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """
model: {context_length: 16, emb_dim: 64, num_layers: 2, num_heads: 4}
moe: {num_experts: 5}
train: {batch_size: 4, micro_batch_size: 2, log_every: 1, precision: bf16}
data: {validation_fraction: 0}
checkpoint: {keep: 1}
parallel: {device: cpu}
"""


def run_until_killed(command: list[str], draw: random.Random) -> None:
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as job:
        assert job.stderr
        moment = draw.choice([b" model ", b" step ", b" step ", b" saved "])
        if not any(moment in line for line in job.stderr):
            sys.exit("error: the run ended, or failed to resume, before it could be killed")
        ranks = subprocess.check_output(["pgrep", "-P", str(job.pid)]).split()
        time.sleep(draw.uniform(0, 0.05))
        for rank in draw.sample(ranks, draw.randint(1, 2)):
            os.kill(int(rank), signal.SIGKILL)
        job.communicate(timeout=60)


def outcome(run: Path) -> tuple[dict[str, bytes], list[tuple[int, float]]]:
    files = max(run.glob("checkpoints/step-????????")).glob("*.safetensors")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {file.name: file.read_bytes() for file in files}, [(x["step"], x["loss"]) for x in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.yaml").write_text(CONFIG)
        (folder / "tokens.bin").write_bytes(
            bytes(b for _ in range(9999) for b in (draw.randrange(99), 0))
        )
        train = [
            "mpirun",
            "-n",
            "2",
            "conclave",
            "train",
            f"{folder}/run.yaml",
            "model.vocab_size=99",
        ]
        train += [f"data.train={folder}/tokens.bin", f"train.steps={100 + 20 * args.kills}"]
        killed, within_saves = [*train, f"output={folder}/killed"], 0
        for _ in range(args.kills):
            run_until_killed([*killed, "checkpoint.every=1"], draw)
            within_saves += any(folder.glob("killed/checkpoints/*.partial"))
        for command in (killed, [*train, f"output={folder}/unbroken"]):
            subprocess.run(command, capture_output=True, check=True, timeout=600)
        if outcome(folder / "killed") != outcome(folder / "unbroken"):
            sys.exit("error: the killed run differs from the unbroken one")
    print(f"{args.kills} kills, {within_saves} of them within a save: the runs are bit-identical")


if __name__ == "__main__":
    main()
