"""Which code counts as the user's, and running it again from a run's copy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from resume_kit import small_spec
from synthetic_runs import edit

import lab

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
META = {"max_session": 1, "eval": {"episodes": 1}, "random_baseline": False}


def trained(folder, spec):
    """In a process of its own, which has imported nothing yet."""
    code = "import lab, sys; print(lab.run(lab.load_spec(sys.argv[1])).path)"
    done = subprocess.run([sys.executable, "-c", code, spec], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return lab.load_run(folder / done.stdout.splitlines()[-1])


def project(folder):
    folder.mkdir()
    shutil.copy(ROOT / "examples/corridor.py", folder)
    spec = {"agent": {"algorithm": "Random"}, "env": {"name": "Corridor", "max_frame": 200}}
    (folder / "spec.json").write_text(json.dumps(spec | {"meta": META | {"imports": ["corridor.py"]}}))
    return folder


def test_a_copied_run_trains_again_without_the_original_code(tmp_path):
    first = trained(mine := project(tmp_path / "mine"), "spec.json")
    before, copied = first.train["return"], shutil.copytree(first.path, tmp_path / "theirs")
    shutil.rmtree(mine)
    assert trained(tmp_path, copied / "spec.json").train["return"].equals(before) and before.notna().any()


def test_packages_that_were_installed_beside_the_spec_are_not_its_code(tmp_path):
    mine = project(tmp_path / "mine")
    for name, text in {
        "bought/__init__.py": "",
        "bought-1.dist-info/RECORD": "bought/__init__.py,,",
        "made.py": "",
    }.items():
        (mine / name).parent.mkdir(exist_ok=True)
        (mine / name).write_text(text)
    (mine / "corridor.py").write_text((mine / "corridor.py").read_text("utf-8") + "\nimport bought, made\n")
    copies = (trained(mine, "spec.json").path / "imports").rglob("*.py")
    assert {file.name for file in copies} == {"corridor.py", "made.py"}


def test_an_env_in_a_package_is_found_beside_the_spec_and_in_a_copied_run(tmp_path):
    mine = project(tmp_path / "mine")
    (mine / "plant").mkdir()
    (mine / "corridor.py").rename(mine / "plant/corridor.py")
    edit(mine / "spec.json", {"env.name": "plant.corridor:Corridor", "meta.imports": []})
    first = trained(tmp_path, mine / "spec.json")
    shutil.rmtree(mine)
    assert trained(tmp_path, first.path / "spec.json").train["return"].equals(first.train["return"])


def test_a_best_policy_from_before_an_edit_keeps_the_code_that_it_was_scored_with(tmp_path):
    source = (
        "import gymnasium as gym\n"
        "class Pay(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Discrete(2)\n"
        "    def reset(self, *, seed=None, options=None): return 0, {}\n"
        "    def step(self, action): return 0, 1.0, True, False, {}\n"
    )
    (file := tmp_path / "pay.py").write_text(source)
    changes = {"meta.imports": [str(file)], "meta.cores": 1, "meta.max_session": 1}
    run = lab.run(small_spec("DQN", "pay:Pay", changes), data_dir=tmp_path)
    file.write_text(source.replace("1.0", "-9.0"))
    lab.resume(run.path, {"env.max_frame": 260}, edited_code=True)
    envs = [lab.load_policy(run.path, which=which).make_env() for which in ("best", "last")]
    assert [env.reset() and env.step(0)[1] for env in envs] == [1, -9]
