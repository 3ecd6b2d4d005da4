import math
import os
import re
import shutil
import subprocess

import plain_model
import pytest
import torch
import yaml
from conftest import (
    DEEPSEEK,
    GSHARD,
    QWEN3,
    ROOT,
    assert_same_state,
    command_line,
    conclave,
    metrics,
    newest_checkpoint,
    read_checkpoint,
    refusal,
    result_of,
    shared_file,
    write_tokens,
)


@pytest.mark.parametrize(
    "options",
    [
        ["moe.balance_loss=switch", "model.qkv_bias=true"],
        ["moe.balance_loss=importance_load", "moe.activation=relu", "moe.normalize_top_k=false"],
        DEEPSEEK,
        GSHARD,
        [*DEEPSEEK, "moe.scoring=softmax", "moe.top_groups=1", "moe.capacity_factor=1"],
        ["moe.scoring=sigmoid", "moe.normalize_top_k=false", "train.kernels=reference"],
        ["moe.num_experts=1"],
    ],
)
@pytest.mark.quick
def test_three_ranks_train_like_plain_pytorch_with_noise_and_dropout(project, options):
    options = [*options, "data.shuffle=false", "moe.balance_weight=0.1", "moe.z_loss_weight=0.01"]
    start = project.train("start", *options, "optimizer.lr=0", "moe.bias_rate=0", "train.steps=1")
    run = project.train("run", *options, "train.steps=6", "optimizer.eps=1e-5", ranks=3)

    config = yaml.safe_load((run / "config.yaml").read_text())
    state = read_checkpoint(newest_checkpoint(start))
    weights = {name: w for name, w in state.items() if "_moment." not in name}
    plain_model.follow_load(weights, torch.ones(2, config["moe"]["num_experts"]), 0)
    learnt = [
        w.requires_grad_()
        for name, w in weights.items()
        if not name.endswith(("selection_bias", "load_shares"))
    ]
    groups = [{"params": [w], "weight_decay": 0.1 * (w.dim() > 1)} for w in learnt]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    sequences = torch.tensor(list(project.text.read_bytes())).unfold(0, 17, 16)
    for line, batch in zip(metrics(run), sequences.split(6), strict=False):
        step, sums, routing = line["step"], 0, 0
        for index, tokens in enumerate(batch.split(2)):
            random = plain_model.Randomness(1, step, index * 32)
            losses, routed = plain_model.losses(weights, config, tokens, random)
            sums, routing = sums + losses / 3, routing + routed
        (sums @ torch.tensor([1, 0.1, 0.01])).backward()
        norm = torch.nn.utils.clip_grad_norm_(learnt, 1.0)
        decayed = 0.001 + 0.009 * (1 + math.cos(math.pi * (step - 2) / 4)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * step / 2 if step <= 2 else decayed
        optimizer.step()
        optimizer.zero_grad()
        logged = [line[key] for key in ("loss", "balance_loss", "z_loss", "grad_norm", "lr")]
        assert logged == pytest.approx([*sums.tolist(), norm.item(), group["lr"]], abs=1e-4)
        counts = routing[:, :-2]
        plain_model.follow_load(weights, counts, config["moe"]["bias_rate"])
        assert line["expert_tokens"] == counts.tolist()
        assert line["unused_experts"] == (counts == 0).sum(1).tolist()
        assert line["layer_imbalance"] == pytest.approx((counts.amax(1) / counts.mean(1)).tolist())
        assert line["router_entropy"] == pytest.approx((routing[:, -2] / 3).tolist(), abs=1e-4)
        assert line.get("dropped_share", 0) == pytest.approx(
            float(routing[:, -1].sum() / counts.sum())
        )
    assert result_of("inspect", run)["parameters"] == sum(w.numel() for w in learnt)
    trained = read_checkpoint(newest_checkpoint(run))
    torch.testing.assert_close(
        {name: trained[name] for name in weights}, weights, atol=1e-4, rtol=0
    )


def test_collapsed_routing_is_warned_of_once(project):
    project.train("even", "train.steps=3")
    assert "has collapsed" not in project.log
    project.text.write_text("a" * 3000)
    project.train("run", *QWEN3, "moe.use_noisy_top_k=false", "model.dropout=0", "train.steps=3")
    assert project.log.count("routing has collapsed in layer 0") == 1


def test_routing_keys_that_do_not_fit_together_are_refused(project):
    for overrides, key in [
        (["moe.num_groups=2"], "moe.num_groups"),
        (["moe.num_groups=5", "moe.top_groups=1"], "moe.top_groups"),
        (["moe.top_groups=2"], "moe.top_groups"),
        (["moe.selection_bias=true", "moe.balance_loss=importance_load"], "moe.balance_loss"),
        (["moe.capacity_factor=1", "train.cuda_graph=true"], "train.cuda_graph"),
    ]:
        assert f"command line: {key} " in project.refusal("run", *overrides)


@pytest.mark.quick
def test_a_run_folder_has_what_the_interface_names(project):
    conclave("train", project.config, "train.log_every=4", cwd=project.folder, ranks=2)
    run = project.folder / "runs" / "tiny"
    assert metrics(run, "step") == [1, 4, 8, 10]
    last = metrics(run)[-1]
    assert {"balance_loss", "grad_norm", "lr", "tokens_per_second", "step_seconds"} < set(last)
    assert [sum(layer) for layer in last["expert_tokens"]] == [6 * 16 * 2] * 2
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["vocab_size"] == 257
    assert newest_checkpoint(run).name == "step-00000010"
    for ranks in (1, 3):
        assert result_of("eval", run, ranks=ranks)["loss"] == pytest.approx(last["val_loss"], 1e-3)


def test_only_rank_zero_reports_progress(project):
    project.train("run", ranks=3)
    assert len(re.findall(r"step 5/10 +loss .* tokens/s +imbalance .* left", project.log)) == 1
    assert "3 ranks on 1 host: expert 3 x data 1" in project.log


def test_validation_recomputing_and_threads_change_no_bit(project):
    common = [*QWEN3, "train.precision=bf16", "model.emb_dim=96"]
    plain = project.train("plain", *common, env=os.environ | {"OMP_NUM_THREADS": "1"})
    other = project.train(
        "other",
        *common,
        "train.eval_every=1",
        "train.recompute=true",
        env=os.environ | {"OMP_NUM_THREADS": "3"},
    )
    assert_same_state(plain, other)
    assert metrics(plain, "expert_tokens") == metrics(other, "expert_tokens")


@pytest.mark.quick
def test_generate_continues_what_the_model_has_learnt(project):
    project.text.write_text("naïve abc " * 300)
    run = project.train("run", *QWEN3, "train.steps=80", "model.dropout=0")
    for ranks in (1, 2):
        greedy = ["--prompt", "abc ", "--temperature", 0, "--max-tokens", 44]
        assert (
            conclave("generate", run, *greedy, ranks=ranks).stdout
            == "abc " + "naïve abc " * 4 + "\n"
        )
    wild = ["generate", run, "--prompt", "a", "--temperature", 50, "--max-tokens", 20, "--seed"]
    first, again, other = (result_of(*wild, seed)["tokens"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.quick
def test_bad_input_stops_all_ranks_with_one_message(project):
    tokens = write_tokens(project.folder / "tokens.bin", [1] * 500 + [300])
    for overrides, expected in [
        (["moe.topk=3"], "did you mean moe.top_k"),
        (["data.train=missing.txt"], "missing.txt"),
        (["data.train=null"], "data.train is required"),
        ([f"data.train={tokens}", "model.vocab_size=300"], "tokens.bin: the token at offset 500"),
        (["model.context_length=100000"], "too short"),
        (["parallel.expert=3"], "parallel.expert is 3"),
        (["parallel.backend=nccl"], "parallel.backend"),
        (["train.cuda_graph=true"], "train.cuda_graph"),
    ]:
        assert expected in project.refusal("run", *overrides, ranks=2)
        assert not (project.folder / "run").exists()
    assert "absent.yaml" in refusal("train", project.folder / "absent.yaml")
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "set parallel.device to cpu" in project.refusal(
        "run", "parallel.device=cuda", env=no_gpu
    )


def start_long_run(project, *overrides):
    arguments = project.arguments("run", "train.steps=1000000", *overrides)
    job = subprocess.Popen(command_line(*arguments, ranks=2), stderr=subprocess.PIPE, text=True)
    while "step 2/" not in job.stderr.readline():
        assert job.poll() is None
    return job


def test_an_exception_on_one_rank_ends_the_job_with_its_message(project):
    job = start_long_run(project, "checkpoint.every=200", "train.log_every=2")
    (project.folder / "run" / "checkpoints").write_text("a file in the way")
    assert re.search(r"error: rank \d on .*checkpoints", job.communicate(timeout=60)[1])
    assert job.returncode == 1


def test_the_default_model_takes_steps_on_two_ranks(project):
    result = result_of(
        "train",
        ROOT / "configs" / "default.yaml",
        *[f"data.train={project.text}", f"output={project.folder}/run", "checkpoint.keep=0"],
        *["train.steps=2", "train.batch_size=2", "train.micro_batch_size=1"],
        ranks=2,
    )
    assert (result["parameters"], result["active_parameters"]) == (158_604_800, 83_107_328)
    assert result["loss"] == pytest.approx(math.log(50257), abs=0.5)


@pytest.mark.full
def test_the_shakespeare_recipe_reaches_its_loss_with_every_expert_in_use(tmp_path):
    data = f"data.train={shared_file('tinyshakespeare.txt')}"
    recipe = ROOT / "configs" / "shakespeare.yaml"
    conclave("train", recipe, data, f"output={tmp_path}", "train.eval_every=0", ranks=2)
    result = result_of("eval", tmp_path, ranks=2)
    assert result["loss"] <= 1.66
    assert min(map(min, result["expert_tokens"])) > 0


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_configurations_are_valid(config):
    assert "data.train is required" in refusal("train", config)


def test_doctor_checks_kernels_and_collectives_on_every_rank():
    report = result_of("doctor", ranks=2)
    assert report["passed"]
    for rank in report["ranks"]:
        assert {"all-to-all", "experts, bf16"} < {check["name"] for check in rank["checks"]}


def test_bench_moe_counts_the_layers_work():
    result = result_of("bench", "moe", "--shape", "64,32,16,4,2")
    assert result["tflops"] * result["seconds"] == pytest.approx(18e-12 * 64 * 32 * 16 * 2)
    assert "moe.top_k" in refusal("bench", "moe", "--shape", "64,32,16,4,5")


def test_bench_step_accounts_for_the_work_and_every_phase(project):
    result = result_of("bench", "step", project.config, "model.vocab_size=100", ranks=2)
    products = 100 * 32 + 2 * (4 * 32 * 32 + 16 * 32 + 10 * 32 + 2 * 2 * 32 * 24)
    assert result["gflops"] == pytest.approx(6e-9 * products * result["tokens_per_second"])
    assert result["share_of_ceiling"] == result["gflops"] / result["ceiling_gflops"]
    assert len(result["phase_seconds"]) == 10
    assert min(result["phase_seconds"].values()) > 0
    assert result["peak_bytes"] > 10**7
    assert result_of("bench", "matmul")["fp32"]["gflops"] > 0


def test_a_processor_without_avx512_can_train(project):
    if not shutil.which("valgrind"):
        pytest.skip("valgrind, whose processor has no AVX-512, is not installed")
    command = command_line(*project.arguments("run", "train.steps=1", "train.precision=bf16"))
    done = subprocess.run(["valgrind", "--tool=none", *command], capture_output=True, timeout=240)
    assert done.returncode == 0
    assert b"tuned avx2 kernels" in done.stderr


def test_code_for_wider_instruction_sets_is_not_shared_by_the_linker():
    build = os.path.dirname(os.path.dirname(shutil.which("conclave")))
    objects = subprocess.check_output(
        ["find", build, "-path", "*simd_avx*", "-name", "*.o"]
    ).split()
    assert len(objects) == 3 * len(list(ROOT.glob("core/kernels/cpu/simd/*.cpp")))
    for path in objects:
        symbols = subprocess.check_output(
            ["nm", "--defined-only", "--extern-only", path], text=True
        )
        assert not re.search(r" [TW] ", symbols)
