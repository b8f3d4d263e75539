import json
from pathlib import Path

import pytest
from spec_samples import ours, saved, v4, v5
from synthetic_runs import train_run

import lab.core.extras
from lab.cli import MODES, main


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("agent.algorithm.gama=1", "agent.algorithm.gama: unknown key. Did you mean 'gamma'?"),
        ("agent.gamma=1", "agent.gamma: unknown key here. Did you mean 'agent.algorithm.gamma'?"),
        ("agent.net.lr=1", "agent.net.lr: unknown key here. Did you mean 'agent.net.optim_spec.lr'?"),
        ("agent.algorithm.name=PP0", "agent.algorithm.name: unknown name 'PP0'. Did you mean 'PPO'?"),
        ("agent.algorithm.gamma=2", "agent.algorithm.gamma: should be at most 1 (it is 2)."),
        ("agent.algorithm.gamma=null", "agent.algorithm.gamma: should be a number (it is null)."),
        ("env.max_frame=1.5", "env.max_frame: should be a whole number (it is 1.5)."),
        ("env.max_frame=1,000", 'env.max_frame: should be a whole number (it is "1,000").'),
        ("env.clip_reward=[1]", "env.clip_reward: should be a number, or a list of at least 2 items (it is [1])."),
        ('agent.net.hid_layers=[4,"x"]', 'agent.net.hid_layers[1]: should be a whole number (it is "x").'),
        ("meta.max_session=5000", "meta.max_session: should be at most 1024 (it is 5000)."),
        ("agent.memory.name=Replay", "agent.memory.name: PPO cannot learn from Replay. Use OnPolicyBatchReplay"),
        ("agent.algorithm.name=DDPG", "agent.algorithm.name: DDPG takes Box actions"),
        ("meta.eval=false", "meta.eval: should be a block of keys (it is false). To turn evaluation off, set meta."),
        ("env.name=CartPol-v1", "env.name: unknown env 'CartPol-v1'. Did you mean 'CartPole-v1'?"),
    ],
)
def test_a_bad_spec_gets_one_line_and_writes_nothing(tmp_path, capsys, assignment, message):
    path = saved(tmp_path, ours())
    assert main([path, "train", "-s", assignment, "--data-dir", str(tmp_path / "data")]) == 2
    out, err = capsys.readouterr()
    assert err.startswith(f"error: {path}: {message}")
    assert (out, err.count("\n")) == ("", 1)
    assert not (tmp_path / "data").exists()


def test_a_missing_extra_names_its_install_command(tmp_path, capsys, monkeypatch):
    find = lab.core.extras.importlib.util.find_spec
    monkeypatch.setattr(
        lab.core.extras.importlib.util, "find_spec", lambda name, *a: None if name == "Box2D" else find(name, *a)
    )
    assert main([saved(tmp_path, ours({"env.name": "LunarLander-v3"})), "check"]) == 2
    err = capsys.readouterr().err
    assert "pip install" in err
    assert "[box2d]" in err


def test_check_reports_every_spec_of_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = saved(tmp_path, {"bad": ours({"env.num_env": 2}), "good": ours(), "old": v4()})
    assert main([path, "check"]) == 2
    out, err = capsys.readouterr()
    assert [line.partition(".")[0] for line in out.splitlines()] == ["good: ok", "old: ok"]
    assert "(bad): env.num_env" in err
    assert err.endswith("1 of 3 specs cannot run.\n")
    assert main([path, "good", "check"]) == 0
    assert [str(file) for file in tmp_path.iterdir()] == [path]


def test_a_broken_search_block_is_only_a_warning_in_check(tmp_path, capsys):
    assert main([saved(tmp_path, ours({"search": {"agent.algorithm.clip_eps__choice": [1]}})), "check"]) == 0
    assert "search.agent.algorithm.clip_eps" in capsys.readouterr().err


