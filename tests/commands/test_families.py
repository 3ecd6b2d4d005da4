"""Each published family, in and out, against transformers and llama.cpp."""

import json
import random

import pytest
import torch
import transformers
import yaml
from conftest import ROOT, assert_same_state, conclave, metrics, refusal, result_of, write_tokens
from published import PUBLISHED_YARN, UNUSUAL, USUAL, WIDE, make_published, make_writer
from simulator import assert_follows, simulated
from test_export import export, greedy, llama_text, load, loss_of

LENGTH = 24


@pytest.fixture
def tokens(project):
    ids = random.Random(1).choices(range(257), k=24 * LENGTH + 1)
    write_tokens(project.folder / "tokens.bin", ids)
    project.config.write_text(
        f"data: {{train: {project.folder}/tokens.bin, shuffle: false, validation_fraction: 0}}\n"
        "model: {dropout: 0}\nmoe: {balance_loss: none, bias_rate: 0}\nparallel: {device: cpu}\n"
        "train: {steps: 4, batch_size: 6, micro_batch_size: 1, log_every: 1}\n"
        "optimizer: {lr: 0.003, warmup_steps: 0, schedule: constant, weight_decay: 0, eps: 1e-5}\n"
    )
    return torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)


def load_eager(folder, **options):
    return load(folder, attn_implementation="eager", experts_implementation="eager", **options)


@pytest.mark.parametrize("family", UNUSUAL)
def test_three_ranks_train_it_as_transformers_does_and_export_its_class(project, tokens, family):
    folder = project.folder / "hf"
    model = make_published(family, folder)
    options = ["moe.num_experts=1"] if family == "qwen3" else []
    run = project.train("run", f"train.init_from={folder}", *options, ranks=3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, (0.9, 0.95), 1e-5, weight_decay=0)
    for line, batch in zip(metrics(run), tokens.split(6), strict=True):
        loss = loss_of(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], abs=1e-4
        )
        assert all(sum(counts) >= batch[:, 1:].numel() for counts in line["expert_tokens"])

    again = load_eager(export(run, project.folder / "again"))
    assert type(again) is type(model)
    assert getattr(again.config, "router_aux_loss_coef", 0) == getattr(
        model.config, "router_aux_loss_coef", 0
    )
    inputs = tokens[:2, :-1]
    torch.testing.assert_close(again(inputs).logits, model(inputs).logits, atol=1e-3, rtol=0)

    ours = greedy(run, "Zoë sees", 14)  # the prompt in one pass, and then with the cache
    text = torch.tensor([[*"Zoë sees".encode(), *ours["tokens"]]])
    logits = again(text).logits[0, 8 : 8 + len(ours["logits"])]
    torch.testing.assert_close(torch.tensor(ours["logits"]), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in USUAL),
        ("olmoe", {"tie_word_embeddings": True}),
        ("deepseek_v3", {"q_lora_rank": None}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": PUBLISHED_YARN}),
        (
            "granitemoe",
            {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        ),
    ],
)
def test_llama_cpp_writes_the_text_of_transformers(project, family, changes):
    model = make_writer(family, project.folder / "hf", **changes)
    done = conclave(
        "export", project.folder / "hf", "--format", "gguf", "--output", project.folder / "m.gguf"
    )
    assert "warning" not in done.stderr
    prompt = "TheQuickBrownFox"
    ids = model.generate(torch.tensor([list(prompt.encode())]), max_new_tokens=24, do_sample=False)
    expected = bytes(ids[0, len(prompt) :].tolist()).decode()
    assert len(set(expected)) > 3
    assert llama_text(project.folder / "m.gguf", prompt, 24) == expected


