"""Writes stored_run/ and stored_state_keys.json, which pin format 1: python test/resume/make_stored_run.py

NEVER rerun this for a format that has been released. Users hold such folders, so if the tests of these files fail,
it is the code that must change. A new format gets a stored run of its own beside this one.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

from resume_kit import small_spec, state_keys  # noqa: E402

import lab  # noqa: E402

TINY = {"meta.max_session": 1, "agent.net.hid_layers": [4], "env.normalize_obs": True, "env.array_env": False}

if __name__ == "__main__":
    stored = HERE / "stored_run"
    with tempfile.TemporaryDirectory() as folder:
        run = lab.run(small_spec("DQN", None, TINY), data_dir=folder)
        shutil.rmtree(stored, ignore_errors=True)
        shutil.copytree(run.path, stored, ignore=shutil.ignore_patterns("graph", "report.html", "run.log", ".lock"))
    lines = [f"  {json.dumps(name)}: {json.dumps(keys)}" for name, keys in state_keys().items()]
    (HERE / "stored_state_keys.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
