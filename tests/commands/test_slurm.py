"""Jobs on a real Slurm, whose two nodes are namespaces of this machine."""

import os
import re
import subprocess

import pytest
from conftest import ROOT, TWO_HOSTS, assert_same_state, conclave, metrics, newest_checkpoint
from test_hosts import shell

SBATCH = f"sbatch --parsable --nodes=2 --ntasks-per-node=1 {ROOT}/configs/slurm.sbatch"
REPRODUCIBLE = "parallel.reproducible=true"


def on_slurm(project, script):
    """Runs a script on the first node, in the project's folder, and returns all that it prints."""
    done = subprocess.run(
        [TWO_HOSTS, "--slurm", "timeout", "150", "bash", "-e", "-c", script],
        cwd=project.folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode == 77:
        pytest.skip(done.stdout.strip())
    logs = "".join(path.read_text() for path in project.folder.glob("slurm-*.out"))
    assert done.returncode == 0, done.stdout + logs[-3000:]
    return done.stdout + logs


def test_the_batch_script_and_srun_with_pmix_give_the_result_of_one_rank(project):
    arguments = shell(*project.arguments("batch", REPRODUCIBLE)[1:])
    by_srun = shell("conclave", *project.arguments("srun", REPRODUCIBLE))
    printed = on_slurm(
        project,
        f"""{SBATCH} {arguments}
        srun --dependency=afterok:1 --mpi=pmix --nodes=2 --ntasks=3 {by_srun}""",
    )
    assert "2 ranks on 2 hosts" in printed and "3 ranks on 2 hosts" in printed
    alone = project.train("alone", REPRODUCIBLE)
    assert_same_state(alone, project.folder / "batch")
    assert_same_state(alone, project.folder / "srun")


def test_srun_without_pmix_is_refused_with_the_cure(project):
    train = shell("conclave", *project.arguments("run"))
    printed = on_slurm(
        project,
        f"""for mpi in none pmi2; do srun --mpi=$mpi --ntasks=2 {train} || echo status $?; done
        srun --ntasks=1 {shell("conclave", *project.arguments("one"))}""",
    )
    statuses = re.findall(r"status (\d+)", printed)
    refusals = len(re.findall("Slurm started 2 tasks.*--mpi=pmix.*conclave launch", printed))
    if "Open MPI v4" in conclave("--version").stdout:  # it refuses PMI-2 itself, in MPI_Init
        assert (statuses, refusals) == (["2", "1"], 2) and "SLURM's PMIx support" in printed
    else:
        assert (statuses, refusals) == (["2", "2"], 4)
    assert not (project.folder / "run").exists()
    assert metrics(project.folder / "one", "step")[-1] == 10


def test_a_job_saves_before_its_time_limit_and_goes_on_after_each_requeue(project):
    """It is requeued by itself after the signal, and then by hand, as a pre-emption would."""
    endless = ["train.steps=9999999", "train.log_every=50", "checkpoint.every=200"]
    arguments = shell("--requeue", *project.arguments("run", *endless)[1:])
    # Slurm looks at time limits every 30 seconds, and may send the signal that much early.
    sbatch = SBATCH.replace("sbatch ", "sbatch --time=6 ", 1)
    printed = on_slurm(
        project,
        f"""count() {{ grep -c "$1" slurm-1.out || true; }}
        await() {{ until (($(count "$1") >= $2)); do sleep 0.1; done; }}
        touch slurm-1.out
        {sbatch} {arguments}
        await 'saved step' 1
        scontrol update job=1 TimeLimit=5
        await "back in Slurm's queue" 1
        until [[ $(squeue --noheader --states=pending) ]]; do sleep 0.1; done
        scontrol update job=1 TimeLimit=60
        await 'resuming from' 1
        scontrol requeue 1
        await 'resuming from' 2
        await 'saved step' $(($(count 'saved step') + 1))
        scancel 1
        while [[ $(squeue --noheader) ]]; do sleep 0.1; done
        scontrol show job 1""",
    )
    assert re.search(r"JobState=CANCELLED.*\n.*Restarts=2", printed)
    stopped = int(re.search(r"saving and stopping at step (\d+): got SIGUSR1", printed)[1])
    assert re.search(r"resuming from (.*)", printed)[1].count(f"step-{stopped:08}")
    assert "restart 1" not in printed
    steps = metrics(project.folder / "run", "step")
    assert steps == sorted(set(steps))
    assert newest_checkpoint(project.folder / "run").name > f"step-{stopped:08}"
