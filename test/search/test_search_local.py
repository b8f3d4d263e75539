"""Searches on a private Ray, from the command line."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from search_bench import descendants, dial_spec, record, rows, start_cli, survivors, wait_for

import lab
from lab.search.sampling import random_values
from lab.spec.search_space import Range, SearchSpace
from lab.train.resources import usable_cores

pytestmark = pytest.mark.slow

LEVELS = ["nan", -200, -100, "exit", "raise", "unbuildable"]


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    block = {"env": {"kwargs": {"level__grid_search": LEVELS}}, "agent.algorithm.gamma__uniform": [0.5, 0.9]}
    dial_spec(folder, block, search_retrain=1, search_keep=1)
    process = start_cli(folder, "spec.json", "search", "-s", "env.normalize_reward=true")
    children, addresses = set(), set()

    def watch():
        for child in descendants(process):
            children.add(child)
            with suppress(psutil.Error):
                addresses.update(end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        return process.returncode is not None

    try:
        wait_for(watch)
    finally:
        process.kill()
    stdout, stderr = (folder / "stdout").read_text("utf-8"), (folder / "stderr").read_text("utf-8")
    assert stdout, stderr
    run = lab.load_run(stdout.splitlines()[-1])
    return SimpleNamespace(**locals())


def test_the_best_real_score_wins_and_is_trained_again_on_fresh_seeds(search):
    summary, path = search.run.summary, search.run.path
    assert list(summary["status"]) == ["failed", "done", "done", "failed", "failed", "failed", "done"]
    assert list(summary["score"][1:3]) == pytest.approx([-200, -100])
    assert summary["retrain_of"][6] == 2 and summary["retrain_score"][2] == pytest.approx(-100)
    seeds = json.loads((path / "run.json").read_text("utf-8"))["seeds"]
    assert seeds["t1"] == seeds["t2"] and not set(seeds["t6"]) & set(seeds["t2"])


def test_each_failure_is_on_screen_and_in_the_folder_and_the_exit_status_is_1(search):
    assert (search.process.returncode, search.run.status) == (1, "done")
    for trial, cause in {0: "reward", 3: "status 9", 4: "the dial broke", 5: "no such level"}.items():
        message = next(error["message"] for error in search.run.errors if error["trial"] == trial)
        assert cause in message and message in search.stderr
    assert "4 of 6 trials failed" in search.stdout


def test_only_each_tasks_leader_keeps_its_checkpoint_and_its_normaliser_used_its_own_gamma(search):
    path = search.run.path
    assert sorted(folder.parent.name for folder in path.glob("t*/checkpoint")) == ["t1", "t2"]
    assert (path / "t1" / "s0" / "best.pt").exists()
    saved = torch.load(max((path / "t2" / "checkpoint").glob("g0*.pt")), weights_only=True)
    gamma = record(path, 2)["searched"]["agent.algorithm.gamma"]
    discounted = saved["group"]["agent"]["rewards"]["discounted"]["__array__"]
    assert discounted.flatten()[0].item() == pytest.approx(-10 * (1 + gamma))  # two steps into an episode


def test_best_spec_trains_the_winner_on_seeds_that_chose_nothing(search, monkeypatch):
    monkeypatch.chdir(search.folder)
    best, winner = (lab.load_spec(search.run.path / name) for name in ("best_spec.json", "t2/spec.json"))
    assert best["agent"] == winner["agent"] and best["env"] == winner["env"]
    again = lab.run(best, "train", search.folder / "again")
    seeds, new = (json.loads((run.path / "run.json").read_text("utf-8"))["seeds"] for run in (search.run, again))
    assert not set(new["t0"]) & {seed for own in seeds.values() for seed in own}
    assert again.summary.score[0] == pytest.approx(-100)


def test_a_trials_own_spec_repeats_it(search, monkeypatch):
    monkeypatch.chdir(search.folder)
    again = lab.run(lab.load_spec(search.run.path / "t2/spec.json"), "train", search.folder / "again")
    columns = [name for name in again.train if name not in ("wall_t", "trial")]
    winner = search.run.train.query("trial == 2").reset_index()
    assert again.train[columns].to_numpy() == pytest.approx(winner[columns].to_numpy(), nan_ok=True, rel=1e-4)


def test_workers_are_reused(search):
    notes = [note.name.split("-under-") for note in (search.folder / "notes").glob("*-under-*")]
    parents = {parent for level, parent in notes if level in ("-200", "exit", "raise")}
    assert 1 <= len(parents) <= min(usable_cores(), 3)


def test_ray_stays_on_loopback_says_nothing_and_leaves_nothing(search):
    assert search.addresses and search.addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not survivors(search.children)
    assert not [entry.name for entry in (search.folder / "home").iterdir() if "ray" in entry.name]
    screen = (search.stdout + search.stderr).replace(str(search.run.path), "")
    assert not [word for word in ("TrialWorker", "raylet", "pid=", "Traceback", "/tune") if word in screen]


def test_a_search_survives_ctrl_c_and_resumes_without_repeating_itself(tmp_path):
    block = {"env.kwargs.level__grid_search": [1, 2], "agent.algorithm.gamma__uniform": [0.5, 0.9]}
    dial_spec(tmp_path, block, frames=200, kwargs={"slow_from": 2}, max_session=1, checkpoint_frequency=10)
    notes = tmp_path / "notes"
    (notes / "slow").touch()
    bystander = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
    arguments = ("spec.json", "search")

    def under_way():
        runs = list(tmp_path.glob("data/*"))
        drawn = "searched" in (tmp_path / "stderr").read_text("utf-8")  # a heading of the live table
        return drawn and record(runs[0], 0).get("status") == "done" and list(notes.glob("2-under-*"))

    with bystander, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        process = start_cli(tmp_path, *arguments, TTY_COMPATIBLE="1", TERM="xterm", TMPDIR=scratch)
        try:
            wait_for(under_way, process)
            children = descendants(process)
            os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
            assert process.wait(300) == 130, (tmp_path / "stderr").read_text("utf-8")
        finally:
            process.kill()
        assert not survivors(children) and not any(Path(scratch).glob("lab-*"))
        (path,) = tmp_path.glob("data/*")
        assert record(path, 1)["status"] == "interrupted"
        arguments, first_rows = (path, "resume"), {0: rows(path, 0), 1: rows(path, 1)[:2]}
        for note in notes.glob("*-under-*"):
            note.unlink()
        assert bystander.poll() is None

    (notes / "slow").unlink()
    assert start_cli(tmp_path, *arguments).wait(600) == 0, (tmp_path / "stderr").read_text("utf-8")
    assert rows(path, 0) == first_rows[0] and not list(notes.glob("1-under-*"))
    assert rows(path, 1)[:2] == first_rows[1] and len(first_rows[1]) == 2
    assert [int(row[1]) for row in rows(path, 1)] == list(range(10, 201, 10))
    space = SearchSpace([Range("agent.algorithm.gamma", 0.5, 0.9, False, None)], 2)
    assert random_values(space, 0, 1).items() <= record(path, 1)["searched"].items()
    assert lab.load_run(path).status == "done"
