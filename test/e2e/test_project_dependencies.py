"""The declared versions of other packages."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lab.core.errors import SpecError
from lab.core.extras import OLDEST, require_extra

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def test_each_dependency_has_a_tested_version_within_its_range():
    tested = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text("utf-8").lower().splitlines()[1:])
    needs = map(Requirement, PROJECT["dependencies"])
    assert [need.name for need in needs if tested[need.name.lower()] not in need.specifier] == []


@pytest.mark.parametrize(("extra", "module", "old"), [("onnx", "onnxscript", "0.5.7"), ("wandb", "wandb", "0.9.0")])
def test_an_extra_that_is_too_old_is_named_as_the_cause(tmp_path, monkeypatch, extra, module, old):
    assert f"{module}>={OLDEST[module]}" in PROJECT["optional-dependencies"][extra]
    (tmp_path / f"{module}.py").touch()
    (record := tmp_path / f"{module}-0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    (record / "METADATA").write_text(f"Name: {module}\nVersion: {OLDEST[module]}.0\n")
    require_extra(extra, module, needed_by="this")
    (record / "METADATA").write_text(f"Name: {module}\nVersion: {old}\n")
    with pytest.raises(
        SpecError, match=rf"needs {module} {OLDEST[module]} or newer, and this is {old}\. .*pip install"
    ):
        require_extra(extra, module, needed_by="this")
