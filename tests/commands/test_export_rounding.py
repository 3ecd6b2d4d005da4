"""A narrow export keeps what was learnt, and every export proves itself."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import transformers
from conftest import conclave, refusal, result_of
from conversations import Chats, loss_of_rows
from faults import contents
from published import fetch_real
from safetensors.torch import load_file, save_file
from test_export import export, load, make_foreign
from test_limits import limited

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A child of the tests' own process would start with their peak.
PEAK_OF_COMMAND = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def weights_of(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def change_weights(folder, change):
    weights = {name: change(name, tensor) for name, tensor in weights_of(folder).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def flat(weights):
    return torch.cat([weights[name].double().flatten() for name in sorted(weights)])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.quick
def test_rounding_keeps_a_change_of_a_tenth_of_a_step(project, dtype):
    folder, narrow = project.folder / "hf", TYPES[dtype]
    make_foreign(folder, hidden_size=128)
    on_grid = {name: tensor.to(narrow) for name, tensor in weights_of(folder).items()}
    above = {name: (t.view(torch.int16) + 1).view(narrow) for name, t in on_grid.items()}
    change_weights(folder, lambda name, _: on_grid[name].float().lerp(above[name].float(), 0.1))
    first = export(folder, project.folder / "first", "--dtype", dtype)
    rounded, low, high = flat(weights_of(first)), flat(on_grid), flat(above)
    assert ((rounded == low) | (rounded == high)).all()
    assert (rounded == high).double().mean() == pytest.approx(0.1, abs=0.004)

    conclave(
        "export", folder, "--format=hf", "--dtype", dtype, "--output", first.parent / "b", ranks=2
    )
    assert contents(first.parent / "b") == contents(first)
    again = export(first, project.folder / "again")
    torch.testing.assert_close(weights_of(again), weights_of(first), rtol=0, atol=0)


def test_a_weight_beyond_fp16_is_refused(project):
    folder = project.folder / "hf"
    make_foreign(folder)
    change_weights(
        folder, lambda name, tensor: tensor * (1e5 if name == "model.norm.weight" else 1)
    )
    output = ["--format", "hf", "--dtype", "fp16", "--output", project.folder / "out"]
    assert "final_norm has the value" in refusal("export", folder, *output)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_default_type_is_the_sources_through_any_runs(project, dtype):
    chats = Chats(project)
    chats.make_model("mixtral", usual=True)
    change_weights(chats.model, lambda _, tensor: tensor.to(TYPES[dtype]))
    first = chats.train("first", "train.steps=1")
    second = chats.train("second", "train.steps=1", f"train.init_from={first}", "lora.rank=2")
    shutil.rmtree(chats.model)
    for run in (first, second):
        folder = export(run, run.with_suffix(".hf"))
        assert {tensor.dtype for tensor in weights_of(folder).values()} == {TYPES[dtype]}
        assert transformers.AutoConfig.from_pretrained(folder).dtype == TYPES[dtype]
        output = ["--format", "gguf", "--output", run.with_suffix(".gguf")]
        assert result_of("export", run, *output)["dtype"] == dtype


def test_a_model_from_scratch_stays_fp32(project):
    run = project.train("run", "train.steps=1", "train.precision=bf16")
    weights = weights_of(export(run, project.folder / "hf"))
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}


def test_bf16_keeps_a_faint_adapter_that_is_merged_to_be_run_or_trained_on(project):
    chats = Chats(project)
    chats.make_model("llama", usual=True, hidden_size=256, intermediate_size=256)
    change_weights(chats.model, lambda _, t: (t / 3 if t.dim() == 2 else t).bfloat16())
    options = ["lora.rank=8", "train.steps=2", "train.batch_size=40", "optimizer.lr=3e-5"]
    run = chats.train("run", *options)
    adapter = export(run, project.folder / "adapter", kind="peft")

    def loss(model, *precision):
        return result_of("eval", model, "--data", chats.file, *precision)["loss"]

    before, after = (loss(model, "--precision", "fp32") for model in (chats.model, run))
    nearest = export(run, project.folder / "nearest", "--dtype", "fp32")
    change_weights(nearest, lambda _, tensor: tensor.bfloat16())
    assert before - loss(nearest, "--precision", "fp32") < 0.6 * (before - after)
    still = [f"train.init_from={run}", "train.steps=1", "optimizer.lr=0", "train.precision=auto"]
    models = [adapter, *(chats.train(str(rank), *still, f"lora.rank={rank}") for rank in (0, 2))]
    for model, *precision in [*zip(models), (adapter, "--precision", "bf16")]:
        assert before - loss(model, *precision) == pytest.approx(before - after, rel=0.2), model


@pytest.mark.parametrize("kind", ["hf", "gguf", "peft"])
def test_the_check_reports_the_losses_that_eval_gives(project, kind):
    chats = Chats(project)
    chats.make_model("mixtral", usual=True)
    run = chats.train("run", "lora.rank=2", "train.steps=3", "data.validation_fraction=0.2")
    command = ["export", run, "--format", kind, "--dtype", "bf16", "--output"]
    check = result_of(*command, project.folder / "out", ranks=2)["check"]
    own = result_of("eval", run)
    assert (check["run_loss"], check["tokens"]) == (pytest.approx(own["loss"]), own["tokens"])
    assert 0 < abs(check["gap"]) < 0.05
    if kind != "gguf":
        held_out = project.folder / "held-out.jsonl"
        held_out.write_text("".join(json.dumps(row) + "\n" for row in chats.rows[-8:]))
        data = ["--data", held_out, "--precision", "fp32"]
        assert result_of("eval", project.folder / "out", *data)["loss"] == pytest.approx(
            check["loss"]
        )
    assert result_of(*command, project.folder / "unchecked", "--no-check")["check"] is None
    chats.file.unlink()
    assert "its data cannot be read" in conclave(*command, project.folder / "alone").stdout


def test_a_gap_beyond_rounding_is_an_error_that_leaves_nothing(project):
    chats = Chats(project)
    chats.make_model("llama")
    # Softmax does not see what all rows of the head share, but bf16 spends its digits on it.
    change_weights(chats.model, lambda name, tensor: tensor + 100 * (name == "lm_head.weight"))
    run = chats.train("run", "train.steps=1")
    command = ["export", run, "--format", "hf", "--output", project.folder / "out" / "model"]
    assert "Use --dtype fp32" in conclave(*command, "--dtype", "bf16", status=1).stderr
    assert not list((project.folder / "out").iterdir())
    conclave(*command)


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_a_model_beyond_memory_is_compared_in_pieces_in_memory_that_does_not_grow(project, kind):
    mounts = [("/", "all", "cgroup2", "rw")]
    environment = limited(project.folder / "proc", "0::/", mounts, {"all/memory.max": 2**24})
    peaks = []
    for layers in (1, 8):
        sizes = {"hidden_size": 256, "moe_intermediate_size": 1024, "num_hidden_layers": layers}
        make_foreign(model := project.folder / str(layers), norm_topk_prob=True, **sizes)
        command = ["conclave", "export", model, "--format", kind, "--output", f"{model}.out"]
        measured = [sys.executable, "-Sc", PEAK_OF_COMMAND, *command]
        lines = subprocess.check_output(
            measured, env=environment, text=True, timeout=240
        ).splitlines()
        assert "in pieces, every tensor matches" in lines[1]
        peaks.append(int(lines[2]) * 1024)
    assert peaks[1] - peaks[0] < (model / "model.safetensors").stat().st_size / 10


def loss_in_llama_cpp(file, rows):
    """Its server gives the probability of each token that it is forced to write."""
    if not os.path.isdir(os.environ["LLAMA_BIN"]):
        pytest.skip("installing llama.cpp takes a conda tool")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def log_probability(prompt, token):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 1, "logit_bias": [[token, 1000]]}
        url = f"http://127.0.0.1:{port}/completion"
        for _ in range(300):
            try:
                reply = json.load(opener.open(url, json.dumps(body).encode(), timeout=60))
            except OSError:  # it is still loading
                time.sleep(0.2)
                continue
            (drawn,) = reply["completion_probabilities"]
            assert drawn["id"] == token
            return drawn["logprob"]
        pytest.fail("llama-server does not answer")

    command = [f"{os.environ['LLAMA_BIN']}/llama-server", "-m", file, "--host", "127.0.0.1"]
    command += ["--port", str(port), "-c", "256", "-np", "1", "-t", "1", "--log-disable"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            pairs = [(ids[:i], ids[i]) for ids, trained in rows for i, t in enumerate(trained) if t]
            return -sum(log_probability(*pair) for pair in pairs) / len(pairs)
        finally:
            server.kill()


@torch.no_grad()
@pytest.mark.full
def test_bf16_keeps_the_gain_of_a_short_lora_run_on_smollm2(project):
    name = fetch_real("HuggingFaceTB/SmolLM2-135M-Instruct")
    system = {"role": "system", "content": "Be brief."}
    talks = [
        [
            system,
            *Chats.row(f"What is {a} times {b}?", f"ANSWER: {a * b}. Over and out.")["messages"],
        ]
        for a in range(2, 10)
        for b in range(2, 8)
    ]
    held_out = talks[::6]
    for file, rows in [("train", [t for t in talks if t not in held_out]), ("held", held_out)]:
        lines = [json.dumps({"messages": talk}) + "\n" for talk in rows]
        (project.folder / f"{file}.jsonl").write_text("".join(lines))
    project.config.write_text(
        f"train: {{init_from: {name}, steps: 6, batch_size: 2}}\nparallel: {{device: cpu}}\n"
        f"data: {{train: {project.folder}/train.jsonl, validation: {project.folder}/held.jsonl}}\n"
        "lora: {rank: 16}\noptimizer: {lr: 1.0e-4}\n"
    )
    run = project.train("run")

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(name), []
    for talk in held_out:
        prompt = tokenizer.apply_chat_template(talk[:2], add_generation_prompt=True).input_ids
        ids = tokenizer.apply_chat_template(talk).input_ids[:-1]  # a line break follows the end
        rows.append((ids, [i >= len(prompt) for i in range(len(ids))]))
    before = loss_of_rows(load(name, dtype=torch.float32), rows).item()
    done = result_of("export", run, "--format", "hf", "--output", project.folder / "hf")
    gain = before - done["check"]["run_loss"]
    assert done["dtype"] == "bf16" and gain > 0.3
    in_transformers = loss_of_rows(load(project.folder / "hf", dtype=torch.float32), rows).item()
    file = export(run, project.folder / "model.gguf", "--no-check", kind="gguf")
    in_llama_cpp = loss_in_llama_cpp(file, rows)
    print(f"base {before:.4f}, run {before - gain:.4f}, {in_transformers=:.4f} {in_llama_cpp=:.4f}")
    assert [before - in_transformers, before - in_llama_cpp] == pytest.approx([gain] * 2, rel=0.02)
