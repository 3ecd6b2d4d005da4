"""Kimi's tiktoken.model, against tiktoken, transformers and llama.cpp."""

import base64
import json
import random

import pytest
import tiktoken
import tokenizers
import transformers
from conftest import conclave, refusal
from test_export import export, make_foreign, run_llama
from test_published_tokenizers import CONTRACTIONS, LEAD, LOWER, SPACES, UPPER, WORDS, mixture
from test_tokenizers import encode

UPPER, LOWER = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (UPPER, LOWER))
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + SPACES
)
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<think>", 255: "[PAD]"}
HARD = [*WORDS, "々", "〇", "。", "e\u0301", "हिन्दी", "aaaaa", "abab", "🦆", "\r\n", "ǅ"]  # noqa: RUF001


def random_tokens(words):
    """Pieces of text in any order, so some tokens have several merges and others have none."""
    draw, text = random.Random(1), mixture(words, 2000).encode()
    starts = (draw.randrange(len(text)) for _ in range(3000))
    pieces = [text[start : start + draw.randint(2, 6)] for start in starts]
    return list(dict.fromkeys([bytes([byte]) for byte in range(256)] + pieces))


def save_kimi(folder, tokens):
    """Returns what Kimi's class makes of these files."""
    folder.mkdir(exist_ok=True)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {len(tokens) + i: text for i, text in NAMED.items()}
    settings = {
        "added_tokens_decoder": {
            i: {"content": text, "special": text != "<think>"} for i, text in named.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = range(len(tokens), len(tokens) + 256)
    theirs = tiktoken.Encoding(
        "kimi",
        pat_str=PATTERN,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={named.get(i, f"<|reserved_token_{i}|>"): i for i in ids},
    )
    return lambda text: theirs.encode(text, allowed_special="all")


def test_kimis_ids_survive_training_and_export(project):
    folder, tokens = project.folder / "hf", random_tokens(HARD)
    make_foreign(folder, vocab_size=len(tokens) + 256, norm_topk_prob=True)
    theirs = save_kimi(folder, tokens)
    text = mixture([*HARD, *NAMED.values(), f"<|reserved_token_{len(tokens) + 5}|>"], 5000, 2)
    assert encode(folder, text) == theirs(text)

    project.config.write_text(
        f"train: {{init_from: {folder}, steps: 1, batch_size: 2}}\ndata: {{train: {project.text}}}"
    )
    exported = export(project.train("run"), project.folder / "again")
    again = transformers.AutoTokenizer.from_pretrained(exported)
    assert again.encode(text) == encode(exported, text) == theirs(text)
    assert again.decode(theirs(text)) == text
    assert again.decode(theirs("<think>[EOS]"), skip_special_tokens=True) == "<think>"
    assert (exported / "tiktoken.model").read_bytes() == (folder / "tiktoken.model").read_bytes()


def test_llama_cpp_gives_kimis_ids_or_is_warned_of(tmp_path):
    words = ["the", " cat", " Zoë", " can't", "12345", "日本語", "?!", "\n", "\n\n", "  "]
    tokens = random_tokens(words)
    tokens.append(b" unheard")
    make_foreign(tmp_path / "hf", vocab_size=len(tokens) + 256, norm_topk_prob=True)
    theirs = save_kimi(tmp_path / "hf", tokens)
    file = tmp_path / "model.gguf"
    log = conclave("export", tmp_path / "hf", "--format", "gguf", "--output", file).stderr
    assert "approximates" in log
    assert "lacks ignore_merges" in log

    again = export(tmp_path / "hf", tmp_path / "again")
    merging = tokenizers.Tokenizer.from_file(str(again / "tokenizer.json"))
    merging.model.ignore_merges = False
    text = mixture([*words, "<|im_end|>"], 1000)
    ids = json.loads(run_llama("llama-tokenize", "-m", file, "-p", text, "--ids"))
    assert ids == merging.encode(text).ids
    assert merging.encode(" unheard").ids != theirs(" unheard")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("tiktoken.model", "YWI= 256", "YW*= 256", "tiktoken.model:257: expected a token in"),
        ("tiktoken.model", "YWI= 256", "YWI=", "tiktoken.model:257: expected a token in"),
        ("tiktoken.model", "YWI= 256\n", "", "tiktoken.model:257: expected the rank 256"),
        ("tiktoken.model", "YWI= 256", "YWJi 256", "256 and 257 have the same token"),
        ("tiktoken.model", "YWI= 256", "YWJi" * 700 + " 256", "over 2048 bytes"),
        ("tiktoken.model", "AA== 0", "AAA= 0", "no token for the byte 0"),
        ("tiktoken.model", "YWJi 257\n", "", "cut short"),
        ("tokenizer_config.json", '"258"', '"7"', "the id 7"),
        ("tokenizer_config.json", "<think>", "[EOS]", "second id to [EOS]"),
        ("tokenizer_config.json", '"<think>"', "5", "not what was expected"),
        ("tokenizer_config.json", "tokenization_kimi", "other", "lacks its split pattern"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_files_are_refused_by_name(tmp_path, name, old, new, cause):
    save_kimi(tmp_path, [bytes([byte]) for byte in range(256)] + [b"ab", b"abb"])
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    assert cause in refusal("tokenizer", "encode", tmp_path, tmp_path / name)
