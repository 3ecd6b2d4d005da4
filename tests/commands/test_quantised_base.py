"""LoRA, `eval` and `plan` on frozen weights that stay quantised."""

import json
import os

import pytest
import torch
from conftest import (
    QWEN3,
    assert_same_state,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    refusal,
    result_of,
    shared_file,
)
from safetensors.torch import load_file, save_file

# Rows of 256 hold any format, and the experts' rows of 96 only those with blocks of 32.
MODEL = [*QWEN3, "model.emb_dim=256", "model.head_dim=10", "moe.expert_dim=96"]
FORMATS = ["q8_0", "q4_k", "mxfp4"]


class Base:
    def __init__(self, project, *options):
        self.project, self.keys = project, [*MODEL, *options, "moe.use_noisy_top_k=false"]
        run = project.train("base", *self.keys, "train.steps=3", "optimizer.lr=0.002")
        self.folder = self.export(run, "hf")

    def export(self, run, name):
        output = self.project.folder / name
        conclave("export", run, "--format", "hf", "--dtype", "fp32", "--output", output)
        return output

    def arguments(self, name, *options, start=None):
        lora = ["lora.rank=3", "train.steps=4", "optimizer.lr=0.003", "train.eval_tokens=128"]
        start = f"train.init_from={start or self.folder}"
        return self.project.arguments(name, *self.keys, *lora, start, *options)

    def adapt(self, name, *options, start=None, **launch):
        self.log = conclave(*self.arguments(name, *options, start=start), **launch).stderr
        return self.project.folder / name


@pytest.fixture
def base(project):
    return Base(project)


def loss_of(project, model, *options):
    short = project.folder / "short.txt"
    short.write_text(project.text.read_text()[:300])
    return result_of("eval", model, "--data", short, *options)["loss"]


def test_q8_0_is_the_gguf_packages_rounding_of_all_but_routers_and_norms(project, base, gguf):
    found = loss_of(project, base.folder, "--quantize", "q8_0")
    assert found != loss_of(project, base.folder)
    kind, file = gguf.GGMLQuantizationType.Q8_0, base.folder / "model.safetensors"
    tensors = load_file(file)
    for name, value in tensors.items():
        if value.dim() > 1 and value.shape[-1] % 32 == 0 and not name.endswith("mlp.gate.weight"):
            tensors[name] = torch.tensor(gguf.dequantize(gguf.quantize(value.numpy(), kind), kind))
    save_file(tensors, file, {"format": "pt"})
    assert found == pytest.approx(loss_of(project, base.folder), abs=2e-6)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.quick
def test_training_equals_that_on_the_decoded_weights(project, base, form):
    chosen = f"lora.base_format={form}"
    untrained = base.adapt("untrained", chosen, "train.steps=1", "optimizer.lr=0")
    decoded = base.adapt("decoded", "optimizer.eps=1e-4", start=base.export(untrained, "wide"))
    run = base.adapt("run", chosen, "optimizer.eps=1e-4", ranks=2)
    for key in ("loss", "grad_norm"):
        assert metrics(run, key) == pytest.approx(metrics(decoded, key), abs=1e-4)
    assert_same_state(run, decoded, 1e-4)
    assert f"rows of 40 are not whole blocks of {form}, so they are not quantised" in base.log
    assert ("rows of 96 are not whole blocks of q4_k, so they take q8_0" in base.log) == (
        form == "q4_k"
    )
    held = result_of("inspect", run)["lora"]["base_held_as"]
    assert held == (form if form == "q8_0" else f"{form} and q8_0")
    assert loss_of(project, run) == pytest.approx(loss_of(project, decoded), abs=1e-4)


@pytest.mark.parametrize(
    ("form", "precision"),
    [("q4_k", "bf16"), ("mxfp4", "fp32"), in_full("q8_0", "bf16")],
)
def test_any_layout_gives_one_digest_and_a_resume_keeps_the_format(project, form, precision):
    base = Base(project, f"model.tie_embeddings={form == 'q4_k'}")
    options = [f"train.precision={precision}", "parallel.reproducible=true", "train.steps=6"]
    options += ["parallel.rebalance_every=1"]
    chosen = f"lora.base_format={form}"
    alone = base.adapt("alone", *options, chosen, env=os.environ | {"OMP_NUM_THREADS": "2"})
    sharded = "parallel.shard_weights=true"
    base.adapt("run", *options, chosen, "parallel.expert=2", sharded, "--stop-at-step=2", ranks=6)
    assert "moved experts" in base.log
    base.adapt("run", *options, "parallel.pipeline=2", "--stop-at-step=4", ranks=4)
    run = base.adapt("run", *options, "train.recompute=true", ranks=3)
    assert result_of("inspect", run)["digest"] == result_of("inspect", alone)["digest"]
    assert metrics(run)[-1]["val_loss"] == metrics(alone)[-1]["val_loss"]
    manifest = json.loads((newest_checkpoint(run) / "manifest.json").read_text())
    assert manifest["base"]["format"].startswith(form)
    message = refusal(*base.arguments("run", *options, "train.steps=7", "lora.base_format=bf16"))
    assert f"lora.base_format is bf16, but the model in {run}" in message


