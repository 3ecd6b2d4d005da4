"""Storage that fails, fills up or goes away, and commands that are stopped while they write."""

import errno
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from conftest import FULL, QWEN3, command_line, conclave, metrics, newest_checkpoint, write_tokens
from faults import contents, program_fixture, warnings, with_shim  # noqa: F401

SMALL = [*QWEN3, "model.num_layers=1", "model.tie_embeddings=true", "train.steps=6"]
SMALL += ["train.batch_size=1", "model.emb_dim=8", "model.num_heads=2", "moe.num_experts=2"]


@pytest.fixture
def train(project, program):
    """Trains in the folder `disk`, where nothing else is."""
    tokens = write_tokens(project.folder / "tokens.bin", project.text.read_bytes()[:1000])
    (project.folder / "disk").mkdir()

    def run(*overrides, **options):
        data = [f"data.train={tokens}", "model.vocab_size=257"]
        return program(*project.arguments("disk/run", *SMALL, *data, *overrides), **options)

    return run


@pytest.fixture
def disk(project, train):
    return project.folder / "disk"


def with_each_call_failing(command, disk):
    """Runs the command on the disk as it is now, with each call failing once, and for good.

    Yields the result, the call, whether its fault lasts, and whether it left a new set of files.
    """
    before, log = shutil.copytree(disk, disk.with_name("before")), disk.with_name("calls")
    command(path=disk, log=log)
    calls = log.read_text().splitlines()
    assert {"open", "write", "fsync", "fsync-folder", "rename"} <= {c.split()[0] for c in calls}
    seen = set()
    for number, call in enumerate(calls, 1):
        # Amid a loop over a file's tensors, a lasting fault is the same as one at the loop's end.
        is_amid_loop = calls[:number].count(call) > 3 and call in calls[number:]
        if is_amid_loop and not FULL:
            continue
        for lasts in [{}] if is_amid_loop else [{}, {"lasts": 1}]:
            shutil.rmtree(disk)
            shutil.copytree(before, disk)
            done = command(path=disk, at=number, status=None, **lasts)
            print(number, call, lasts, done.stderr.splitlines()[-1:])
            assert done.returncode in (0, 1), done.stderr
            if done.returncode == 1:
                assert re.search(rf"error: .*{disk}.*Input/output error", done.stderr)
            names = [str(path.relative_to(disk)) for path in sorted(disk.rglob("*"))]
            state = done.returncode, re.sub(r"\.[0-9a-f]{8}\.|\.[0-9.]{17}", "", " ".join(names))
            yield done, call, bool(lasts), state not in seen
            seen.add(state)


def test_no_failing_call_of_a_resume_and_a_save_loses_anything(train, disk):
    run, keep = disk / "run", "checkpoint.keep=1"
    train(keep, "--stop-at-step=5")
    old = contents(run / "checkpoints/step-00000005")
    unbroken = shutil.copytree(disk, disk.with_name("paused"))
    train(keep)
    new, losses = contents(run / "checkpoints/step-00000006"), metrics(run, "loss")
    shutil.rmtree(disk)
    unbroken.rename(disk)

    for done, call, lasts, is_new in with_each_call_failing(lambda **f: train(keep, **f), disk):
        assert not [*run.rglob("*.damaged*"), *run.rglob("*.old*")]
        assert contents(newest_checkpoint(run)) in ([new] if done.returncode == 0 else [old, new])
        assert metrics(run, "loss")[:5] == losses[:5]
        if not lasts and "/checkpoints/step-00000005" in call:
            assert done.returncode == 0
        if done.returncode != 0:
            if not is_new:
                continue
            train(keep)
        assert contents(newest_checkpoint(run)) == new
        assert metrics(run, "loss") == losses