@pytest.mark.parametrize(
    ("family", "changes", "key"),
    [
        ("mixtral", {"sliding_window": 5}, "model.sliding_window"),
        ("olmoe", {"clip_qkv": 2.0}, "model.qkv_clip"),
        ("olmoe", {"norm_topk_prob": True}, "moe.normalize_top_k"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "model.dense_layers"),
        ("deepseek_v3", {"rope_interleave": False}, "model.rope_interleaved"),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 3}, "model.full_attention_layers"),
        ("llama", {"rope_parameters": PUBLISHED_YARN | {"beta_fast": 8.0}}, "model.rope_beta_fast"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused_by_name(project, family, changes, key):
    make_writer(family, project.folder / "hf", **changes)
    output = project.folder / "m.gguf"
    assert key in refusal("export", project.folder / "hf", "--format", "gguf", "--output", output)


def test_a_setting_that_llama_cpp_changes_gets_a_warning(project):
    make_writer(
        "gpt_oss", project.folder / "hf", rope_parameters=PUBLISHED_YARN | {"truncate": False}
    )
    done = conclave(
        "export", project.folder / "hf", "--format", "gguf", "--output", project.folder / "m.gguf"
    )
    assert "warning: model.rope_truncate is false" in done.stderr


@pytest.mark.parametrize(("family", "sm"), [("gpt_oss", 90), ("deepseek_v3", 80), ("glm4_moe", 90)])
def test_the_simulated_gpu_follows_the_cpu_on_its_fused_kernels(project, tokens, family, sm):
    make_published(family, project.folder / "hf", WIDE | USUAL[family], num_hidden_layers=2)
    options = [f"train.init_from={project.folder}/hf", f"model.context_length={LENGTH}"]
    options += ["train.precision=bf16", "train.steps=3", "train.batch_size=2", "optimizer.eps=1e-3"]
    cpu = project.train("cpu", *options)
    options += ["parallel.device=auto", "train.gpu_kernels=cutlass"]
    plain = project.train("plain", *options, env=simulated(sm=sm))
    assert "CUTLASS experts" in project.log and "warning" not in project.log
    assert_follows(plain, cpu, 3e-2)
    graph = project.train("graph", *options, "train.cuda_graph=true", env=simulated(sm=sm))
    assert "warning" not in project.log
    assert_same_state(graph, plain)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_reproducible_run_resumes_on_another_layout_with_the_same_bits(project, tokens, family):
    make_published(family, project.folder / "hf")
    options = [f"train.init_from={project.folder}/hf", "parallel.reproducible=true"]
    options += ["train.precision=bf16", "train.recompute=true", "parallel.rebalance_every=1"]
    project.train("resumed", *options, "--stop-at-step=2", ranks=3)
    assert_same_state(project.train("resumed", *options, ranks=2), project.train("alone", *options))
    checked = result_of("verify", *project.arguments("v", *options)[1:], "--layers", 1, ranks=2)
    assert checked["passed"]


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "configs" / "families").iterdir()), ids=lambda p: p.stem
)
def test_a_recipe_trains_from_scratch_and_exports_as_its_family(project, recipe):
    run = project.folder / "run"
    options = [f"data.train={project.text}", "model.context_length=16", "parallel.device=cpu"]
    options += [
        "train.steps=2",
        "train.batch_size=4",
        "train.precision=fp32",
        "train.eval_tokens=64",
    ]
    conclave("train", recipe, f"output={run}", *options)
    family = yaml.safe_load(recipe.read_text())["model"]["family"]
    model = load_eager(export(run, project.folder / "hf"))
    assert model.config.model_type == family
    ours = greedy(run, "the cat", 1)["logits"][0]
    logits = model(torch.tensor([list(b"the cat")])).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(ours), atol=1e-4, rtol=0)
    gguf = result_of("export", run, "--format", "gguf", "--output", project.folder / "m.gguf")
    assert gguf["family"] == family
    is_dense = yaml.safe_load(recipe.read_text())["moe"]["num_experts"] == 1
    unlisted = model.config.num_hidden_layers * model.config.hidden_size if is_dense else 0
    planned = result_of("plan", recipe, *options, "--ranks", 2)
    assert planned["parameters"] - unlisted == model.num_parameters()


