"""Runs `conclave bench step` on the benchmark shapes."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
SHAPES = ("coarse", "fine", "vocab")

Result = dict[str, Any]
Form = tuple[int, Sequence[str]]  # ranks and arguments


def conclave(ranks: int, *arguments: object) -> Result:
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, "conclave", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"error: {' '.join(command)} failed:\n{done.stderr[-4000:]}")
    result: Result = json.loads(done.stdout)
    return result


def bench_step(shape: str, form: Form) -> Result:
    config = CONFIGS / f"bench-{shape}.yaml"
    return conclave(form[0], "bench", "step", config, "parallel.device=cpu", *form[1])


def in_turns(shape: str, first: Form, second: Form, rounds: int) -> list[tuple[Result, Result]]:
    """Runs two variants alternately, so that a slowdown of the machine affects both."""
    return [(bench_step(shape, first), bench_step(shape, second)) for _ in range(rounds)]


def speed_ratio(shape: str, first: Form, second: Form, rounds: int) -> float:
    """Returns the median ratio of the first variant's speed to the second's."""
    turns = in_turns(shape, first, second, rounds)
    ratios: list[float] = [other["step_seconds"] / one["step_seconds"] for one, other in turns]
    return statistics.median(ratios)
