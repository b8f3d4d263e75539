import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from spec_samples import ours

from lab.core import registry
from lab.spec.load import shipped_specs, spec_from_dict
from lab.spec.read import read_file

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def validator():
    schema = json.loads((DOCS / "spec.schema.json").read_text(encoding="utf-8"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_generated_files_are_current(tmp_path):
    # In a process of its own, where no other test has registered a class.
    subprocess.run([sys.executable, "-m", "lab.spec.publish", tmp_path], cwd=DOCS.parent, check=True)
    names = ("reference.md", "spec.schema.json")
    stale = [name for name in names if (DOCS / name).read_bytes() != (tmp_path / name).read_bytes()]
    assert not stale, "Run: python -m lab.spec.publish docs"


def test_shipped_specs_fit_the_schema(validator):
    assert "demo" in shipped_specs()
    for name, path in shipped_specs().items():
        validator.validate(read_file(path, name))


def test_saved_specs_fit_the_schema(validator):
    for name, cls in registry.components("algorithm").items():
        if cls in registry.shipped("algorithm").values():
            validator.validate(spec_from_dict(ours({"agent.algorithm.name": name})).to_dict())


@pytest.mark.parametrize(
    "changes",
    [
        {"agent.algorithm": "DQN", "agent.net": "DuelingMLPNet", "env.wrappers": ["ClipAction"]},
        {"agent.algorithm.clip_eps_spec": 0.1, "agent.algorithm.entropy_coef_spec": {"end_val": 0.1}},
        {"agent.net": {"optim_spec": {"lr": 0.1}, "loss_spec": "HuberLoss", "hid_layers": [4]}},
        {"agent.net": {"type": "TorchArcNet", "arc": ["ReLU", {"Flatten": None}]}},
    ],
    ids=range(4),
)
def test_short_forms_fit_both_the_schema_and_the_lab(validator, changes):
    file = {"$schema": "spec.schema.json", "mine": ours(changes)}
    validator.validate(file)
    assert spec_from_dict(file).name == "mine"


@pytest.mark.parametrize(
    "changes",
    [
        {"agent.algorithm.name": "PP0"},
        {"agent.algorithm.gama": 1},
        {"agent.algorithm.gamma": 2},
        {"agent.algorithm.training_iter": 2},
        {"agent.net.fc_hid_layers": [4]},
        {"agent.net.hid_layers_activation": "rleu"},
        {"agent.net.optim_spec": {"name": "Adam", "betas": [0.9, 1]}},
        {"env.num_envs": 0},
    ],
    ids=str,
)
def test_the_schema_catches_mistakes(validator, changes):
    assert not validator.is_valid({"mine": ours(changes)})


def test_the_schema_allows_imported_components(validator):
    assert validator.is_valid(ours({"agent.algorithm": {"name": "Mine", "x": 1}, "meta.imports": ["mine.py"]}))
