"""optimizer.name: muon."""

import plain_model
import pytest
import torch
import yaml
from conftest import (
    DEEPSEEK,
    QWEN3,
    assert_same_state,
    metrics,
    read_checkpoint,
    result_of,
)
from simulator import BF16, CALM, assert_follows, simulated

MUON = "optimizer.name=muon"
PROJECTIONS = ("attention.qkv", "attention.output", ".up", ".down")


def state_at(run, step):
    return read_checkpoint(run / "checkpoints" / f"step-{step:08}")


def matrices_of(name, tensor):
    """Views of the matrices that Muon treats apart, in the classic model."""
    return tensor.chunk(3) if name.endswith("qkv") else tensor.view(-1, *tensor.shape[-2:])


@pytest.mark.parametrize(("ranks", "kernels"), [(3, "tuned"), (1, "reference")])
def test_each_step_is_that_of_pytorchs_muon(project, ranks, kernels):
    """Each step starts from our weights, and PyTorch keeps its own momentum throughout."""
    options = [MUON, "data.shuffle=false", "moe.shared_experts=1", "optimizer.eps=1e-5"]
    options += ["parallel.expert=1", f"train.kernels={kernels}", "checkpoint.keep_every=1"]
    start = project.train("start", *options, "optimizer.lr=0", "train.steps=1")
    run = project.train("run", *options, "train.steps=5", ranks=ranks)

    config = yaml.safe_load((run / "config.yaml").read_text())
    weights = {name: w for name, w in state_at(start, 1).items() if "_moment." not in name}
    ours = [name for name in weights if name.endswith(PROJECTIONS)]
    views = {name: [m.detach() for m in matrices_of(name, weights[name])] for name in ours}
    muon = torch.optim.Muon(
        [m for name in ours for m in views[name]], adjust_lr_fn="match_rms_adamw"
    )
    others = [w for name, w in weights.items() if name not in ours]
    groups = [{"params": [w], "weight_decay": 0.1 * (w.dim() > 1)} for w in others]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    sequences = torch.tensor(list(project.text.read_bytes())).unfold(0, 17, 16)
    for line, batch in zip(metrics(run), sequences.split(6), strict=False):
        for w in weights.values():
            w.requires_grad_().grad = None
        for index, tokens in enumerate(batch.split(2)):
            random = plain_model.Randomness(1, line["step"], index * 32)
            losses, _ = plain_model.losses(weights, config, tokens, random)
            (losses @ torch.tensor([1, 0.01, 0]) / 3).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for name in ours:
            for view, grad in zip(views[name], matrices_of(name, weights[name].grad), strict=True):
                view.grad = grad
        before = {name: w.detach().clone() for name, w in weights.items()}
        for optimizer in (muon, adamw):
            for group in optimizer.param_groups:
                group["lr"] = line["lr"]
            optimizer.step()

        state = state_at(run, line["step"])
        for name, w in weights.items():
            error = (state[name] - w).norm() / (w - before[name]).norm()
            assert error < (0.03 if name in ours else 1e-3), (line["step"], name)
            assert (f"second_moment.{name}" in state) == (name not in ours)
            w.detach().copy_(state[name])
        for name in ours:
            momentum = torch.stack([muon.state[view]["momentum_buffer"] for view in views[name]])
            stored = state[f"first_moment.{name}"].view_as(momentum)
            torch.testing.assert_close(stored, momentum, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        ["model.tie_embeddings=true", "moe.expert_bias=true", "model.dense_layers=[0]"],
        [*QWEN3, *DEEPSEEK, "train.precision=bf16", "optimizer.state_precision=bf16"],
    ],
    ids=["fp32", "bf16"],
)
def test_resumes_across_layouts_give_the_bits_of_one_rank(project, options):
    options = [MUON, *options, "parallel.reproducible=true", "parallel.rebalance_every=1"]
    options += ["train.steps=6"]
    alone = project.train("alone", *options)
    for step, ranks, keys in [
        (2, 4, ["parallel.expert=2", "parallel.shard_weights=true"]),
        (4, 4, ["parallel.expert=1", "parallel.pipeline=2"]),
        (6, 5, ["parallel.expert=1"]),
    ]:
        run = project.train("run", *options, *keys, f"--stop-at-step={step}", ranks=ranks)
    assert_same_state(run, alone)
    assert metrics(run, "loss") == metrics(alone, "loss")


