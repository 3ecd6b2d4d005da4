"""The oldest and the newest transformers and PEFT, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def run_in(version, script, *arguments):
    """`version` is "oldest", "newest", "own" for the one that the tests import, or "trl"."""
    extras = Path(os.environ["PYTHON_EXTRAS"])
    names = {"oldest": ["accelerate", "peft", "transformers4"], "own": ["accelerate", "peft"]}
    names["trl"] = ["accelerate", "peft", "pyarrow", "datasets", "trl"]
    paths = ":".join(str(extras / name) for name in names.get(version, []))
    python = os.environ["NEWEST_PYTHON"] if version == "newest" else sys.executable
    done = subprocess.run(
        [python, Path(__file__).with_name(script), *arguments],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
