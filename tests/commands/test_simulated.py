"""The whole program on the simulated GPU: its own kernels, and its NCCL back end."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from conftest import (
    DEEPSEEK,
    GSHARD,
    QWEN3,
    ROOT,
    assert_same_state,
    command_line,
    conclave,
    in_full,
    metrics,
    result_of,
)
from simulator import BF16, CALM, GPU, assert_follows, run_ranks, simulated, step_counts, warnings

LIBRARY = [*BF16, "train.gpu_kernels=library"]


@pytest.fixture
def project(project):
    project.text.write_text(topics["compound"][:8000])  # a part of Python's manual
    return project


@pytest.mark.parametrize(
    ("precision", "sm", "route", "tolerance"),
    [
        ("fp32", 90, "auto", 1e-5),
        ("bf16", 90, "library", 2e-2),
        ("bf16", 90, "cutlass", 2e-2),
        in_full("bf16", 80, "cutlass", 2e-2),
    ],
)
def test_four_ranks_follow_the_cpu_through_a_rebalance_and_a_resume(
    project, precision, sm, route, tolerance
):
    options = [*QWEN3, *CALM, f"train.precision={precision}", "moe.num_experts=7", "train.steps=8"]
    options += ["train.batch_size=16", "train.eval_every=4", "checkpoint.every=2"]
    options += ["moe.balance_weight=0", "parallel.rebalance_every=2"]
    cpu = project.train("cpu", *options)

    options += [*GPU, "parallel.expert=2", f"train.gpu_kernels={route}"]
    project.train("gpu", *options, "--stop-at-step=5", ranks=4, env=simulated(sm=sm))
    assert "expert 2 x data 2; micro-batches per step: 8; nccl" in project.log
    assert f"simulated GPU, SM{sm}, 80 GiB; {precision}; tuned emulated cuda kernels" in project.log
    grouped = route == "library"
    assert ("CUTLASS experts, and a CUTLASS head" in project.log) == (route == "cutlass")
    assert ("cuDNN attention and grouped products" in project.log) == grouped
    assert "moved experts" in project.log
    gpu = project.train("gpu", *options, ranks=4, env=simulated(sm=sm))
    assert "resuming from" in project.log

    assert_follows(gpu, cpu, tolerance)
    assert metrics(gpu)[-1]["val_loss"] == pytest.approx(metrics(cpu)[-1]["val_loss"], tolerance)
    assert_same_state(gpu, cpu, 1e-5 if precision == "fp32" else 3e-3)


@pytest.mark.parametrize(
    "layout", ["parallel.expert=2", in_full("parallel.pipeline=2"), "parallel.context=2"]
)
def test_a_frozen_rank_ends_the_job_within_its_deadline(project, layout):
    options = [*LIBRARY, "train.steps=99999", layout, "parallel.timeout_seconds=5"]
    options += ["parallel.spare_experts=1"]
    command = command_line(*project.arguments("run", *options), ranks=4)
    job = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=simulated())
    try:
        assert any("step 2/" in line for line in job.stderr)
        ranks = subprocess.check_output(["pgrep", "-P", str(job.pid)], text=True).split()
        (last,) = (
            pid
            for pid in ranks
            if b"OMPI_COMM_WORLD_RANK=3\0" in Path(f"/proc/{pid}/environ").read_bytes()
        )
        os.kill(int(last), signal.SIGSTOP)
        log = job.communicate(timeout=60)[1]
    finally:
        job.terminate()
    assert job.returncode == 1
    assert re.search(r"at step \d+ waited for rank 3 on \S+ .*timeout_seconds \(5\)", log), log


NCCL_FAULTS = [
    ("nccl_hang_later", 1, r"error: .* at step \d+ waited for another rank .* one is slow"),
    ("nccl_error_later", 1, r"error: .*failed: network error. simulated failure"),
]


def run_with_a_fault(project, fault, *variables, **options):
    """On two ranks, of which the second has the fault."""
    timeout = f"parallel.timeout_seconds={8 if 'hang' in fault else 60}"
    arguments = project.arguments("run", *LIBRARY, "train.steps=4", timeout)
    faulty = [*variables, f"CONCLAVE_SIMULATED_FAULTS={fault}"]
    done = run_ranks(arguments, [variables, faulty], **options)
    assert "simulated GPU:" not in done.stderr
    return done


@pytest.mark.parametrize(("fault", "status", "message"), NCCL_FAULTS)
def test_the_watchdog_ends_a_job_whose_nccl_fails(project, fault, status, message):
    done = run_with_a_fault(project, fault)
    assert done.returncode == status
    assert re.search(message, done.stderr), done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [("", 0, "saved step-00000004"), ("data_race", 66, "ThreadSanitizer: data race"), *NCCL_FAULTS],
)
def test_the_back_ends_threads_have_no_race(project, fault, status, message):
    """Under ThreadSanitizer: a healthy job, a planted race, and jobs that the watchdog ends."""
    # Only the back ends are instrumented, so the sanitizer must leave other code's accesses alone.
    suppressions = ROOT / "tests" / "simulator" / "thread_sanitizer.supp"
    settings = f"TSAN_OPTIONS=ignore_interceptors_accesses=1:suppressions={suppressions}"
    done = run_with_a_fault(
        project,
        fault,
        settings,
        program="conclave-tsan",
        # The sanitizer needs addresses to be laid out its way, and its own hooks on memory calls.
        launcher=["env", "PMIX_MCA_gds=hash", "OMPI_MCA_memory=^patcher", "setarch", "-R"],
    )
    assert ("ThreadSanitizer" in done.stderr) == (fault == "data_race"), done.stderr
    assert done.returncode == status
    assert re.search(message, done.stderr), done.stderr


def test_a_fast_path_that_fails_gives_way_with_a_warning(project):
    options = [*LIBRARY, *CALM, "train.steps=3", "train.cuda_graph=true"]
    healthy = project.train("healthy", *options, env=simulated())
    assert not [warning for warning in warnings(project.log) if "train.steps" not in warning]
    for faults, expected, summary in [
        ("nvrtc", ["NVRTC did not load", "cuDNN attention failed"], "with flash attention"),
        (
            "cudnn_attention_backward,graph_capture",
            ["cuDNN attention failed", "could not be captured"],
            "with flash attention",
        ),
        (
            "cudnn_attention,flash_attention,grouped_product",
            [
                "flash attention failed",
                "no fused attention",
                "grouped product failed",
                "without a graph",
            ],
            "unfused attention and a product for each expert",
        ),
        (
            "grouped_product_later",
            ["grouped product failed", "without a graph"],
            "grouped products",
        ),
        ("kernel_image", ["kernels do not start", "without a graph"], "; reference kernels"),
    ]:
        assert_follows(project.train(faults, *options, env=simulated(faults)), healthy, 2e-2)
        for words in expected:
            assert sum(words in warning for warning in warnings(project.log)) == 1, project.log
        assert summary in project.log


def test_a_failure_during_capture_is_blamed_on_the_graph(project):
    options = [*LIBRARY, "model.num_layers=1", "train.batch_size=2", "train.cuda_graph=true"]
    project.train("run", *options, env=simulated("grouped_product_later"))
    captured, plain = warnings(project.log)
    assert "could not be captured" in captured and "grouped product failed" in plain


@pytest.mark.parametrize("fault", ["nccl_start", "nccl_transport"])
def test_all_ranks_take_mpi_when_nccl_fails_on_one(project, fault):
    options = [*GPU, *CALM, "train.steps=2"]
    variables = [[], [f"CONCLAVE_SIMULATED_FAULTS={fault}"]]
    done = run_ranks(project.arguments("run", *options), variables)
    assert re.search(r"warning: on rank 1, connecting with NCCL failed.* with MPI", done.stderr)
    assert_follows(project.folder / "run", project.train("cpu", *options[1:]), 1e-5)
    assert (
        run_ranks(
            project.arguments("asked", *options, "parallel.backend=nccl"), variables
        ).returncode
        == 1
    )


def test_a_graph_gives_the_bits_of_plain_steps(project):
    options = [*BF16, *DEEPSEEK, "train.steps=4", "train.eval_every=2"]
    plain = project.train("plain", *options, env=simulated())
    options.append("train.cuda_graph=true")
    counts = project.folder / "counts"
    graph = project.train("graph", *options, env=simulated(CONCLAVE_SIMULATED_COUNTS=str(counts)))
    assert_same_state(graph, plain)
    assert sum(place["launches"] for place in step_counts(counts).values()) == 4  # and 3 uploads
    for pair in ("parallel.backend=nccl", "train.precision=fp32"):
        message = project.refusal("other", *options, pair, env=simulated())
        assert (
            "train.cuda_graph" in message and pair.split("=")[1].replace("fp32", "bf16") in message
        )


def test_ranks_share_a_gpu_only_if_it_is_the_same_one(project):
    def train(name, gpus, *options, hosts=("", "")):
        variables = [
            [f"CUDA_VISIBLE_DEVICES={gpu}", f"NCCL_HOSTID={host}"]
            for gpu, host in zip(gpus, hosts, strict=True)
        ]
        return run_ranks(project.arguments(name, *GPU, "train.steps=1", *options), variables)

    assert "; nccl" in train("own", [0, 1]).stderr  # as Slurm's --gpus-per-task has it
    assert metrics(project.folder / "own", "oversubscribed") == [False]
    assert "ranks share a GPU" in train("shared", [0, 0], hosts="ab").stderr
    assert metrics(project.folder / "shared", "oversubscribed") == [True]
    assert "some ranks share one" in train("refused", [0, 0], "parallel.backend=nccl").stderr
    assert "; nccl" in train("apart", [0, 0], "parallel.backend=nccl", hosts="ab").stderr
    assert_same_state(project.folder / "apart", project.folder / "own")


def test_reproducible_mode_gives_one_digest_and_the_other_commands_run(project):
    options = [
        *BF16,
        *DEEPSEEK,
        *GSHARD,
        "parallel.reproducible=true",
        "train.steps=2",
        "train.recompute=true",
    ]
    runs = [project.train(f"on-{n}", *options, ranks=n, env=simulated()) for n in (1, 3)]
    assert_same_state(*runs)
    assert result_of("verify", *project.arguments("v", *options)[1:], ranks=2, env=simulated())[
        "passed"
    ]

    in_fp32 = [runs[0], "--precision", "fp32"]
    loss = result_of("eval", *in_fp32, "--device", "cpu")["loss"]
    assert result_of("eval", *in_fp32, ranks=2, env=simulated())["loss"] == pytest.approx(
        loss, 1e-5
    )
    greedy = ["generate", *in_fp32, "--prompt", "The ", "--temperature", 0, "--max-tokens", 20]
    on_cpu = result_of(*greedy, "--device", "cpu")
    assert result_of(*greedy, env=simulated())["tokens"] == on_cpu["tokens"]
    assert (
        result_of("bench", "step", project.config, *GPU, "--steps", 1, env=simulated())["gflops"]
        > 0
    )
    assert (
        "simulated GPU"
        in result_of("bench", "moe", "--shape", "16,16,8,4,2", env=simulated())["device"]
    )


def test_doctor_finds_no_fault_in_a_sound_gpu():
    checks = result_of("doctor", env=simulated())["ranks"][0]["checks"]
    passed = {check["name"] for check in checks if check["passed"]}
    assert {"CUTLASS experts", "CUTLASS head", "CUTLASS experts with LoRA"} < passed
    assert len(passed) == len(checks)


@pytest.mark.full
def test_doctor_reports_each_failure_and_goes_on():
    faults = simulated("nvrtc,grouped_product,nccl_start,cutlass_crash")
    done = conclave("doctor", "--json", ranks=2, status=1, env=faults)
    checks = json.loads(done.stdout)["ranks"][0]["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == [
        "NCCL",
        "NVRTC",
        "fast path",
        "fast path",
        "CUTLASS experts",
        "CUTLASS experts with LoRA",
    ]
    assert {"CUTLASS head", "experts, bf16", "attention, bf16", "adamw, bf16"} < {
        check["name"] for check in checks
    }


def test_gpu_check_prints_each_stage_and_names_those_left_over(tmp_path):
    check = [ROOT / "scripts" / "gpu-check", "--simulated", "--logs", tmp_path]
    run = {"capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([*check, "communicator", "large"], **run)
    assert re.search(
        r"communicator +passed .* NCCL on 2 and 4 ranks; GPUs: 1\nlarge +skipped", done.stdout
    )
    assert done.returncode == 0
    assert (tmp_path / "all.log").read_text().count("[  PASSED  ]") == 2 + 4

    done = subprocess.run([*check, "--seconds", "3", "failures", "ranks"], **run)
    assert re.search(r"Out of time. Left over: (build )?failures ranks\n", done.stdout)
    assert done.returncode == 3
    done = subprocess.run([*check, "layer", "large"], env=simulated("grouped_product"), **run)
    assert re.search(r"layer +FAILED .* grouped product failed.*\nlarge +skipped", done.stdout)
    assert done.returncode == 1


@pytest.mark.full
def test_gpu_check_times_a_models_shapes_beside_transformers_and_plan(tmp_path):
    extras = [f"{os.environ['PYTHON_EXTRAS']}/{name}" for name in ("peft", "accelerate")]
    done = subprocess.run(
        [ROOT / "scripts" / "gpu-check", "--simulated", "--logs", tmp_path, "gpt-oss"],
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(extras)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert re.search(r"gpt-oss +passed .* lora [\d.]+, full [\d.]+, generate [\d.]+;", done.stdout)
    assert "flash attention and CUTLASS experts" in (tmp_path / "all.log").read_text()