@pytest.mark.parametrize("kind", ["prepare", "hf", "gguf"])
def test_no_failing_call_leaves_a_wrong_output_or_a_draft(project, program, train, disk, kind):
    if kind == "prepare":
        text = disk / "text.txt"
        text.write_bytes(project.text.read_bytes()[:1500])
        arguments = ["prepare", text, "--tokenizer=bytes", "--shard-tokens=1000", "--threads=1"]
    else:
        train()
        # Reading a checkpoint is the resume's test, so the run lies off the failing disk.
        run = (disk / "run").rename(project.folder / "run")
        arguments = ["export", run, "--format", kind]
    before = contents(disk)

    def command(**faults):
        return program(*arguments, "--output", disk / "out", **faults)

    command()
    whole = contents(disk)
    (disk / "out").rename(project.folder / "whole")
    for done, _, _, is_new in with_each_call_failing(command, disk):
        if not (disk / "out").exists():
            assert done.returncode == 1
            assert contents(disk).items() >= before.items()
            if not is_new:
                continue
            command()
        found = contents(disk)
        assert {name: found[name] for name in found if not name.endswith(".lock")} == whole


@pytest.mark.parametrize(
    ("calls", "number"),
    [("pread", errno.EIO), ("open", errno.EACCES), ("open", errno.ENOENT), ("stat", errno.ESTALE)],
)
def test_a_checkpoint_that_cannot_be_read_is_not_damaged(program, train, disk, calls, number):
    train("checkpoint.every=2", "--stop-at-step=4")
    before = contents(disk)
    for name in ("manifest.json", "weights"):
        fault = {"path": f"04/{name}", "calls": calls, "errno": number, "at": 1}
        for done in [
            train(status=1, lasts=1, **fault),
            program("inspect", disk / "run", status=1, lasts=1, **fault),
            program("eval", disk / "run", status=1, lasts=1, **fault),
        ]:
            assert re.search(f"error: .*04/{name}.*: {os.strerror(number)}", done.stderr)
        assert contents(disk) == before
    assert "step-00000004" in re.search("resuming from .*", train(**fault).stderr)[0]


def test_one_rank_that_cannot_read_ends_the_job_and_moves_nothing(project):
    run = project.train("run", "--stop-at-step=4", ranks=2)
    before = contents(run)
    faults = with_shim(path="optimizer-00001", calls="pread", at=1, lasts=1)
    project.train("run", ranks=2, status=1, env=faults)
    assert re.search("rank 1 .*optimizer-00001.safetensors: Input/output error", project.log)
    assert contents(run) == before


@pytest.mark.parametrize("calls", ["remove", "rename"])
def test_an_old_checkpoint_that_cannot_be_removed_is_a_warning(train, disk, calls):
    options = ["checkpoint.every=1", "checkpoint.keep=1"]
    train(*options, "--stop-at-step=1")
    busy = {"path": "step-00000001", "calls": calls, "errno": errno.EBUSY, "at": 1, "lasts": 1}
    for stop in (3, 4):
        done = train(*options, f"--stop-at-step={stop}", **busy)
        assert re.search("cannot remove .*step-00000001.*busy", warnings(done)[-1])
        assert len(os.listdir(disk / "run/checkpoints")) == 2
    train(*options)
    assert os.listdir(disk / "run/checkpoints") == ["step-00000006"]


def test_a_folder_need_not_be_syncable_but_a_file_must(project, program, train, disk):
    for name, number in [("first", errno.EINVAL), ("second", errno.ENOTSUP)]:
        fault = {"path": disk, "errno": number, "at": 1, "lasts": 1}
        export = ["export", disk / "run", "--format=hf", "--output", disk / name]
        prepare = [
            "prepare",
            project.text,
            "--tokenizer=bytes",
            "--output",
            disk / f"{name}-tokens",
        ]
        shutil.rmtree(disk / "run", ignore_errors=True)
        for calls, status in [("fsync", 1), ("fsync-folder", 0)]:
            train(calls=calls, status=status, **fault)
            if status:
                train()
            program(*export, calls=calls, status=status, **fault)
            program(*prepare, calls=calls, status=status, **fault)
            shutil.rmtree(disk / "run")
    fault = {"path": disk, "calls": "fsync-folder", "at": 1, "lasts": 1}
    assert "cannot sync" in train(status=1, **fault).stderr


