"""Times Conclave and a PyTorch baseline on the same cores or GPU, and prints a Markdown table.

Every variant of each side runs once. The two sides' fastest variants then run alternately, so that
a slowdown of the machine affects both. The table uses the median step time of those runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import yaml

HERE = Path(__file__).resolve().parent
WARMUP = 3
# Without these settings, PyTorch spends much of its time in page faults and generating kernels.
PEER_SETTINGS = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=16000000000",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16384",
}


@dataclass(frozen=True)
class Timing:
    step_seconds: list[float]
    parameters: int
    peak_device_bytes: int | None = None
    state_bytes: int = 0  # per rank: weights, gradients and optimizer state


Forms = dict[str, Callable[[], Timing]]


def output_of(command: list[str], settings: dict[str, str]) -> str:
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"error: {' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def time_conclave(config: Path, steps: int, ranks: int, overrides: list[str]) -> Timing:
    """Times Conclave on uniformly random tokens, which the PyTorch baseline also uses."""
    vocabulary = yaml.safe_load(config.read_text())["model"]["vocab_size"]
    tokens = np.random.default_rng(1).integers(vocabulary, size=1 << 21, dtype="<u4")
    header = np.zeros(256, "<u4")
    header[:3] = 20240801, 7, len(tokens)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokens.bin").write_bytes(header.tobytes() + tokens.tobytes())
        command = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        command += ["conclave", "train", str(config), "--json", f"train.steps={WARMUP + steps}"]
        command += [f"data.train={folder}/tokens.bin", f"output={folder}/run", *overrides]
        result = json.loads(output_of(command, {}))
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["step_seconds"] for line in lines[WARMUP:]]
    return Timing(seconds, result["parameters"], result["peak_device_bytes"], result["state_bytes"])


def time_peer(
    config: Path, steps: int, ranks: int, options: list[str], script: str = "peer.py"
) -> Timing:
    command, settings = [sys.executable], dict(PEER_SETTINGS)
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(ranks)]
        threads = max(1, len(os.sched_getaffinity(0)) // ranks)
        settings |= {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    if script == "deepspeed_peer.py":
        settings |= {"PYTHONPATH": f"{os.environ['PYTHON_EXTRAS']}/deepspeed"}
    command += [str(HERE / script), str(config), f"--warmup={WARMUP}", f"--steps={steps}"]
    return Timing(**json.loads(output_of(command + options, settings).splitlines()[-1]))


def peer_precisions() -> list[str]:
    """Returns the precisions to time. bf16 is skipped on CPUs where its steps take minutes."""

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: square @ square.T, number=1, repeat=5))

    return ["fp32"] if seconds(torch.bfloat16) > 2 * seconds(torch.float32) else ["fp32", "bf16"]


def list_forms(config: Path, args: argparse.Namespace) -> tuple[Forms, Forms]:
    steps, device, ranks = args.steps, args.device, args.ranks
    ours, peer = partial(time_conclave, config, steps), partial(time_peer, config, steps)
    on_device = [f"parallel.device={device}"]
    if device == "cuda":
        compiled = ["--device=cuda", "--precision=bf16", "--compile"]
        return (
            {
                "eager": partial(ours, 1, on_device),
                "graph": partial(ours, 1, [*on_device, "train.cuda_graph=true"]),
            },
            {
                "bf16 compiled": partial(peer, 1, compiled),
                "bf16 compiled, fp32 state": partial(peer, 1, [*compiled, "--fp32-state"]),
            },
        )
    peers: Forms = {}
    for precision in peer_precisions():
        options = [f"--precision={precision}"]
        peers[f"{precision} eager"] = partial(peer, 1, options)
        peers[f"{precision} compiled"] = partial(peer, 1, [*options, "--compile"])
        if ranks > 1:
            peers[f"{precision} DDP"] = partial(peer, ranks, options)
    return {f"ranks: {n}": partial(ours, n, on_device) for n in sorted({1, ranks})}, peers


def deepspeed_forms(config: Path, args: argparse.Namespace) -> Forms:
    run = partial(time_peer, config, args.steps, args.ranks, script="deepspeed_peer.py")
    precision = peer_precisions()[-1]
    return {
        f"{precision} {products}": partial(
            run, [f"--precision={precision}", f"--products={products}"]
        )
        for products in ("grouped", "looped")
    }


def describe_memory(timing: Timing) -> str:
    if not timing.peak_device_bytes:
        return ""
    peak, state = timing.peak_device_bytes / 2**30, timing.state_bytes / 2**30
    return (
        f", {peak:.1f} GiB: {state:.1f} of state and {peak - state:.1f} of activations and buffers"
    )


def fastest(forms: Forms, side: str) -> str:
    if len(forms) == 1:
        return next(iter(forms))
    seconds = {}
    for name, run in forms.items():
        timing = run()
        seconds[name] = statistics.median(timing.step_seconds)
        memory = describe_memory(timing)
        print(f"{side}, {name}: {seconds[name]:.3f} s per step{memory}", file=sys.stderr)
    return min(seconds, key=lambda name: seconds[name])


def compare(shape: str, config: Path, args: argparse.Namespace) -> str:
    sides = dict(zip(("Conclave", "peer"), list_forms(config, args), strict=True))
    if args.deepspeed:
        sides["DeepSpeed"] = deepspeed_forms(config, args)
    names = {side: fastest(forms, f"{shape}, {side}") for side, forms in sides.items()}
    rounds = [[sides[side][name]() for side, name in names.items()] for _ in range(args.rounds)]
    if len({timing.parameters for timing in rounds[0]}) > 1:
        sys.exit(f"error: {config} is not the same model on all sides: {rounds[0]}")
    settings = yaml.safe_load(config.read_text())
    tokens = settings["train"]["batch_size"] * settings["model"]["context_length"]
    cells, speeds = [shape], []
    for name, turns in zip(names.values(), zip(*rounds, strict=True), strict=True):
        speeds.append(tokens / statistics.median(s for turn in turns for s in turn.step_seconds))
        cells.append(f"{speeds[-1]:,.0f} ({name}{describe_memory(turns[0])})")
        if len(speeds) > 1:
            cells.append(f"{speeds[0] / speeds[-1]:.2f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    shapes = {
        path.stem.removeprefix("bench-"): path
        for path in sorted(HERE.parents[1].glob("configs/bench-*.yaml"))
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=", ".join(shapes))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="tried beside one rank, on the CPU")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each side")
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a turn")
    parser.add_argument("--deepspeed", action="store_true", help="an expert-parallel peer too")
    args = parser.parse_args()
    if args.deepspeed and (args.device != "cpu" or args.ranks < 2):
        parser.error("--deepspeed needs --device cpu and at least 2 ranks")
    if unknown := set(args.shapes) - set(shapes):
        parser.error(f"unknown shape {', '.join(unknown)}; expected {', '.join(shapes)}")
    if min(args.ranks, args.rounds, args.steps) < 1:
        parser.error("--ranks, --rounds and --steps must be at least 1")
    rows = [compare(s, shapes[s], args) for s in args.shapes or ["coarse", "fine", "vocab"]]
    columns = ["Shape", "Conclave, tokens/s", "Peer, tokens/s", "Ratio"]
    columns += ["DeepSpeed, tokens/s", "Ratio"] if args.deepspeed else []
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
