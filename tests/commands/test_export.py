"""Against the real transformers and llama.cpp."""

import json
import os
import random
import signal
import subprocess

import pytest
import torch
import transformers
from conftest import DEEPSEEK, GSHARD, QWEN3, conclave, metrics, refusal, result_of, write_tokens
from faults import with_llama_flush
from safetensors.torch import load_file, save_file
from torch.nn import functional


def export(model, output, *options, kind="hf"):
    conclave("export", model, "--format", kind, "--output", output, *options)
    return output


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def greedy(model, prompt, count):
    options = ["--prompt", prompt, "--temperature", 0, "--max-tokens", count, "--logits"]
    result = result_of("generate", model, *options)
    return {key: value for key, value in result.items() if not key.endswith("_per_second")}


@pytest.mark.parametrize(
    ("options", "is_stock"),
    [
        (QWEN3, True),
        (
            [
                *QWEN3,
                "moe.normalize_top_k=false",
                "model.tie_embeddings=true",
                "model.rope_theta=77",
                "model.head_dim=12",
                "model.norm_eps=0.001",
            ],
            True,
        ),
        (["model.qkv_bias=true"], False),
        (["model.num_kv_heads=1", "model.tie_embeddings=true", "moe.normalize_top_k=false"], False),
        ([*QWEN3, "model.qk_norm=false", "moe.activation=relu", "model.rope_theta=77"], False),
        ([*QWEN3, "model.qkv_bias=true", "moe.top_k=1"], False),
        ([*QWEN3, *DEEPSEEK], False),
        (["moe.shared_experts=1", "moe.selection_bias=true", "moe.bias_rate=0.02"], False),
        ([*QWEN3, *GSHARD, "moe.num_experts=1"], True),
    ],
)
@pytest.mark.quick
def test_transformers_gives_our_logits_and_continuation(project, options, is_stock):
    run = project.train("run", *options, "train.steps=40", ranks=2)
    folder = export(run, project.folder / "hf", "--shard-bytes", 40_000 if is_stock else 10**9)
    assert (folder / "model.safetensors.index.json").exists() == is_stock
    model = load(folder, trust_remote_code=not is_stock)
    assert isinstance(model, transformers.Qwen3MoeForCausalLM) == is_stock
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=not is_stock)
    assert tokenizer.eos_token_id == model.generation_config.eos_token_id == 256

    ours = greedy(run, "Zoë ", 10)
    prompt = tokenizer("Zoë ", return_tensors="pt")
    assert prompt.input_ids.tolist() == [list("Zoë ".encode())]
    continued = model.generate(**prompt, max_new_tokens=10)
    assert tokenizer.decode(continued[0, 5:]) == ours["text"]
    logits = model(continued[:, :-1]).logits[0, 4:]
    torch.testing.assert_close(logits, torch.tensor(ours["logits"]), atol=1e-4, rtol=0)
    assert greedy(folder, "Zoë ", 10) == ours

    padded = {key: functional.pad(value, (1, 0)) for key, value in prompt.items()}
    assert model.generate(**padded, max_new_tokens=10)[:, 1:].equal(continued)


def test_routing_is_that_of_transformers_deepseek_v3(project):
    run = project.train("run", *QWEN3, *DEEPSEEK, "train.steps=20")
    ours = load(export(run, project.folder / "hf"), trust_remote_code=True).model.layers[0].mlp
    config = transformers.DeepseekV3Config(
        hidden_size=32,
        moe_intermediate_size=24,
        n_routed_experts=9,
        num_experts_per_tok=2,
        n_group=3,
        topk_group=2,
        n_shared_experts=2,
        routed_scaling_factor=1.0,
        experts_implementation="eager",
    )
    theirs = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(config)
    theirs.load_state_dict(
        {
            "gate.weight": ours.gate.weight,
            # It masks losing groups with 0, so keys must be above that. A shift changes no choice.
            "gate.e_score_correction_bias": ours.selection_bias + 1,
            "experts.gate_up_proj": torch.stack(
                [torch.cat([e.gate_proj.weight, e.up_proj.weight]) for e in ours.experts]
            ),
            "experts.down_proj": torch.stack([e.down_proj.weight for e in ours.experts]),
            **ours.shared_experts.state_dict(prefix="shared_experts."),
        }
    )
    x = torch.randn(2, 100, 32, generator=torch.Generator().manual_seed(1))
    assert ours.selection_bias.abs().max() > 0
    torch.testing.assert_close(ours(x, x), theirs(x))
    narrow = load(export(run, project.folder / "bf16", "--dtype", "bf16"), trust_remote_code=True)
    assert narrow.model.layers[0].mlp.selection_bias.equal(ours.selection_bias)