def test_a_result_that_cannot_be_printed_is_a_failure(project, program, train, disk):
    train()
    run = disk / "run"
    for arguments in [
        ["tokenizer", "encode", "bytes", project.text],
        ["eval", run, "--json"],
        ["plan", project.config, "--ranks=1"],
        ["inspect", run],
        ["generate", run, "--prompt=a", "--max-tokens=2"],
        ["--version"],
    ]:
        with open("/dev/full", "w") as full:
            log = program(*arguments, status=1, stdout=full).stderr
        assert "standard output: No space left on device" in log
    reader, writer = os.pipe()
    os.close(reader)
    for ignores, status in [(False, -signal.SIGPIPE), (True, 0)]:
        done = subprocess.run(
            command_line("inspect", run),
            stdout=writer,
            stderr=subprocess.PIPE,
            restore_signals=not ignores,
        )
        assert (done.returncode, done.stderr) == (status, b"")
    os.close(writer)


def test_a_draft_goes_with_its_writer_and_no_sooner(project, program, disk):
    prepare = ["prepare", project.text, "--tokenizer=bytes", "--output"]
    midway = {"path": "train-00000.bin", "calls": "write", "at": 2}
    for name in ("INT", "TERM", "HUP"):
        # The wait ends with the writer.
        command = f"kill -{name} $PPID; while kill -0 $PPID; do sleep 0.01; done 2>&-"
        status = -signal.Signals[f"SIG{name}"]
        program(*prepare, disk / "out", status=status, command=command, **midway)
        assert os.listdir(disk) == []

    program(*prepare, disk / "dead", status=-9, command="kill -KILL $PPID", **midway)
    assert list(disk.glob("dead.*.partial"))
    for name in ("out.1a.partial", "out.2b.partial", "notes.3c.partial"):  # with no lock to go by
        (disk / name).mkdir()
    for name in ("out.1a.partial", "notes.3c.partial"):
        os.utime(disk / name, (0, 0))
    other = shlex.join(command_line(*prepare, disk / "other"))
    program(*prepare, disk / "out", command=other, **midway)
    assert sorted(os.listdir(disk)) == ["notes.3c.partial", "other", "out", "out.2b.partial"]
    assert contents(disk / "out") == contents(disk / "other")


def test_a_page_or_a_trace_that_does_not_fit_leaves_nothing(program, train, disk):
    full = {"calls": "write", "errno": errno.ENOSPC, "lasts": 1, "status": 1}
    for at in (1, 2):  # the check ahead of the work, and the file itself
        log = train("--trace", disk / "trace.json", path="trace.json", at=at, **full).stderr
        assert f"{disk}/trace.json: No space left" in log
    for at in (1, 2):
        report = ["report", disk / "run", "--output", disk / "page.html"]
        assert "page.html: No space left" in program(*report, path="page.", at=at, **full).stderr
    assert os.listdir(disk) == ["run"]


@pytest.mark.parametrize(
    ("path", "calls"),
    [
        ("metrics.jsonl", "write"),
        ("step-00000004.partial/weights", "write"),
        ("step-00000006.partial/optimizer", "open"),
        ("step-00000006.partial/manifest", "rename"),
    ],
)
def test_a_run_folder_that_is_deleted_is_written_again(program, train, disk, path, calls):
    run, options = disk / "run", ["checkpoint.every=2", "checkpoint.keep=1"]
    train(*options)
    whole, losses = contents(run), metrics(run, "loss")
    shutil.rmtree(run)
    done = train(*options, path=path, calls=calls, at=1, command=f"rm -r {run} || rm -r {run}")
    assert "were deleted under this run" in warnings(done)[0]
    assert metrics(run, "loss") == losses
    again = contents(run)
    for name in whole:
        assert name == "metrics.jsonl" or "tfevents" in name or again[name] == whole[name]
    assert any("tfevents" in name for name in again)
    program("report", run, "--output", disk / "page.html")


