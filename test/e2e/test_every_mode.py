"""Each mode of the command line once, on the systems where most slow tests cannot run."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from resume_kit import ROOT, cue, cues, give, troubled_spec  # noqa: F401

import lab
from lab.cli import MODES, main

pytestmark = [pytest.mark.slow, pytest.mark.everywhere]


@pytest.mark.skipif(sys.platform == "linux", reason="there each mode has slow tests of its own")
def test_every_mode_runs(tmp_path, monkeypatch, shared_ray, cues):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    meta = {"max_session": 2, "cores": 1, "max_trial": 1, "search_retrain": 0, "eval": {"episodes": 2}}
    spec = {"agent": {"algorithm": "PPO"}, "env": {"name": "CartPole-v1", "max_frame": 4096}, "meta": meta}
    search = {"search": {"agent.algorithm.gamma__grid_search": [0.9, 0.99]}}
    study = {"study": {"variants": {"plain": {}, "short γ": {"agent.algorithm.gamma": 0.9}}}}
    Path("a.json").write_text(json.dumps({"ünï": spec | search, "b": spec | study}, ensure_ascii=False), "utf-8")
    lines = ["list", "doctor", "a.json check", "a.json ünï dev", "a.json ünï train --run-dir data/π"]
    lines += ["a.json ünï search --run-dir data/s", "a.json b study", "data/π resume -s env.max_frame=6144"]
    lines += [f"data/π {mode}" for mode in ("eval", "enjoy --episodes 1", "record --format npz", "export", "report")]
    lines += ["data/π export --format c", "data/π data/s compare", "runs", "data/π clean"]
    for line in lines:
        assert main(line.split()) == 0, line
    assert lab.load_run("data/π").train["frame"].max() == 6144 and len(lab.load_run("data/s").summary) == 2
    assert {path.suffix for path in Path("data/π/export").iterdir()} >= {".pt2", ".c"}

    give(cues, cue("pause", 45))
    Path("paused.json").write_text(json.dumps({"paused": troubled_spec(cues)}))
    live = subprocess.Popen([sys.executable, ROOT / "run_lab.py", "paused.json", "train", "--run-dir", "data/live"])
    while not (paused := cues.with_name("paused")).exists():
        assert live.poll() is None
        time.sleep(0.05)
    threading.Timer(5, paused.unlink).start()
    assert main(["data/live", "stop"]) == 0 and live.wait() == 130
    assert set(MODES) <= {"stop", *" ".join(lines).split()}