@pytest.mark.parametrize("form", FORMATS)
def test_a_run_from_an_adapter_on_the_same_format_keeps_what_that_learnt(base, form):
    def weights(name, rate, start=None):
        options = [f"lora.base_format={form}", f"optimizer.lr={rate}", "train.precision=fp32"]
        run = base.adapt(name, *options, start=start)
        tensors = load_file(base.export(run, f"{name}-hf") / "model.safetensors")
        return torch.cat([tensors[key].flatten() for key in sorted(tensors)]).double()

    before, first = weights("none", 0), weights("first", 1e-4 if form == "q8_0" else 1e-3)
    trained, kept = first - before, weights("second", 0, base.project.folder / "first") - before
    assert trained @ kept / (trained @ trained) == pytest.approx(1, abs=0.1)


def test_what_cannot_be_quantised_is_named(project, base):
    assert "lora.base_format needs lora.rank" in project.refusal("run", "lora.base_format=q4_k")
    assert "q4_k" in refusal("generate", base.folder, "--prompt", "a", "--quantize", "q3")
    file = base.folder / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.self_attn.k_proj.weight"][2, 5] = 1e30
    save_file(tensors, file, {"format": "pt"})
    for form in ("q8_0", "q4_k"):
        message = refusal("eval", base.folder, "--data", project.text, "--quantize", form)
        assert f"row 42 of layers.1.attention.qkv cannot be held in {form}" in message


@pytest.mark.full
def test_planned_memory_is_near_a_real_runs(project):
    if "GPU" in conclave("--version").stdout:
        pytest.skip("the CUDA libraries take memory that a plan for CPUs does not count")
    wide = [*QWEN3, "model.emb_dim=1024", "moe.expert_dim=512", "moe.num_experts=24"]
    wide += ["train.precision=bf16", "data.validation_fraction=0", "train.steps=1"]
    start = project.train("base", *wide, "optimizer.state_precision=bf16")
    arguments = project.arguments("run", *wide, f"train.init_from={start}", "lora.rank=4")
    arguments += ["lora.base_format=q4_k"]
    real = result_of(*arguments, afresh=True)
    planned = result_of("plan", *arguments[1:], "--ranks", 1)
    assert real["state_bytes"] < real["parameters"] * 0.6 + real["trained_parameters"] * 17
    assert planned["peak_bytes_per_rank"] == pytest.approx(real["peak_device_bytes"], rel=0.1)


def plan_of(model, *options):
    return result_of("plan", shared_file(f"models/{model}"), "model.context_length=2048", *options)


@pytest.mark.parametrize(
    ("model", "card", "gibibytes"),
    [
        ("qwen3-30b-a3b", ["--gpu", "rtx3090"], 24),
        ("gpt-oss-20b", ["--gpu-memory", 16], 16),
    ],
)
def test_plan_fits_lora_on_the_cards_that_people_have(model, card, gibibytes):
    lora = ["lora.rank=8", "optimizer.state_precision=bf16", "--ranks", 1, *card]
    plan = plan_of(model, "lora.base_format=q4_k", *lora)
    assert plan["fits"]
    assert plan["parameters"] * 4.25 / 8 < plan["peak_bytes_per_rank"] <= gibibytes << 30
    assert not plan_of(model, "lora.base_format=bf16", *lora)["fits"]


@pytest.mark.parametrize(
    ("card", "form"), [("h100", "auto"), ("l40s", "q8_0"), ("rtx4090", "q4_k")]
)
def test_plan_names_the_base_format_that_would_fit(card, form):
    machine = ["--ranks", 1, "--gpu", card]
    plan = plan_of("qwen3-30b-a3b", *machine)
    assert (plan["fits"], plan["fitting_base_format"]) == (False, form)
    (advice,) = (note for note in plan["notes"] if "would fit here" in note)
    assert plan_of("qwen3-30b-a3b", *advice.split("with: ")[1].split(), *machine)["fits"]
