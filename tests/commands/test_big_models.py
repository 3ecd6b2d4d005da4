"""Pipeline stages, sharded weights and bf16 optimizer state, and the plans that use them."""

import json
import re

import pytest
import torch
from conftest import (
    DEEPSEEK,
    QWEN3,
    ROOT,
    assert_same_state,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    read_checkpoint,
    refusal,
    result_of,
    shared_file,
)
from simulator import BF16, CALM, assert_follows, simulated

SHARDED = "parallel.shard_weights=true"
DEEP = ["model.num_layers=4", "train.batch_size=10"]
# 69M parameters, nearly all in attention.
DENSE = ["model.emb_dim=1024", "model.num_layers=16", "moe.expert_dim=8", "train.steps=2"]
DENSE += ["train.batch_size=4", "train.micro_batch_size=1", "data.validation_fraction=0"]


def layout(stages, expert, *more):
    return [f"parallel.pipeline={stages}", f"parallel.expert={expert}", *more]


@pytest.mark.parametrize(
    "options",
    [
        ["model.tie_embeddings=true", "model.qkv_bias=true"],
        in_full([*QWEN3, *DEEPSEEK, "train.precision=bf16", "optimizer.state_precision=bf16"]),
    ],
    ids=["fp32", "bf16"],
)
def test_resumes_across_every_kind_of_layout_give_the_bits_of_one_rank(project, options):
    options = [*DEEP, *options, "parallel.reproducible=true", "parallel.rebalance_every=1"]
    options += ["train.steps=12", "train.eval_every=2"]
    alone = project.train("alone", *options)
    jobs = [
        (8, layout(2, 2, SHARDED)),
        (3, layout(3, 1, "train.recompute=true")),
        (4, layout(1, 2, SHARDED, "checkpoint.every=0")),
        (1, [SHARDED]),
        (8, layout(4, 2, "parallel.overlap=false")),
        (6, layout(2, 3)),
    ]
    for number, (ranks, keys) in enumerate(jobs, 1):
        run = project.train("run", *options, *keys, f"--stop-at-step={2 * number}", ranks=ranks)
        assert "changed from" not in project.log
        assert ("no copy in memory" in project.log) == ("checkpoint.every=0" in keys)
    assert "expert 3 x data 1 x pipeline 2" in project.log
    assert re.search(r"layers by stage: \d, \d and the head", project.log)
    assert_same_state(run, alone)
    assert result_of("inspect", run)["digest"] == result_of("inspect", alone)["digest"]
    for key in ("loss", "balance_loss", "grad_norm", "expert_tokens"):
        assert metrics(run, key) == metrics(alone, key)
    losses = [[line.get("val_loss") for line in metrics(one)] for one in (run, alone)]
    assert losses[0] == losses[1]
    assert result_of("eval", run, ranks=3)["loss"] == pytest.approx(losses[0][-1], 2e-2)


def test_a_resume_keeps_experts_that_only_one_end_of_tied_embeddings_has_moved(project):
    options = ["model.tie_embeddings=true", "model.vocab_size=8192", "parallel.reproducible=true"]
    options += ["parallel.rebalance_every=1", "parallel.timeout_seconds=20", "train.steps=6"]
    options += ["model.dense_layers=[1]"]
    alone = project.train("alone", *options)
    project.train("run", *options, *layout(2, 2), "--stop-at-step=4", ranks=4)
    assert "moved" in project.log
    assert "1, 1 and the head" in project.log
    assert_same_state(project.train("run", *options, *layout(2, 2), ranks=4), alone)


@pytest.mark.quick
def test_verify_checks_them_and_finds_a_fault_in_a_later_stage(project):
    arguments = ["verify", *project.arguments("v", *DEEP, *layout(2, 1, SHARDED))[1:]]
    result = result_of(*arguments, "--layers=1", ranks=4)
    assert (result["passed"], result["layers"]) == (True, 2)
    name = "layers.3.moe.experts.up"
    assert name in conclave(*arguments, "--distort", name, ranks=4, status=1).stderr


@pytest.mark.parametrize(
    ("keys", "route"),
    [(layout(2, 2), "cutlass"), (layout(4, 1), "library"), (layout(2, 1, SHARDED), "library")],
)
def test_simulated_gpus_follow_the_cpu_over_nccl(project, keys, route):
    options = [*DEEP, *CALM, *QWEN3, "train.precision=bf16", "optimizer.state_precision=bf16"]
    options += ["model.tie_embeddings=true", "train.steps=3", "train.eval_tokens=64"]
    cpu = project.train("cpu", *options)
    options += [*BF16, *keys, f"train.gpu_kernels={route}"]
    project.train(
        "gpu", *options, "checkpoint.every=0", "--stop-at-step=2", ranks=4, env=simulated()
    )
    gpu = project.train("gpu", *options, ranks=4, env=simulated())
    assert "; nccl" in project.log and "resuming from" in project.log
    assert_follows(gpu, cpu, 2e-2)
    assert_same_state(gpu, cpu, 3e-3)


