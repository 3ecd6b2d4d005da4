"""The trial of the CUTLASS kernels at start-up, and the choice that follows from it."""

import json
import shutil

import pytest
from conftest import assert_same_state, conclave, in_full, result_of
from simulator import BF16, CALM, assert_follows, run_ranks, simulated, warnings

SHORT = [*BF16, *CALM, "model.num_layers=1", "train.steps=3", "train.eval_tokens=32"]
TRYING = "trying the CUTLASS kernels"


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """Each test starts with no verdict kept."""
    monkeypatch.setenv("CONCLAVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def choices(run):
    record = json.loads((run / "kernels.json").read_text())
    assert record["version"] == 1
    return record["experts"], record["head"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "with even loads, the output is off by"),
        ("overrun", "wrote outside its outputs"),
        ("unrepeatable", "differs between two runs"),
        ("crash", "illegal access"),
        in_full("hang", "did not end within 15 s"),
    ],
)
def test_a_faulty_kernel_costs_the_job_only_that_kernel(project, fault, reason):
    options = [*SHORT, f"parallel.timeout_seconds={15 if fault == 'hang' else 60}"]
    run = project.train("run", *options, env=simulated(f"cutlass_{fault}"))
    (warning,) = warnings(project.log)
    assert "the CUTLASS experts (32 tokens, width 32, top 2 of 5 of width 24)" in warning
    assert reason in warning
    assert choices(run) == ("library", "cutlass")
    assert "grouped products, and a CUTLASS head" in project.log
    assert_follows(run, project.train("cpu", *options, "parallel.device=cpu"), 2e-2)


@pytest.mark.parametrize("activation", ["swiglu", "relu"])
def test_the_trial_covers_adapters(project, verdicts, activation):
    options = [*SHORT, f"moe.activation={activation}"]
    base = project.train("base", *options, env=simulated("cutlass_adapter_wrong"))
    assert choices(base) == ("cutlass", "cutlass")
    options += [f"train.init_from={base}", "lora.rank=5"]
    run = project.train("faulty", *options, env=simulated("cutlass_adapter_wrong"))
    (warning,) = warnings(project.log)
    assert "LoRA rank 5" in warning and "adapter's B is off by" in warning
    assert choices(run) == ("library", "cutlass")
    shutil.rmtree(verdicts)
    assert choices(project.train("healthy", *options, env=simulated())) == ("cutlass", "cutlass")


def test_a_verdict_is_kept_for_its_gpu_and_shape(project, verdicts):
    def tries(name, *options, **settings):
        project.train(name, *SHORT, *options, env=simulated(**settings))
        assert "CUTLASS experts, and a CUTLASS head" in project.log
        assert not warnings(project.log)
        return TRYING in project.log

    assert tries("first")
    assert not tries("again", "seed=5")
    assert tries("wider", "moe.expert_dim=32")
    assert len(list(verdicts.iterdir())) == 3  # the head's shape is the same
    assert tries("older", sm=80)
    for file in verdicts.iterdir():
        file.write_text("{")
    assert tries("damaged")


def test_timing_decides_unless_the_run_is_forced_reproducible_or_resumed(project, verdicts):
    slow = simulated("cutlass_slow")
    stop = "--stop-at-step=2"
    fast = project.train("fast", *SHORT, stop, env=simulated())
    shutil.rmtree(verdicts)
    assert choices(project.train("slow", *SHORT, stop, env=slow)) == ("library", "library")
    assert "CUTLASS experts," not in project.log and not warnings(project.log)
    for name, key in [
        ("forced", "train.gpu_kernels=cutlass"),
        ("exact", "parallel.reproducible=true"),
    ]:
        assert choices(project.train(name, *SHORT, key, env=slow)) == ("cutlass", "cutlass")

    project.train("fast", *SHORT, env=slow)
    assert "resuming from" in project.log and choices(fast) == ("cutlass", "cutlass")
    assert_same_state(fast, project.folder / "forced")
    shutil.rmtree(verdicts)
    assert choices(project.train("slow", *SHORT, env=simulated())) == ("library", "library")
    assert TRYING not in project.log


def test_all_ranks_give_up_a_kernel_that_fails_on_one_kind_of_gpu(project):
    faulty = ["CONCLAVE_SIMULATED_SM=80", "CONCLAVE_SIMULATED_FAULTS=cutlass_wrong"]
    done = run_ranks(project.arguments("run", *SHORT), [[], faulty])
    assert done.returncode == 0, done.stderr
    assert sum("cannot use the CUTLASS experts" in line for line in warnings(done.stderr)) == 1
    assert "(on rank 1)" in done.stderr
    assert choices(project.folder / "run") == ("library", "cutlass")


def test_a_run_that_needs_a_kernel_does_not_go_on_without_it(project, verdicts):
    exact = [*SHORT, "parallel.reproducible=true"]
    project.train("exact", *exact, "--stop-at-step=1", env=simulated())
    shutil.rmtree(verdicts)
    for name, options in [("exact", exact), ("forced", [*SHORT, "train.gpu_kernels=cutlass"])]:
        project.train(name, *options, status=1, env=simulated("cutlass_wrong"))
        assert "set train.gpu_kernels to library" in project.log
        message = project.refusal(name, *options, env=simulated("cutlass_absent"))
        assert "this build has no CUTLASS" in message
    project.train("exact", *exact, "train.gpu_kernels=library", env=simulated("cutlass_wrong"))
    assert "resuming from" in project.log


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.precision=fp32", "train.precision is not bf16"),
        ("moe.expert_dim=20", "moe.expert_dim is not a multiple of 8"),
        ("train.kernels=reference", "needs train.kernels: tuned"),
    ],
)
def test_forcing_cutlass_on_a_model_that_cannot_use_it_is_refused(project, setting, cause):
    options = [*SHORT, setting, "train.gpu_kernels=cutlass"]
    assert cause in project.refusal("run", *options, env=simulated())


def test_a_build_without_cutlass_says_so_and_trains(project):
    run = project.train("run", *SHORT, env=simulated("cutlass_absent", sm=80))
    assert sum("this build has no CUTLASS" in line for line in warnings(project.log)) == 1
    assert project.log.count("no grouped product for this GPU") == 1
    assert choices(run) == ("library", "library")


def test_bench_moe_times_either_route():
    bench = ["bench", "moe", "--shape", "16,16,8,4,2", "--gpu-kernels"]
    for route in ("cutlass", "library"):
        assert result_of(*bench, route, env=simulated())["cutlass"] == (route == "cutlass")
    assert "--gpu-kernels" in conclave(*bench, "fast", status=2).stderr
