"""Whatever `check` passes trains, and whatever trains can be evaluated, played and exported."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from group_kit import advance, finish, gym_envs, hasty, raw_spec, reports, sampler, start
from gymnasium.spaces import Box, Dict, MultiDiscrete
from PIL import Image

import lab
from lab.cli import main
from lab.env.inspection import inspect_env
from lab.env.options import EnvOptions
from lab.spaces.observations import Observations
from lab.spec.resolve import resolve
from lab.train.checks import check

META = {"max_session": 2, "log_frequency": 20, "eval": {"episodes": 2, "frequency": 40}}


def quirky(name, **kwargs):
    return {"name": f"quirky_envs:{name}", "kwargs": kwargs, "max_frame": 80, "num_envs": 2}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)


@pytest.fixture
def command(tmp_path, capsys):
    """The exit status, the last line of stdout, and stderr."""

    def run(target, *words, meta=META):
        if isinstance(target, dict):
            (tmp_path / "spec.json").write_text(json.dumps(raw_spec(hasty("PPO"), target, meta)))
            target = tmp_path / "spec.json"
        status = main([str(word) for word in (target, *words, "--data-dir", tmp_path / "data")])
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        return status, "".join(out.splitlines()[-1:]), err

    return run


def returns(env, sessions=2, **meta):
    events = finish(start("Random", env, sessions, META | meta))
    numbers = range(sessions) if isinstance(sessions, int) else sessions
    return [[row.values.get("return") for row in reports(events, "train", session)] for session in numbers]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        *(quirky("Returning", result=name) for name in ("reward in an array", "tensors", "lists", "bare number")),
        quirky("Returning", result="flags in arrays"),
        quirky("Loose"),
        *(quirky("Masked", where=where) for where in ("info", "observation", "method", "steps only")),
    ],
    ids=lambda env: f"{env['name'][12:]} {env['kwargs']}",
)
def test_it_is_checked_trained_scored_and_played(env, command):
    assert command(env, "check")[::2] == (0, "")
    status, run, _ = command(env, "train")
    assert (status, lab.load_run(run).summary.score[0]) == (0, 5)
    assert json.loads(Path(command(run, "eval", "--episodes", 3)[1]).read_text("utf-8"))["mean"] == 5
    policy = lab.load_policy(run)
    env = policy.make_env()
    observation, info = env.reset(seed=0)
    for _ in range(4):
        action = policy.act(observation, action_mask=info.get("action_mask", info.get("action_masks")))
        observation, *_, info = env.step(np.asarray(action).item())
        info = info or {}


@pytest.mark.slow
def test_an_export_obeys_the_mask_in_its_observation(command):
    program = torch.export.load(command(command(quirky("Masked", where="observation"), "train")[1], "export")[1])
    assert program.module()(torch.eye(3, dtype=torch.int8), torch.zeros(3, 1)).tolist() == [0, 1, 2]


WRONG = {
    "vector reward": "the reward is an array of shape (2,). Return one number, or add a wrapper",
    "no reward": "the reward is None. Return a number.",
    "text reward": "the reward is '1'. Return a number.",
    "four values": "step returned four values, as the old Gym's did. It should return (observation, reward, term",
    "nothing": "step did not return five values",
    "flags by agent": "step's terminated is {'a': False}, and should be True or False",
    "info in a list": "step's info is a list of 1, and should be a dict",
    "longer observation": "observation has shape (2,), but its space has shape (1,)",
    "no last observation": "observation should hold numbers of shape (1,) (it is None)",
}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        *((quirky("Returning", result=name), message) for name, message in WRONG.items()),
        (quirky("Returning", result="four values") | {"max_t": 3, "frame_skip": 2}, WRONG["four values"]),
        (quirky("BareReset"), "reset returned an array of shape (1,). It should be reset(self, *, seed=None"),
        (quirky("Seedless"), "reset takes no seed, or no options"),
    ],
)
@pytest.mark.parametrize("mode", ["check", "train"])
def test_a_wrong_result_is_refused_before_any_work(env, message, mode, command, tmp_path):
    status, _, said = command(env, mode)
    assert (status, said.count("\n"), (tmp_path / "data").exists()) == (2, 1, False)
    assert f"spec.json: env.name: {env['name']}: {message}" in said


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (quirky("Returning", result="NaN at the end"), "the observation is not finite"),
        (quirky("OneEpisode"), 'reset raised AssertionError at `assert not hasattr(self, "count")` (quirky_envs.py'),
        (quirky("Garbled"), r"step raised ValueError: bad byte \udc80 (quirky_envs.py"),
    ],
)
def test_check_plays_through_an_end_and_training_names_the_same_cause(env, message, command):
    status, _, said = command(env, "check")
    assert status == 2 and message in said
    status, run, said = command(env, "train")
    assert status == 1 and message in said and message in lab.load_run(run).errors[0]["message"]


@pytest.mark.parametrize("mode", ["check", "train", "dev"])
def test_an_env_that_ends_the_program_gives_status_1(mode, command):
    status, _, said = command(quirky("Exits"), mode)
    assert status == 1 and "ended the program: SystemExit: 0 (quirky_envs.py" in said


@pytest.mark.linux
def test_an_env_that_takes_its_process_down_is_named_by_check(command):
    status, _, said = command(quirky("Exits", hard=True), "check")
    assert status == 1 and "quirky_envs:Exits took its process down: that exited with status 0" in said


@pytest.mark.parametrize("mode", ["eval", "enjoy"])
def test_a_fault_while_playing_gives_status_1(mode, command):
    run = command(quirky("Returning", result="lists"), "train")[1]
    status, _, said = command(run, mode, "-s", "env.kwargs.result=NaN at the end")
    assert status == 1 and "episode 0, step 5: the observation is not finite" in said
    status, _, said = command(run, mode, "-s", "env.name=quirky_envs:Exits", "-s", "env.kwargs={}")
    assert status == 1 and "SystemExit: 0" in said


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), r"has shape \(3, 2\).*Put its axes in that order"),
        (Box(0, 255, (8, 8, 3), np.uint8), np.zeros((3, 8, 8), np.uint8), "Put its axes in that order"),
        (Box(0, 255, (2, 2), np.uint8), np.full((2, 2), 0.5), "Scale it, or give the space a float dtype"),
        (Box(0, 255, (2, 2), np.uint8), np.full((2, 2), 256), "runs from 256 to 256"),
        (Dict(a=Box(0, 1, (1,))), {"b": 1}, r"observation\['a'\] is missing"),
        (MultiDiscrete([2, 2]), [0, 0.5], "outside its space"),
    ],
)
def test_an_observation_that_does_not_fit_is_never_reshaped(space, observation, message):
    layout = Observations.of(space)
    with pytest.raises(ValueError, match=message):
        layout.write(observation, np.zeros(layout.frame_size, layout.dtype))


@pytest.mark.parametrize(
    "env",
    [
        *(quirky("Lottery", source=source) for source in ("numpy", "python", "torch")),
        quirky("Lottery", reseeds=True),
        quirky("OwnDice"),
        quirky("Unseeded"),
    ],
    ids=str,
)
def test_each_session_has_its_own_random_numbers_in_any_company(env):
    first, second = returns(env)
    assert first != second
    assert returns(env, [1], eval={"episodes": 0}) == [second]


def test_sessions_stepped_by_helpers_differ_and_repeat(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.train.resources.usable_cores", lambda: 2)
    rows = []
    for cores in (2, 1):
        env = quirky("Lottery", pause=0.001, log=str(log := tmp_path / f"{cores}.log")) | {"num_envs": 1}
        run = lab.run(raw_spec("Random", env, META | {"cores": cores}), data_dir=tmp_path)
        rows.append(run.train.drop(columns="wall_t"))
        # The inspection, the worker and its helper, which also plays both evaluations.
        assert len(set(log.read_text("utf-8").split())) == 1 + cores
    assert rows[0].equals(rows[1])
    assert run.summary.score_low[0] < run.summary.score_high[0]


@pytest.mark.parametrize(
    ("mask", "box", "problem"),
    [
        ([0, 2], False, "has 2 value"),
        ([0, 1, 2], False, "lists the actions by number"),
        ([0, -1e9, 0], False, "values below 0"),
        ([1, 1, 0], True, "the action mask cannot apply to continuous actions"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused_unless_it_is_turned_off(mask, box, problem):
    env = quirky("OddMask", mask=mask, box=box) | {"max_frame": 2000}
    with pytest.raises(lab.SpecError, match=f"env.action_mask: .* cannot be obeyed, since .*{problem}"):
        check(resolve(raw_spec("PPO", env)))
    assert check(resolve(raw_spec("PPO", env | {"action_mask": False})))[0].observations.mask_size == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_huge_bound_stands_for_none(dtype):
    most = (np.finfo if "float" in dtype.__name__ else np.iinfo)(dtype).max
    env = sampler(actions=Box(-most, most, (2,), dtype))
    assert 0 < np.abs(gym_envs(advance(start("PPO", env), 30))[0].received).max() < 9
    with pytest.raises(lab.SpecError, match="squashes actions between their bounds"):
        start("SAC", env)


@pytest.mark.linux
def test_pictures_in_floats_are_seen_and_filmed(command, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    env = quirky("Painter") | {"from_pixels": True, "image_downsize": [4, 4]}
    assert start("Random", env, 1).envs.obs[0, 0].tolist() == (51 * np.eye(4)).ravel().tolist()
    assert os.environ["SDL_VIDEODRIVER"] == "offscreen"
    run = command(quirky("Painter"), "train")[1]
    with Image.open(command(run, "enjoy")[1]) as video:
        assert (np.asarray(video.convert("L")) == 51 * np.eye(4)).all() and video.info["duration"] == 100
    assert "drew only blank frames" in command(run, "enjoy", "-s", "env.kwargs.blank=true")[2]
    assert "env.from_pixels: quirky_envs:Painter gave only blank" in command(env | {"kwargs": {"blank": 1}}, "check")[2]


@pytest.mark.parametrize(
    ("env", "wrapper", "kwargs", "shape"),
    [
        ("lab.env.catch:Catch", "ResizeObservation", {"shape": [8, 6]}, (8, 6, 3)),
        ("CartPole-v1", "ReshapeObservation", {"shape": [2, 2]}, (2, 2)),
        ("Pendulum-v1", "RescaleObservation", {"min_obs": [0, 0, 0], "max_obs": [1, 2, 3]}, (3,)),
        ("Pendulum-v1", "DiscretizeObservation", {"bins": [2, 3, 4], "multidiscrete": True}, (3,)),
    ],
)
def test_gymnasiums_wrappers_take_lists(env, wrapper, kwargs, shape):
    options = EnvOptions(name=env, wrappers=[{"name": wrapper, "kwargs": kwargs}])
    assert inspect_env(options, steps=2).spaces.observations.leaves[0].env_shape == shape


def test_tuples_and_arrays_can_be_written_in_any_kwargs():
    def weighed(**kwargs):
        wrappers = [{"name": "quirky_envs:Weighed", "kwargs": kwargs}]
        return quirky("Returning", result="vector reward") | {"wrappers": wrappers, "frame_skip": 2}

    weight = {"$array": [1, 10], "dtype": "float32"}
    assert returns(weighed(weight=weight, pair={"$tuple": [1, 2]}))[0][0] == 5 * 21
    with pytest.raises(lab.SpecError, match=r'could not wrap .* write \{"\$tuple"'):
        returns(weighed(weight=weight, pair=[1, 2]))
    with pytest.raises(lab.SpecError, match=r"env\.wrappers\[0\]\.kwargs\.weight: is not an array"):
        returns(weighed(weight={"$array": [[1], [1, 2]]}, pair=1))


def test_the_envs_own_return_is_logged_beside_a_wrappers():
    env = quirky("Plain") | {"wrappers": [{"name": "ClipReward", "kwargs": {"min_reward": 6}}], "max_t": 4}
    events = finish(start("Random", env, meta=META))
    for kind in ("train", "eval"):
        assert {(row.values["return"], row.values["env_return"]) for row in reports(events, kind)} == {(24, 4)}
    assert "env_return" not in reports(finish(start("Random", quirky("Plain"), meta=META)), "eval")[0].values


@pytest.mark.parametrize(
    ("space", "env", "parts"),
    [
        (Box(0, 1, (10, 10, 4), bool), {}, ((4, 10, 10),)),
        (Box(0, 1, (7, 7, 20), bool), {}, ((20, 7, 7),)),
        (Box(0, 1, (10, 10), bool), {}, ((10, 10),)),
        (Dict(board=Box(0, 1, (6, 7)), turn=Box(0, 1, (1,))), {}, ((1, 6, 7), (1,))),
        (MultiDiscrete(np.full((3, 4), 5)), {}, ((5, 3, 4),)),
        (Box(0, 255, (2, 9, 8, 3), np.uint8), {}, ((6, 9, 8),)),
        (Box(0, 255, (2, 3, 9, 8), np.uint8), {"image_downsize": [4, 3]}, ((2, 3, 4),)),
        (Box(0, 1, (2, 9, 8, 3)), {}, ((6, 9, 8),)),
    ],
    ids=str,
)
def test_any_grid_or_stack_of_frames_goes_to_a_convnet(space, env, parts):
    group = advance(start(hasty("PPO"), sampler(space, **env), net={"type": "ConvNet", "fc_hid_layers": [4]}), 8)
    layout, observation = group.spaces.observations, space.sample()
    assert layout.parts == parts and group.agent.algorithm.opt_steps.all()
    layout.write(observation, frame := np.zeros(layout.frame_size, layout.dtype))
    exported = torch.cat([leaf.encode(torch.tensor(leaf.pick(observation))[None]) for leaf in layout.leaves], 1)
    assert exported[0].tolist() == frame.tolist()
    if space.shape == (2, 9, 8, 3):
        assert (frame.reshape(6, 9, 8)[4] == observation[1, ..., 1]).all()


def test_an_image_with_no_net_named_draws_a_hint():
    with pytest.warns(lab.SpecWarning, match=r'agent\.net\.type: .*\(20, 20, 3\).*"ConvNet"'):
        check(resolve(raw_spec("PPO", "lab.env.catch:Catch")))
    with warnings.catch_warnings(action="error"):
        check(resolve(raw_spec("PPO", "lab.env.catch:Catch", net="MLPNet")))


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "baseline", "steps"), [(16, True, 17), (400, True, 440), (400, False, 408)])
def test_steps_beyond_the_budget_are_at_most_a_tenth_of_it(frames, baseline, steps, command, tmp_path):
    env = quirky("Plain", log=str(log := tmp_path / "steps")) | {"max_frame": frames}
    _, run, said = command(env, "train", meta={"max_session": 1, "eval": {"episodes": 0}, "random_baseline": baseline})
    assert len(log.read_text("utf-8").split()) == steps
    scored = json.loads(Path(run, "t0/trial.json").read_text("utf-8"))["random_return"]
    assert (scored, "random policy, in at most 32 steps" in said) == ((5, True) if steps == 440 else (None, False))


@pytest.mark.parametrize(
    ("meta", "env", "message"),
    [
        ({"eval": {"episodes": 1e12}}, {}, "meta.eval.episodes: should be at most 1000000"),
        ({"eval": {"final_episodes": 1e12}}, {}, "meta.eval.final_episodes: should be at most 1000000"),
        ({"distributed": "shared", "max_session": 1024}, {}, "each session is a process, and the limit here is"),
        ({"max_session": 1024}, {"num_envs": 65_536}, "67,108,864 envs, and the limit is 1,048,576"),
    ],
)
def test_sizes_past_a_limit_are_refused_with_it(meta, env, message, command):
    status, _, said = command(quirky("Plain") | env, "check", meta=meta)
    assert status == 2 and message in said


def test_an_unknown_id_suggests_imports_and_a_function_there_is_called(command, tmp_path, monkeypatch):
    (tmp_path / "late_ids.py").write_text(
        "import gymnasium\ndef register():\n    gymnasium.register('Late-v0', 'quirky_envs:Plain')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "add that to meta.imports" in command({"name": "Late-v0"}, "check")[2]
    assert command({"name": "Late-v0"}, "check", meta={"imports": ["late_ids:register"]})[0] == 0