MIXES = {
    "grouped": """
        qk_norm=true qkv_clip=1.5 num_kv_heads=2 value_dim=5 rope_dim=4 attention_sinks=true
        sliding_window=4 full_attention_layers=1 output_bias=true attention_scale=0.5
        rope_scaling=llama3 rope_factor=4 rope_original_context=16 embedding_multiplier=5
        residual_multiplier=0.5 logits_divisor=0.5 moe.activation=clamped_swiglu
        moe.expert_bias=true moe.router_bias=true moe.shared_experts=2 moe.shared_dim=7
        moe.shared_gate=true""",
    "latent": """
        kv_rank=6 rope_dim=4 rope_scaling=yarn rope_factor=4 rope_original_context=8
        rope_mscale_all_dim=2 sliding_window=5 dense_layers=[1] moe.routing_scale=2
        moe.expert_bias=true zero_centered_norms=true""",
    "recurrent": """
        num_layers=4 context_length=80 delta_layers=[1] mamba_layers=[2]
        feed_forward_only_layers=[0]
        mixer_only_layers=[2] recurrent_heads=6 recurrent_key_heads=2 recurrent_key_dim=5
        recurrent_conv_bias=true recurrent_bias=true attention_gate=true value_dim=6
        moe.activation=relu_squared moe.latent_dim=10 moe.expert_bias=true moe.shared_experts=1""",
    "norms": """
        sliding_window=5 full_attention_layers=[1] full_head_dim=12 full_kv_heads=1
        full_rope_theta=50 full_rope_share=0.5 full_keys_as_values=true value_norm=true qk_norm=true
        post_norms=true layer_scalars=true logit_cap=3 zero_centered_norms=true
        moe.activation=geglu moe.shared_experts=1 moe.shared_gate=true moe.router_norm=true
        moe.router_bias=true moe.branch_norms=true moe.expert_scales=true""",
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_that_no_family_has_exports_with_its_own_code(project, mix):
    options = [key if key.startswith("moe.") else f"model.{key}" for key in MIXES[mix].split()]
    options += ["model.positions=rope", "model.family=mixtral", "train.steps=30"]
    run = project.train("run", *options, ranks=2)
    folder = project.folder / "hf"
    assert (
        "exporting as conclave"
        in conclave("export", run, "--format", "hf", "--output", folder).stderr
    )
    model = load(folder, trust_remote_code=True)
    prompt = "Zoë " * (13 if mix == "recurrent" else 1)  # past the end of a scan's chunk
    ours, ids = greedy(run, prompt, 10), list(prompt.encode())
    continued = model.generate(torch.tensor([ids]), max_new_tokens=10)
    assert continued[0, len(ids) :].tolist() == ours["tokens"]
    logits = model(continued[:, :-1]).logits[0, len(ids) - 1 :]
    torch.testing.assert_close(logits, torch.tensor(ours["logits"]), atol=1e-4, rtol=0)
    assert greedy(folder, prompt, 10) == ours
    positions = torch.tensor([[0, 1, 2, *range(len(ids))]])
    packed = model(torch.tensor([[7, 8, 9, *ids]]), position_ids=positions, use_cache=False)
    torch.testing.assert_close(packed.logits[0, -1], logits[0], atol=1e-4, rtol=0)
    other = ["--format", "hf", "--output", project.folder / "other", "--family"]
    assert "which the olmoe class lacks" in refusal("export", run, *other, "olmoe")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.dense_layers=[2]", "model.num_layers is 2"),
        ("model.dense_layers=[0,1]", "has every layer"),
        ("model.kv_rank=4", "needs model.positions: rope"),
        ("model.query_rank=4", "needs latent attention"),
        ("model.rope_scaling=yarn", "needs model.positions: rope"),
        ("moe.shared_gate=true", "needs moe.shared_experts"),
        ("model.family=mamba", "granitemoe"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(project, setting, cause):
    message = project.refusal("run", setting)
    assert setting.split("=")[0] in message and cause in message


def test_a_dense_llama_upcycles_into_a_mixtral(project, tokens):
    parent = make_published("llama", project.folder / "hf", attention_bias=False, mlp_bias=False)
    run = project.train("run", f"train.init_from={project.folder}/hf", "moe.num_experts=5", ranks=2)
    assert metrics(run)[0]["loss"] == pytest.approx(loss_of(parent, tokens[:6]).item(), abs=1e-5)
    model = load(export(run, project.folder / "again"))
    assert isinstance(model, transformers.MixtralForCausalLM)
    assert (model.config.num_local_experts, model.config.num_experts_per_tok) == (5, 2)


def test_our_own_run_with_one_expert_upcycles(project):
    options = ["moe.expert_bias=true", "model.dropout=0", "train.eval_every=1"]
    dense = project.train("dense", *options, "moe.num_experts=1")
    options += [f"train.init_from={dense}", "train.steps=1", "optimizer.lr=0"]
    sparse = project.train("sparse", *options, "moe.selection_bias=true", ranks=2)
    (line,) = metrics(sparse)
    assert line["val_loss"] == pytest.approx(metrics(dense)[-1]["val_loss"], abs=1e-5)
    assert [len(counts) for counts in line["expert_tokens"]] == [5, 5]


def test_eval_takes_a_context_length_and_a_long_context_costs_nothing(project, tokens):
    folder = project.folder / "hf"
    model = make_published("granitemoe", folder, max_position_embeddings=2**20)
    data = ["--data", project.folder / "tokens.bin", "--context-length"]
    assert result_of("eval", folder, *data, LENGTH)["loss"] == pytest.approx(
        loss_of(model, tokens).item(), abs=1e-5
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    short = greedy(folder, "Zoë", 5)
    (folder / "config.json").write_text(json.dumps(config))
    assert greedy(folder, "Zoë", 5) == short


def test_learned_positions_bound_the_context_length(project):
    run = project.train("run", "train.steps=1")
    whole, short = (result_of("eval", run, "--context-length", n)["loss"] for n in (16, 4))
    assert whole == result_of("eval", run)["loss"] != short
    assert "only 16 positions" in refusal("eval", run, "--context-length", 17)
