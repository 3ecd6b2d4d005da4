"""Small tokenizers in the forms of published models, against tokenizers and llama.cpp."""

import json
import random

import pytest
import tokenizers
import transformers
from conftest import QWEN3, conclave, metrics, refusal, result_of, sample_text
from test_export import export, make_foreign, run_llama
from test_tokenizers import ALPHABET, UNSPLIT, encode, prepare, save, template
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = CONTRACTIONS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
TEKKEN = O200K.replace(CONTRACTIONS + "?", "").replace("{1,3}", "")
# DeepSeek's file has line breaks in the pattern itself.
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        + r"| ?[\p{P}\p{S}]+[\r\n]*|"
        + SPACES
    ).replace(r"\r\n", "\r\n"),
]

WORDS = ["the", "cat", "Zoë", "camelCase", "HTTPServer", "can't", "I'LL", "12345", "7", "日本語"]
WORDS += ["カナ", ".py", "/", "?!", "$", "\n", "\n\n", "\t", " ", " ", " ", " ", "  ", "     "]
MARKED = ["हिन्दी", "ที่"]
UNSEEN = ["🦆", "ß", "<0x41>"]
ADDED = ["<s>", "</s>", "<tool>", "<raw>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def mixture(words, count, seed=1):
    return "".join(random.Random(seed).choices(words, k=count))


def byte_level(family):
    patterns = {"llama3": [LLAMA3], "glm": [LLAMA3], "deepseek": DEEPSEEK, "gpt-oss": [O200K]}
    patterns |= {"qwen3.5": [PRETOKENIZE_REGEX], "tekken": [TEKKEN]}
    steps = [pre_tokenizers.Split(Regex(p), "isolated") for p in patterns.get(family, [])]
    if kept := {"granite4": LLAMA3, "minimax": O200K}.get(family):
        steps = [pre_tokenizers.Split(Regex(kept), "removed", invert=True)]
    steps.append(UNSPLIT if steps else pre_tokenizers.ByteLevel(add_prefix_space=False))
    if family == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Without splitting it learns tokens that cross words, so a wrong split gives other ids.
    theirs.pre_tokenizer = UNSPLIT
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=ALPHABET, show_progress=False)
    words = WORDS + MARKED * (family == "qwen3.5")
    theirs.train_from_iterator([mixture(words, 20, seed) for seed in range(300)], trainer)
    theirs.pre_tokenizer = pre_tokenizers.Sequence(steps)
    theirs.model.ignore_merges = family in ("llama3", "glm", "gpt-oss", "tekken")
    theirs.add_special_tokens(["<s>", "</s>"])
    if family == "llama3":
        theirs.post_processor = template(theirs, "<s> $A")
    if family == "deepseek":
        theirs.normalizer = normalizers.Sequence([])
    if family in ("olmoe", "qwen3.5", "minimax"):
        theirs.normalizer = normalizers.NFC()
    if family == "olmoe":
        theirs.add_tokens([" " * length for length in range(8, 1, -1)])
    return theirs