def run_llama(program, *arguments, stderr=subprocess.PIPE, aborts=False):
    command = [f"{os.environ['LLAMA_BIN']}/{program}", *map(str, arguments)]
    if not os.path.isdir(os.environ["LLAMA_BIN"]):
        pytest.skip("installing llama.cpp takes a conda tool")
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=with_llama_flush() | {"GGML_NO_BACKTRACE": "1"},
        errors="replace",
        timeout=120,
    )
    assert done.returncode == (-signal.SIGABRT if aborts else 0), done.stderr or done.stdout
    return done.stdout


def llama_text(file, prompt, count, *options):
    """Its greedy continuation."""
    options = ["-m", file, "-p", prompt, "-n", count, "--temp", 0, "-no-cnv", *options]
    options += ["--no-display-prompt", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1]
    return run_llama("llama-completion", *options).strip()


@pytest.mark.parametrize(
    ("options", "dtype", "learns_tokenizer"),
    [
        ([], "fp32", False),
        (["model.tie_embeddings=true", "model.rope_theta=500", "model.head_dim=16"], "fp32", True),
        (["model.vocab_size=320"], "bf16", False),
    ],
)
def test_llama_cpp_gives_our_greedy_continuation(project, options, dtype, learns_tokenizer):
    project.text.write_text("Zoë sees the cat, and the cat sees a dog.\n" * 200)
    if learns_tokenizer:
        tokenizer = project.folder / "tokenizer"
        conclave("tokenizer", "train", project.text, "--vocab-size", 266, "--output", tokenizer)
        options = [*options, f"data.tokenizer={tokenizer}"]
    run = project.train("run", *QWEN3, *options, "model.context_length=64", "train.steps=150")
    file = export(run, project.folder / "model.gguf", "--dtype", dtype, kind="gguf")
    ours = greedy(run, "Zoë sees", 40)["text"]
    assert ours.startswith(" the cat, and the cat sees a dog.\n")
    prompt = ["-m", file, "-p", "Zoë sees", "-n", 40, "--temp", 0, "-no-cnv", "--no-display-prompt"]
    assert run_llama("llama-completion", *prompt) == ours + "\n\n"
    described, source = result_of("inspect", file), result_of("inspect", run)
    noise_weights = 2 * 5 * 32
    for key in ("parameters", "active_parameters"):
        assert described[key] == source[key] - noise_weights
    os.truncate(file, file.stat().st_size - 100)
    assert "truncated" in refusal("inspect", file)


@pytest.mark.parametrize(
    "option",
    [
        "model.positions=learned",
        "model.qkv_bias=true",
        "moe.activation=gelu",
        "moe.normalize_top_k=false",
        "moe.scoring=sigmoid",
        "moe.selection_bias=true",
        "moe.shared_experts=1",
    ],
)
def test_gguf_refuses_what_llama_cpp_cannot_run(project, option):
    run = project.train("run", *QWEN3, option, "train.steps=1")
    output = project.folder / "out" / "model.gguf"
    assert option.split("=")[0] in refusal("export", run, "--format", "gguf", "--output", output)
    assert not list(output.parent.iterdir())


def test_export_does_not_overwrite(project):
    run = project.train("run", "train.steps=1")
    assert "exists already" in refusal("export", run, "--format", "hf", "--output", run, ranks=2)


def make_foreign(folder, dense=False, **settings):
    torch.manual_seed(1)
    settings = {
        "vocab_size": 300,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 16,
        "intermediate_size": 24,
        "initializer_range": 0.1,
    } | settings
    if dense:
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    else:
        experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**experts | settings))
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.dim() == 1):
            vector.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model


@pytest.fixture
def tokens(project):
    ids = random.Random(1).choices(range(300), k=60 * 16 + 1)
    write_tokens(project.folder / "tokens.bin", ids)
    project.config.write_text(
        f"data: {{train: {project.folder}/tokens.bin, shuffle: false, validation_fraction: 0}}\n"
        "model: {dropout: 0}\nmoe: {balance_loss: none}\nparallel: {device: cpu}\n"
        "train: {steps: 10, batch_size: 6, micro_batch_size: 1, log_every: 1}\n"
        "optimizer: {lr: 0.003, warmup_steps: 0, schedule: constant, weight_decay: 0.1}\n"
    )
    return torch.tensor(ids).unfold(0, 17, 16)


