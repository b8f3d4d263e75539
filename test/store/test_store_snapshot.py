"""A run is its own code: whatever happens to the originals, and whatever else the process has loaded."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from resume_kit import no_report  # noqa: F401
from snapshot_kit import (
    ENV,
    LAZY,
    LONGER,
    NET,
    SEEN,
    elsewhere,  # noqa: F401
    paid,
    project,
    record,
    spec_of,
    train,
)

import lab
from lab.cli import main


@pytest.mark.parametrize(
    "pay",
    [LAZY, "from config import PAY; return PAY", "import importlib; return importlib.import_module('config').PAY"],
)
def test_two_projects_with_the_same_names_live_side_by_side(tmp_path, pay):
    folders = [project(tmp_path / str(n), pay, **{"config.py": f"PAY = {n}\n"}) for n in (1, 5)]
    path_before, specs = list(sys.path), [lab.load_spec(folder / "spec.json") for folder in folders]
    runs = [lab.run(spec) for spec in specs]
    assert [run.summary.score[0] for run in runs] == [1, 5]
    alone = [lab.load_policy(run.path).act(SEEN) for run in runs]
    policies = [lab.load_policy(run.path) for run in runs]
    envs = [policy.make_env() for policy in policies]
    assert [(env.reset(), env.step(SEEN[0]))[1][1] for env in envs] == [1, 5]
    assert np.array_equal([policy.act(SEEN) for policy in policies], alone) and not np.allclose(*alone)
    assert not {"config", "shop", "net"} & sys.modules.keys() and sys.path == path_before
    with pytest.raises(lab.SpecError, match="only another spec's imports register the net 'MyNet'"):
        lab.run(spec_of("Pendulum-v1", "MyNet"))


def test_two_projects_may_register_one_env_id(tmp_path):
    ids = "import gymnasium\ngymnasium.register('SnapShop-v0', 'shop:Shop', kwargs={'factor': %d})\n"
    spec = spec_of("SnapShop-v0", imports=["ids.py"])
    runs = [train(project(tmp_path / str(n), spec=spec, **{"ids.py": ids % n})) for n in (2, 3)]
    assert [paid(lab.load_policy(run.path)) for run in runs] == [2, 3]
    assert {"shop.py", "config.py"} <= record(runs[0])["code"]["env"].keys()
    assert "SnapShop-v0" not in gym.registry


@pytest.mark.parametrize("entry", ["plant", "plant.ids", "plant:register"])
def test_a_package_beside_the_spec_is_imported_by_its_name(tmp_path, entry):
    ids = "import gymnasium\ngymnasium.register('SnapPlant-v0', 'plant.shop:Shop')\n"
    start = "from . import ids\n" if entry == "plant" else "def register():\n    from . import ids\n"
    files = {"plant/__init__.py": start, "plant/ids.py": ids, "plant/shop.py": ENV.replace("PAY", "return 3")}
    run = train(project(tmp_path / "mine", spec=spec_of("SnapPlant-v0", imports=[entry]), **files))
    moved = shutil.move(run.path, tmp_path / "moved")
    shutil.rmtree(tmp_path / "mine")
    assert paid(lab.load_policy(moved)) == lab.run(lab.load_spec(moved / "spec.json")).summary.score[0] == 3


def test_one_spec_cannot_import_two_modules_by_one_name(tmp_path):
    first, second = (project(tmp_path / str(n), **{"config.py": f"PAY = {n}\n"}) for n in (1, 5))
    with pytest.raises(lab.SpecError, match=r"5.config.py and .*1.config.py are both imported as config"):
        lab.run(spec_of(imports=[str(first / "shop.py"), str(second / "net.py")]))


def test_edits_reach_a_new_run_and_a_resume_that_asks_but_nothing_else(tmp_path, capsys):
    folder = project(tmp_path / "mine")
    run = train(folder)
    before = lab.load_policy(run.path).act(SEEN)
    (folder / "config.py").write_text("PAY = 9\n")
    (folder / "net.py").write_text(NET.replace("tanh", "relu"))
    policy = lab.load_policy(run.path)
    assert np.array_equal(policy.act(SEEN), before) and paid(policy) == 1
    assert main([str(run.path), "eval", "--episodes", "1"]) == main([str(run.path), "export"]) == 0
    said = capsys.readouterr().out
    exported = torch.export.load(said.split()[-1]).module()(torch.from_numpy(SEEN))
    assert "mean return 1 " in said and np.allclose(exported.detach(), before, atol=1e-6)
    assert train(folder).summary.score[0] == 9
    assert list(lab.resume(run.path, LONGER).eval["return"]) == [1, 1]
    assert "config.py changed since this run began" in capsys.readouterr().err and not record(run)["code_changes"]
    assert main([str(run.path), "resume", "-s", "env.max_frame=48", "--edited-code"]) == 0
    assert list(lab.load_run(run.path).eval["return"]) == [1, 9, 9]
    assert {change["file"] for change in record(run)["code_changes"]} == {"config.py", "net.py"}


def test_a_copy_that_was_changed_inside_the_run_is_refused(tmp_path):
    run = train(project(tmp_path / "mine"))
    (run.path / "imports/config.py").write_text("PAY = 2\n")
    with pytest.raises(lab.SpecError, match=r"config.py: is not as the run stored it"):
        lab.resume(run.path, LONGER)


DATA = {
    "relative": ("return float(open('prices/pay.txt').read())", {}),
    "beside": ("import pathlib; return float((pathlib.Path(__file__).parent / 'prices' / 'pay.txt').read_text())", {}),
    "pattern": ("""return float(open(f'prices/{"pay"}.txt').read())""", {}),
    "resource": (
        "import importlib.resources, plant; return float((importlib.resources.files(plant) / 'x.txt').read_text())",
        {"plant/__init__.py": "NAME = 'x.txt'\n", "plant/x.txt": "3"},
    ),
    "package": (
        "import plant; return plant.pay()",
        {
            "plant/__init__.py": "def pay():\n    from .table import PAY\n    return PAY\n",
            "plant/table.py": "PAY = 3\n",
        },
    ),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_run_and_a_lone_policy_act_as_they_did_without_the_originals(tmp_path, monkeypatch, kind):
    folder = project(tmp_path / "mine", DATA[kind][0], **{"prices/pay.txt": "3"}, **DATA[kind][1])
    monkeypatch.chdir(folder)
    run = train(folder)
    before, moved = lab.load_policy(run.path).act(SEEN), shutil.copytree(run.path, tmp_path / "moved")
    lone = shutil.copy(moved / "t0/s0/best.pt", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert paid(lab.load_policy(lone)) == 3
    (folder / "prices/pay.txt").write_text("4")
    assert paid(lab.load_policy(lone)) == 3
    shutil.rmtree(folder)
    policy = lab.load_policy(lone)
    assert np.array_equal(policy.act(SEEN), before) and paid(policy) == 3
    assert list(lab.resume("moved", LONGER).eval["return"]) == [3, 3] and Path.cwd() == tmp_path


def test_data_is_part_of_the_task_but_logs_and_secrets_are_not_kept(tmp_path, monkeypatch):
    pay = "open('seen.txt', 'a').write('x'); open('api_key.txt'); return float(open('pay.txt').read())"
    monkeypatch.chdir(folder := project(tmp_path / "mine", pay, **{"api_key.txt": "k", "seen.txt": "x"}))
    codes = [((folder / "pay.txt").write_text(text), record(train(folder)))[1]["code"] for text in "112"]
    assert codes[0] == codes[1] != codes[2] and set(codes[0]["env"]) == {"shop.py", "pay.txt"}


def test_a_module_that_the_caller_imported_is_kept_with_the_constants_that_it_set(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := project(tmp_path / "mine", spec=spec_of()))
    import config

    try:
        config.PAY = 4
        run = train(folder)
        config.PAY = 6
        assert run.summary.score[0] == paid(lab.load_policy(run.path)) == 4 and sys.modules["config"] is config
        assert list(lab.resume(run.path, LONGER).eval["return"]) == [4, 4]
        config.PAY = np.array(8.0)
        assert paid(lab.load_policy(train(folder).path)) == 8
        (folder / "config.py").write_text("PAY = 70\n")
        assert train(folder).summary.score[0] == 70
    finally:
        del sys.modules["config"]


@pytest.mark.slow
def test_a_search_keeps_the_code_that_it_began_with(tmp_path, shared_ray):
    spec = spec_of(search_retrain=0, search_pack=1, search_scheduler=None, cores=1)
    folder = project(tmp_path / "mine", spec=spec | {"search": {"agent.algorithm.gamma__grid_search": [0.5, 0.6, 0.7]}})
    run = train(folder, mode="search", callback=lambda report: (folder / "config.py").write_text("PAY = 5\n"))
    assert list(run.summary.score) == [1, 1, 1] and not record(run)["code_changes"]


def test_a_spec_stands_for_the_run_with_its_variables(tmp_path, capsys):
    spec = spec_of()
    spec["env"]["kwargs"] = {"factor": "${pay}"}
    file = str(project(tmp_path / "mine", spec=spec) / "spec.json")
    runs = [lab.run(lab.load_spec(file, overrides={"pay": pay})).path for pay in (1, 7)]
    for pay, run in zip((1, 7), runs, strict=True):
        assert main([file, "eval", "--episodes", "1", "-s", f"pay={pay}"]) == 0
        said = capsys.readouterr().out
        assert f"mean return {pay} " in said and str(run / "eval") in said
    assert main([file, "eval", "-s", "pay=3"]) == 2 and "no run of 'shop' with pay=3" in capsys.readouterr().err
    Path(file).write_text(json.dumps(spec_of()))
    assert main([file, "eval", "--episodes", "1", "-s", "env.kwargs.factor=1"]) == 0
    assert str(runs[0] / "eval") in capsys.readouterr().out
