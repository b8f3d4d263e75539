import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from policy_kit import CASES, batched, command, save_policy, scrambled_agent, spec_for, training_trace

import lab
from lab.cli import main

pytestmark = pytest.mark.slow

PT2_CASES = ("dueling_masked", "conv", "carried_stack", "noisy_atoms", "held_noise")
ONNX_CASES = ("mixed", "carried")
OUTSIDER = """
import sys
sys.modules["lab"] = sys.modules["gymnasium"] = None
import json, pathlib, numpy as np, torch

torch.set_num_threads(1)
for file in map(pathlib.Path, sys.argv[1:]):
    inputs = json.loads(file.with_suffix(".json").read_text("utf-8"))["inputs"]
    if file.suffix == ".onnx":
        import onnxruntime
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(file)
        call = lambda feed: session.run(None, feed)
    else:
        module = torch.export.load(file).module()
        def call(feed):
            result = module(*map(torch.from_numpy, feed.values()))
            return [values.numpy() for values in (result if isinstance(result, tuple) else [result])]
    given, actions = np.load(file.parent.parent / "trace.npz"), {}
    for width in (1, 7):
        size = inputs[-1]["shape"][-1] if inputs[-1]["name"] == "state" else 0
        state, steps = np.zeros((width, size), "float32"), []
        for step, first in enumerate(given["first"][:, :width]):
            state[first] = 0
            feed = {
                name: state if name == "state" else given[name][step, :width].astype(dtype)
                for name, dtype in ((entry["name"], entry["dtype"]) for entry in inputs)
            }
            action, *rest = call(feed)
            state = rest[0] if rest else state
            steps.append(action)
        actions[str(width)] = steps
    np.savez(f"{file}.npz", **actions)
"""


def by_name(value, name="observation"):
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: array for key, part in parts for path, array in by_name(part, f"{name}.{key}").items()}


def export_and_run_outside(root, cases, form):
    """For each case, the actions that training took and those of the exported file."""
    expected, files = {}, {}
    for case in cases:
        agent = scrambled_agent(CASES[case])
        observations, masks, first, expected[case] = zip(*training_trace(agent), strict=True)
        assert main([str(save_policy(agent, root / case / "policy.pt")), "export", "--format", form]) == 0
        given, masks = by_name(batched(list(map(batched, observations)))), batched(list(map(batched, masks)))
        if masks is not None:
            given["action_mask"] = np.concatenate(masks, -1) if isinstance(masks, tuple) else masks
        np.savez(root / case / "trace.npz", first=first, **given)
        files[case] = root / case / "export" / f"policy.{form}"
    subprocess.run([sys.executable, "-c", OUTSIDER, *files.values()], cwd=root, check=True)
    return {case: (np.array(expected[case]), np.load(f"{files[case]}.npz")) for case in cases}


@pytest.fixture(scope="module")
def pt2(tmp_path_factory):
    return export_and_run_outside(tmp_path_factory.mktemp("pt2"), PT2_CASES, "pt2")


@pytest.fixture(scope="module")
def onnx(tmp_path_factory):
    pytest.importorskip("onnxscript")
    return export_and_run_outside(tmp_path_factory.mktemp("onnx"), ONNX_CASES, "onnx")


@pytest.mark.parametrize(("form", "case"), [*(("pt2", c) for c in PT2_CASES), *(("onnx", c) for c in ONNX_CASES)])
def test_an_export_acts_as_training_does_without_the_lab(request, form, case):
    expected, actions = request.getfixturevalue(form)[case]
    for width in (1, 7):
        assert actions[str(width)].dtype == expected.dtype
        np.testing.assert_allclose(actions[str(width)], expected[:, :width], atol=1e-4)


def linear_policy(path, algorithm, weight, normalizer=None, **env):
    """A policy whose outputs are `weight` times what the net sees."""
    agent = scrambled_agent(spec_for(algorithm, {"hid_layers": []}, **env))
    weights = agent.weights(0)
    weights["nets"][0][0] |= {"output.weight": torch.tensor(weight), "output.bias": torch.zeros(len(weight))}
    weights["normalizer"] |= {key: torch.tensor([value]) for key, value in (normalizer or {}).items()}
    agent.load_weights(0, weights)
    return save_policy(agent, path)


def both_ways(capsys, file, observations):
    status, out, _ = command(capsys, file, "export")
    assert status == 0
    exported = torch.export.load(out[-1]).module()(torch.from_numpy(observations)).numpy()
    np.testing.assert_array_equal(lab.load_policy(file).act(observations), exported)
    return exported


def test_each_policy_normalises_with_its_own_statistics(tmp_path, capsys):
    for which, mean, seen in (("best", 10.0, 2), ("last", 20.0, -3)):
        env = {"normalize_obs": True, "kwargs": {"observation": "scalar", "action": "grid"}}
        file = linear_policy(tmp_path / f"{which}.pt", "PPO", [[0.125]] * 4, {"mean": mean, "std": 2.0}, **env)
        assert both_ways(capsys, file, np.float32([[14]])).tolist() == [[[seen / 4] * 2] * 2]


def test_offset_spaces_keep_their_offsets(tmp_path, capsys):
    kwargs = {"observation": "offset", "action": "offset"}
    file = linear_policy(tmp_path / "policy.pt", "DQN", [[0.0, 1.0], [0.0, 0.0], [1.0, 0.0]], kwargs=kwargs)
    assert both_ways(capsys, file, np.array([10, 11])).tolist() == [1, -1]
    assert command(capsys, file, "enjoy", "--episodes", 3)[0] == 0  # the env refuses any action outside its space


def test_squashed_actions_are_scaled_to_the_bounds(tmp_path, capsys):
    file = linear_policy(
        tmp_path / "policy.pt", "DDPG", np.eye(2, 4).tolist(), kwargs={"action": "box"}, normalize_obs=False
    )
    half = np.arctanh(0.5)
    actions = both_ways(capsys, file, np.float32([[-50, -50, 0, 0], [0, 0, 0, 0], [half, -half, 0, 0]]))
    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, [[0, -2], [0.5, 2], [0.75, 0]], atol=1e-6)


def test_the_description_names_the_inputs_in_order(tmp_path, capsys):
    file = save_policy(scrambled_agent(CASES["dueling_masked"]), tmp_path / "policy.pt", frame=12)
    program = Path(command(capsys, file, "export")[1][-1])
    description = json.loads(program.with_suffix(".json").read_text("utf-8"))
    assert [(entry["name"], entry["shape"], entry["dtype"]) for entry in description["inputs"]] == [
        ("observation", ["batch", 4], "float32"),
        ("action_mask", ["batch", 5], "bool"),
        ("state", ["batch", 13], "float32"),
    ]
    assert [entry["name"] for entry in description["outputs"]] == ["action", "next_state"]
    assert description["frame"] == 12


def test_random_cannot_be_exported(tmp_path, capsys):
    status, _, err = command(capsys, save_policy(scrambled_agent(spec_for("Random")), tmp_path / "policy.pt"), "export")
    assert status == 2 and "Random has no greedy action" in err
    assert not (tmp_path / "export").exists()
