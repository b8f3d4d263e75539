"""What a user's code keeps in globals and on classes comes back at a resume, or is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
from resume_kit import no_report, small_spec, stop_at  # noqa: F401

import lab

CODE = """
import collections
import gymnasium as gym, numpy as np, lab

UPDATES, CACHE, STEPS, DICE = 0, {}, 0, np.random.default_rng(0)

def calls(so_far=[0]):
    so_far[0] += 1
    return so_far[0]

@lab.register
class Tallying(lab.DQN):
    seen = collections.Counter()

    def update(self, batch):
        global UPDATES
        UPDATES += 1
        assert calls() == UPDATES
        self.seen["updates"] += 1
        self.log(tally=batch.reward * 0 + self.seen["updates"], total=batch.reward * 0 + UPDATES)
        return super().update(batch)

    def greedy(self, outputs):
        return outputs.argmax(-1) * 0 + (self.seen["updates"] > 0)

@lab.register
class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    episodes = 0

    def __init__(self, pays="one"):
        self.pays, self.prices = pays, CACHE.setdefault("prices", np.ones(10**6))

    def reset(self, *, seed=None, options=None):
        Shop.episodes, self.t = Shop.episodes + 1, 0
        return 0, {}

    def step(self, action):
        global STEPS
        STEPS, self.t = STEPS + 1, self.t + 1
        self.rolls = getattr(self, "rolls", 0) + 1
        if self.pays == "late dice" and self.rolls == 50:
            np.random.random()
        pay = Shop.episodes if self.pays == "episodes" else DICE.random() if self.pays == "dice" else 1
        return 0, pay, self.t == 5, False, {}
"""


@pytest.fixture
def spec(tmp_path):
    def made(algorithm="Tallying", code=CODE, **changes):
        (file := tmp_path / "shop.py").write_text(code)
        raw = small_spec("DQN", None, {"meta.cores": 1, "meta.compile": False})
        raw["agent"]["algorithm"]["name"], raw["meta"]["imports"] = algorithm, [str(file)]
        raw["env"] |= {"name": "Shop", "kwargs": changes}
        return raw

    return made


def test_counters_go_on_after_two_resumes_and_a_cache_is_not_saved(spec, tmp_path):
    whole = lab.run(spec(), data_dir=tmp_path / "whole")
    run = lab.run(spec(), data_dir=tmp_path / "broken", callback=stop_at(80))
    lab.resume(run.path, callback=stop_at(160))
    run = lab.resume(run.path)
    assert run.train.tally.max() > 10 and run.train.tally.equals(run.train.total)
    assert run.train.drop(columns="wall_t").equals(whole.train.drop(columns="wall_t"))
    assert max(file.stat().st_size for file in run.path.rglob("*.pt")) < 200_000
    assert lab.load_policy(run.path).act(0) == 1


def test_an_algorithms_draws_from_the_global_generators_go_on_after_a_resume(spec, tmp_path):
    draws = "np.random.random() + __import__('random').random() + float(__import__('torch').rand(()))"
    raw = spec(code=CODE.replace("0 + UPDATES", f"0 + {draws}"))
    whole, run = lab.run(raw, data_dir=tmp_path), lab.run(raw, data_dir=tmp_path, callback=stop_at(80))
    assert lab.resume(run.path).train.total.equals(whole.train.total) and whole.train.total.nunique() > 3


def test_a_worker_that_goes_back_to_the_start_counts_afresh(spec, tmp_path):
    plain, twice = (lab.run(spec(pays=pays), data_dir=tmp_path).train for pays in ("one", "late dice"))
    assert twice[["tally", "total"]].equals(plain[["tally", "total"]])


@pytest.mark.slow
def test_a_scripts_counters_go_on_in_a_process_that_has_no_script(spec, tmp_path):
    raw = spec()
    whole, raw["meta"]["imports"] = lab.run(raw, data_dir=tmp_path / "whole"), []
    call = (
        f"lab.run(json.loads({json.dumps(raw)!r}), run_dir={str(tmp_path / 'run')!r}, callback=lambda r: r.frame < 80)"
    )
    (script := tmp_path / "script.py").write_text(f"import json\n{CODE}\n{call}")
    subprocess.run([sys.executable, script], check=True, cwd=tmp_path, capture_output=True)
    assert lab.resume(tmp_path / "run").train[["tally", "total"]].equals(whole.train[["tally", "total"]])


def test_an_env_whose_results_depend_on_what_its_copies_share_is_refused(spec, tmp_path):
    with pytest.raises(lab.SpecError, match=r"results of Shop depend on .*Shop\.episodes.*attribute of self"):
        lab.run(spec("DQN", pays="episodes"), data_dir=tmp_path / "data")
    on_purpose = CODE.replace("    episodes = 0", "    episodes, unsaved = 0, ('episodes',)")
    assert lab.run(spec("DQN", on_purpose, pays="episodes"), data_dir=tmp_path).status == "done"
    with pytest.warns(lab.SpecWarning, match=r"Shop draws from shop\.DICE, which all its copies share"):
        assert lab.run(spec("DQN", pays="dice"), data_dir=tmp_path).status == "done"


@pytest.mark.slow
def test_trials_that_would_share_a_counter_train_apart(spec, tmp_path, shared_ray):
    raw = spec(code=CODE.replace('self.seen["updates"] += 1', 'self.seen["updates"] += len(batch.reward)'))
    raw["meta"] |= {"search_pack": 2, "search_scheduler": None, "search_retrain": 0}
    alone = lab.run(raw, data_dir=tmp_path).train
    run = lab.run(raw | {"search": {"agent.algorithm.gamma__grid_search": [0.5, 0.9]}}, "search", data_dir=tmp_path)
    for _, rows in run.train.groupby("trial"):
        np.testing.assert_array_equal(rows.tally, alone.tally)


@pytest.mark.slow
@pytest.mark.parametrize(("unsaved", "apart"), [("()", True), ("('episodes',)", False)])
def test_a_harmless_counter_that_is_named_unsaved_keeps_a_pack_together(spec, tmp_path, shared_ray, unsaved, apart):
    code = CODE.replace("    episodes = 0", f"    episodes, unsaved = 0, {unsaved}") + "unsaved = ('STEPS',)"
    raw = spec("DQN", code) | {"search": {"agent.algorithm.gamma__grid_search": [0.5, 0.9]}}
    raw["meta"] |= {"search_pack": 2, "search_scheduler": None, "search_retrain": 0}
    run = lab.run(raw, "search", data_dir=tmp_path)
    said = "".join(file.read_text("utf-8") for file in run.path.rglob("*.log"))
    assert run.status == "done" and ("they would share Shop.episodes" in said) == apart == ("would share" in said)
