"""Who is told of a setting without effect, and the options that no other test exercises."""

import json
import warnings
from unittest import mock

import pytest
import torch
from group_kit import counter, finish, raw_spec, reports, start

import lab
from lab.core import registry
from lab.spec.load import spec_from_dict
from lab.train.checks import check

PIXELS = {"env.name": "known_envs:Screen"}
ONE_CONVOLUTION = PIXELS | {"agent.net": {"type": "ConvNet", "conv_hid_layers": [[2, 3]], "fc_hid_layers": [4]}}


def said(action, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action(*arguments, **keywords)
    return [str(one.message) for one in caught if one.category is lab.SpecWarning]


def checked(raw, overrides=None, **keywords):
    return said(lambda: check(spec_from_dict(raw, overrides), **keywords))


@pytest.mark.parametrize(
    ("algorithm", "others", "path", "value", "reason"),
    [
        ("PPO", {}, "agent.net.log_std_init", -1, "the actions are not a Box"),
        ("PPO", {}, "agent.net.log_std_init", None, "the actions are not a Box"),
        ("PPO", {}, "agent.algorithm.bptt_steps", 8, "no net carries recurrent state"),
        ("PPO", ONE_CONVOLUTION, "env.normalize_obs", True, "the observations hold only pixels"),
        ("PPO", ONE_CONVOLUTION, "agent.net.batch_norm", True, "the net has no second convolution for it to follow"),
        (
            "SAC",
            {"agent.algorithm.target_entropy": 0.2},
            "agent.algorithm.entropy_anneal",
            {},
            "target_entropy is a number",
        ),
        (
            "SAC",
            {"env.name": "Pendulum-v1", "agent.algorithm.fixed_alpha": 1},
            "agent.algorithm.entropy_anneal",
            {},
            "fixed_alpha is set",
        ),
    ],
)
def test_an_unused_setting_draws_one_warning_with_its_file_key_and_reason(
    algorithm, others, path, value, reason, tmp_path
):
    (file := tmp_path / "mine.json").write_text(json.dumps(raw_spec(algorithm)))
    assert said(lab.load_spec, file, overrides=others) == []
    assert said(lab.load_spec, file, overrides=others | {path: value}) == [
        f"{file}: {path}: has no effect, since {reason}."
    ]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_defaults_draw_none_whether_left_out_or_saved(env):
    for name, cls in registry.shipped("algorithm").items():
        if ("Box" if "Pendulum" in env else "Discrete") in cls.kinds_of_action():
            saved = spec_from_dict(raw := raw_spec(name, env)).to_dict()
            assert checked(raw) + checked(saved) + checked(saved, {"env.max_frame": 50_000}) == []


def test_what_a_schedule_takes_from_the_algorithms_default_is_not_blamed():
    assert checked(raw_spec({"name": "DQN", "explore_var_spec": {"start_val": 0.1, "end_val": 0.1}})) == []


def test_a_resume_is_not_told_again():
    assert checked(raw_spec({"name": "PPO", "bptt_steps": 8}), resuming=True) == []


def test_a_searched_key_is_named_even_at_its_default():
    raw = raw_spec("PPO") | {"search": {"agent.algorithm.bptt_steps__choice": [32], "agent.algorithm.lam__choice": [1]}}
    assert checked(raw) == [
        "spec: search.agent.algorithm.bptt_steps: has no effect where no net carries recurrent state."
    ]
    assert checked(raw, {"agent.net.type": "RecurrentNet"}) == []
    assert checked(raw | {"search": {"agent.net.type__nonsense": 1}}) == []


def test_an_slm_spec_is_told_of_what_it_wrote_and_not_of_its_dialects_defaults():
    def unused(**net):
        agent = {"algorithm": {"name": "PPO"}, "net": ONE_CONVOLUTION["agent.net"] | net}
        raw = {"agent": [agent], "env": [{"name": "CartPole-v1", "from_pixels": True, "max_frame": 9999}], "body": {}}
        return [
            text.split(": ")[1] for text in checked(raw, {"env.from_pixels": False} | PIXELS) if "no effect" in text
        ]

    assert (unused(), unused(batch_norm=True)) == ([], ["agent.net.batch_norm"])


def test_asking_for_a_gpu_where_there_is_none_draws_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ["agent.net.gpu" in text for text in checked(raw_spec("PPO", net={"gpu": True}))] == [True]


def test_cores_limits_the_processes_of_a_trial():
    plans = [check(spec_from_dict(raw_spec("PPO", meta={"cores": cores})), cores=4)[1] for cores in (None, 2)]
    assert [plan.concurrent for plan in plans] == [4, 2]


def test_final_episodes_sets_the_size_of_the_last_evaluation():
    from lab.train import group

    meta = {"eval": {"frequency": 3, "episodes": 2, "final_episodes": 5}}
    with mock.patch.object(group, "evaluate", wraps=group.evaluate) as evaluate:
        events = finish(start("Random", counter() | {"max_frame": 6}, meta=meta))
    assert len(reports(events, "eval")) == 2
    assert [call.args[5] for call in evaluate.call_args_list] == [2, 5]


def tracker(name, folder, **options):
    cls = registry.find("tracker", name)[1]
    folder.mkdir(parents=True)
    return cls(cls.Options(**options), spec_from_dict(raw_spec("PPO")).to_dict(), folder)


def test_tensorboard_writes_under_log_dir(tmp_path):
    pytest.importorskip("tensorboard")
    tracker("TensorBoard", tmp_path / "run" / "t0", log_dir=str(tmp_path / "boards")).finish("done")
    assert len(list(tmp_path.glob("boards/run/t0/s*/events*"))) == 4


def test_mlflow_uses_the_given_store_and_experiment(tmp_path):
    mlflow = mock.MagicMock()
    with mock.patch.dict("sys.modules", mlflow=mlflow), mock.patch.dict("os.environ"):
        tracker("MLflow", tmp_path / "run" / "t0", tracking_uri="sqlite:///mine.db", experiment="mine")
    mlflow.MlflowClient.assert_called_once_with("sqlite:///mine.db")
    mlflow.MlflowClient().get_experiment_by_name.assert_called_once_with("mine")


def test_wandb_is_started_with_its_options(tmp_path):
    wandb, options = mock.MagicMock(), {"mode": "online", "project": "p", "entity": "e", "tags": ["t"]}
    with mock.patch.dict("sys.modules", wandb=wandb), mock.patch.dict("os.environ"):
        tracker("WandB", tmp_path / "run" / "t0", **options)
    assert {key: wandb.init.call_args.kwargs[key] for key in options} == options