def sentence_piece(form, splits=False, byte_tokens=BYTES, extra=(), fuse_unk=True):
    """`form` is a prepend_scheme, or "normalizers" for Llama 2's Prepend and Replace."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    lines = [mixture(WORDS, 20, seed).replace(" ", "▁") for seed in range(300)]
    trainer = trainers.BpeTrainer(vocab_size=200, show_progress=False)
    learner.train_from_iterator([part for line in lines for part in line.split("\n")], trainer)
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *byte_tokens, *learnt["vocab"], *extra]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)},
        [tuple(merge) for merge in learnt["merges"]],
        unk_token="<unk>",
        fuse_unk=fuse_unk,
        byte_fallback=bool(byte_tokens),
    )
    theirs = tokenizers.Tokenizer(model)
    if form == "normalizers":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        theirs.normalizer = normalizers.Sequence(steps)
    else:
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=form, split=splits)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    theirs.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    theirs.add_special_tokens(["<unk>", "<s>", "</s>"])
    theirs.post_processor = template(theirs, "<s> $A")
    return theirs


def with_added_tokens(theirs):
    theirs.add_tokens(["<tool>", "ß", AddedToken("<raw>", normalized=False)])
    return theirs


def model_with(theirs, folder, **files):
    make_foreign(folder, vocab_size=theirs.get_vocab_size(), norm_topk_prob=True)
    return save(theirs, folder, **files)


def through_gguf(theirs, folder, text, **files):
    """llama.cpp's ids for the text, and the export's warnings."""
    file = folder / "model.gguf"
    done = conclave(
        "export", model_with(theirs, folder / "hf", **files), "--format", "gguf", "--output", file
    )
    return json.loads(run_llama("llama-tokenize", "-m", file, "-p", text, "--ids")), done.stderr


BYTE_LEVEL = ["granite", "smollm", "llama3", "glm", "olmoe", "deepseek", "gpt-oss"]
BYTE_LEVEL += ["qwen3.5", "tekken", "granite4", "minimax"]


@pytest.mark.parametrize("family", BYTE_LEVEL)
def test_byte_level_families_give_the_ids_of_tokenizers(tmp_path, family):
    theirs = byte_level(family)
    text = mixture([*WORDS, *UNSEEN, *ADDED, "e\u0301", "Éé", "\r\n", "हिन्दी", "½"], 3000)
    assert encode(save(theirs, tmp_path), text) == theirs.encode(text).ids


@pytest.mark.parametrize("family", BYTE_LEVEL)
def test_llama_cpp_gives_the_ids_of_byte_level_families(tmp_path, family):
    theirs = byte_level(family)
    words = [word for word in WORDS if word != "Zoë"] + MARKED * (family == "qwen3.5")
    text = mixture(words + UNSEEN + ADDED, 1000)
    ids, log = through_gguf(theirs, tmp_path, text)
    assert ids == theirs.encode(text).ids
    assert ("approximates" in log) == (family in ("gpt-oss", "tekken", "minimax"))


def test_a_split_that_may_drop_text_is_refused(tmp_path):
    theirs = byte_level("granite4")
    theirs.pre_tokenizer[0] = pre_tokenizers.Split(Regex(r"\w+"), "removed", invert=True)
    file = save(theirs, tmp_path) / "tokenizer.json"
    assert "Split pre-tokenizer of another form" in refusal("tokenizer", "encode", file, file)


def test_gguf_refuses_a_token_that_only_llama_cpp_would_make(tmp_path):
    fields = json.loads(byte_level("tekken").to_str())
    fields["model"] |= {"ignore_merges": False, "merges": fields["model"]["merges"][:5]}
    folder = model_with(tokenizers.Tokenizer.from_str(json.dumps(fields)), tmp_path / "hf")
    message = refusal("export", folder, "--format", "gguf", "--output", tmp_path / "a.gguf")
    assert "never make the token" in message


def test_qwen3_5s_vocab_json_keeps_marks_in_their_words(tmp_path):
    theirs = byte_level("qwen3.5")
    theirs.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_moe"}')
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = mixture([*WORDS, *MARKED, "e\u0301"], 300)
    assert encode(tmp_path, text) == theirs.encode(text).ids


def gemma(merges=(), **options):
    """transformers' own class. As in the published one, only line breaks merge with them."""
    learnt = json.loads(sentence_piece("never").to_str())["model"]
    merges = [("\n", "\n"), *merges, *map(tuple, learnt["merges"])]
    pieces = ["<pad>", "<eos>", "<bos>", "<mask>", "\n", *learnt["vocab"], *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    markup = ["<turn|>", "<|channel>"]
    theirs = transformers.GemmaTokenizer(vocabulary, merges, extra_special_tokens=markup, **options)
    return theirs.backend_tokenizer


@pytest.mark.parametrize(("merges", "kind"), [([], "gemma4"), ([("\n", "▁")], "llama")])
def test_gemma_has_the_same_ids_in_transformers_here_and_in_llama_cpp(tmp_path, merges, kind, gguf):
    theirs = gemma(merges, add_bos_token=True)
    text = " " + mixture([*WORDS, *UNSEEN, "<turn|>", "<|channel>", "▁"], 1000)
    ids, log = through_gguf(theirs, tmp_path, text)
    assert ids == encode(tmp_path / "hf", text) == theirs.encode(text).ids
    assert "warning" not in log
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    assert fields["tokenizer.ggml.model"].contents() == kind
    types = fields["tokenizer.ggml.token_type"].contents()
    assert types[theirs.token_to_id("<|channel>")] == gguf.TokenType.USER_DEFINED


def test_gguf_warns_that_llama_cpp_gives_gemma_a_bos(tmp_path):
    theirs = gemma()
    named = {"bos_token": "<bos>", "eos_token": "<eos>"}
    ids, log = through_gguf(theirs, tmp_path, "the cat", tokenizer_config=named)
    assert ids == [theirs.token_to_id("<bos>"), *theirs.encode("the cat").ids]
    assert "BOS" in log


@pytest.mark.parametrize(
    "options",
    [
        {"form": "normalizers"},
        {"form": "first"},
        {"form": "always"},
        {"form": "never"},
        {"form": "first", "splits": True},
        {"form": "always", "byte_tokens": []},
        {"form": "always", "byte_tokens": BYTES[:128], "fuse_unk": False},
    ],
)
def test_sentence_piece_forms_give_the_ids_of_tokenizers(tmp_path, options):
    theirs = with_added_tokens(sentence_piece(**options))
    texts = [mixture([*WORDS, *UNSEEN, *ADDED * 2, "▁"], 1 + i % 12, i) for i in range(600)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    ids, _ = prepare(save(theirs, tmp_path / "tokenizer"), tmp_path / "out", tmp_path / "a.jsonl")
    expected = []
    for own in (theirs.encode(text, add_special_tokens=False).ids for text in texts):
        expected += [1] * (own[:1] != [1]) + own + [2] * (own[-1:] != [2])
    assert ids == expected


def test_an_older_metaspace_prefixes_and_splits(tmp_path):
    theirs = sentence_piece("always", splits=True)
    older = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    fields = json.loads(theirs.to_str()) | {"pre_tokenizer": older}
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    text = "the" + mixture(WORDS + ADDED, 300)
    assert encode(tmp_path, text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("form", "name"), [("normalizers", "a.txt"), ("first", "a.jsonl"), ("always", "a.txt")]
)
def test_a_long_document_gets_the_ids_of_the_whole(tmp_path, form, name):
    theirs = sentence_piece(form)
    text = mixture(WORDS, 700_000 if name == "a.jsonl" else 300_000)
    contents = json.dumps({"text": text}) if name == "a.jsonl" else text
    (tmp_path / name).write_bytes(contents.encode())
    ids, _ = prepare(save(theirs, tmp_path / "tokenizer"), tmp_path / "out", tmp_path / name)
    assert ids == [*theirs.encode(text).ids, 2]


def test_a_sentence_piece_tokenizer_survives_training_and_export(project):
    theirs = sentence_piece("first")
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    folder = save(theirs, project.folder / "tokenizer", tokenizer_config=named)
    # The vocabulary lacks the duck, so the model learns to write byte tokens too.
    project.text.write_text("Zoë the 🦆 cat " * 300)
    options = ["train.steps=60", "optimizer.schedule=constant", f"data.tokenizer={folder}"]
    run = project.train("run", *QWEN3, *options)
    ours = result_of("generate", run, "--prompt", "Zoë", "--temperature", 0, "--max-tokens", 20)
    assert " 🦆" in ours["text"]
    whole = theirs.decode(theirs.encode("Zoë").ids + ours["tokens"])
    # The library gives up on a whole run of byte tokens if its last character is cut short.
    assert ("Zoë" + ours["text"]).startswith(whole.rstrip("\ufffd"))

    exported = export(run, project.folder / "hf")
    assert (exported / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    again = transformers.AutoTokenizer.from_pretrained(exported)
    assert (again.unk_token_id, again.bos_token_id, again.eos_token_id) == (0, 1, 2)
    text = sample_text(5) + "</s>the"
    assert again.encode(text) == encode(exported, text) == theirs.encode(text).ids


def test_tokenizers_that_differ_only_in_their_prefix_do_not_share_data(project):
    data = project.folder / "data"
    prepare(save(sentence_piece("first"), project.folder / "first"), data, project.text)
    other = save(sentence_piece("never"), project.folder / "never")
    assert "another tokenizer" in project.refusal(
        "run", f"data.train={data}", f"data.tokenizer={other}"
    )


def test_a_lone_tokenizer_model_is_refused_with_the_way_to_convert_it(project):
    folder = project.folder / "hf"
    make_foreign(folder)
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    for arguments in [
        ("tokenizer", "encode", folder, project.text),
        ("export", folder, "--format", "hf", "--output", project.folder / "out"),
    ]:
        message = refusal(*arguments)
        assert "tokenizer.model" in message
        assert "save_pretrained" in message


def test_other_sentence_piece_forms_are_refused_by_name(project):
    good = json.loads(sentence_piece("first").to_str())
    metaspace, digits = good["pre_tokenizer"], {"type": "Digits", "individual_digits": True}
    file = project.folder / "tokenizer.json"
    for change, name in [
        ({"pre_tokenizer": metaspace | {"replacement": "_"}}, "replacement"),
        ({"pre_tokenizer": metaspace | {"prepend_scheme": "last"}}, "prepend_scheme"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, metaspace]}}, "Digits"),
        ({"pre_tokenizer": None}, "Metaspace"),
        ({"normalizer": {"type": "Prepend", "prepend": "x"}}, "Prepend"),
        ({"normalizer": {"type": "NFC"}}, "NFC"),
        ({"model": good["model"] | {"ignore_merges": True}}, "ignore_merges"),
    ]:
        file.write_text(json.dumps(good | change))
        assert name in refusal("tokenizer", "encode", file, project.text)


