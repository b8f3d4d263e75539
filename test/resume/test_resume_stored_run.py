"""A run in format 1 keeps opening. See make_stored_run.py before touching the stored files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from resume_kit import results, state_keys

import lab
from lab.cli import main

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(HERE / "stored_run", tmp_path / "run")


def test_its_tables_and_policies_load(stored):
    run = lab.load_run(stored)
    assert (run.status, run.train.frame.tolist()) == ("done", [40, 80, 120, 160, 200, 240])
    assert run.summary.score[0] == run.eval["return"].iloc[-1]
    for which in ("best", "last"):
        policy = lab.load_policy(stored, which=which)
        policy.reset()
        assert policy.act(np.zeros(4, np.float32)) in (0, 1)


def test_its_report_is_drawn(stored, capsys):
    assert main([str(stored), "report"]) == 0
    assert "DQN on CartPole-v1" in Path(capsys.readouterr().out.splitlines()[-1]).read_text()


def test_it_trains_on_from_its_checkpoint(stored, capsys):
    before, heard = results(stored)["train"], []
    run = lab.resume(stored, {"env.max_frame": 320}, callback=heard.append)
    assert (run.status, run.errors, heard[0].frame) == ("done", [], 240)
    assert "warning" not in capsys.readouterr().err
    assert results(stored)["train"][:5] == before[:5]
    assert run.train.frame.tolist()[5:] == [240, 280, 320]
    assert run.train.opt_step.iloc[-1] > int(before[-1]["opt_step"])


def test_the_names_in_checkpoints_stay_as_they_are():
    pinned, now = json.loads((HERE / "stored_state_keys.json").read_text()), state_keys()
    assert {name: now.get(name) for name in pinned} == pinned
