"""Tokenizers against Hugging Face's library, `prepare`, and the token files of other trainers."""

import functools
import gzip
import http.server
import json
import math
import os
import random
import shutil
import struct
import subprocess
import sys
import threading
import unicodedata

import numpy as np
import pytest
import tokenizers
import transformers
from conftest import (
    ROOT,
    conclave,
    metrics,
    refusal,
    result_of,
    sample_text,
    shared_file,
    write_tokens,
)
from tokenizers import pre_tokenizers

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def random_unicode(seed, pieces):
    """Characters of every script, among the sequences that split patterns treat specially."""
    draw = random.Random(seed)
    assigned = [
        chr(c)
        for c in range(1, 0x30000)
        if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs")
    ]
    special = [
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "'s",
        "'LL",
        "'",
        ".",
        "123",
        "e\u0301",
        "\u180e",
        "\xa0",
        "\x85",
        "\x1c",
        "<|endoftext|>",
        "<|im",
        "<think>",
        "😀",
        " the",
        "ing",
    ]
    return "a" + "".join(
        draw.choice(draw.choice([assigned, special, special])) for _ in range(pieces)
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text").write_bytes((sample_text(500) + random_unicode(1, 30_000)).encode())
    conclave(
        "tokenizer", "train", folder / "text", "--vocab-size", 1500, "--output", folder / "ours"
    )
    return folder / "ours"


@pytest.fixture(params=["trained", "gpt2", "qwen"])
def pair(request, trained, tmp_path):
    """One of our TOKENIZER arguments, and the same tokenizer in Hugging Face's library."""
    if request.param == "trained":
        return trained, tokenizers.Tokenizer.from_file(str(trained / "tokenizer.json"))
    if request.param == "gpt2":
        folder = shared_file("gpt2")
        files = tokenizers.models.BPE.read_file(f"{folder}/vocab.json", f"{folder}/merges.txt")
        theirs = tokenizers.ByteLevelBPETokenizer(*files)
        theirs.add_special_tokens(["<|endoftext|>"])
        return folder, theirs
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.normalizer = tokenizers.normalizers.NFC()
    theirs.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    theirs.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    theirs.train_from_iterator([sample_text(500), random_unicode(1, 30_000)], trainer)
    theirs.add_special_tokens(["<|endoftext|>", "<|im", "<|im'"])
    theirs.add_tokens(["<think>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json", theirs


def encode(tokenizer, file, **options):
    return [
        int(word)
        for word in conclave("tokenizer", "encode", tokenizer, file, **options).stdout.split()
    ]


def prepare(inputs, output, *options, tokenizer="bytes"):
    """The ids in the shards, read as docs/data.md describes them: training, then validation."""
    conclave("prepare", *inputs, "--tokenizer", tokenizer, "--output", output, *options)
    shards = sorted(output.glob("*.bin"))
    return np.concatenate([np.fromfile(shard, "<u2", offset=1024) for shard in shards]).tolist()


def test_ids_equal_those_of_the_tokenizers_library_on_random_unicode(pair, tmp_path):
    ours, theirs = pair
    text = random_unicode(2, 60_000) + "\0" + "a" * 5000 + " " * 5000
    (tmp_path / "text").write_bytes(text.encode())
    ids = encode(ours, tmp_path / "text")
    assert ids == theirs.encode(text).ids
    if theirs.normalizer is None:
        assert theirs.decode(ids, skip_special_tokens=False) == text


def test_ids_equal_those_of_the_tokenizers_library_on_shakespeare(pair):
    ours, theirs = pair
    file = shared_file("tinyshakespeare.txt")
    assert encode(ours, file) == theirs.encode(file.read_text()).ids


def test_a_long_text_is_cut_into_blocks_without_changing_an_id(pair, tmp_path):
    ours, theirs = pair
    text = random_unicode(3, 600_000).replace("\r", "") + "語語。\n\n" * 60_000
    (tmp_path / "text").write_bytes(text.encode())
    expected = [*encode(ours, tmp_path / "text"), theirs.token_to_id("<|endoftext|>")]
    for threads in (1, 3):
        options = ["--threads", threads, "--shard-tokens", 100_000, "--validation-fraction", 0.3]
        assert (
            prepare([tmp_path / "text"], tmp_path / str(threads), *options, tokenizer=ours)
            == expected
        )


def test_a_trained_tokenizer_loads_in_transformers_and_compresses_as_well_as_theirs(trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained)
    assert (len(tokenizer), tokenizer.eos_token_id) == (1500, 256)
    text = (trained.parent / "text").read_text().replace("<|endoftext|>", "")
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator([text], vocab_size=1499, min_frequency=1, show_progress=False)
    assert len(tokenizer.encode(text)) < 1.02 * len(theirs.encode(text).ids)


def test_other_kinds_of_tokenizer_are_refused_by_name(project, trained):
    file = project.folder / "tokenizer.json"
    good = json.loads((trained / "tokenizer.json").read_text())
    for change, name in [
        ({"model": {"type": "WordPiece"}}, "WordPiece"),
        ({"model": good["model"] | {"byte_fallback": True}}, "byte_fallback"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
    ]:
        file.write_text(json.dumps(good | change))
        assert name in refusal("tokenizer", "encode", file, project.text)


def zstd(data):
    return subprocess.run(["zstd", "-q"], input=data, capture_output=True, check=True).stdout


@pytest.mark.quick
def test_json_lines_give_the_same_shards_however_they_are_saved(tmp_path):
    texts = [sample_text(20, seed) for seed in range(2500)]
    lines = [
        json.dumps({"id": i, "body": text}, ensure_ascii=i % 2) for i, text in enumerate(texts)
    ]
    clean = "".join(line + "\n" for line in lines).encode()
    half = len(clean) // 2
    forms = {
        "clean.jsonl": clean,
        "WINDOWS.JSONL": b"\xef\xbb\xbf" + "\r\n \r\n".join(lines).encode(),
        "two members.jsonl.gz": gzip.compress(clean[:half]) + gzip.compress(clean[half:]),
        "two frames.json.zst": zstd(clean[:half]) + zstd(clean[half:]),
    }
    expected = [byte for text in texts for byte in (*text.encode(), 256)]
    for name, contents in forms.items():
        (tmp_path / name).write_bytes(contents)
        assert prepare([tmp_path / name], tmp_path / f"{name}.out", "--field", "body") == expected


def test_a_malformed_line_is_named_and_skipped_only_on_request(tmp_path):
    file, output = tmp_path / "a.jsonl", tmp_path / "out"
    file.write_text('{"text": "a"}\n' * 100_000 + '\n{"text": \n{"text": 1}\n{"text": "b"}')
    assert f"{file}:100002" in refusal("prepare", file, "--tokenizer", "bytes", "--output", output)
    assert list(tmp_path.iterdir()) == [file]
    assert prepare([file], output, "--skip-malformed") == [97, 256] * 100_000 + [98, 256]


def test_json_lines_that_end_in_cr_are_refused_with_that_cause(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_bytes(b'{"text": "a"}\r' * 3)
    log = refusal("prepare", file, "--tokenizer", "bytes", "--output", tmp_path / "out")
    assert f"{file}:1: lines end in CR alone" in log


def test_input_that_is_not_text_is_refused_by_name(tmp_path, trained):
    text = sample_text(100)
    for contents, cause in [
        (text.encode("utf-16"), "UTF-16"),
        (text.encode("utf-16-le"), "UTF-16"),
        (b"a\nb\nZo\xeb", "input:3: this is not UTF-8"),
        (b"PAR1\x15\x04", "Parquet"),
        (text.encode() * 10 + b"\0", "binary"),
        (gzip.compress(text.encode())[:-9], "truncated"),
        (zstd(text.encode())[:-9], "truncated"),
        (b"", "no text"),
    ]:
        (tmp_path / "input").write_bytes(contents)
        message = refusal(
            "prepare", tmp_path / "input", "--tokenizer", trained, "--output", tmp_path / "out"
        )
        assert cause in message
        assert str(tmp_path / "input") in message


@pytest.mark.quick
def test_prepared_data_brings_its_tokenizer_and_validation_set_to_the_run(project, trained):
    data = project.folder / "data"
    counts = result_of(
        "prepare",
        project.text,
        "--tokenizer",
        trained,
        "--output",
        data,
        "--validation-fraction",
        0.2,
    )
    run = project.train("run", f"data.train={data}", "train.steps=60", ranks=2)
    assert result_of("inspect", run)["model"]["vocab_size"] == 1500
    assert result_of("eval", run)["tokens"] == (counts["validation_tokens"] - 1) // 16 * 16
    direct = [f"data.tokenizer={trained}", "data.validation_fraction=0.2", "train.steps=60"]
    assert metrics(project.train("direct", *direct, ranks=2), "loss") == metrics(run, "loss")

    assert "another tokenizer" in project.refusal(
        "other", f"data.train={data}", "data.tokenizer=bytes"
    )
    assert "data.tokenizer" in project.refusal("run", "data.tokenizer=bytes")
    os.truncate(data / "train-00000.bin", 2000)
    assert "train-00000.bin" in project.refusal("other", f"data.train={data}")
    shutil.rmtree(data)

    conclave("export", run, "--format", "hf", "--output", project.folder / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(
        project.folder / "hf", trust_remote_code=True
    )
    for model in (run, project.folder / "hf"):
        sample = result_of(
            "generate", model, "--prompt", "Zoë", "--max-tokens", 9, "--temperature", 0
        )
        assert sample["text"] == theirs.decode(sample["tokens"])
        assert sample["text"].split()[0] in ("sees", "likes", "follows", ".")


def test_text_is_tokenized_once_and_again_only_when_it_changes(project):
    project.train("first", "train.steps=1", ranks=3)
    assert project.log.count("tokenizing") == 1
    project.train("second", "train.steps=1")
    assert "tokenizing" not in project.log
    project.text.write_text(project.text.read_text().upper())
    project.train("third", "train.steps=1")
    assert "tokenizing" in project.log


def write_megatron(prefix, ids, dtype, code):
    np.array(ids, dtype).tofile(f"{prefix}.bin")
    lengths = np.array([100, len(ids) - 100], "<i4")
    offsets = np.array([0, 100 * np.dtype(dtype).itemsize], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(header + lengths.tobytes() + offsets.tobytes() + np.arange(3).tobytes())


def test_the_token_files_of_other_trainers_give_the_same_run(project):
    ids, at = random.Random(1).choices(range(400), k=1000), project.folder
    write_tokens(at / "llmc.bin", ids)
    (at / "parts").mkdir()
    np.array(ids[:333], "<u2").tofile(at / "parts" / "nano-1.bin")
    write_megatron(at / "parts" / "nano-2", ids[333:], "<u2", 8)
    write_megatron(at / "megatron", ids, "<i4", 4)

    def losses(name, path):
        return metrics(
            project.train(name, f"data.train={at}/{path}", "model.vocab_size=400"), "loss"
        )

    expected = losses("llmc", "llmc.bin")
    for number, path in enumerate(["parts", "parts/nano-*.bin", "megatron", "megatron.idx"]):
        assert losses(f"run{number}", path) == expected
    write_megatron(at / "megatron", [*ids, -1], "<i4", 4)
    assert "offset 1000 has id -1" in project.refusal("bad", f"data.train={at}/megatron.bin")
    os.truncate(at / "megatron.bin", 400)
    assert "truncated" in project.refusal("bad", f"data.train={at}/megatron.bin")


def test_a_mixture_is_the_same_on_any_layout_and_after_a_resume(project):
    (project.folder / "short.txt").write_text("0123456789" * 12)
    options = [f"data.train=[{project.text}, {project.folder}/short.txt]", "data.weights=[1, 3]"]
    whole = metrics(project.train("whole", *options), "loss")
    project.train("split", *options, "--stop-at-step", 4, ranks=3)
    assert metrics(project.train("split", *options, ranks=2), "loss") == pytest.approx(
        whole, abs=1e-4
    )
    lopsided = project.train("lopsided", options[0], "data.weights=[1e-9, 1]", "data.shuffle=false")
    alone = project.train("alone", f"data.train={project.folder}/short.txt", "data.shuffle=false")
    assert metrics(lopsided, "loss") == metrics(alone, "loss")
    assert "data.weights" in project.refusal("bad", "data.weights=[1, 2]")


def test_ten_billion_tokens_take_no_more_memory_than_a_few(project):
    def peak_kilobytes(name, tokens):
        with open(project.folder / f"{name}.bin", "wb") as file:
            file.truncate(2 * tokens)
        options = [f"data.train={file.name}", "model.vocab_size=300", "data.validation_fraction=0"]
        spawn = "import os, sys; print(os.wait4(os.spawnvp(1, 'conclave', sys.argv[1:]), 0)[2][2])"
        command = [sys.executable, "-c", spawn, "conclave", *project.arguments(name, *options)]
        return int(subprocess.check_output(command, timeout=120).split()[-1])

    assert peak_kilobytes("huge", 10**10) < peak_kilobytes("small", 10**4) + 30_000
    assert len(metrics(project.folder / "huge")) == 10


@pytest.mark.full
def test_the_default_model_trains_on_gpt2_tokens_and_generates(project):
    run = project.folder / "run"
    result = result_of(
        "train",
        ROOT / "configs" / "default.yaml",
        *[f"data.train={project.text}", f"data.tokenizer={shared_file('gpt2')}", f"output={run}"],
        *["train.steps=2", "train.batch_size=2", "train.micro_batch_size=1"],
        ranks=2,
    )
    assert result["loss"] == pytest.approx(math.log(50257), abs=0.6)
    sample = conclave("generate", run, "--prompt", "Once upon a time", "--max-tokens", 5).stdout
    shutil.rmtree(run)
    assert len(sample.removeprefix("Once upon a time")) in range(6, len(sample))


def test_a_hub_name_is_fetched_once_or_taken_from_the_cache(project, trained):
    requests = []

    class Hub(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    shutil.copytree(trained, project.folder / "hub/openai-community/gpt2/resolve/main")
    handler = functools.partial(Hub, directory=project.folder / "hub")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
            "HF_HUB_CACHE": str(project.folder / "hf"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "CONCLAVE_CACHE": str(project.folder / "cache"),
        }
        for name in ("first", "second"):
            project.train(name, "data.tokenizer=gpt2", "train.steps=1", ranks=2, env=env)
        assert [path.split("/")[-1] for path in requests] == [
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "added_tokens.json",
            "chat_template.jinja",
        ]
        assert "no such tokenizer" in project.refusal("bad", "data.tokenizer=some/one", env=env)
        server.shutdown()

    assert "tokenizer.json" in project.refusal("bad", "data.tokenizer=some/one", env=env)
    cached = project.folder / "hf" / "models--some--one"
    shutil.copytree(trained, cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    assert encode("some/one", project.text, env=env) == encode(trained, project.text)


def test_a_folders_indented_json_is_left_out_and_its_json_lines_are_read(project):
    folder = project.folder / "corpus"
    folder.mkdir()
    (folder / "info.JSON").write_bytes(b'\xef\xbb\xbf{\r\n  "text": "about"\r\n}\r\n')
    (folder / "part.json").write_text('{"text": "one"}\n{"text": "two"}\n')
    options = ["--tokenizer=bytes", "--json", "--output"]
    done = conclave("prepare", folder, *options, project.folder / "tokens")
    assert json.loads(done.stdout)["documents"] == 2
    assert "left out 1 file with no documents" in done.stderr
    named = conclave("prepare", folder / "info.JSON", *options, project.folder / "other", status=2)
    assert "info.JSON:1:" in named.stderr