def test_list_shows_components_with_their_algorithms_defaults(capsys):
    assert main(["list"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("SoftActorCritic, SAC", "PrioritizedReplay", "hid_layers=[64,64]", "demo"))
    assert main(["ddqn", "list"]) == 0
    out = capsys.readouterr().out
    assert "double = true  (true or false)" in out
    assert "net.polyak_coef" in out
    assert main(["PPX", "list"]) == 2
    assert "Did you mean 'PPO'" in capsys.readouterr().err


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A spec file, a data folder, and the run that a job file trained."""
    folder = tmp_path_factory.mktemp("job")
    spec = saved(folder, {"old": v5({"meta.eval.episodes": 1})})
    jobs = saved(folder, {"spec.json": {"old": "train"}}, "job.json")
    assert main([jobs, "--data-dir", str(folder / "data")]) == 0
    (run,) = (folder / "data").iterdir()
    return spec, str(folder / "data"), str(run)


def test_a_job_file_runs_its_specs(job):
    assert json.loads(Path(job[2], "run.json").read_text("utf-8"))["status"] == "done"


def test_a_job_file_is_checked_before_any_job_starts(tmp_path, capsys):
    saved(tmp_path, {"good": ours(), "bad": ours({"env.name": "Nowhere-v0"})})
    jobs = saved(tmp_path, {"spec.json": {"good": "train", "bad": "train"}}, "job.json")
    assert main([jobs, "--data-dir", str(tmp_path / "data")]) == 2
    assert not (tmp_path / "data").exists()
    assert main([str(tmp_path / "spec.json")]) == 2
    assert "add a mode after it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("form", "mode", "picks"),
    [
        ("train@latest", "resume", (None, None, None)),
        ("train@{run}", "resume", (None, None, None)),
        ("enjoy@{run}/t0/spec.json", "enjoy", (0, None, None)),
        ("enjoy@{run}/old_t0_spec.json", "enjoy", (0, None, None)),
        ("eval@old_t0_s1", "eval", (0, 1, "last")),
        ("eval@old_t0_s0_ckpt-best", "eval", (0, 0, "best")),
    ],
)
def test_at_forms_become_our_modes(job, monkeypatch, form, mode, picks):
    spec, data, run = job
    calls = []
    monkeypatch.setattr(f"lab.cli.{MODES[mode][0]}.{mode}_mode", lambda *call: calls.append(call) or True)
    assert main([spec, "old", form.format(run=run), "--data-dir", data]) == 0
    ((targets, arguments),) = calls
    assert (targets, arguments.words[-1], (arguments.trial, arguments.session, arguments.which)) == ([run], mode, picks)


def test_eval_at_scores_the_saved_policy(job, capsys):
    spec, data, _ = job
    assert main([spec, "old", "eval@old_t0_s0", "--data-dir", data, "--episodes", "2"]) == 0
    assert len(json.loads(Path(capsys.readouterr().out.splitlines()[-1]).read_text("utf-8"))["episodes"]) == 2


@pytest.mark.parametrize("form", ["search@latest", "enjoy@", "enjoy@nowhere", "eval@other_t0_s0"])
def test_a_wrong_at_form_is_refused(job, form):
    assert main([job[0], "old", form, "--data-dir", job[1]]) == 2


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["demo"], "To train a spec: demo train"),
        (["demo", "check", "env.max_frame=100"], "put -s before it"),
        (["demo", "check", "-s", "meta.trackers=[tensorboard]"], "quotes that outlast the shell"),
        (["demo", "check", "-s", 'env.kwargs={"a": 1'], "Close every { and ["),
        (["demo", "check", "-s", "agent.algorithm.name=DQN"], "It is a key of PPO"),
        (["nowhere", "resume"], "it was not found"),
    ],
)
def test_a_slip_on_the_command_line_gets_its_fix(words, hint, capsys):
    assert main(words) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(("algorithm", "frame"), [("PPO", "1,024"), ("DQN", "1,001")])
def test_a_run_that_ends_before_its_first_update_gets_a_warning(algorithm, frame, tmp_path, capsys):
    assert main([saved(tmp_path, ours({"agent.algorithm.name": algorithm, "env.max_frame": 1000})), "check"]) == 0
    assert f"env.max_frame: the first update comes at frame {frame}" in capsys.readouterr().err


def test_a_pattern_names_several_runs_where_the_shell_leaves_it_as_typed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("lab.cli.targets._SHELL_EXPANDS", False)
    runs = [train_run(tmp_path / "[data]" / name) for name in ("a", "b")]
    assert main([str(tmp_path / "[data]" / "*"), "clean", "--dry-run"]) == 0
    assert capsys.readouterr().out.splitlines() == [f"{run}: has nothing to free." for run in runs]
    assert main([str(tmp_path / "none*"), "clean"]) == 2 and "none*" in capsys.readouterr().err


def test_a_python_file_is_listed_and_is_not_taken_for_a_spec(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("soft.py").write_text(
        "import lab\n@lab.register\nclass SoftDQN(lab.DQN):\n    class Options(lab.DQN.Options):\n"
        "        softness: float = 0.25\n        'How soft it is.'\n"
    )
    assert main(["soft.py", "list"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("SoftDQN\n") and "softness = 0.25" in out and "How soft it is." in out
    for words, fix in (
        (["soft.py", "check"], "write soft.py:ClassName"),
        (["sofd.py:Env", "check"], "Did you mean 'soft.py'?"),
        (["sofd.py", "list"], "there is no such file"),
        (["demo", "check", "-s", "agent.algorithm.name=SofterDQN"], "list its file in meta.imports"),
    ):
        assert main(words) == 2 and fix in capsys.readouterr().err
