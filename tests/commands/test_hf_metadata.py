"""What a model brought with it leaves again in its exports, as their readers see them."""

import json
import re
import shutil
import subprocess

import pytest
import torch
import transformers
from conftest import QWEN3, conclave, refusal, result_of
from test_data import QWEN_PATTERN
from test_export import export, load, make_foreign, run_llama
from test_tokenizers import make_tokenizer, save, split_by, template
from tokenizers import pre_tokenizers

CHAT = "{{ bos_token }}{% for m in messages %}«{{ m.content }}»{{ eos_token }}\n{% endfor %}"
SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def parent(project):
    folder = project.folder / "parent"
    ids = {"bos_token_id": 256, "eos_token_id": 257}
    make_foreign(folder, max_position_embeddings=2_000_000, norm_topk_prob=True, **ids)
    edit(folder / "generation_config.json", eos_token_id=[257, 256], pad_token_id=258, **SAMPLING)
    edit(folder / "generation_config.json", _from_model_config=False)
    named = {"bos_token": "<b>", "eos_token": "<e>", "pad_token": "<p>", "padding_side": "left"}
    config = named | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "unused"}
    save(make_tokenizer(special=["<b>", "<e>", "<p>"]), folder, tokenizer_config=config)
    (folder / "chat_template.jinja").write_text(CHAT, newline="\r\n")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "brief.jinja").write_text("{{ messages | length }}")
    return folder


def as_transformers_sees(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    generation = transformers.GenerationConfig.from_pretrained(folder).to_dict()
    keys = ["bos_token_id", "eos_token_id", "pad_token_id"]
    chat = [{"role": "user", "content": "hi"}]
    return {
        "config": [getattr(config, key) for key in [*keys, "max_position_embeddings"]],
        "generation": [generation[key] for key in [*keys, *SAMPLING]],
        "special": tokenizer.special_tokens_map,
        "padded": tokenizer(["a", "abc"], padding=True).input_ids,
        "chat": tokenizer.apply_chat_template(chat, tokenize=False),
        "brief": tokenizer.apply_chat_template(chat, chat_template="brief", tokenize=False),
    }


def test_a_models_settings_last_through_training_resumes_and_exports(project, parent):
    expected = as_transformers_sees(parent)
    assert expected["generation"][1] == [257, 256]
    assert as_transformers_sees(export(parent, project.folder / "direct")) == expected

    lone = project.folder / "lone"
    lone.mkdir()
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(parent / name, lone)
    project.config.write_text(
        f"data: {{train: {project.text}}}\nmodel: {{context_length: 16}}\n"
        "train: {steps: 1, batch_size: 2}\nparallel: {device: cpu}\n"
    )
    options = [f"train.init_from={parent}", f"data.tokenizer={lone}"]
    project.train("run", *options, ranks=2)
    shutil.rmtree(parent)
    run = project.train("run", *options, "train.steps=2")
    child = project.train("child", f"train.init_from={run}", "model.context_length=8")
    assert as_transformers_sees(export(child, project.folder / "hf")) == expected

    file = export(child, project.folder / "model.gguf", kind="gguf")
    arguments = ["-m", file, "-c", 64, "-n", 1, "-p", "hi", "--jinja", "-st", "-v"]
    log = run_llama("llama-completion", *arguments, stderr=subprocess.STDOUT)
    for line in [
        "n_ctx_train += 2000000",
        "BOS token += 256",
        "EOS token += 257",
        "PAD token += 258",
        "EOG token += 256",
        "top_k = 20, top_p = 0.750",
        "temp = 0.500",
        "«hi»",
    ]:
        assert re.search(line, log), line


def test_prepared_data_without_the_models_special_tokens_gets_a_warning(project, parent):
    conclave("prepare", project.text, "--tokenizer", parent, "--output", project.folder / "data")
    theirs = make_tokenizer(special=["<b>", "<e>", "<p>"])
    theirs.post_processor = template(theirs, "<b> $A")
    project.config.write_text(
        f"data: {{train: {project.folder}/data}}\nmodel: {{context_length: 16}}\n"
        "train: {steps: 1, batch_size: 2}\nparallel: {device: cpu}\n"
    )
    project.train("run", f"train.init_from={save(theirs, parent)}")
    assert "do not have the special tokens" in project.log


def test_a_run_with_a_longer_context_than_its_parents_exports_its_own(project):
    parent = project.train("parent", *QWEN3, "train.steps=1")
    for length, expected in [(32, 32), (8, 16)]:
        options = [f"train.init_from={parent}", f"model.context_length={length}", "train.steps=1"]
        folder = export(project.train(str(length), *options), project.folder / f"{length}.hf")
        assert transformers.AutoConfig.from_pretrained(folder).max_position_embeddings == expected


def test_any_of_the_end_of_text_ids_stops_generate(parent):
    options = ["--prompt", "a", "--temperature", 0, "--max-tokens", 8]
    tokens = result_of("generate", parent, *options)["tokens"]
    stop = next(token for token in tokens if token != tokens[0])
    edit(parent / "generation_config.json", eos_token_id=[257, stop])
    assert result_of("generate", parent, *options)["tokens"] == tokens[: tokens.index(stop)]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": None, "rope_scaling": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 50.0, "rope_scaling": {"rope_type": "default"}},
    ],
)
def test_rope_theta_is_found_where_transformers_finds_it(project, rope):
    folder = project.folder / "hf"
    make_foreign(folder)
    edit(folder / "config.json", **rope)
    ids = torch.arange(16)[None]
    again = load(export(folder, project.folder / "again"))
    assert again.config.rope_parameters["rope_theta"] != 1e4
    assert again(ids).logits.equal(load(folder)(ids).logits)


