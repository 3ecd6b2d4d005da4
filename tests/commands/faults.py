"""Runs the program under tests/faults/shim.cpp, which makes calls to the file system fail."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def with_shim(**faults):
    """An environment. `path=...` sets FAULT_PATH, and so on."""
    shim = Path(shutil.which("conclave")).with_name("libfault_shim.so")
    assert shim.exists()
    variables = {f"FAULT_{name.upper()}": str(value) for name, value in faults.items()}
    return os.environ | {"LD_PRELOAD": str(shim)} | variables


class Program:
    """One rank that is loaded once, and forked for each command, which makes those cheap."""

    def __init__(self, folder, **variables):
        self.output, self.log = folder / "stdout", folder / "stderr"
        environment = with_shim(server=1, stdout=self.output, stderr=self.log)
        self.server = subprocess.Popen(
            ["conclave"],
            env=environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, status=0, cwd="/", **faults):
        """`status=None` takes any."""
        variables = [f"FAULT_{name.upper()}={value}" for name, value in faults.items()]
        print(cwd, *variables, "--", *arguments, sep="\t", file=self.server.stdin, flush=True)
        found = int(self.server.stdout.readline())
        done = subprocess.CompletedProcess(
            arguments,
            found,
            self.output.read_text(errors="replace"),
            self.log.read_text(errors="replace"),
        )
        assert status in (None, found), done.stderr
        return done


@pytest.fixture(scope="module", name="program")
def program_fixture(tmp_path_factory, private_cache):
    program = Program(tmp_path_factory.mktemp("program"), OMP_NUM_THREADS="1")
    with program.server:
        yield program


def warnings(done):
    return [line.split("warning: ")[1] for line in done.stderr.splitlines() if "warning: " in line]


def contents(folder):
    """Each file's bytes, by its path within the folder."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
