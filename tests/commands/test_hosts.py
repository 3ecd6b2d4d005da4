"""Jobs on two hosts that are namespaces of this machine, and the failures that befall jobs."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml
from conftest import (
    QWEN3,
    ROOT,
    assert_same_state,
    command_line,
    conclave,
    in_full,
    metrics,
    newest_checkpoint,
    read_checkpoint,
    refusal,
    result_of,
    write_tokens,
)
from faults import with_shim
from safetensors.torch import load_file, save_file

MPIRUN = "mpirun -x OMP_NUM_THREADS=1 --host host-a:2,host-b:2"
# Long enough to be interrupted, and slow to drift with the layout.
LONG_RUN = ["train.steps=300", "optimizer.lr=1e-4", "optimizer.eps=1e-3", "checkpoint.every=5"]
FORWARDED = {"NCCL_DEBUG": "warn", "HF_TOKEN": "hush", "CONCLAVE_X": "y", "OMP_NUM_THREADS": "1"}
FORWARDED |= {"https_proxy": "http://127.0.0.1:9", "NO_PROXY": "localhost"}
FORWARDED |= {"SSL_CERT_FILE": "/absent/bundle.pem", "XDG_CACHE_HOME": "/absent/cache"}
# With the rank's daemon paused, the other ranks find its sockets closed before mpirun is told.
KILL_AND_REPORT_LATE = """
    daemon=$(ps -o ppid= $last)
    kill -STOP $daemon; kill -KILL $last; sleep 0.2; kill -CONT $daemon"""


def run(command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == status, done.stderr
    return done.stderr


def shell(*arguments):
    return shlex.join(map(str, arguments))


def start(command, until, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = subprocess.Popen(command, text=True, **pipes, **options)
    assert any(until in line for line in job.stderr)
    return job


def finish(job, typed=None):
    try:
        return job.communicate(typed, timeout=90)[1]
    finally:
        job.kill()


def children(pid):
    return [int(child) for child in subprocess.check_output(["pgrep", "-P", str(pid)]).split()]


@pytest.mark.parametrize(
    ("mapping", "expert", "summary"),
    [("slot", 4, "expert 4 x data 1"), ("node", "auto", "2 is the largest group that stays")],
)
def test_two_hosts_of_two_ranks_match_one_rank(project, two_hosts, mapping, expert, summary):
    options = [*QWEN3, "optimizer.eps=1e-4", "train.batch_size=18", "moe.top_k=3"]
    alone = project.train("alone", *options)
    train = shell(*project.arguments("run", *options, f"parallel.expert={expert}"))
    log = run([*two_hosts, f"{MPIRUN} --map-by {mapping} conclave {train}"])
    assert "4 ranks on 2 hosts" in log
    assert summary in log
    assert metrics(project.folder / "run", "loss") == pytest.approx(metrics(alone, "loss"), 1e-5)
    assert_same_state(project.folder / "run", alone, 1e-5)


def test_a_token_crosses_the_link_once(project, two_hosts):
    config = yaml.safe_load((ROOT / "configs" / "bench-fine.yaml").read_text())
    config["model"] |= {"num_layers": 1, "context_length": 64, "vocab_size": 64}
    config["moe"]["expert_dim"] = 8
    project.config.write_text(yaml.safe_dump(config))
    script = [sys.executable, ROOT / "scripts/bench/link.py", "--only=bytes", "--config"]
    log = run([*two_hosts, f"{shell(*script, project.config)} >&2"])
    assert [3 < float(ratio) < 4.1 for ratio in re.findall(r"or ([\d.]+)x", log)] == [True] * 3


@pytest.mark.parametrize(
    ("failure", "message", "layout"),
    [
        (KILL_AND_REPORT_LATE, r"rank 3 .*host-b", ["parallel.expert=4"]),
        (
            "kill -STOP $last",
            r"at step \d+ waited for rank 3 on host-b .*timeout_seconds \(3\)",
            ["parallel.pipeline=2", "parallel.shard_weights=true"],
        ),
        in_full(
            "ip link set wire down",
            r"at step \d+ waited for rank 2 on host-b, rank 3 on host-b for",
            ["parallel.expert=4"],
        ),
    ],
    ids=["killed", "frozen in a later stage", "cut off"],
)
def test_a_lost_rank_ends_the_job_and_fewer_ranks_finish_it(
    project, two_hosts, failure, message, layout
):
    options = [*LONG_RUN, "parallel.timeout_seconds=3"]
    train = shell(*project.arguments("run", *options, *layout))
    script = f"""
        {MPIRUN} conclave {train} </dev/null &
        read -r
        last=$(grep -lsxz OMPI_COMM_WORLD_RANK=3 /proc/*/environ | cut -d/ -f3)
        {failure}
        wait $!
        status=$?
        while pgrep -x conclave; do sleep 0.2; done
        exit $status"""
    job = start([*two_hosts, script], until="saved step")
    log = finish(job, "now\n")
    assert re.search(message, log), log
    assert job.returncode != 0
    resumed = project.train("run", *options, ranks=2)
    assert "resuming from" in project.log
    assert metrics(resumed, "step") == list(range(1, 301))
    assert_same_state(resumed, project.train("whole", *options), 1e-4)


def test_a_rank_that_throws_is_named_and_ends_the_job(project):
    large = ["model.context_length=1024", "train.batch_size=4096", "train.micro_batch_size=2048"]
    train = ["env", "OMP_NUM_THREADS=1", *command_line(*project.arguments("run", *large))]
    confined = ["prlimit", f"--data={1 << 30}", *train]
    log = run(["mpirun", "-n", "1", *train, ":", "-n", "1", *confined], status=1)
    assert re.findall(r"error: rank (\d) on \S+: ([^:]*)", log) == [("1", "out of memory")]


def test_a_run_folder_that_is_not_shared_is_refused_at_the_start(project, two_hosts):
    (project.folder / "local").mkdir()
    hide = f'[ "$(hostname)" = host-a ] || mount -t tmpfs none {project.folder}/local; exec "$@"'
    train = shell("sh", "-c", hide, "sh", "conclave", *project.arguments("local/run"))
    log = run([*two_hosts, f"{MPIRUN} {train}"], status=2)
    assert "local/run is not shared with host host-b" in log
    assert "step 1" not in log


def test_ranks_that_differ_are_named(project):
    for folder, last in [("one", 1), ("other", 2)]:
        (project.folder / folder).mkdir()
        write_tokens(project.folder / folder / "tokens.bin", [1] * 500 + [last])
    train = command_line(*project.arguments("run", "data.train=tokens.bin", "model.vocab_size=9"))
    for folder, extra, expected in [
        ("one", ["optimizer.lr=0.5"], r"differ in optimizer.lr: rank 1 on \S+ has 0.5, but .*0.01"),
        ("one", ["seed=7"], r"differ in seed: rank 1 on \S+ has 7, but .* nothing"),
        ("one", ["--stop-at-step=2"], r"differ in --stop-at-step"),
        ("other", [], r"differ in the validation data: rank 1 .* 50 tokens"),
    ]:
        first = ["-n", "1", "--wdir", project.folder / "one", *train]
        second = ["-n", "1", "--wdir", project.folder / folder, *train, *extra]
        assert re.search(expected, run(["mpirun", *first, ":", *second], status=2))


def test_every_command_computes_in_the_precision_of_rank_0(project):
    """Ranks that are given different precisions stand for hosts whose `auto` differs."""
    trained = project.train("run")
    for key, *arguments in [
        ("loss", "eval", trained),
        ("logits", "generate", trained, "--prompt", "the", "--max-tokens", 2, "--logits"),
        ("precision", "bench", "moe", "--shape", "16,8,8,4,2"),
    ]:
        rank = ["-n", "1", *command_line(*arguments, "--json", "--precision")]
        done = subprocess.run(
            ["mpirun", *rank, "bf16", ":", *rank, "fp32"],
            capture_output=True,
            timeout=60,
            check=True,
        )
        alike = result_of(*arguments, "--precision", "bf16", ranks=2)
        assert json.loads(done.stdout)[key] == alike[key]


@pytest.mark.parametrize(
    ("name", "target"),
    [("SIGUSR1", "mpirun"), ("SIGUSR1", "rank"), ("SIGTERM", "rank"), ("SIGINT", "rank")],
)
def test_a_signal_makes_all_ranks_save_the_same_step(project, name, target):
    arguments = project.arguments("run", "train.steps=9999999", "checkpoint.every=0")
    job = start(command_line(*arguments, ranks=3), until="step 2/")
    os.kill(job.pid if target == "mpirun" else children(job.pid)[-1], signal.Signals[name])
    step = int(re.search(rf"stopping at step (\d+): got {name}", finish(job))[1])
    assert job.returncode == 0
    assert result_of("inspect", project.folder / "run")["step"] == step
    assert metrics(project.folder / "run", "step")[-1] == step


def test_a_step_with_nan_is_skipped_and_logged(project):
    """Only the third step has the token whose embedding is NaN."""
    model = project.folder / "model"
    conclave("export", project.train("base", *QWEN3), "--format=hf", "--output", model)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][0] = float("nan")
    save_file(weights, model / "model.safetensors")
    project.text.write_text("abc " * 50 + "\0" + "abc " * 400)
    tokens = write_tokens(project.folder / "tokens.bin", project.text.read_bytes())
    options = [f"train.init_from={model}", f"data.train={tokens}", "data.shuffle=false"]
    run = project.train("run", *options, "train.log_every=100", ranks=3)
    assert [line.get("skipped_updates") for line in metrics(run)] == [None, 1, None]
    assert metrics(run, "step") == [1, 3, 10]
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"]
    state = read_checkpoint(newest_checkpoint(run))
    state["token_embedding"][0] = 0
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_several_skipped_steps_stop_the_run_and_keep_the_last_good_checkpoint(project):
    options = ["checkpoint.every=1", "checkpoint.keep=1", "train.steps=50"]
    run = project.train("run", *options, "--stop-at-step=3")
    project.train("run", *options, "optimizer.lr=1e30", ranks=2, status=1)
    assert project.log.count("not finite for 5 steps in a row (train.stop_after_skips)") == 1
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000003", "step-00000004"]
    assert result_of("eval", run / "checkpoints" / "step-00000003")["loss"] < 6


def test_moving_experts_evens_out_the_load_and_resumes_bit_for_bit(project):
    options = [
        *[
            "moe.num_experts=16",
            "moe.top_k=4",
            "moe.balance_loss=none",
            "moe.use_noisy_top_k=false",
        ],
        *["train.batch_size=64", "train.micro_batch_size=8", "train.steps=24", "model.dropout=0"],
        *["optimizer.schedule=constant", "optimizer.lr=1e-4", "optimizer.eps=1e-4"],
        "parallel.spare_experts=0",
        f"train.init_from={project.folder}/base",
    ]
    project.train("base", *options[:-1], "optimizer.lr=0.01", "optimizer.eps=1e-8")
    still = project.train("still", *options, "parallel.rebalance_every=0", ranks=4)
    options += ["parallel.rebalance_every=8", "checkpoint.every=5"]
    moved = project.train("moved", *options, ranks=4)
    assert min(metrics(still, "rank_imbalance")) > 1.3
    assert sum(metrics(moved, "rank_imbalance")[8:]) / 16 < 1.15
    assert_same_state(moved, still, 1e-5)
    project.train("resumed", *options, "--stop-at-step=11", ranks=4)
    assert_same_state(moved, project.train("resumed", *options, ranks=4))


def test_launch_restarts_from_the_checkpoint_and_stops_on_a_signal(project, two_hosts):
    hosts = project.folder / "hosts"
    hosts.write_bytes(b"\xef\xbb\xbfhost-a slots=1\r\n\r\n# spare\r\nhost-b slots=2")
    arguments = project.arguments("run", "train.steps=9999999", "checkpoint.every=5")[1:]
    launch = shell(ROOT / "scripts" / "launch", "--hostfile", hosts, *arguments)
    script = f"""
        OMP_NUM_THREADS=1 {launch} </dev/null &
        read -r; echo host-a slots=2 >{hosts}; pkill -KILL -n -x conclave
        read -r; kill -TERM $!; wait $!"""
    job = start([*two_hosts, script], until="saved step")
    print(file=job.stdin, flush=True)
    for expected in ("restart 1 of 3", "2 ranks on 1 host", "resuming from", "saved step"):
        assert any(expected in line for line in job.stderr)
    assert "got SIGUSR1" in finish(job, "\n")
    assert job.returncode == 0


def test_launch_gives_up_after_its_restarts_and_at_once_on_bad_input(project):
    launch = [ROOT / "scripts" / "launch", "--restarts", "1", *project.arguments("run")[1:]]
    assert run([*launch, "optimizer.lr=1e30"], status=1).count("error: stopping at step") == 2
    assert run([*launch, "moe.topk=1"], status=2).count("did you mean") == 1


@pytest.mark.parametrize("way", ["env", "sweep", "launch", "killed env", "killed launch"])
def test_ctrl_c_waits_for_a_slow_save(project, way):
    """The save takes longer than the second that mpirun would allow."""
    run_folder = project.folder / ("out/run-base" if way == "sweep" else "run")
    long = ["train.steps=9999999", "checkpoint.every=0", "train.log_every=1000"]
    train = project.arguments("run", *long)
    (project.folder / "sweep.yaml").write_text("config: tiny.yaml")
    command = [ROOT / "scripts/env", *command_line(*train, ranks=2)]
    if way == "sweep":
        command = command_line("sweep", "sweep.yaml", "output=out", *long)
    if "launch" in way:
        command = command_line("launch", "--ranks=2", *train[1:])
    slow = with_shim(path="weights-00000", calls="open", at=1, command="sleep 2")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    job = subprocess.Popen(command, cwd=project.folder, env=slow, process_group=0, **pipes)
    lines = run_folder / "metrics.jsonl"
    while job.poll() is None and not (lines.exists() and lines.stat().st_size):
        time.sleep(0.05)
    # A terminal signals the whole process group.
    os.killpg(job.pid, signal.SIGKILL if "killed" in way else signal.SIGINT)
    log = finish(job)
    assert job.returncode == (-signal.SIGKILL if "killed" in way else int(way == "sweep")), log
    if way == "sweep":
        assert "stopped with 1 of 1 point unfinished" in log.splitlines()[-1]
    assert newest_checkpoint(run_folder).name == f"step-{metrics(run_folder, 'step')[-1]:08}"


def test_ctrl_c_while_launch_starts_its_job_says_so(project):
    """The rank is held before its program has begun."""
    started, wrapper = project.folder / "started", project.folder / "bin" / "mpirun"
    wrapper.parent.mkdir()
    held = f"touch {started}; exec sleep 60"
    wrapper.write_text(f"#!/bin/sh\nexec {shutil.which('mpirun')} -n 1 sh -c '{held}'\n")
    wrapper.chmod(0o755)
    environment = os.environ | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    command = command_line("launch", *project.arguments("run")[1:])
    job = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
    while job.poll() is None and not started.exists():
        time.sleep(0.02)
    job.send_signal(signal.SIGINT)
    assert "stopped by a signal while the job was starting" in finish(job).splitlines()[-1]
    assert job.returncode == 1


def test_launch_forwards_variables_by_name(project, two_hosts):
    agent, hosts = project.folder / "agent", project.folder / "hosts"
    agent.write_text(f'#!/bin/sh\nunset {" ".join(FORWARDED)}\nexec /run/agent "$@"\n')
    agent.chmod(0o755)
    hosts.write_text("host-b slots=1")
    arguments = project.arguments("run", "train.steps=9999999")[1:]
    script = f"""
        export PRTE_MCA_plm_ssh_agent={agent}
        {shell(ROOT / "scripts/launch", "--hostfile", hosts, *arguments)} </dev/null &
        read -r
        xargs -0 -n 1 <"$(grep -lsxz OMPI_COMM_WORLD_RANK=0 /proc/*/environ)" >&2
        ps -eww -o args >&2
        kill -TERM $!; wait $!"""
    assignments = [f"{name}={value}" for name, value in FORWARDED.items()]
    job = start([*two_hosts, script], until="step 1/", env=os.environ | FORWARDED)
    lines = finish(job, "\n").splitlines()
    assert set(assignments) < set(lines)
    assert [line for line in lines if "hush" in line] == ["HF_TOKEN=hush"]


@pytest.mark.parametrize(
    ("variable", "cure"),
    [("SLURM_STEP_NUM_TASKS", "--mpi=pmix.*scripts/launch"), ("PMI_SIZE", "mpirun of Open MPI")],
)
def test_tasks_that_mpi_has_not_joined_are_refused(project, variable, cure):
    tasks = os.environ | {variable: "2"}
    assert re.search(f"started 2 tasks.*{cure}.*{variable}", project.refusal("run", env=tasks))
    assert not (project.folder / "run").exists()
    conclave("--version", env=tasks)
    project.train("joined", ranks=2, env=tasks)


def test_the_shell_of_an_interactive_slurm_step_may_run_one_rank(project):
    project.train("run", env=os.environ | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"})


def test_launch_hands_trains_options_on_and_needs_no_settings_for_mpi(project):
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMPI", "PRTE"))
    }
    arguments = project.arguments("run #1")[1:]
    done = result_of("launch", "--ranks", 3, *arguments, "--stop-at-step", 2, env=plain)
    assert (done["step"], done["finished"]) == (2, False)
    assert "without mpirun" in refusal("launch", *arguments, ranks=2)
    assert "within a Slurm job" in refusal("launch", "--requeue", *arguments)
    assert "cannot read absent" in refusal("launch", "--hostfile", "absent", *arguments)
    assert "names no host" in refusal("launch", "--hostfile", "/dev/null", *arguments)


def test_a_trace_has_a_row_for_each_rank(project):
    trace = project.folder / "trace.json"
    project.train("run", "train.steps=12", "--trace", trace, ranks=2)
    events = json.loads(trace.read_text())["traceEvents"]
    for rank in (0, 1):
        names = [event["name"] for event in events if event["tid"] == rank]
        assert names.count("step") == 10
        assert {"thread_name", "attention", "dispatch", "experts", "waiting"} < set(names)
    assert "--trace" in project.refusal("other", "--trace", project.folder / "absent" / "t.json")