LLAMA3 = split_by(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
SMOLLM = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])


@pytest.mark.parametrize(
    ("splitter", "ignore_merges", "extra", "form"),
    [
        (LLAMA3, True, ["abc"], "<s> $A"),
        (LLAMA3, False, ["abc"], "$A"),
        (SMOLLM, False, ["abc"], "<s> $A </s>"),
        (GPT2, True, [], "$A"),
    ],
)
def test_llama_cpp_gives_the_ids_of_tokenizers(project, splitter, ignore_merges, extra, form):
    merges = [("a", "b"), ("1", "2"), ("12", "12"), ("Ġ", "Ġ")]
    tokens = [*map("".join, merges), *extra]
    theirs = make_tokenizer(tokens, merges, ["<s>", "</s>"], ignore_merges=ignore_merges)
    theirs.pre_tokenizer, theirs.post_processor = splitter, template(theirs, form)
    folder = project.folder / "hf"
    make_foreign(folder, norm_topk_prob=True)
    file = export(save(theirs, folder), project.folder / "model.gguf", kind="gguf")
    text = "abc,ab  1212 abc</s>"
    ids = run_llama("llama-tokenize", "-m", file, "-p", text, "--ids")
    assert json.loads(ids) == theirs.encode(text).ids


def test_gguf_refuses_a_tokenizer_whose_ids_llama_cpp_cannot_give(project):
    folder = project.folder / "hf"
    make_foreign(folder, norm_topk_prob=True)
    whole_words = make_tokenizer(["ab", "abc"], [("a", "b")], ignore_merges=True)
    two_first = make_tokenizer(special=["<s>", "</s>"])
    two_first.post_processor = template(two_first, "</s> <s> $A")
    for theirs, setting in [(whole_words, "ignore_merges"), (two_first, "post_processor")]:
        output = ["--format", "gguf", "--output", project.folder / "model.gguf"]
        assert setting in refusal("export", save(theirs, folder), *output)


@pytest.mark.parametrize(("layers", "largest"), [(10, 20), (12, 24)])
def test_gguf_warns_of_just_the_top_k_that_llama_cpp_has_no_room_for(project, layers, largest):
    folder = project.folder / "hf"
    sizes = {"num_experts": 25, "moe_intermediate_size": 8, "num_hidden_layers": layers}
    make_foreign(folder, norm_topk_prob=True, **sizes)
    for top_k in (largest, largest + 1):
        edit(folder / "config.json", num_experts_per_tok=top_k)
        file = project.folder / f"{top_k}.gguf"
        log = conclave("export", folder, "--format", "gguf", "--output", file).stderr
        assert ("moe.top_k" in log) == (top_k > largest)
        arguments = ["-m", file, "-p", "a", "-n", 1, "-no-cnv"]
        run_llama("llama-completion", *arguments, aborts=top_k > largest)
