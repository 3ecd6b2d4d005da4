"""The hybrids and the other recent families, against the newest transformers and llama.cpp."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from conftest import Project, conclave, metrics, refusal, result_of, write_tokens
from readers import run_in
from recent import FAMILIES, IDS, LENGTH, PROMPT, WRAPPERS
from safetensors.torch import load_file, save_file
from test_answers import assert_greedy, in_batches
from test_export import export, greedy, llama_text

ALL = [*FAMILIES, *WRAPPERS]
TEXT = "Zoë sees a dog, and the dog follows my aunt, who likes the cat"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recent")
    run_in("newest", "recent.py", "make", folder)
    return folder


def on_tokens(project, model):
    write_tokens(project.folder / "tokens.bin", IDS)
    project.config.write_text(
        f"data: {{train: {project.folder}/tokens.bin, shuffle: false, validation_fraction: 0}}\n"
        f"model: {{context_length: {LENGTH}}}\nmoe: {{balance_loss: none, bias_rate: 0}}\n"
        "parallel: {device: cpu}\n"
        f"train: {{steps: 4, batch_size: 6, micro_batch_size: 1, log_every: 1, "
        f"init_from: {model}}}\n"
        "optimizer: {lr: 0.002, warmup_steps: 0, schedule: constant, weight_decay: 0, eps: 1e-3}\n"
    )
    return project


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    """Each model in full on three ranks and with LoRA, and its exports in transformers."""
    found, jobs = {}, {}
    for name in ALL:
        project = on_tokens(Project(tmp_path_factory.mktemp(name)), models / name)
        run = project.train("run", ranks=3)
        lora = project.train("lora", "lora.rank=3", "lora.alpha=5", "optimizer.lr=0.05")
        own = found[name] = SimpleNamespace(
            run=run,
            lora=lora,
            expected=json.loads((models / f"{name}.json").read_text()),
            merged=export(run, project.folder / "merged"),
            adapter=export(lora, project.folder / "adapter", kind="peft"),
            decoded=greedy(lora, TEXT, 6),
            batched=in_batches(
                models / name, project.folder, ["a", TEXT[:50], "Zoë", "a dog", "?"]
            ),
        )
        for row, (_, ids) in enumerate(own.batched):
            jobs[f"{name} row {row}"] = {"model": str(models / name), "ids": ids}
        ids = [*TEXT.encode(), *own.decoded["tokens"]]
        jobs[f"{name} merged"] = {"model": str(own.merged), "ids": IDS[:LENGTH]}
        jobs[f"{name} adapter"] = {
            "model": str(models / name),
            "adapter": str(own.adapter),
            "ids": ids,
        }
    loaded = json.loads(run_in("newest", "recent.py", "load", json.dumps(jobs)))
    for name, own in found.items():
        own.loaded = {form: loaded[f"{name} {form}"] for form in ("merged", "adapter")}
        own.logits = [loaded[f"{name} row {row}"]["logits"] for row in range(len(own.batched))]
    return found


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ALL)
def test_it_trains_decodes_and_exports_as_transformers_has_it(trained, models, name):
    own = trained[name]
    steps = [line[key] for line in metrics(own.run) for key in ("loss", "grad_norm")]
    assert steps == pytest.approx(own.expected["steps"], rel=1e-4, abs=1e-4)
    for loaded in own.loaded.values():
        assert (loaded["remarks"], loaded["class"]) == ([], own.expected["class"])
    assert_close(own.loaded["merged"]["logits"], own.expected["logits"], 1e-3)

    # Ours are the prompt's in one pass, and then a token at a time.
    ours, first = own.decoded["logits"], len(TEXT.encode()) - 1
    assert_close(ours, own.loaded["adapter"]["logits"][first : first + len(ours)], 1e-3)
    assert_close(greedy(own.adapter, TEXT, 6)["logits"], ours, 1e-3)
    untouched = torch.tensor(greedy(models / name, TEXT, 1)["logits"][0])
    assert (untouched - torch.tensor(ours[0])).abs().max() > 0.05


@pytest.mark.parametrize("name", ALL)
def test_batched_completions_are_those_of_transformers(trained, name):
    for (line, _), logits in zip(trained[name].batched, trained[name].logits, strict=True):
        assert_greedy(line, torch.tensor(logits))


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_writes_the_text_of_transformers_and_applies_an_adapter(project, models, name):
    base, file = models / f"{name}-writer", project.folder / "m.gguf"
    done = conclave("export", base, "--format", "gguf", "--output", file, "--json")
    assert "warning" not in done.stderr and json.loads(done.stdout)["family"] == name
    expected = (models / f"{name}.txt").read_text()
    assert len(set(expected)) > 3
    assert llama_text(file, PROMPT, 24) == expected

    options = ["lora.rank=4", "lora.alpha=6", "optimizer.lr=0.05"]
    run = on_tokens(project, base).train("run", *options)
    adapter = [
        "export",
        run,
        "--format",
        "gguf",
        "--adapter",
        "--output",
        project.folder / "a.gguf",
    ]
    if name in ("glm4_moe_lite", "nemotron_h"):
        assert "applies no adapter" in refusal(*adapter)
        return
    conclave(*adapter)
    text = llama_text(file, PROMPT, 12, "--lora", adapter[-1])
    assert text == greedy(run, PROMPT, 12)["text"] != expected[:12]


def test_a_wrapped_model_keeps_its_tower_and_its_prediction_layers(project, models):
    source = shutil.copytree(models / "qwen3_5_moe", project.folder / "source")
    tensors = load_file(models / "qwen3_5_moe/model.safetensors") | {
        "mtp.fc.weight": torch.randn(36, 72)
    }
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    (source / "preprocessor_config.json").write_text('{"patch_size": 2}')
    settings = json.loads((source / "config.json").read_text())
    settings["text_config"]["rope_parameters"]["mrope_section"] = [1, 1, 1]
    (source / "config.json").write_text(json.dumps(settings))
    run = on_tokens(project, source).train("run", "train.steps=1", "model.rope_theta=99")

    whole = export(run, project.folder / "whole")
    exported = load_file(whole / "model.safetensors")
    others = [name for name in tensors if name.startswith(("model.visual.", "mtp."))]
    assert len(others) > 10 and all(exported[name].equal(tensors[name]) for name in others)
    assert json.loads((whole / "preprocessor_config.json").read_text()) == {"patch_size": 2}
    written = json.loads((whole / "config.json").read_text())
    assert written["vision_config"] == settings["vision_config"]
    rope = written["text_config"]["rope_parameters"]
    assert (rope["rope_theta"], rope["mrope_section"]) == (99, [1, 1, 1])

    text = export(run, project.folder / "text", "--trained-only")
    assert json.loads((text / "config.json").read_text())["model_type"] == "qwen3_5_moe_text"
    assert len(load_file(text / "model.safetensors")) == len(exported) - len(others)
    assert not (text / "preprocessor_config.json").exists()
    assert greedy(text, "a", 3) == greedy(whole, "a", 3) == greedy(run, "a", 3)

    other = project.train("other", "train.steps=1", "moe.normalize_top_k=false")
    output = ["--format", "hf", "--output", project.folder / "no"]
    assert "--trained-only" in refusal("export", other, *output)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma4_text", "hidden_size_per_layer_input", 256),
        ("gemma4_text", "num_kv_shared_layers", 2),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 12}}),
        ("nemotron_h", "time_step_limit", [0.001, float("inf")]),
        ("nemotron_h", "mlp_bias", True),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 4),
        ("minimax_m2", "qk_norm_type", "per_head"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name_without_weights(
    tmp_path, models, name, key, value
):
    settings = json.loads((models / name / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {key: value}))
    assert key in refusal("plan", tmp_path, "--ranks", 1)


def test_pythons_bare_infinity_is_read(tmp_path, models):
    folder = shutil.copytree(models / "nemotron_h", tmp_path / "hf")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"time_step_limit": [0, float("inf")]})
    )
    assert greedy(folder, "a", 2) == greedy(models / "nemotron_h", "a", 2)
    assert result_of("export", folder, "--format", "hf", "--output", tmp_path / "out")["check"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("qwen3_5_text", "model.qkv_bias"),
        ("granitemoehybrid", "model.recurrent_bias"),
        ("glm4_moe_lite", "model.dense_layers"),
        ("mistral", "model.sliding_window"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused_by_name(tmp_path, models, name, key):
    assert key in refusal("export", models / name, "--format", "gguf", "--output", tmp_path / "m")