@pytest.mark.parametrize("form", ["normalizers", "never", "first", "always"])
def test_llama_cpp_gives_the_ids_of_sentence_piece_forms_or_is_warned_of(tmp_path, form):
    theirs = sentence_piece(form)
    is_exact = form in ("normalizers", "never")
    text = " " + mixture(WORDS + UNSEEN + ADDED, 1000) if is_exact else "a" + mixture(WORDS, 1000)
    ids, log = through_gguf(theirs, tmp_path, text)
    assert ids == theirs.encode(text).ids
    assert ("prepend_scheme" in log) != is_exact


def test_gguf_warns_of_added_tokens_that_the_normalizers_change(tmp_path):
    theirs = with_added_tokens(sentence_piece("normalizers"))
    ids, log = through_gguf(theirs, tmp_path, "the <tool>")
    assert ids != theirs.encode("the <tool>").ids
    assert '"normalized"' in log


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"byte_tokens": BYTES[:128]}, "byte_fallback"),
        ({"splits": True}, "split"),
        ({"extra": ["x", "z", "xz"]}, '"xz"'),
    ],
)
def test_gguf_refuses_sentence_piece_forms_that_llama_cpp_lacks(tmp_path, options, cause):
    folder = model_with(sentence_piece("first", **options), tmp_path / "hf")
    assert cause in refusal("export", folder, "--format", "gguf", "--output", tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("kind", "flag", "form", "expected"),
    [
        ("LlamaTokenizerFast", True, "$A", "<s> $A"),
        ("PreTrainedTokenizerFast", True, "$A </s>", "<s> $A </s>"),
        ("LlamaTokenizerFast", True, "<s> $A", "<s> $A"),
        ("LlamaTokenizerFast", False, "<s> $A", "$A"),
        ("PreTrainedTokenizerFast", False, "<s> $A", "<s> $A"),
    ],
)
def test_add_bos_token_is_obeyed_and_exported(tmp_path, kind, flag, form, expected):
    theirs, text = byte_level("deepseek"), "the cat"
    theirs.post_processor = template(theirs, form)
    folder = model_with(theirs, tmp_path / "hf")
    settings = {"tokenizer_class": kind, "add_bos_token": flag, "bos_token": {"content": "<s>"}}
    save(theirs, folder, tokenizer_config=settings)
    theirs.post_processor = template(theirs, expected)
    ids = theirs.encode(text).ids
    again = export(folder, tmp_path / "again")
    assert encode(folder, text) == encode(again, text) == ids
    assert transformers.AutoTokenizer.from_pretrained(again).encode(text) == ids
    written = json.loads((again / "tokenizer_config.json").read_text())
    assert written.get("add_bos_token", False) == ("<s>" in expected)
    file = export(folder, tmp_path / "model.gguf", kind="gguf")
    assert json.loads(run_llama("llama-tokenize", "-m", file, "-p", text, "--ids")) == ids


def test_what_was_stored_without_the_bos_token_keeps_its_ids(project):
    theirs = byte_level("deepseek")
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>"}
    folder = save(theirs, project.folder / "tokenizer", tokenizer_config=settings)
    tokens, named = project.folder / "tokens", f"data.tokenizer={folder}"
    prepare(folder, tokens, project.text)
    whole = project.train("whole", named)
    project.train("run", named, "--stop-at-step=4")
    save(theirs, folder, tokenizer_config=settings | {"add_bos_token": True})
    assert metrics(project.train("run", named), "loss") == metrics(whole, "loss")
    assert metrics(project.train("new", named), "loss") != metrics(whole, "loss")
    run = project.train("prepared", named, f"data.train={tokens}")
    assert encode(export(run, project.folder / "hf"), "cat") == theirs.encode("cat").ids
