"""Runs clang-tidy on every C++ source of the given build folders, and keeps a record of clean runs.

Sources that are compiled as one are checked as one, with the flags of the first build that has
them. They are checked again only when they, a project header that they include, their flags or the
settings have changed.
"""

import functools
import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLEAN = ROOT / "build" / "tidy"


def clang_flags(command: str) -> list[str]:
    """Converts GCC's command line for clang: no precompiled header, and no GCC-only options."""
    compiler, *flags = shlex.split(
        re.sub(r" -(include|o|c) \S+| -Winvalid-pch| --param\S+| -Wno-maybe-\S+", "", command)
    )
    prefix = Path(compiler).parents[1]
    sysroot = prefix / f"{platform.machine()}-conda-linux-gnu" / "sysroot"
    return [
        *flags,
        f"--gcc-toolchain={prefix}",
        f"--sysroot={sysroot}",
        "-Wno-unknown-pragmas",
        "-Wno-unknown-attributes",
    ]


def project_files(source: Path, found: set[Path]) -> set[Path]:
    found.add(source)
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        if (ROOT / name).exists() and ROOT / name not in found:
            project_files(ROOT / name, found)
    return found


def own_sources(unit: Path) -> set[Path]:
    """Returns the project's .cpp files in a translation unit, which may be a unity file."""
    files = project_files(unit, set()) if unit.suffix == ".cxx" else {unit}
    return {
        file for file in files if file.suffix == ".cpp" and not file.is_relative_to(ROOT / "build")
    }


def record_of(source: Path, flags: list[str]) -> Path:
    """The file that exists if this source has been found clean as it is now."""
    inputs = project_files(source, set()) | {ROOT / ".clang-tidy", ROOT / "tests" / ".clang-tidy"}
    text = "".join([*flags, *(path.read_text() for path in sorted(inputs))])
    return CLEAN / hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def precompile(header: str, flags: tuple[str, ...], folder: str) -> list[str]:
    """Precompiles the build's header for clang, and returns the flags that use the result."""
    handle, target = tempfile.mkstemp(".pch", dir=folder)
    os.close(handle)
    command = ["clang++", "--no-default-config", "-fpch-instantiate-templates", "-w", *flags]
    subprocess.run([*command, "-x", "c++-header", header, "-o", target], check=True)
    return ["-include-pch", target]


def check(source: Path, command_line: str, scratch: str) -> bool:
    flags = clang_flags(command_line)
    record = record_of(source, flags)
    if record.exists():
        return True
    if header := re.search(r" -include (\S+cmake_pch\S+)", command_line):
        flags += precompile(header[1], tuple(flags), scratch)
    # A unity file lies under build/, where the tests' settings would not be found.
    is_of_tests = any(file.is_relative_to(ROOT / "tests") for file in own_sources(source))
    settings = [f"--config-file={ROOT}/tests/.clang-tidy"] if is_of_tests else []
    command = ["clang-tidy", "--quiet", *settings, str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        record.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    CLEAN.mkdir(parents=True, exist_ok=True)
    commands: dict[Path, str] = {}
    covered: set[Path] = set()
    for database in (Path(build, "compile_commands.json") for build in sys.argv[1:]):
        for entry in json.loads(database.read_text()) if database.exists() else []:
            source = Path(entry["file"])
            if not own_sources(source) <= covered:
                covered |= own_sources(source)
                commands[source] = entry["command"]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores) as pool:
        results = list(pool.map(lambda unit: check(unit, commands[unit], scratch), commands))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
