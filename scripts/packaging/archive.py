"""Packs an installed Conclave with the conda packages that it loads, for scripts/package.

Usage: archive.py ARCHIVE INSTALLATION ENVIRONMENT...

The libraries come from the environments that it was built in, so they are the ones that were
tested. Where two environments have the same file, the first one's is taken, as the loader does.
conda-forge's libraries find each other by relative paths. conda-pack takes the build folder's name
out of the other files, and wrapper.sh supplies the paths that matter at run time.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from conda_pack import CondaEnv, File

WRAPPER = Path(__file__).with_name("wrapper.sh")
# Each binary of the installation, and its way to lib/.
BINARIES = {"bin/conclave": "$ORIGIN/../lib", "lib/conclave/parquet.so": "$ORIGIN/.."}
WRAPPED = {"bin/conclave", "bin/mpirun", "bin/mpiexec", "bin/ompi_info", "bin/prted"}
RUN_BY_MPIRUN = {"bin/prte", "bin/prterun"}
HEADER_ONLY = {"cli11", "nlohmann_json", "cutlass"}
UNUSED = re.compile(
    r"(.*/)?(include|cmake|pkgconfig|terminfo)(/|$)|s?bin/|etc/conda/|share/(doc|man|info|locale|gdb)/"
    r"|.*\.(a|mod|bak)$"
)


@dataclass
class Package:
    name: str
    version: str
    build: str
    licence: str
    depends: list[str]
    files: list[str]
    source: Path  # where the conda tool unpacked it


def read_packages(environment: Path) -> dict[str, Package]:
    records = (json.loads(path.read_text()) for path in environment.glob("conda-meta/*.json"))
    return {
        record["name"]: Package(
            record["name"],
            record["version"],
            record["build"],
            record.get("license", "not stated"),
            [spec.split()[0] for spec in record["depends"] if not spec.startswith("__")],
            record["files"],
            Path(record["extracted_package_dir"]),
        )
        for record in records
    }


def needed_packages(environment: Path, libraries: set[str]) -> list[Package]:
    """The packages that hold `libraries`, all that they depend on, and the header-only ones."""
    installed = read_packages(environment)
    waiting = [name for name, package in installed.items() if libraries & set(package.files)]
    needed = HEADER_ONLY & installed.keys()
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += installed[name].depends
    return [installed[name] for name in sorted(needed)]


def files_under(folder: Path, target: str) -> Iterator[File]:
    for path in sorted(folder.rglob("*")):
        if not path.is_dir():
            yield File(str(path), str(target / path.relative_to(folder)), is_conda=False)


def bundled_files(environment: Path, packages: list[Package]) -> Iterator[File]:
    """The files that are needed at run time, and the texts of the licences."""
    for package in packages:
        if not package.source.is_dir():
            sys.exit(
                f"error: the licence of {package.name} was in {package.source}, which is gone. "
                f"Remove {environment} and try again"
            )
        yield from files_under(package.source / "info/licenses", f"share/licenses/{package.name}")
    names = {name for package in packages for name in package.files}
    names = {name for name in names if name in WRAPPED | RUN_BY_MPIRUN or not UNUSED.match(name)}
    files = CondaEnv.from_prefix(str(environment), ignore_missing_files=True).files
    yield from (file for file in files if file.target in names)


def describe(packages: list[Package]) -> str:
    rows = {
        f"| {each.name} | {each.version} | {each.build} | {each.licence} |" for each in packages
    }
    return "\n".join(
        [
            "# What this archive holds",
            "",
            "Run `bin/conclave` and `bin/mpirun`. The manual starts at "
            "`share/doc/conclave/README.md`.",
            "",
            "Conclave comes with these packages from conda-forge, or has their headers compiled",
            "in. Each has its own licence, whose text is under `share/licenses`. A package's",
            "recipe at conda-forge says where its source code is.",
            "",
            "| Package | Version | Build | Licence |",
            "| --- | --- | --- | --- |",
            *sorted(rows),
            "",
        ]
    )


def main() -> None:
    archive, installation, *environments = map(Path, sys.argv[1:])
    libraries: set[str] = set()
    for name, path_to_lib in BINARIES.items():
        binary = installation / name
        subprocess.run(
            ["patchelf", "--force-rpath", "--set-rpath", path_to_lib, binary], check=True
        )
        needed = subprocess.check_output(["patchelf", "--print-needed", binary], text=True)
        libraries |= {f"lib/{library}" for library in needed.split()}
    packages = {each: needed_packages(each, libraries) for each in environments}
    (installation / "CONTENTS.md").write_text(
        describe([package for own in packages.values() for package in own])
    )

    files = {file.target: file for file in files_under(installation, "")}
    for environment, own in packages.items():
        for file in bundled_files(environment, own):
            files.setdefault(file.target, file)
    for name in sorted(WRAPPED):
        files[name].target = name.replace("bin/", "libexec/")
        files[f"wrapper of {name}"] = File(str(WRAPPER), name, is_conda=False)
    CondaEnv(str(environments[0]), list(files.values())).pack(
        str(archive), dest_prefix="/opt/conclave", n_threads=-1, force=True
    )
    archive.chmod(0o644)  # conda-pack leaves it readable only by its owner


if __name__ == "__main__":
    main()
