"""Runs programs under the libraries of tests/faults, whose shim makes calls on files fail."""

import os
import subprocess

import pytest
from forks import SHIM, forked_conclave


def with_llama_flush():
    """An environment in which llama.cpp's programs print all of their text before they exit."""
    library = SHIM.with_name("libllama_flush.so")
    assert library.exists()
    return os.environ | {"LD_PRELOAD": str(library)}


def with_shim(**faults):
    """An environment. `path=...` sets FAULT_PATH, and so on."""
    assert SHIM.exists()
    variables = {f"FAULT_{name.upper()}": str(value) for name, value in faults.items()}
    return os.environ | {"LD_PRELOAD": str(SHIM)} | variables


def run_with_faults(*arguments, status=0, cwd="/", stdout=subprocess.PIPE, **faults):
    """One rank with one thread, so that its calls come in one order. `status=None` takes any."""
    environment = with_shim(**faults) | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*forked_conclave(environment), *map(str, arguments)],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        errors="replace",
        timeout=240,
    )
    assert status in (None, done.returncode), done.stderr
    return done


@pytest.fixture(scope="module", name="program")
def program_fixture():
    return run_with_faults


def warnings(done):
    return [line.split("warning: ")[1] for line in done.stderr.splitlines() if "warning: " in line]


def contents(folder):
    """Each file's bytes, by its path within the folder."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