def loss_of(model, sequences):
    logits = model(sequences[:, :-1]).logits
    return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


@pytest.mark.parametrize(("ranks", "expert", "normalize"), [(3, 3, False), (4, 2, True)])
def test_ranks_fine_tune_a_transformers_model_as_pytorch_does(
    project, tokens, ranks, expert, normalize
):
    folder = project.folder / "hf"
    model = make_foreign(folder, norm_topk_prob=normalize, tie_word_embeddings=normalize)
    run = project.train(
        "run", f"train.init_from={folder}", f"parallel.expert={expert}", ranks=ranks
    )
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.003, betas=(0.9, 0.95))
    for line, batch in zip(metrics(run), tokens.split(6), strict=True):
        loss = loss_of(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], abs=1e-4
        )


@pytest.mark.parametrize(
    "options",
    [["moe.num_experts=8"], ["moe.num_experts=3", "moe.top_k=1", "moe.use_noisy_top_k=true"]],
)
def test_an_upcycled_model_starts_at_its_parents_loss(project, tokens, options):
    parent = make_foreign(project.folder / "hf", dense=True, tie_word_embeddings=True)
    run = project.train("run", f"train.init_from={project.folder}/hf", *options, ranks=2)
    first = metrics(run)[0]
    assert first["loss"] == pytest.approx(loss_of(parent, tokens[:6]).item(), abs=1e-5)
    assert len(first["expert_tokens"][0]) == int(options[0][-1])
    assert min(first["expert_tokens"][0]) > 0


@pytest.mark.parametrize("form", ["fused", "fp16 shards", "bf16", "version 4"])
def test_every_stored_form_is_read(project, tokens, form):
    folder = project.folder / "hf"
    model = make_foreign(folder, rope_parameters={"rope_type": "default", "rope_theta": 123.0})
    if form == "fused":
        save_file(model.state_dict(), folder / "model.safetensors")
    elif form == "version 4":
        config = json.loads((folder / "config.json").read_text())
        config["num_experts"] = config.pop("num_local_experts")
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        text = json.dumps(config | {"rope_scaling": None}, indent=2)
        (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    else:
        folder = project.folder / "narrow"
        model.to(torch.bfloat16 if form == "bf16" else torch.float16)
        model.save_pretrained(folder, max_shard_size=20_000 if "shards" in form else 10**9)
        model = load(folder, dtype=torch.float32)
    data = ["--data", project.folder / "tokens.bin", "--precision", "fp32"]
    expected = loss_of(model, tokens).item()
    assert result_of("eval", folder, *data, ranks=2)["loss"] == pytest.approx(expected, abs=1e-5)
    again = load(export(folder, project.folder / "again"), dtype=torch.float32)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert result_of("inspect", folder)["parameters"] == model.num_parameters()


def test_nothing_in_a_foreign_model_is_skipped(project):
    folder = project.folder / "hf"
    make_foreign(folder)
    file, config_file = folder / "model.safetensors", folder / "config.json"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    config = json.loads(config_file.read_text())
    for key, value in [
        ("model_type", "deepseek_v4"),
        ("attention_bias", "yes"),
        ("partial_rotary_factor", 0.5),
        ("rope_parameters", {"rope_type": "longrope"}),
        ("rope_parameters", {"rope_type": "yarn"}),
        ("hidden_act", "gelu"),
        ("hidden_size", 2**40),
        ("tie_word_embeddings", True),
    ]:
        config_file.write_text(json.dumps(config | {key: value}))
        assert key in refusal("inspect", folder)
    config_file.write_text(json.dumps(config))

    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    for changed, cause in [
        ({key: value for key, value in weights.items() if key != name}, f"{name} is missing"),
        (weights | {name: weights[name].T.contiguous()}, f"{name} has shape"),
        (weights | {name: weights[name].to(torch.int8)}, f"{name} is I8"),
        (weights | {"extra.bias": torch.ones(1)}, "extra.bias has no place"),
    ]:
        save_file(changed, file)
        assert cause in refusal("inspect", folder)
    os.truncate(file, file.stat().st_size // 2)
    assert "truncated" in project.refusal("run", f"train.init_from={folder}", ranks=2)
    file.write_bytes(b"\xff" * 100)
    assert "header claims" in refusal("inspect", folder)
