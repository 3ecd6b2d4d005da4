"""Runs the real program, alone or under mpirun, always with a time limit."""

import importlib
import json
import os
import random
import re
import signal
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from forks import BUILD, forked_conclave
from safetensors.torch import load_file

# Before transformers is imported, by any test.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_MODULES_CACHE"] = str(BUILD / "hf_modules" / os.getenv("PYTEST_XDIST_WORKER", ""))

# A shell's background job ignores SIGINT, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The reference models are tiny, and a second thread would only spin.
torch.set_num_threads(1)
# Tests run side by side, so the program's idle threads must not spin either.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data"
TWO_HOSTS = ROOT / "scripts" / "two-hosts"
FULL = os.environ.get("CONCLAVE_FULL") == "1"

CLASSIC = {
    "model": {"context_length": 16, "emb_dim": 32, "num_layers": 2, "num_heads": 4},
    "moe": {"num_experts": 5, "expert_dim": 24},
    "train": {"steps": 10, "batch_size": 6, "micro_batch_size": 2, "log_every": 1},
    "optimizer": {"lr": 0.01, "warmup_steps": 2},
    "parallel": {"device": "cpu", "timeout_seconds": 60},
}
QWEN3 = [
    "model.positions=rope",
    "model.qk_norm=true",
    "model.num_kv_heads=2",
    "moe.activation=swiglu",
]
DEEPSEEK = [
    "moe.num_experts=9",
    "moe.scoring=sigmoid",
    "moe.selection_bias=true",
    "moe.bias_rate=0.02",
    "moe.num_groups=3",
    "moe.top_groups=2",
    "moe.shared_experts=2",
]
GSHARD = ["moe.balance_counts=previous_step", "moe.capacity_factor=0.8"]


def command_line(*arguments, ranks=1, program=("conclave",)):
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    return [*launcher, *program, *map(str, arguments)]


def conclave(*arguments, ranks=1, status=0, afresh=False, **options):
    """Each rank is a fork of a loaded program, unless it is to start `afresh`.

    Forks share one layout of addresses, so the full run starts the ranks of a job afresh.
    """
    afresh = afresh or (FULL and ranks > 1) or not options.keys() <= {"cwd", "env", "input"}
    program = ["conclave"] if afresh else forked_conclave(options.get("env", os.environ))
    done = subprocess.run(
        command_line(*arguments, ranks=ranks, program=program),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=240,
        **({"input": ""} | options),
    )
    assert done.returncode == status, done.stderr
    return done


def result_of(*arguments, **options):
    return json.loads(conclave(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    """The one message with which bad input is refused."""
    done = conclave(*arguments, status=2, **options)
    (message,) = re.findall(r"error: (.*)", done.stderr)
    return message


def metrics(run, key=None):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line[key] for line in lines] if key else lines


def newest_checkpoint(run):
    return max(run.glob("checkpoints/step-????????"))


def read_checkpoint(folder):
    """Whole tensors, put together as docs/checkpoints.md says."""
    manifest = json.loads((folder / "manifest.json").read_text())
    slices = {}
    for file in manifest["files"]:
        for key, values in load_file(folder / file["name"]).items():
            name, start = re.fullmatch(r"(.+)\[(\d+):\d+\]", key).groups()
            slices.setdefault(name, {})[int(start)] = values
    return {
        name: torch.cat([parts[start] for start in sorted(parts)]).view(
            manifest["parameters"][re.sub(r"^(first|second)_moment\.", "", name)]
        )
        for name, parts in slices.items()
    }


def assert_same_state(first, second, tolerance=0.0):
    states = [read_checkpoint(newest_checkpoint(run)) for run in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def write_tokens(path, tokens):
    header = struct.pack("<256i", 20240801, 7, len(tokens), *[0] * 253)
    path.write_bytes(header + struct.pack(f"<{len(tokens)}I", *tokens))
    return path


def sample_text(sentences, seed=1):
    draw = random.Random(seed).choice
    who, does = ["the cat", "a dog", "my aunt", "Zoë"], ["sees", "likes", "follows"]
    return "".join(f"{draw(who)} {draw(does)} {draw(who)}.\n" for _ in range(sentences))


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not beside the checkout")
    return SHARED / name


class Project:
    """A folder with a text and a tiny configuration that trains on it."""

    def __init__(self, folder):
        self.folder = folder
        self.text = folder / "text.txt"
        self.text.write_text(sample_text(400))
        self.config = folder / "tiny.yaml"
        self.config.write_text(yaml.safe_dump(CLASSIC | {"data": {"train": str(self.text)}}))

    def arguments(self, name, *overrides):
        output = self.folder / name
        return ["train", self.config, f"output={output}", "train.precision=fp32", *overrides]

    def train(self, name, *overrides, **options):
        self.log = conclave(*self.arguments(name, *overrides), **options).stderr
        return self.folder / name

    def refusal(self, name, *overrides, **options):
        return refusal(*self.arguments(name, *overrides), **options)


def in_full(*values):
    """A case that only the full run takes."""
    return pytest.param(*values, marks=pytest.mark.full)


def pytest_collection_modifyitems(config, items):
    if not FULL:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CONCLAVE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def two_hosts():
    probe = subprocess.run([TWO_HOSTS, "true"], capture_output=True, text=True)
    if probe.returncode == 77:
        pytest.skip(probe.stderr.strip())
    return [TWO_HOSTS, "bash", "-c"]


@pytest.fixture
def gguf(monkeypatch):
    monkeypatch.syspath_prepend(Path(os.environ["PYTHON_EXTRAS"]) / "gguf")
    return importlib.import_module("gguf")


@pytest.fixture
def arrow(monkeypatch):
    if not (BUILD / "lib/conclave/parquet.so").exists():
        pytest.skip("this build has no Apache Arrow")
    monkeypatch.syspath_prepend(Path(os.environ["PYTHON_EXTRAS"]) / "pyarrow")
    importlib.import_module("pyarrow.parquet")
    return importlib.import_module("pyarrow")
