"""The same bits on any layout, the digest that shows it, and `verify`."""

import json
import os
import random

import pytest
from conftest import (
    DEEPSEEK,
    GSHARD,
    QWEN3,
    assert_same_state,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    read_checkpoint,
    refusal,
    result_of,
)


def random_options(draw):
    experts = draw.randint(2, 12)
    options = {
        "train.precision": draw.choice(["fp32", "bf16"]),
        "train.batch_size": draw.randint(3, 30),
        "train.micro_batch_size": draw.randint(1, 7),
        "model.context_length": draw.choice([7, 33, 130]),
        "model.emb_dim": draw.choice([24, 40, 136]),
        "model.tie_embeddings": draw.choice(["true", "false"]),
        "model.qkv_bias": draw.choice(["true", "false"]),
        "moe.num_experts": experts,
        "moe.top_k": draw.randint(2, min(experts, 5)),
        "moe.expert_dim": draw.randint(5, 90),
        "moe.balance_loss": draw.choice(["switch", "importance_load", "none"]),
        "moe.z_loss_weight": 0.001,
        "parallel.reproducible": "true",
    }
    return [f"{key}={value}" for key, value in options.items()] + draw.choice([[], QWEN3])


@pytest.mark.parametrize(
    ("seed", "routing"),
    [
        (0, []),
        in_full(1, []),
        in_full(2, []),
        in_full(3, GSHARD),
        (4, [*DEEPSEEK, *GSHARD, "moe.balance_loss=switch"]),
    ],
)
def test_any_layouts_and_resumes_give_the_bits_of_one_rank(project, seed, routing):
    draw = random.Random(seed)
    options = [*random_options(draw), *routing, "train.steps=15"]
    alone = project.train("alone", *options, env=os.environ | {"OMP_NUM_THREADS": "2"})
    for stop, ranks in zip((4, 9, 15), draw.sample([1, 2, 3, 4, 6], 3), strict=True):
        layout = [
            f"parallel.expert={draw.choice([n for n in range(1, 7) if ranks % n == 0])}",
            f"parallel.rebalance_every={draw.choice([0, 1, 2])}",
            f"parallel.overlap={draw.choice(['true', 'false'])}",
            f"train.recompute={draw.choice(['true', 'false'])}",
            f"--stop-at-step={stop}",
        ]
        threads = {"OMP_NUM_THREADS": "3" if ranks == 1 else "1"}
        run = project.train("run", *options, *layout, ranks=ranks, env=os.environ | threads)
    assert_same_state(run, alone)
    assert result_of("inspect", run)["digest"] == result_of("inspect", alone)["digest"]
    for key in ("loss", "balance_loss", "z_loss", "grad_norm", "expert_tokens", "router_entropy"):
        assert metrics(run, key) == metrics(alone, key)
    assert metrics(run)[-1]["val_loss"] == metrics(alone)[-1]["val_loss"] < 5


def test_the_mode_trains_as_the_default_does(project):
    exact = project.train("exact", "optimizer.eps=1e-4", "parallel.reproducible=true")
    assert_same_state(exact, project.train("default", "optimizer.eps=1e-4"), 1e-5)
    assert "train.kernels: tuned" in project.refusal(
        "run", "parallel.reproducible=true", "train.kernels=reference"
    )


def bits(key, counter):
    value = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def test_the_digest_is_what_the_manual_says(project):
    run = project.train("run", ranks=3)
    total = 0
    for name, tensor in read_checkpoint(newest_checkpoint(run)).items():
        key = 0
        for letter in [*name.encode(), 256]:
            key = bits(key, letter)
        words = [] if "_moment." in name else tensor.numpy().view("<u4").flatten().tolist()
        total += sum(bits(bits(key, index), word) for index, word in enumerate(words))
    assert f"{total % 2**64:016x}" in conclave("inspect", run).stdout


def verify_arguments(project, *options):
    return ["verify", *project.arguments("run", *options)[1:]]


@pytest.mark.parametrize(
    ("options", "most"),
    [
        (["parallel.expert=2"], 1e-4),
        (["train.precision=bf16"], 0.25),
        (["train.precision=bf16", "parallel.reproducible=true"], 0),
    ],
)
def test_verify_passes_and_leaves_nothing_behind(project, options, most):
    before = sorted(project.folder.iterdir())
    result = result_of(*verify_arguments(project, *options), ranks=4)
    assert result["passed"]
    for name, limit in [("loss", most), ("gradients", most), ("save and load", 0)]:
        found = [check["difference"] for check in result["checks"] if check["check"] == name]
        assert len(found) == 3
        assert max(found) <= limit
    assert sorted(project.folder.iterdir()) == before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_names_a_wrongly_scaled_expert_gradient(project, precision):
    name = "layers.1.moe.experts.down"
    arguments = verify_arguments(project, f"train.precision={precision}", "--distort", name)
    done = conclave(*arguments, "--json", ranks=2, status=1)
    assert (
        f"at step 1 this layout differs from one rank in its gradients, first in {name}"
        in done.stderr
    )
    (failed,) = (check for check in json.loads(done.stdout)["checks"] if not check["passed"])
    assert failed["difference"] == pytest.approx(0.5, abs=0.02)
    assert not list(project.folder.glob("run*"))


def test_verify_cuts_the_depth_and_leaves_a_run_alone(project):
    run = project.train("run")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    done = conclave(*verify_arguments(project, "--layers=1"), ranks=2)
    assert "keeping 1 of the model's 2 layers" in done.stderr
    assert done.stdout.count(" ok") == 13
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "no parameter" in refusal(*verify_arguments(project, "--distort=experts"))
