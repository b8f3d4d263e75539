import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from policy_kit import command, fingerprint, spec_for

import lab
from lab.agent import Agent
from lab.spec.resolve import resolve
from lab.train.checks import check, spaces_of
from lab.train.warm_start import load_initial_weights

pytestmark = pytest.mark.slow

ROOT = Path(lab.__file__).parent.parent


def cartpole(algorithm=None, net=None, meta=None, **env):
    meta = {"max_session": 3, "eval": {"frequency": 128, "episodes": 2}} | (meta or {})
    algorithm = algorithm or {"name": "PPO", "time_horizon": 64}
    return spec_for(algorithm, net, "CartPole-v1", meta, **{"max_frame": 256, "normalize_obs": True} | env)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return lab.run(cartpole(meta={"seed": 2}), data_dir=tmp_path_factory.mktemp("data"))


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy to change."""
    monkeypatch.setattr("lab.policy.modes.has_display", lambda: False)
    return shutil.copytree(trained.path, tmp_path / "data" / "moved run")


def edit(path, change):
    change(record := json.loads(path.read_text("utf-8")))
    path.write_text(json.dumps(record))


def set_sessions(trial, *sessions):
    entries = [{"session": k, "status": status, "best_return": best} for k, (status, best) in enumerate(sessions)]
    edit(trial / "trial.json", lambda record: [a.update(b) for a, b in zip(record["sessions"], entries, strict=True)])


def test_picks_the_best_session_that_did_not_fail(run):
    set_sessions(run / "t0", ("done", -30.0), ("failed", 500.0), ("done", -20.0))
    assert lab.load_policy(run).session == 2
    last = lab.load_policy(run, trial=0, session=1, which="last")
    assert (last.session, last.frame, last.spec["env"]["name"]) == (1, 256, "CartPole-v1")
    set_sessions(run / "t0", *[("failed", 1.0)] * 3)
    with pytest.raises(lab.SpecError, match="every session failed"):
        lab.load_policy(run)


def test_a_killed_run_is_ranked_by_its_policy_files(run, trained):
    set_sessions(run / "t0", *[("running", None)] * 3)
    assert lab.load_policy(run).session == trained.eval.groupby("session")["return"].max().idxmax()


def test_picks_the_best_trial(run, trained, capsys):
    shutil.copytree(run / "t0", run / "t1")
    edit(run / "t1/trial.json", lambda record: record.update(trial=1))
    trained.eval.drop(columns="trial").assign(**{"return": 499}).to_csv(run / "t1/eval.csv", index=False)
    assert Path(command(capsys, run, "eval", "--episodes", 1)[1][-1]).name.startswith("t1_")


@pytest.mark.parametrize(
    ("choice", "message"),
    [({"trial": 4}, "Trials here: 0"), ({"session": 7}, "Sessions here: 0, 1, 2"), ({"which": "worst"}, "'last'")],
)
def test_a_wrong_choice_lists_the_right_ones(trained, choice, message):
    with pytest.raises(lab.SpecError, match=message):
        lab.load_policy(trained.path, **choice)


def test_refuses_damaged_foreign_and_newer_files(run):
    file = run / "t0/s0/best.pt"
    sound, content = file.read_bytes(), torch.load(file)
    flipped = bytearray(sound)
    flipped[len(sound) // 2] ^= 0xFF
    for data in (b"", sound[:-100], flipped):
        file.write_bytes(data)
        with pytest.raises(lab.SpecError, match=r"best\.pt: is damaged"):
            lab.load_policy(file)
    for other, message in (
        (content | {"format_version": 99}, "Upgrade"),
        (content | {"spec": Path()}, "not a policy file"),  # it could only be read by unpickling
        ({"format_version": 1, "group": {}}, "not a policy file"),
    ):
        torch.save(other, file)
        with pytest.raises(lab.SpecError, match=message):
            lab.load_policy(file)


def test_using_a_policy_only_adds_files(run, capsys):
    before = fingerprint(run)
    for mode, suffix in (("enjoy", ".gif"), ("eval", ".json"), ("export", ".pt2"), ("eval", ".json")):
        earlier = fingerprint(run)
        status, out, _ = command(capsys, run, mode, "--session", 1, "--which", "last")
        path = Path(out[-1])
        assert (status, path.parent, path.suffix, path.name[:10]) == (0, run / mode, suffix, "t0_s1_last")
        assert path.stat().st_size and earlier.items() < fingerprint(run).items()
    assert {path.parent.name for path in fingerprint(run).keys() - before} == {"enjoy", "eval", "export"}


def test_eval_scores_seeded_episodes_that_a_user_can_replay(run, capsys):
    def evaluate(*words):
        return json.loads(Path(command(capsys, run, "eval", "--episodes", 12, *words)[1][-1]).read_text("utf-8"))

    record, policy = evaluate(), lab.load_policy(run)
    env = policy.make_env()
    for episode in record["episodes"]:
        (observation, _), total, over = env.reset(seed=episode["seed"]), 0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            total, over = total + reward, terminated or truncated
        assert total == episode["return"]
    assert len(record["episodes"]) == 12 and record["low"] < record["mean"] < record["high"]
    assert record["mean"] == pytest.approx(np.mean([episode["return"] for episode in record["episodes"]]))
    assert evaluate() == record and evaluate("-s", "meta.seed=1")["episodes"] != record["episodes"]


def test_a_spec_stands_for_its_newest_real_run(run, tmp_path, capsys):
    spec = tmp_path / "spec.json"
    spec.write_text(json.dumps({"kit": {"agent": {"algorithm": {"name": "PPO"}}, "env": {"name": "${env}"}}}))
    name = lab.load_spec(spec, overrides={"env": "CartPole-v1"})["name"]
    edit(run / "run.json", lambda record: record.update(name=name))
    for folder, changes in {
        "older": {"created": "2001-01-01T00:00:00+00:00"},
        "dev": {"created": "2999-01-01T00:00:00+00:00", "mode": "dev"},
        "other": {"created": "2999-01-01T00:00:00+00:00", "name": "kit_2"},
    }.items():
        edit(shutil.copytree(run, run.parent / folder) / "run.json", lambda record, new=changes: record.update(new))
    words = (spec, "eval", "--episodes", 1, "--data-dir", run.parent, "-s")
    _, out, _ = command(capsys, *words, "env=CartPole-v1", "-s", "env.max_t=3")
    assert Path(out[-1]).parent == run / "eval" and out[0].startswith("mean return 3 ")
    status, _, err = command(capsys, *words, "env=Acrobot-v1")
    assert status == 2 and "Train it first" in err
    assert command(capsys, "older", "eval", "--episodes", 1, "--data-dir", run.parent)[0] == 0


OWN_ENV = """
import gymnasium as gym
class Pole(gym.envs.classic_control.CartPoleEnv): pass
"""
OWN_NET = """
import lab, torch
@lab.register
class PolicyTestSine(lab.Net):
    def __init__(self, options, inputs):
        super().__init__()
        self.layer = torch.nn.Linear(inputs.size, 8)
    def forward(self, x):
        return self.layer(x).sin()
