"""Small specs, and ways to break runs and compare them."""

import csv
import json
from pathlib import Path

import pydash
import pytest
import torch
import torch.fx.experimental.symbolic_shapes  # or else each forked worker imports it for its first gradient
from group_kit import shown

import lab
from lab.core import registry
from lab.ops.streams import Purpose, derive_seed, env_seed
from lab.spec.resolve import resolve

ROOT = Path(__file__).parents[2]
ENV_FILE = Path(__file__).with_name("troubled_env.py")
SMALL = {
    "algorithm": {"training_start_step": 30, "time_horizon": 16, "minibatch_size": 16, "training_epoch": 2}
    | {"quantiles": 4},
    "memory": {"batch_size": 8, "max_size": 100},
    "net": {"hid_layers": [8], "fc_hid_layers": [8], "rnn_hidden_size": 8},
}


def built_in(kind):
    """One name for each shipped class."""
    classes = set(registry.shipped(kind).values())
    return sorted(cls.__name__ for cls in classes)


def small_spec(algorithm="DQN", env=None, changes=None):
    """A run of a moment, whose replay wraps round. `changes` are dotted paths."""
    if env is None:
        discrete = "Discrete" in registry.components("algorithm")[algorithm].kinds_of_action()
        env = "CartPole-v1" if discrete else "Pendulum-v1"
    spec = {
        "name": "small",
        "agent": {"algorithm": {"name": algorithm}},
        "env": {"name": env, "num_envs": 2, "max_frame": 240, "max_t": 25},
        "meta": {"max_session": 2, "log_frequency": 40, "eval": {"frequency": 100, "episodes": 2}},
    }
    spec["meta"]["compile"] = True  # as a run of any real length is
    for path, value in (changes or {}).items():
        pydash.set_(spec, path, value)
    resolved = resolve(spec).to_dict()["agent"]
    for block, values in SMALL.items():
        for key in values.keys() & resolved[block].keys():
            spec["agent"].setdefault(block, {}).setdefault(key, values[key])
    return shown(spec)


def troubled_spec(cues, changes=None):
    """Three sessions in one process, with a checkpoint every 60 frames."""
    settings = {"meta.imports": [str(ENV_FILE)], "env.kwargs.cues": str(cues), "meta.max_session": 3}
    settings |= {"meta.checkpoint_frequency": 60, "meta.cores": 1}
    settings["env.normalize_reward"] = False  # or a huge reward could not make it diverge
    return small_spec("DQN", "troubled_env:Troubled", settings | (changes or {}))


def cue(do, count, *, call="step", session=1, env=1, evaluation_at=None):
    seed = resolve(small_spec()).session_seed(session)
    if evaluation_at:
        seed = env_seed(derive_seed(seed, evaluation_at), Purpose.EVALUATION_ENV, env)
    else:
        seed = env_seed(seed, Purpose.TRAINING_ENV, env)
    return {"seed": seed, "call": call, "count": count, "do": do}


def give(cues, *entries):
    cues.write_text(json.dumps(entries))


def stop_at(frame):
    return lambda report: report.frame < frame


def plain(value):
    """Tensors as bytes, so that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def results(run, sessions=None, ended_at=None):
    """Every row without its clock, and every policy, of these sessions.

    For a run that was extended, the evaluation that it `ended_at` is left out, and the best policy that it may pick.
    """
    trial, found = Path(run) / "t0", {}
    numbers = range(len(trial_record(run)["sessions"])) if sessions is None else sessions
    for kind in ("train", "eval"):
        rows = csv.DictReader((trial / f"{kind}.csv").read_text("utf-8").splitlines())
        found[kind] = [row | {"wall_t": None} for row in rows if int(row["session"]) in numbers]
    assert found["train"]
    found["eval"] = [row for row in found["eval"] if int(row["frame"]) != ended_at]
    for number in numbers:
        for which in ("last",) if ended_at else ("best", "last"):
            policy = torch.load(trial / f"s{number}" / f"{which}.pt", weights_only=True)
            found[number, which] = plain([policy[key] for key in ("frame", "return", "nets", "normalizer")])
    return found


def trial_record(run):
    return json.loads((Path(run) / "t0" / "trial.json").read_text("utf-8"))


def statuses(run):
    return [session["status"] for session in trial_record(run)["sessions"]]


def checkpoints(run):
    return sorted((Path(run) / "t0" / "checkpoint").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing the report, and scoring a random policy for it, take longer than these runs do."""
    monkeypatch.setattr("lab.experiment.session.random_return", lambda *_: None)
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)


@pytest.fixture
def cues(tmp_path):
    return tmp_path / ".cues.json"  # hidden, or a run would keep it as its data and never see new cues


@pytest.fixture
def sound(tmp_path, cues):
    """The folder of `troubled_spec` run without trouble."""
    return lab.run(troubled_spec(cues), data_dir=tmp_path / "sound").path
