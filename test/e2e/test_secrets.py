"""A secret reaches the env, and nothing that is made to be shared."""

import json

import numpy as np
import pytest
from group_kit import hasty, raw_spec
from synthetic_runs import edit, train_run

import lab
from lab.cli import main
from lab.core.secrecy import masked, unmasked
from lab.results.comparison import ComparisonResult

pytestmark = pytest.mark.slow
pytest.importorskip("pettingzoo")
SECRET = "sk-live-hunter2"


def spec_of(key, **meta):
    env = {"name": "misleading_envs:Keyed", "max_frame": 32, "kwargs": {"api_key": key}}
    return raw_spec(hasty("PPO"), env, {"max_session": 1, "eval": {"episodes": 1}} | meta, net={"hid_layers": [4]})


def holders(folder):
    return {path.name for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}


def test_a_key_named_like_a_secret_stays_in_the_specs_that_run_it_again(tmp_path, capsys):
    for library in ("mlflow", "tensorboard", "onnxscript"):
        pytest.importorskip(library)
    (file := tmp_path / "given.json").write_text(json.dumps(spec_of("", trackers=["mlflow", "tensorboard"])))
    places = ["--data-dir", str(data := tmp_path / "data"), "--run-dir", str(run := data / "run")]
    assert main([str(file), "train", "-s", f"env.kwargs.api_key={SECRET}", *places]) == 0
    assert main([str(run), "eval", "--episodes", "1"]) == main([str(run), "export"]) == 0
    assert holders(data) == {"spec.json"} and SECRET not in "".join(capsys.readouterr())
    assert lab.resume(run, {"env.max_frame": 64, "env.kwargs.api_key": "renewed-hunter2"}).summary.frames[0] == 64


def test_a_value_from_the_environment_is_never_stored(tmp_path, monkeypatch):
    spec = spec_of("${env:PLANT_KEY}")
    with pytest.raises(lab.SpecError, match=r"env\.kwargs.*PLANT_KEY"):
        lab.run(spec, data_dir=tmp_path)
    monkeypatch.setenv("PLANT_KEY", SECRET)
    spec["env"]["kwargs"]["weights"] = np.float32([1, np.inf])  # the env checks that it stays an array
    run = lab.run(spec, data_dir=tmp_path, run_dir="mine")
    assert run.path == tmp_path / "mine" and run.summary.score[0] == 1 and not holders(tmp_path)
    assert lab.load_policy(run.path).make_env().reset()[0] == 0


def test_an_error_that_quotes_a_secret_is_masked(tmp_path):
    with pytest.raises(lab.SpecError, match="was refused") as caught:
        lab.run(spec_of("a-wrong-password"), data_dir=tmp_path)
    assert "a-wrong-password" not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "is_hidden"),
    [
        *((key, "x7Gk29Qa", True) for key in ("openai_key", "pwd", "db_pass", "tokens", "X-Api-Key", "hf_token")),
        ("password", 98765432101, True),
        ("dsn", "host=db password=letmein", True),
        ("url", "postgres://me:letmein@db/plant", True),
        *((key, "position", False) for key in ("sort_key", "secret_word", "compass")),
        ("password_length", 8, False),
    ],
)
def test_what_is_taken_for_a_secret(key, value, is_hidden):
    assert (masked({key: value}) != {key: value}) == is_hidden
    assert unmasked(masked({key: value}), {key: value}) == {key: value}


@pytest.mark.parametrize(("key", "tasks"), [("api_key", 1), ("secret_word", 2), ("player_token", 2), ("secret", 2)])
def test_masking_never_pools_runs_that_may_have_played_different_tasks(key, tasks, tmp_path):
    for word in ("cat", "elephant"):
        edit(train_run(tmp_path / word) / "t0/spec.json", {f"env.kwargs.{key}": word})
    assert len(ComparisonResult([tmp_path / "cat", tmp_path / "elephant"]).tasks) == tasks