"""
OWN_TRACKER = """
import lab
@lab.register
class PolicyTestSilent(lab.Tracker):
    def log(self, report): pass
"""
ELSEWHERE = """
import json, sys, numpy as np, lab
policy, batch = lab.load_policy(sys.argv[1]), np.random.default_rng(0).normal(size=(7, 4))
loaded = [name for name in ("ray", "pandas", "own_pole", "own_tracker") if name in sys.modules]
actions = [policy.act(batch[0]), policy.act(batch[:1]).tolist(), policy.act(batch).tolist()]
print(json.dumps([loaded, actions, type(policy.make_env().unwrapped).__name__]))
"""


def test_a_moved_run_opens_in_a_new_process_with_only_the_code_that_it_needs(tmp_path):
    (code := tmp_path / "code").mkdir()
    files = {"own_net.py": OWN_NET, "own_tracker.py": OWN_TRACKER, "own_pole.py": OWN_ENV}
    for name, text in files.items():
        (code / name).write_text(text.replace("as gym", "as gym, gymnasium.envs.classic_control"))
    meta = {"imports": [str(code / name) for name in files], "trackers": ["PolicyTestSilent"], "max_session": 1}
    spec = cartpole(None, {"type": "PolicyTestSine"}, meta, max_frame=64, max_t=50)
    spec["env"]["name"] = "own_pole:Pole"
    path = lab.run(spec, data_dir=tmp_path).path
    expected = lab.load_policy(path).act(np.random.default_rng(0).normal(size=(7, 4))).tolist()
    moved = path.rename(tmp_path / "moved")
    shutil.rmtree(code)
    (moved / "imports/own_tracker.py").unlink()
    done = subprocess.run([sys.executable, "-c", ELSEWHERE, moved], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout) == [[], [expected[0], expected[:1], expected], "Pole"]


def last_policy(run, session):
    return torch.load(run / f"t0/s{session}/last.pt")


def test_a_run_starts_from_the_last_weights_of_anothers_sessions(trained, run, tmp_path):
    meta = {"init_from": str(run), "max_session": 4, "seed": 5}
    second = lab.run(cartpole(meta=meta, max_frame=8), data_dir=tmp_path)  # too short for an update
    for session, source in enumerate([0, 1, 2, 0]):
        ours, theirs = last_policy(second.path, session), last_policy(trained.path, source)
        torch.testing.assert_close(ours["nets"], theirs["nets"], rtol=0, atol=0)
        torch.testing.assert_close(ours["normalizer"], theirs["normalizer"])
    shutil.rmtree(run)
    assert lab.resume(second.path, {"env.max_frame": 16}).status == "done"


def test_another_algorithm_takes_the_actor_and_says_so(trained):
    file = trained.path / "t0/s1/last.pt"
    net, meta = {"hid_layers": [64, 64]}, {"init_from": str(file)}
    with pytest.raises(lab.SpecError, match=r"would act differently.*hid_layers_activation 'tanh'"):
        check(resolve(cartpole("SAC", meta=meta, net=net)))
    spec = resolve(cartpole("SAC", meta=meta, net=net | {"hid_layers_activation": "tanh"}))
    with pytest.warns(lab.SpecWarning, match="no critic that fits"):
        check(spec)
    agent = Agent(spec, spaces_of(spec), [0, 1])
    fresh = agent.weights(1)["nets"]
    load_initial_weights(agent, [4, 5])
    torch.testing.assert_close(agent.weights(1)["nets"], [torch.load(file)["nets"][0], fresh[1]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"net": {"hid_layers": [8]}}, r"does not fit this one: body\.0\.weight is \(64, 4\) there"),
        ({"normalize_obs": False}, r"Turn env\.normalize_obs on"),
        ({"meta": {"init_from": "nowhere"}}, "not found"),
        ({}, r"s2/last\.pt: is damaged"),
    ],
)
def test_a_bad_source_is_refused_before_any_work(run, tmp_path, changes, message):
    (run / "t0/s2/last.pt").write_bytes(b"junk")
    with pytest.raises(lab.SpecError, match=rf"meta\.init_from: .*{message}"):
        lab.run(cartpole(**{"meta": {"init_from": str(run)}} | changes), data_dir=tmp_path / "new")
    assert not (tmp_path / "new").exists()
