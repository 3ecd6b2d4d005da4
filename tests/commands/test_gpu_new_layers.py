"""Recurrent layers and quantised bases on the simulated GPU."""

import pytest
from conftest import QWEN3, assert_same_state, result_of
from simulator import CALM, GPU, assert_follows, simulated, step_counts, warnings
from test_export import greedy
from test_gpu_budgets import total
from test_hybrids import HYBRIDS, MODELS, keys_of, write_rows

SHORT = [*CALM, "train.steps=2", "train.batch_size=2", "data.validation_fraction=0"]


@pytest.mark.parametrize("model", MODELS)
def test_it_trains_as_a_cpu_does_and_replays_as_a_graph(project, model):
    options = [*keys_of(model), *SHORT, "train.precision=bf16", "train.steps=3", "model.dropout=0"]
    options += ["moe.latent_dim=16"] if model == "mamba" else []
    cpu = project.train("cpu", *options)
    options += [*GPU, "train.gpu_kernels=cutlass"]
    plain = project.train("plain", *options, env=simulated())
    assert warnings(project.log) == []
    assert_follows(plain, cpu, 3e-2)
    graph = project.train("graph", *options, "train.cuda_graph=true", env=simulated())
    assert warnings(project.log) == []
    assert_same_state(graph, plain)


@pytest.mark.parametrize("model", HYBRIDS)
def test_ranks_give_the_bits_of_one_and_it_decodes_as_a_cpu_does(project, model):
    options = [
        *keys_of(model),
        *SHORT,
        *GPU,
        "parallel.reproducible=true",
        "train.micro_batch_size=1",
    ]
    alone = project.train("alone", *options, env=simulated())
    run = project.train("run", *options, "train.recompute=true", ranks=2, env=simulated())
    assert_same_state(run, alone)
    on_cpu = greedy(run, "the cat", 3)["logits"]
    arguments = ["generate", run, "--prompt", "the cat", "--temperature", 0, "--max-tokens", 3]
    on_gpu = result_of(*arguments, "--logits", "--device", "cuda", env=simulated())["logits"]
    assert sum(on_gpu, []) == pytest.approx(sum(on_cpu, []), abs=1e-4)  # noqa: RUF017


@pytest.mark.parametrize("rule", HYBRIDS)
def test_a_scans_launches_do_not_grow_with_documents_or_chunks(project, rule):
    launches = []
    for lengths in ([30, 34], [200, *[8] * 7]):
        folder = project.folder / f"counts-{len(lengths)}"
        options = [
            f"model.{rule}_layers=[0,1]",
            "model.positions=none",
            *write_rows(project, lengths),
        ]
        options += [*GPU, *SHORT, "train.precision=bf16", "train.batch_size=1", "data.packing=true"]
        options += [f"model.context_length={sum(lengths)}", "model.recurrent_heads=1"]
        options += ["train.steps=3"]
        settings = simulated(CONCLAVE_SIMULATED_COUNTS=str(folder))
        project.train(f"run-{len(lengths)}", *options, "train.gpu_kernels=library", env=settings)
        step = step_counts(folder)
        assert total(step, "host_waits") == 0
        launches.append(step["layer 0/attention"]["launches"])
    assert launches[0] == launches[1] <= 45


def measured_and_planned(project, *options):
    arguments = project.arguments("run", *options, *GPU, "train.precision=bf16")
    real = result_of(*arguments, env=simulated())["peak_device_bytes"]
    plan = result_of("plan", *arguments[1:], "--ranks=1", "--gpu=h100")
    return real, plan["peak_bytes_per_rank"] - plan["bytes_per_rank"]["runtime"]


def test_a_hybrids_memory_is_what_plan_says(project):
    options = ["model.delta_layers=[0,1]", "model.positions=none", "model.context_length=256"]
    options += [
        "model.recurrent_heads=2",
        "model.recurrent_key_dim=64",
        "model.recurrent_value_dim=64",
    ]
    options += [*SHORT, "train.batch_size=1", "train.gpu_kernels=cutlass"]
    real, planned = measured_and_planned(project, *options)
    assert planned == pytest.approx(real, rel=0.15)


@pytest.fixture
def on_a_base(project):
    keys = [*QWEN3, "model.emb_dim=256", "moe.expert_dim=256", "moe.num_experts=8", *SHORT]
    base = project.train("base", *keys, "train.steps=1")
    return [*keys, f"train.init_from={base}", "lora.rank=2", "lora.base_format=q4_k"]


@pytest.mark.parametrize("route", ["cutlass", "library"])
def test_a_quantised_bases_memory_is_what_plan_says(project, on_a_base, route):
    real, planned = measured_and_planned(project, *on_a_base, f"train.gpu_kernels={route}")
    assert planned == pytest.approx(real, rel=0.1)


def test_the_trial_covers_the_decoding_products(project, on_a_base, monkeypatch):
    monkeypatch.setenv("CONCLAVE_CACHE", str(project.folder / "cache"))
    options = [*on_a_base, *GPU, "train.precision=bf16", "train.steps=1"]
    project.train("run", *options, env=simulated("cutlass_decoding_wrong"))
    assert "the output is off by" in project.log
