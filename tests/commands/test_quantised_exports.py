"""Quantised GGUF files, against the gguf package and llama.cpp."""

import numpy as np
import pytest
import torch
from conftest import conclave, refusal, result_of
from conversations import Chats
from published import make_writer
from safetensors.torch import load_file, save_file
from test_export import export, greedy, llama_text, run_llama

# The experts' rows of 96 are not whole blocks of 256.
SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 4}


def tensors_of(gguf, file):
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(file).tensors
    }


def as_gguf(model, file, dtype, *options):
    return export(model, file, "--dtype", dtype, *options, kind="gguf")


@pytest.mark.parametrize(
    ("dtype", "theirs", "formats"),
    [
        ("q8_0", "Q8_0", {"Q8_0"}),
        ("q4_k_m", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}),
        ("mxfp4", "MXFP4_MOE", {"MXFP4", "Q8_0"}),
    ],
)
def test_it_has_the_formats_and_the_errors_of_llama_quantize(
    tmp_path, gguf, dtype, theirs, formats
):
    make_writer("mixtral", tmp_path / "hf", **SIZES)
    exact = as_gguf(tmp_path / "hf", tmp_path / "exact.gguf", "fp32")
    run_llama("llama-quantize", exact, tmp_path / "theirs.gguf", theirs)
    ours = as_gguf(tmp_path / "hf", tmp_path / "ours.gguf", dtype)
    files = [tensors_of(gguf, file) for file in (exact, ours, tmp_path / "theirs.gguf")]
    errors = {}
    for name, (_, values) in files[0].items():
        assert files[1][name][0] == files[2][name][0], name
        own = np.array([np.square(file[name][1] - values).sum() for file in files[1:]])
        errors[files[1][name][0]] = errors.get(files[1][name][0], 0) + own
    assert errors.keys() == formats | {"F32"}
    for kind, (found, expected) in errors.items():
        assert np.sqrt(found) <= 1.02 * np.sqrt(expected), kind
    assert len(llama_text(ours, "TheQuickBrownFox", 4)) == 4


@pytest.mark.parametrize(
    ("form", "dtype"), [("q4_k", "q4_k_m"), ("mxfp4", "mxfp4"), ("q8_0", "q8_0")]
)
def test_a_small_adapter_outlasts_its_bases_grid(project, gguf, form, dtype):
    chats = Chats(project)
    chats.make_model("mixtral", usual=True, **SIZES)
    options = [f"lora.base_format={form}", "lora.rank=4", "train.precision=fp32", "train.steps=3"]
    untrained = chats.train("untrained", *options, "optimizer.lr=0")
    run = chats.train("run", *options, f"optimizer.lr={2e-4 if form == 'q8_0' else 3e-3}")
    output = ["--format", "gguf", "--dtype", dtype, "--output", project.folder / "m.gguf"]
    assert result_of("export", run, *output)["check"]["kept_share"] == pytest.approx(1, abs=0.1)

    found = tensors_of(gguf, output[-1])
    before, after = (
        tensors_of(gguf, as_gguf(model, model.with_suffix(".gguf"), "fp32"))
        for model in (untrained, run)
    )
    same = tensors_of(gguf, as_gguf(untrained, project.folder / "same.gguf", dtype))
    for name in ("blk.1.ffn_up_exps.weight", *(["blk.1.attn_q.weight"] if form != "mxfp4" else [])):
        # The gguf package decodes the base's blocks to the bits that the run computed with.
        assert found[name][0] == form.upper() and np.array_equal(same[name][1], before[name][1])
        trained, kept = (file[name][1] - before[name][1] for file in (after, found))
        assert (trained * kept).sum() / np.square(trained).sum() == pytest.approx(1, abs=0.2)
        assert (kept == 0).mean() > 0.8  # so rounding to nearest would have kept almost none


def test_an_export_that_would_undo_the_training_is_refused(project, gguf):
    chats = Chats(project)
    chats.make_model("mixtral", usual=True, **SIZES)
    # These experts lie on MXFP4's grid, though nothing says so.
    kind, tensors = gguf.GGMLQuantizationType.MXFP4, load_file(chats.model / "model.safetensors")
    for name, value in tensors.items():
        values = (
            gguf.dequantize(gguf.quantize(value.numpy(), kind), kind)
            if "experts" in name
            else value
        )
        tensors[name] = torch.as_tensor(values).clone().clamp(-0.375, 0.375)
    save_file(tensors, chats.model / "model.safetensors", {"format": "pt"})
    run = chats.train(
        "run", "lora.rank=4", "lora.targets=[experts]", "train.steps=3", "train.precision=fp32"
    )
    file = project.folder / "m.gguf"
    output = ["export", run, "--format", "gguf", "--output", file, "--dtype"]
    assert "of what training changed" in refusal(*output, "mxfp4")
    assert not file.exists()
    conclave(*output, "q8_0")


def test_llama_cpp_answers_as_a_run_on_a_quantised_base_does(project):
    chats = Chats(project)
    chats.make_model("mixtral", usual=True, **SIZES)
    chats.write([chats.row(question, "yes sir") for question in ["ab", "ba", "c", "abc"]])
    options = ["lora.rank=8", "lora.base_format=q4_k", "train.steps=40", "optimizer.lr=0.005"]
    run = chats.train("run", *options, "train.micro_batch_size=4", "train.log_every=40")
    prompt = "u:ab<|endoftext|>a:"
    assert greedy(run, prompt, 7)["text"] == "yes sir"
    assert llama_text(as_gguf(run, project.folder / "m.gguf", "q4_k_m"), prompt, 7) == "yes sir"
    base = as_gguf(chats.model, project.folder / "base.gguf", "q4_k_m")
    adapter = as_gguf(run, project.folder / "adapter.gguf", "fp16", "--adapter")
    assert (
        llama_text(base, prompt, 7, "--lora", adapter) == "yes sir" != llama_text(base, prompt, 7)
    )


def test_what_cannot_be_written_is_named(project):
    folder, output = project.folder / "hf", ["--output", project.folder / "out"]
    make_writer("mixtral", folder)
    assert "--format gguf" in refusal(
        "export", folder, "--format", "hf", "--dtype", "q8_0", *output
    )
    assert "lora.rank" in refusal("export", folder, "--format", "gguf", "--adapter", *output)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.k_proj.weight"][2, 5] = 1e30
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    message = refusal("export", folder, "--format", "gguf", "--dtype", "q8_0", *output)
    assert "blk.1.attn_k.weight cannot be held in q8_0" in message
