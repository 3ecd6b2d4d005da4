"""Runs the commands of a tutorial in order, and compares their output with the page's.

Each `sh` block is a step. The `text` block after it, if there is one, is what it prints.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, metrics
from faults import with_llama_flush
from published import fetch_real

LOSS = re.compile(r"(?<=loss )\d+\.\d{4}")
# Parts of a log line that depend on the machine. They need only have the same form.
VARYING = [
    r"^\d\d:\d\d:\d\d",
    r"[\d,]+ tokens/s",
    r"imbalance \d\.\d\d",
    r"\d+% of peak  [\d.]+ [MG]iB",
    r"(\d+[hms] ?)+left",
    r"\d+\.\d{3} s",
    r"cpu, \d+ threads?",
    r"tuned \w+ kernels",
]


def read_steps(page):
    steps = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", page, re.M | re.S)
    assert page.count("```") == sum(4 if shown else 2 for _, shown in steps), "a block is unchecked"
    return steps


def make_checkout(folder):
    """The real scripts beside the programs under test, so that they build and install nothing."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for link, target in [
        ("build/cpu/bin/conclave", shutil.which("conclave")),
        ("build/environments/llama", Path(os.environ["LLAMA_BIN"]).parent),
    ]:
        (folder / link).parent.mkdir(parents=True)
        (folder / link).symlink_to(Path(target).resolve())


def run(commands, folder, seconds=240):
    """The log and then the result, which is their order in a terminal."""
    done = subprocess.run(
        ["timeout", str(seconds), "bash", "-e", "-c", commands],
        cwd=folder,
        env=with_llama_flush() | {"CONCLAVE_BUILD": "cpu"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, commands + done.stderr
    return done.stderr + done.stdout


def form_of(output):
    for pattern in [LOSS.pattern, *VARYING]:
        output = re.sub(pattern, "…", output, flags=re.M)
    # Whether experts move depends on the routing, which drifts with the processor's rounding.
    return [line for line in output.rstrip("\n").splitlines() if "moved experts" not in line]


def losses_in(output):
    return [float(loss) for loss in LOSS.findall(output)]


def test_the_tutorial_prints_what_it_shows(tmp_path):
    make_checkout(tmp_path)
    losses, continuations = [], []
    for commands, shown in read_steps((ROOT / "docs" / "tutorial.md").read_text()):
        if "llama" in commands.split("\n")[0] and not os.path.isdir(os.environ["LLAMA_BIN"]):
            pytest.skip("installing llama.cpp takes a conda tool; the steps before it passed")
        printed = run(commands, tmp_path)
        assert form_of(printed) == form_of(shown), commands
        # Other processors round differently, and the runs then drift apart.
        assert losses_in(printed) == pytest.approx(losses_in(shown), rel=0.1, abs=0.05), commands
        losses += losses_in(printed)
        if "conclave generate" in commands or "llama-completion" in commands:
            continuations.append(printed.rstrip("\n"))

    assert losses[-1] < losses[0] / 10
    ours, llama_cpp = continuations
    assert ours == llama_cpp
    facts = re.findall(r"(\d) times (\d) is (\d+)\.", ours)
    assert facts
    assert all(int(a) * int(b) == int(product) for a, b, product in facts)


@pytest.mark.full
def test_grpo_teaches_a_real_model_to_add(tmp_path):
    fetch_real("HuggingFaceTB/SmolLM2-135M-Instruct")
    page = (ROOT / "docs" / "post-training.md").read_text()
    steps = read_steps(page.partition("## Tutorial")[2])
    printed = run("".join(commands for commands, _ in steps), tmp_path, 1800)
    after, before = map(float, re.findall(r"score (\S+) ± \S+, over 217 rows", printed))
    assert before < 0.2 and after > 0.7
    assert re.sub(r"\d\.\d{4}", "…", steps[-1][1]) in re.sub(r"\d\.\d{4}", "…", printed)
    assert metrics(tmp_path / "runs" / "grpo")[-1]["val_score"] == pytest.approx(after, abs=0.03)
