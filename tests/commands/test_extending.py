"""The guide's worked example must still apply to the source, and stay small."""

import re
import subprocess

from conftest import ROOT


def test_the_guides_router_applies_and_touches_six_files():
    guide = (ROOT / "docs" / "extending.md").read_text()
    command = re.search(r"```sh\n(sed .*git apply)\n", guide)[1]
    changes = subprocess.check_output(
        f"{command} --check --numstat", shell=True, cwd=ROOT, text=True, timeout=60
    )
    files = [line.split("\t")[2] for line in changes.splitlines()]
    assert "core/kernels/warp/router_scoring.h" in files
    assert len([name for name in files if not name.startswith("tests/")]) <= 6
