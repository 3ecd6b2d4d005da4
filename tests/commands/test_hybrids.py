"""Recurrent layers and the other newer layers, with every way of training and running a model."""

import json
import os
import random

import pytest
import torch
from conftest import (
    QWEN3,
    assert_same_state,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    read_checkpoint,
    result_of,
)

RECURRENT = ["model.recurrent_heads=6", "model.recurrent_key_heads=2", "model.recurrent_key_dim=5"]
MODELS = {
    "delta": [
        *QWEN3,
        *RECURRENT,
        "model.delta_layers=[0,1,3]",
        "model.zero_centered_norms=true",
        "model.attention_gate=true",
    ],
    "mamba": [
        *RECURRENT,
        "model.positions=none",
        "model.mamba_layers=[0,2]",
        "model.recurrent_conv_bias=true",
        "model.mixer_only_layers=[0,3]",
        "model.feed_forward_only_layers=[1]",
        "moe.activation=relu_squared",
        "moe.latent_dim=10",
        "moe.shared_experts=1",
    ],
    "norms": [
        *QWEN3[:-1],
        "model.sliding_window=5",
        "model.full_attention_layers=[1,3]",
        "model.full_head_dim=12",
        "model.full_kv_heads=1",
        "model.full_rope_share=0.5",
        "model.full_keys_as_values=true",
        "model.value_norm=true",
        "model.post_norms=true",
        "model.layer_scalars=true",
        "model.logit_cap=3",
        "model.tie_embeddings=true",
        "moe.activation=geglu",
        "moe.shared_experts=1",
        "moe.router_norm=true",
        "moe.branch_norms=true",
        "moe.expert_scales=true",
    ],
}
HYBRIDS = ["delta", "mamba"]
CALM = ["model.dropout=0", "moe.use_noisy_top_k=false", "moe.balance_loss=none"]


def keys_of(model):
    return ["model.num_layers=4", *MODELS[model]]


def write_rows(project, lengths):
    """Rows that need no template, of these numbers of input tokens."""
    draw = random.Random(3)
    texts = ["".join(draw.choices("abcdef ", k=length)) for length in lengths]
    file = project.folder / "rows.jsonl"
    rows = [{"prompt": text[:1], "completion": text[1:]} for text in texts]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"data.train={file}", "data.shuffle=false", "data.validation_fraction=0"]


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.quick
def test_packed_and_unpacked_rows_give_the_same_loss_and_gradients(project, model):
    # Some are shorter than the convolution, and some end at a chunk's edge or just past it.
    lengths = [2, 65, 3, 64, 130, 2, 63, 20]
    options = [*keys_of(model), *CALM, *write_rows(project, lengths), "train.steps=1"]
    options += [f"model.context_length={sum(lengths)}", "train.micro_batch_size=1"]
    apart = project.train("apart", *options, f"train.batch_size={len(lengths)}")
    packed = project.train("packed", *options, "train.batch_size=1", "data.packing=true")
    assert metrics(packed, "tokens") == metrics(apart, "tokens") == [sum(lengths)]
    assert metrics(packed, "loss") == pytest.approx(metrics(apart, "loss"), abs=1e-6)
    # After one step, the first moments are the gradients times a constant.
    found, expected = (read_checkpoint(newest_checkpoint(run)) for run in (packed, apart))
    for name in (name for name in expected if name.startswith("first_moment.")):
        size = expected[name].abs().max().item()
        assert size > 0, name
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=2e-4 * size, msg=name)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("delta", ["train.precision=bf16", "optimizer.name=muon"]),
        ("mamba", []),
        ("norms", ["train.precision=bf16"]),
        in_full("delta", []),
        in_full("mamba", ["train.precision=bf16", "optimizer.name=muon"]),
        in_full("norms", ["optimizer.name=muon"]),
    ],
)
def test_resumes_across_layouts_give_the_bits_of_one_rank(project, model, options):
    options = [*keys_of(model), *options, "parallel.reproducible=true", "train.steps=6"]
    options += ["model.context_length=70", "train.batch_size=5", "parallel.rebalance_every=1"]
    options += ["train.eval_tokens=140"]
    alone = project.train("alone", *options, env=os.environ | {"OMP_NUM_THREADS": "2"})
    jobs = [
        (4, ["parallel.expert=4", "train.recompute=true"]),  # one rank has no micro-batch
        (4, ["parallel.pipeline=2", "parallel.expert=1", "parallel.shard_weights=true"]),
        (3, ["parallel.pipeline=3"]),
    ]
    for number, (ranks, keys) in enumerate(jobs, 1):
        run = project.train("run", *options, *keys, f"--stop-at-step={2 * number}", ranks=ranks)
    assert_same_state(run, alone)
    for key in ("loss", "grad_norm", "expert_tokens"):
        assert metrics(run, key) == metrics(alone, key)
    assert metrics(run)[-1]["val_loss"] == metrics(alone)[-1]["val_loss"] < metrics(run)[0]["loss"]


