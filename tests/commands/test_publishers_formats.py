"""Models that come quantised, and stay in their publisher's bytes."""

import json

import pytest
import torch
from conftest import assert_same_state, metrics, refusal, result_of
from published import USUAL, WIDE, make_published
from simulator import assert_follows, simulated
from test_export import export, greedy
from test_published_files import read_weights, rewrite
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
SETTINGS = {
    "block_fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*"],
    },
}


def as_fp8(name, tensor):
    codes = (tensor * 100).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-len(tensor) // 128), tensor.shape[1] // 128) / 100
    factors = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(tensor)]
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * factors


def as_mxfp4(name, tensor):
    shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, shape, dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales).float()


def as_int4(name, tensor):
    codes = torch.randint(-8, 8, tensor.shape)
    scales = (torch.rand(len(tensor), tensor.shape[1] // 32) / 40).bfloat16()
    words = ((codes + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)
    stored = {f"{name}_packed": words, f"{name}_scale": scales}
    stored[f"{name}_shape"] = torch.tensor(tensor.shape)
    return stored, codes * scales.float().repeat_interleave(32, 1)


class Published:
    """A model whose experts are quantised, and the same with them decoded."""

    def __init__(self, project, form):
        family = "gpt_oss" if form == "mxfp4" else "mixtral"
        self.project, self.folder, self.wide = (
            project,
            project.folder / "hf",
            project.folder / "wide",
        )
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        for folder in (self.folder, self.wide):
            make_published(family, folder, WIDE | USUAL[family], **sizes)
        self.decoded, self.stored = read_weights(self.folder), {}
        for name, tensor in self.decoded.items():
            own = {name: tensor}
            if ".experts." in name and not name.endswith("bias"):
                encode = {"block_fp8": as_fp8, "mxfp4": as_mxfp4, "int4": as_int4}[form]
                own, self.decoded[name] = encode(name, tensor)
            self.stored |= own
        rewrite(self.folder, self.stored, quantization_config=SETTINGS[form])
        rewrite(self.wide, {name: x.contiguous() for name, x in self.decoded.items()})
        project.config.write_text(
            f"data: {{train: {project.text}, validation_fraction: 0}}\nparallel: {{device: cpu}}\n"
            "model: {context_length: 16}\nlora: {rank: 3}\noptimizer: {lr: 0.003, eps: 1e-3}\n"
            f"train: {{init_from: {self.folder}, steps: 3, batch_size: 3, micro_batch_size: 1}}\n"
        )

    def train(self, name, *options, **launch):
        return self.project.train(name, "train.log_every=1", *options, **launch)


@pytest.fixture(params=SETTINGS)
def published(request, project):
    return request.param, Published(project, request.param)


def test_it_decodes_bit_for_bit_and_trains_as_its_decoded_weights_do(project, published):
    form, model = published
    again = read_weights(export(model.folder, project.folder / "again"))
    torch.testing.assert_close(again, model.decoded, rtol=0, atol=0)
    ours, wide = (torch.tensor(greedy(f, "Zoë", 3)["logits"]) for f in (model.folder, model.wide))
    torch.testing.assert_close(ours, wide, rtol=0, atol=1e-4)

    exact = ["parallel.reproducible=true", "parallel.rebalance_every=1"]
    run = model.train("run", *exact, "parallel.expert=2", "parallel.shard_weights=true", ranks=4)
    assert result_of("inspect", run)["lora"]["base_held_as"] == form
    assert_same_state(run, model.train("alone", *exact))
    assert_same_state(run, model.train("decoded", f"train.init_from={model.wide}"), 1e-4)
    widened = model.train("widened", "lora.base_format=bf16")
    assert result_of("inspect", widened)["lora"]["base_held_as"] == "bf16"
    assert metrics(widened, "loss") == pytest.approx(metrics(run, "loss"), abs=1e-4)


def test_the_simulated_gpu_decodes_it_on_both_routes(project, published):
    model, options = published[1], ["train.precision=bf16", "train.steps=2"]
    cpu = model.train("cpu", *options)
    for route, sm in [("cutlass", 80 if published[0] == "int4" else 90), ("library", 90)]:
        chosen = ["parallel.device=auto", f"train.gpu_kernels={route}"]
        assert_follows(model.train(route, *options, *chosen, env=simulated(sm=sm)), cpu, 3e-2)


def test_damage_is_named(project, published):
    form, model = published
    ending, bad = {"block_fp8": ("_inv", torch.nan), "mxfp4": ("_scales", 255)}.get(
        form, ("_scale", torch.inf)
    )
    name = max(name for name in model.stored if name.endswith(ending))
    damaged = model.stored[name].clone()
    damaged.view(-1)[-1] = bad
    rewrite(model.folder, model.stored | {name: damaged})
    assert f"{name} is damaged" in project.refusal("run")
    assert f"{name} is damaged" in project.refusal("wide-run", "lora.base_format=bf16")
    rewrite(model.folder, model.stored | {name: model.stored[name].repeat_interleave(2, -1)})
    assert f"{name} has shape" in refusal("inspect", model.folder)
    rewrite(model.folder, model.stored)
    file = model.folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "truncated" in refusal("inspect", model.folder)


@pytest.mark.parametrize(
    ("form", "changes", "key"),
    [
        ("block_fp8", {"fmt": "e5m2"}, "fmt"),
        ("block_fp8", {"activation_scheme": "static"}, "activation_scheme"),
        ("mxfp4", {"rotation": "hadamard"}, "rotation"),
        ("int4", {"format": "marlin-24"}, "format"),
        ("int4", {"config_groups": {"a": {"weights": INT4 | {"symmetric": False}}}}, "symmetric"),
    ],
)
def test_an_unknown_setting_is_refused_by_name(tmp_path, form, changes, key):
    make_published("mixtral", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"] = SETTINGS[form] | changes
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert f"{key} is" in refusal("plan", tmp_path, "--ranks", 1)


def test_mxfp4_keeps_its_values_in_gguf_and_a_full_fine_tune_outlasts_them(project, gguf):
    model = Published(project, "mxfp4")
    file = export(model.folder, project.folder / "m.gguf", "--dtype", "mxfp4", kind="gguf")
    (up,) = (t for t in gguf.GGUFReader(file).tensors if t.name == "blk.1.ffn_up_exps.weight")
    expected = model.decoded["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT
    assert torch.tensor(gguf.dequantize(up.data, up.tensor_type)).equal(expected)

    run = model.train("run", "lora.rank=0", "optimizer.lr=1e-3", "optimizer.eps=1e-8")
    output = ["--format", "gguf", "--dtype", "mxfp4", "--output", project.folder / "run.gguf"]
    assert result_of("export", run, *output)["check"]["kept_share"] == pytest.approx(1, abs=0.15)
