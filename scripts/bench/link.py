"""Measures token traffic between two hosts, and how much of its time overlap hides.

It runs under scripts/two-hosts. Bytes are the network interface's counts, including all headers.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
TIMED_STEPS = 3
ALL_STEPS = 3 + 2 * TIMED_STEPS  # bench step also warms up, and times the phases


def bytes_on_link() -> int:
    """Returns the bytes that the link has carried, summed over both directions."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    (counts,) = (line.split(":")[1].split() for line in lines if "wire:" in line)
    return int(counts[0]) + int(counts[8])


def measure(config: Path, ranks_per_host: int, *overrides: str) -> tuple[float, float]:
    """Returns seconds and bytes per step, with one expert-parallel group over both hosts."""
    command = ["mpirun", "--host", f"host-a:{ranks_per_host},host-b:{ranks_per_host}"]
    command += ["-x", "OMP_NUM_THREADS=1", "conclave", "bench", "step", str(config), "--json"]
    command += [f"--steps={TIMED_STEPS}", f"parallel.expert={2 * ranks_per_host}", *overrides]
    before = bytes_on_link()
    result = json.loads(subprocess.check_output([*command, "parallel.device=cpu"]))
    return result["step_seconds"], (bytes_on_link() - before) / ALL_STEPS


def report_bytes(config: Path, ranks_per_host: int, precision: str) -> None:
    """Prints the dispatch and combine bytes per token and layer.

    Gradient and weight traffic does not depend on the batch size, so the difference between two
    batch sizes is the token traffic.
    """
    settings = yaml.safe_load(config.read_text())
    model, sequences = settings["model"], 2 * ranks_per_host
    common = ["train.micro_batch_size=1", f"train.precision={precision}"]
    small, large = (
        measure(config, ranks_per_host, *common, f"train.batch_size={n * sequences}")[1]
        for n in (1, 2)
    )
    per_token = (large - small) / (sequences * model["context_length"] * model["num_layers"])
    # The baseline sends one copy per expert. Half of a token's experts are on the other host, and
    # each copy crosses the link four times: dispatch and combine, forward and backward.
    row = model["emb_dim"] * (2 if precision == "bf16" else 4)
    per_expert = settings["moe"]["top_k"] / 2 * 4 * row
    print(
        f"2 hosts x {ranks_per_host}, {precision}: {per_token:,.0f} bytes per token and layer; "
        f"a copy per expert is {per_expert:,.0f}, or {per_expert / per_token:.2f}x",
        flush=True,
    )


def set_rate(megabits: int) -> None:
    subprocess.run([ROOT / "scripts" / "two-hosts", "--set-rate", f"{megabits}mbit"], check=True)


def report_overlap(config: Path, overrides: list[str]) -> float:
    """Returns the fraction of communication time that overlap hides on a throttled link.

    The rate is chosen so that a step's traffic takes as long as a whole step on the fast link.
    """
    set_rate(100_000)
    compute, traffic = measure(config, 1, "parallel.overlap=false", *overrides)
    rate = round(traffic / 2 * 8 / compute / 1e6)
    set_rate(rate)
    overlapping = measure(config, 1, *overrides)[0]
    waiting = measure(config, 1, "parallel.overlap=false", *overrides)[0]
    hidden = (waiting - overlapping) / (waiting - compute)
    print(
        f"seconds per step: {compute:.2f} on the open link; at {rate} Mbit/s, {waiting:.2f} "
        f"without overlap and {overlapping:.2f} with it, which hides {hidden:.0%}",
        flush=True,
    )
    return hidden


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for the measurement of overlap")
    parser.add_argument("--config", type=Path, default=ROOT / "configs" / "bench-fine.yaml")
    parser.add_argument("--only", choices=["bytes", "overlap"])
    parser.add_argument("--rounds", type=int, default=7, help="measurements of overlap")
    args = parser.parse_args()
    if args.only != "overlap":
        for ranks_per_host, precision in [(1, "fp32"), (2, "fp32"), (2, "bf16")]:
            report_bytes(args.config, ranks_per_host, precision)
    if args.only != "bytes":
        overrides = ["train.batch_size=64", "train.micro_batch_size=4", *args.overrides]
        shares = [report_overlap(args.config, overrides) for _ in range(args.rounds)]
        print(f"the median is {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