@pytest.mark.parametrize("model", MODELS)
def test_lora_learns_on_stages_as_on_one_rank(project, model):
    base = project.train("base", *keys_of(model), "train.steps=1")
    options = [*keys_of(model), f"train.init_from={base}", "lora.rank=2", "lora.tokens=[97]"]
    options += ["parallel.reproducible=true", "train.steps=4", "train.eval_tokens=64"]
    alone = project.train("alone", *options)
    run = project.train("run", *options, "parallel.pipeline=2", "train.recompute=true", ranks=2)
    assert_same_state(run, alone)
    state = read_checkpoint(newest_checkpoint(run))
    factors = {name: value for name, value in state.items() if name.endswith(".lora_b")}
    assert all(value.any() for value in factors.values())
    assert ("layers.0.attention.input.lora_b" in factors) == (model in HYBRIDS)


def test_verify_cuts_the_depth_of_a_hybrid(project):
    arguments = ["verify", *project.arguments("run", *keys_of("mamba"))[1:], "--layers=2"]
    result = result_of(*arguments, ranks=2)
    assert (result["passed"], result["layers"]) == (True, 2)


@pytest.mark.parametrize("model", HYBRIDS)
def test_memory_grows_linearly_with_the_context_as_planned(project, model):
    if "GPU" in conclave("--version").stdout:
        pytest.skip("the CUDA libraries take memory that a plan for CPUs does not count")
    options = [f"model.{model}_layers=[0,1]", "model.positions=none", "model.emb_dim=128"]
    options += ["model.recurrent_key_dim=64", "model.recurrent_value_dim=64", "train.steps=1"]
    options += ["train.batch_size=1", "data.validation_fraction=0", "checkpoint.every=0"]
    project.text.write_text(project.text.read_text() * 5)
    real, planned = [], []
    for length in (4096, 16384, 28672):
        arguments = project.arguments(f"run-{length}", *options, f"model.context_length={length}")
        real.append(result_of(*arguments, afresh=True)["peak_device_bytes"])
        planned.append(result_of("plan", *arguments[1:], "--ranks", 1)["peak_bytes_per_rank"])
    assert real[2] - real[1] == pytest.approx(real[1] - real[0], rel=0.1)
    assert planned[2] - planned[0] == pytest.approx(real[2] - real[0], rel=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.delta_layers=[2]"], "model.delta_layers has layer 2, but"),
        (["model.delta_layers=[0]", "model.mamba_layers=[0]"], "as model.delta_layers does"),
        (["model.delta_layers=[0]", "model.recurrent_key_heads=3"], "does not divide"),
        (["model.mamba_layers=[0]", "model.recurrent_key_dim=300"], "must be at most 256"),
        (["model.mixer_only_layers=[0,1]"], "model.mixer_only_layers has every layer"),
        (["model.mamba_layers=[1]", "model.feed_forward_only_layers=[1]"], "has layer 1, as"),
        (["model.full_head_dim=16"], "needs model.full_attention_layers"),
    ],
)
def test_keys_that_do_not_fit_are_named(project, keys, message):
    assert message in project.refusal("run", *keys)