def test_two_ranks_write_a_deleted_save_again(project):
    run = project.folder / "run"
    deletion = f"rm -r {run} || rm -r {run}"
    faults = with_shim(path="10.partial/weights-00001", calls="fsync", at=1, command=deletion)
    project.train("run", ranks=2, env=faults)
    assert metrics(run, "step") == list(range(1, 11))
    assert json.loads(conclave("inspect", run, "--json").stdout)["step"] == 10


def test_an_output_that_cannot_be_written_is_named_as_it_was_given(project, program, train, disk):
    train()
    (disk / "shut").mkdir()
    shut = {"path": "/shut/", "calls": "open mkdir", "errno": errno.EROFS, "at": 1, "lasts": 1}
    for arguments in [
        ["export", "run", "--format=hf", "--output", "shut/out"],
        ["prepare", project.text, "--tokenizer=bytes", "--output", "shut/out"],
        ["report", "run", "--output", "shut/out.html"],
        ["train", project.config, "output=shut/out"],
    ]:
        log = program(*arguments, status=2, cwd=disk, **shut).stderr
        assert re.search(r"output: cannot write to shut/out(.html)?: Read-only file system", log)


def test_a_limit_on_the_size_of_files_is_named(project):
    run = project.train("whole")

    def confine():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    project.train("run", status=1, preexec_fn=confine)
    assert re.search(r"cannot save in \S+/run: File too large", project.log)
    assert "step 1/" not in project.log
    export = ["export", run, "--format=hf", "--output", project.folder / "out"]
    log = conclave(*export, status=1, preexec_fn=confine).stderr
    assert f"{project.folder}/out/model.safetensors: File too large" in log
    assert not list(project.folder.glob("*out*"))


def test_json_that_is_nested_too_deep_is_refused(program, train, disk):
    train("--stop-at-step=2")
    deep = "[" * 300_000 + "]" * 300_000
    with (disk / "run/metrics.jsonl").open("a") as file:
        file.write(f'{{"step": {deep}}}\n')
    train("--stop-at-step=3")
    assert metrics(disk / "run", "step") == [1, 2, 3]
    (disk / "run/run.json").write_text(f'{{"version": {deep}}}')
    report = ["report", disk / "run", "--output", disk / "page.html"]
    for done in (train(status=2), program(*report, status=2)):
        assert "run.json: this JSON is nested more than" in done.stderr


def without_flock(**faults):
    return with_shim(path=".lock", calls="flock", errno=errno.ENOLCK, at=1, lasts=1, **faults)


def test_a_second_job_is_kept_out_where_there_is_no_flock(project):
    run, long = project.folder / "run", ["train.steps=9999999", "checkpoint.every=1"]
    command = command_line(*project.arguments("run", *long))
    with subprocess.Popen(command, env=without_flock(), stderr=subprocess.DEVNULL) as first:
        try:
            while first.poll() is None and not list(run.glob("checkpoints/step-????????")):
                time.sleep(0.02)
            assert "another job is writing" in project.refusal("run", *long, env=without_flock())
        finally:
            first.kill()
    assert len(list(run.glob(".lock-*"))) == 1
    project.train("run", *long, "--stop-at-step=1", env=without_flock())
    assert not list(run.glob(".lock-*"))


def test_a_job_on_another_host_holds_a_shared_folder_until_it_falls_silent(project):
    """On this NFS, each host grants its own flock."""
    claim, nfs = project.folder / "run/.lock-0123-1-1", with_shim(fs_type=0x6969)
    claim.parent.mkdir()
    claim.touch()
    command = command_line(*project.arguments("run"))
    with subprocess.Popen(command, env=nfs, stderr=subprocess.PIPE, text=True) as second:
        while second.poll() is None:
            claim.touch()
            time.sleep(0.1)
        assert "another job is writing" in second.stderr.read()
    assert set(os.listdir(claim.parent)) == {".lock", claim.name}
    os.utime(claim, (time.time() - 59,) * 2)
    project.train("run", env=nfs)
    assert not claim.exists()
