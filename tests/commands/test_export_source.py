"""What came with a published model leaves with its exports, under a model card."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from conftest import ROOT, conclave, metrics, refusal
from conversations import Chats
from faults import contents
from test_export import export, load, make_foreign, run_llama
from test_hf_metadata import edit
from test_lora import import_peft
from test_published_files import read_weights, rewrite
from test_tokenizers import make_tokenizer, save

FILES = {
    "LICENSE": "\N{COPYRIGHT SIGN} Someone\r\n".encode("cp1252"),
    "tokenizer.model": bytes(range(256)),
    "special_tokens_map.json": b'{"eos_token": "<|endoftext|>"}',
}
KEYS = {"ep_size": 1, "seq_aux": True, "unheard_of": {"deep": [1.5, None]}, "moe_layer_freq": 1}
CARD = "---\nlicense: other\nlicense_name: 'own: terms'\ntags: [x]\n---\n# A model\n"


def config_of(folder, name="config"):
    return json.loads((folder / f"{name}.json").read_text())


def card_of(folder):
    _, header, text = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(header), text


@pytest.fixture
def chats(project):
    chats = Chats(project)
    chats.make_model("deepseek_v3")
    chats.untrained = {
        "model.layers.3.eh_proj.weight": torch.randn(36, 72).bfloat16(),
        "model.layers.3.mlp.gate.e_score_correction_bias": torch.randn(12),
        "model.layers.3.embed_tokens.weight": torch.randn(257, 36),
    }
    weights = read_weights(chats.model) | chats.untrained
    rewrite(chats.model, weights, num_nextn_predict_layers=1, **KEYS)
    edit(chats.model / "tokenizer_config.json", errors="replace")
    for name, data in (FILES | {"README.md": CARD.encode(), "notes.txt": b"mine"}).items():
        (chats.model / name).write_bytes(data)
    return chats


@pytest.mark.parametrize("settings", [[], ["lora.rank=2"], ["moe.top_k=2", "model.rope_theta=90"]])
def test_keys_files_and_tensors_leave_unchanged_after_two_runs(chats, settings):
    first = chats.train("first", "train.steps=1")
    run = chats.train("run", "train.steps=1", f"train.init_from={first}", *settings, ranks=2)
    folder = export(run, chats.project.folder / "out", "--dtype", "fp16")
    assert contents(folder).items() >= FILES.items() and not (folder / "notes.txt").exists()
    assert config_of(folder, "tokenizer_config")["errors"] == "replace"
    weights = read_weights(folder)
    kept = {name: weights[name] for name in chats.untrained}
    torch.testing.assert_close(kept, chats.untrained, rtol=0, atol=0)
    before, after = config_of(chats.model), config_of(folder)
    changed = {key for key in before if before[key] != after[key]}
    expected = {"num_experts_per_tok", "rope_theta", "rope_parameters"} if settings[1:] else set()
    assert changed == expected | {"conclave", "dtype", "torch_dtype"}
    assert card_of(folder)[0].items() >= {"license": "other", "license_name": "own: terms"}.items()


@pytest.mark.parametrize("rank", [0, 2])
def test_a_source_that_has_gone_or_changed_is_named(chats, rank):
    first = chats.train("first", "train.steps=1")
    run = chats.train("run", "train.steps=1", f"train.init_from={first}", f"lora.rank={rank}")
    moved = shutil.move(chats.model, chats.project.folder / "moved")
    command = ["export", run, "--format", "hf", "--output"]
    message = refusal(*command, run.parent / "no", ranks=2)
    assert "--base" in message and "--trained-only" in message
    found = export(run, run.parent / "found", "--base", moved)
    assert read_weights(found).keys() >= chats.untrained.keys()

    bare = export(run, run.parent / "bare", "--trained-only")
    assert config_of(bare)["num_nextn_predict_layers"] == 0
    assert (bare / "LICENSE").read_bytes() == FILES["LICENSE"]
    load(bare, experts_implementation="eager")
    rewrite(moved, read_weights(moved) | {name: -t for name, t in chats.untrained.items()})
    assert "has other tensors" in refusal(*command, run.parent / "no", "--base", moved)


def test_files_that_new_tokens_would_contradict_stay_behind(chats):
    run = chats.train("run", "train.steps=1", "data.new_tokens=['<new>']")
    assert "new tokens" in refusal("export", run, "--format", "hf", "--output", run.parent / "no")
    folder = export(run, run.parent / "out", "--trained-only")
    assert (folder / "tokenizer.model").exists()
    assert not (folder / "special_tokens_map.json").exists()


def test_a_deepseek_from_scratch_has_the_key_that_sglang_needs(project):
    options = [f"data.train={project.text}", "model.context_length=16", "parallel.device=cpu"]
    options += ["train.steps=1", "train.batch_size=4", "train.eval_tokens=16"]
    run = project.folder / "run"
    conclave("train", ROOT / "configs/families/deepseek-v3.yaml", f"output={run}", *options)
    assert config_of(export(run, project.folder / "hf", "--no-check"))["moe_layer_freq"] == 1


def test_a_token_beyond_the_embeddings_is_left_out(project):
    folder = project.folder / "hf"
    make_foreign(folder, vocab_size=257, norm_topk_prob=True)
    theirs = make_tokenizer(special=["<|endoftext|>", "<image>"])
    save(theirs, folder, tokenizer_config={"pad_token": "<image>"}, added_tokens={"<image>": 257})
    project.config.write_text(
        f"data: {{train: {project.text}}}\ntrain: {{steps: 1, batch_size: 2, init_from: {folder}}}"
    )
    run, text = project.train("run"), "a<|endoftext|>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(run, project.folder / "again"))
    assert len(tokenizer) == 257 and tokenizer.encode(text) == theirs.encode(text).ids
    file = export(run, project.folder / "model.gguf", kind="gguf")
    ids = run_llama("llama-tokenize", "-m", file, "-p", text, "--ids")
    assert json.loads(ids) == theirs.encode(text).ids


def test_the_card_has_the_base_settings_and_scores_and_names_stay_text(chats):
    odd = chats.file.rename(chats.file.with_name("<b>a|b_c_`.jsonl"))
    options = ["train.steps=2", "lora.rank=2", f"data.train={odd}", "data.validation_fraction=0.2"]
    run = chats.train("run", *options)
    for kind, library in [("hf", "transformers"), ("peft", "peft")]:
        header, text = card_of(export(run, run.parent / library, kind=kind))
        assert (header["library_name"], header["license"]) == (library, "other")
        assert "a local model, hf," in text and str(run.parent) not in text
        assert "| `lora.rank` | `2` |" in text and "| `optimizer.lr` | `0.003` |" in text
        assert f"| Validation loss | {metrics(run)[-1]['val_loss']:.4f} | 2 |" in text
        assert "| &#60;b&#62;a&#124;b&#95;c&#95;&#96;.jsonl |" in text


@pytest.mark.parametrize("kind", ["hf", "peft"])
def test_the_cards_example_loads_the_export(project, monkeypatch, kind):
    import_peft()
    chats = Chats(project)
    chats.make_model("llama")
    folder = export(
        chats.train("run", "lora.rank=2", "train.steps=1"), project.folder / "out", kind=kind
    )
    monkeypatch.chdir(folder)
    exec(card_of(folder)[1].split("```python\n")[1].split("```")[0], names := {})
    prompt = names["tokenizer"]("ab", return_tensors="pt")
    assert names["model"].generate(**prompt, max_new_tokens=1).shape == (1, 3)