def test_bf16_moments_follow_fp32_ones_where_rounding_to_nearest_would_stall(project):
    # With these betas a step changes a moment by less than half of its last bit.
    options = ["optimizer.beta2=0.9995", "optimizer.lr=0", "train.steps=600", "train.log_every=600"]
    options += ["model.num_layers=1", "train.batch_size=2"]
    exact = read_checkpoint(newest_checkpoint(project.train("fp32", *options)))
    run = project.train("bf16", *options, "optimizer.state_precision=bf16")
    name = "second_moment.layers.0.attention.qkv"
    rounded = read_checkpoint(newest_checkpoint(run))[name]
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert (rounded / exact[name]).mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(("state", "size"), [("fp32", 16), ("bf16", 12)])
def test_a_parameter_takes_16_bytes_or_12_in_bf16(project, state, size):
    options = ["train.precision=bf16", f"optimizer.state_precision={state}", "model.emb_dim=256"]
    result = result_of(*project.arguments("run", *options, "train.steps=1"))
    assert result["state_bytes"] / result["parameters"] == pytest.approx(size, abs=0.05)


def test_four_ranks_take_a_third_of_the_memory_of_one_as_planned(project):
    if "GPU" in conclave("--version").stdout:
        pytest.skip("the CUDA libraries take memory that a plan for CPUs does not count")

    def peak(name, *options, ranks):
        result = result_of(*project.arguments(name, *options), ranks=ranks, afresh=True)
        return result["peak_device_bytes"]

    own = peak("tiny", "train.steps=1", ranks=4)
    alone = peak("alone", *DENSE, ranks=1) - own
    for name, keys in {"stages": layout(4, 1), "sharded": layout(1, 4, SHARDED)}.items():
        real = peak(name, *DENSE, *keys, ranks=4)
        assert real - own < 0.35 * alone
        plan = result_of("plan", *project.arguments(name, *DENSE, *keys)[1:], "--ranks", 4)
        assert plan["peak_bytes_per_rank"] == pytest.approx(real, rel=0.1)


def test_sizes_that_cannot_work_are_named(project):
    assert "parallel.pipeline is 3, more than model.num_layers" in project.refusal(
        "run", *layout(3, 1)
    )
    assert "parallel.pipeline is 2, which does not divide" in project.refusal(
        "run", *layout(2, 1), ranks=3
    )
    assert "of a stage" in project.refusal("run", *layout(2, 2), ranks=2)
    assert "parallel.pipeline is 2" in refusal("plan", project.config, *layout(2, 1), "--ranks", 5)
    project.train("run", "parallel.pipeline=auto", "train.steps=1", ranks=2)
    assert "expert 2 x data 1;" in project.log


@pytest.mark.parametrize(
    ("model", "ranks"),
    [("qwen3-30b-a3b", 8), ("mixtral-8x7b", 16), ("qwen3-235b-a22b", 64), ("deepseek-v3", 256)],
)
def test_plan_fits_published_models(model, ranks):
    arguments = ["plan", shared_file(f"models/{model}"), "model.context_length=4096"]
    arguments += ["train.tokens=1e10", "--ranks", ranks, "--gpu", "h100"]
    plan = result_of(*arguments)
    assert (
        plan["fits"] and plan["parameters"] * 16 / ranks < plan["peak_bytes_per_rank"] <= 79 << 30
    )
    assert plan["expert"] * plan["data"] * plan["pipeline"] == ranks
    assert plan["estimated_days"] == pytest.approx(
        1e10 / plan["estimated_tokens_per_second"] / 86400
    )
    assert 0.05 < plan["estimated_share_of_peak"] < 0.45
    pasted = result_of(*arguments, *plan["overrides"])
    assert pasted["peak_bytes_per_rank"] == plan["peak_bytes_per_rank"]


@pytest.mark.parametrize(("card", "ranks", "rank"), [("h200", 8, 0), ("h100", 2, 8)])
def test_plan_fits_a_published_hybrid(card, ranks, rank):
    arguments = ["plan", shared_file("models/qwen3.5-35b-a3b"), "model.context_length=4096"]
    plan = result_of(*arguments, f"lora.rank={rank}", "--ranks", ranks, "--gpu", card)
    assert (round(plan["parameters"] / 1e9), round(plan["active_parameters"] / 1e9)) == (35, 3)
    assert plan["fits"]
    assert plan["peak_bytes_per_rank"] > plan["parameters"] * (2 if rank else 16) / ranks


def test_plan_searches_only_what_is_open_and_finds_the_fewest_gpus():
    def plan(ranks, *overrides):
        config = ROOT / "configs" / "qwen3-multinode.yaml"
        return result_of(
            "plan", config, "parallel.expert=auto", *overrides, "--ranks", ranks, "--gpu", "h100"
        )

    assert plan(32)["overrides"] == [f"parallel.expert={plan(32)['expert']}"]
    short = plan(2)
    fewest = short["fewest_ranks"]
    assert not short["fits"] and short["candidates"] == [] and fewest > 30.5e9 * 16 / (79 << 30)
    assert f"The fewest GPUs that would do are {fewest}" in short["notes"][-1]
    assert plan(fewest)["fits"] and not plan(fewest - 1)["fits"]
    pinned = plan(16, "parallel.pipeline=4", "train.micro_batch_size=2")["candidates"]
    assert {(one["pipeline"], one["micro_batch_size"]) for one in pinned} == {(4, 2)}
    seconds = [one["estimated_step_seconds"] for one in pinned]
    assert seconds == sorted(seconds)
    endless = plan(
        8, "model.context_length=1048576", "train.micro_batch_size=1", "parallel.context=1"
    )
    assert endless["fewest_ranks"] is None and "No number of GPUs" in json.dumps(endless["notes"])