def test_bf16_weights_keep_their_fp32_masters(project):
    options = [MUON, "optimizer.lr=0", "train.steps=1", "model.emb_dim=256", "moe.expert_dim=128"]
    exact = state_at(project.train("fp32", *options), 1)
    kept = state_at(project.train("bf16", *options, "train.precision=bf16"), 1)
    names = [name for name in exact if name.endswith(PROJECTIONS) and "_moment." not in name]
    bits = [
        torch.cat([s[name].flatten() for name in names]).view(torch.int32) for s in (exact, kept)
    ]
    upward_ties = (bits[0] & 0x1FFFF) == 0x18000
    assert upward_ties.any()
    assert torch.equal(bits[1], bits[0] + upward_ties)


def test_a_run_can_change_its_optimizer_either_way(project):
    name = "layers.0.attention.qkv"
    project.train("run", "--stop-at-step=3", "checkpoint.keep=9")
    run = project.train("run", MUON, "--stop-at-step=4", "checkpoint.keep=9")
    before, after = (state_at(run, step)[f"first_moment.{name}"] for step in (3, 4))
    assert torch.cosine_similarity(before.flatten(), after.flatten(), 0) > 0.9
    project.train("run", "--stop-at-step=5")
    assert "AdamW's moments start from zero" in project.log
    state = state_at(run, 5)
    torch.testing.assert_close(
        (state[f"first_moment.{name}"] / 0.1) ** 2, state[f"second_moment.{name}"] / 0.05
    )


def test_adapters_are_orthogonalised_one_by_one(project):
    base = project.train("base", "train.steps=2")
    options = [MUON, f"train.init_from={base}", "lora.rank=4", "optimizer.weight_decay=0"]
    run = project.train("run", *options, "--stop-at-step=1", "parallel.expert=1", ranks=3)
    # B starts at zero, so it is the first update.
    for update in state_at(run, 1)["layers.0.attention.qkv.lora_b"].chunk(3):
        values = torch.linalg.svdvals(update) / (0.005 * 0.2 * 32**0.5)
        assert values.min() > 0.6 and values.max() < 1.25


def test_simulated_gpus_follow_the_cpu_and_a_graph_replays_it(project):
    options = [MUON, *CALM, *QWEN3, "train.precision=bf16", "train.steps=3", "train.eval_tokens=64"]
    cpu = project.train("cpu", *options)
    options += [*BF16, "train.gpu_kernels=library"]
    gpu = project.train("gpu", *options, "parallel.expert=1", ranks=3, env=simulated())
    assert "; nccl" in project.log
    assert_follows(gpu, cpu, 2e-2)
    plain = project.train("plain", *options, env=simulated())
    graph = project.train("graph", *options, "train.cuda_graph=true", env=simulated())
    assert_same_state(graph, plain)


def test_plan_counts_its_one_moment_and_its_products(project):
    options = [project.config, "model.emb_dim=256", "train.precision=bf16"]
    plans = [
        result_of("plan", *options, name, "parallel.device=auto", "--ranks=1", "--gpu=h100")
        for name in ("optimizer.name=adamw", MUON)
    ]
    runs = [
        result_of("train", *options, name, "train.steps=1", f"output={project.folder}/{name[-4:]}")
        for name in ("optimizer.name=adamw", MUON)
    ]
    saved = 4 * 2 * (4 * 256 * 256 + 5 * 2 * 24 * 256)
    assert runs[0]["state_bytes"] - runs[1]["state_bytes"] == saved
    assert (
        plans[0]["bytes_per_rank"]["optimizer"] - plans[1]["bytes_per_rank"]["optimizer"] == saved
    )
    assert plans[1]["estimated_step_seconds"] > plans[0]["estimated_step_seconds"]
