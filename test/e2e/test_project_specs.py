import json
from pathlib import Path

import pytest
from group_kit import shown

import lab
from lab.core import registry

ROOT = Path(__file__).parents[2]
SHIPPED = sorted(path.stem for path in (ROOT / "specs").glob("*.json"))
WORKLOADS = ROOT / "benchmarks" / "workloads.json"


def load_unless_an_extra_is_missing(*arguments):
    try:
        return lab.load_spec(*arguments)
    except lab.SpecError as error:
        if "pip install" in str(error) or "minatar" in str(error) or "highway" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.slow
@pytest.mark.filterwarnings("error::lab.core.errors.SpecWarning")
@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_spec_builds_without_a_warning(name):
    written = json.loads((ROOT / "specs" / f"{name}.json").read_text("utf-8"))[name]
    if "bc" in name:
        load_unless_an_extra_is_missing(name.replace("td3bc", "td3").replace("bc", "ppo"))
    assert (
        load_unless_an_extra_is_missing(name, None, {"agent.demos": shown(written)["agent"].get("demos")})["name"]
        == name
    )


@pytest.mark.parametrize("name", json.loads(WORKLOADS.read_text("utf-8")))
def test_every_speed_workload_builds(name):
    assert load_unless_an_extra_is_missing(WORKLOADS, name)["meta"]["eval"]["episodes"] == 0


def test_every_algorithm_has_a_shipped_spec():
    written = [json.loads((ROOT / "specs" / f"{name}.json").read_text("utf-8"))[name] for name in SHIPPED]
    names = {spec["agent"]["algorithm"]["name"].replace("Auto", "Stride") for spec in written}  # what it chooses there
    covered = {registry.find("algorithm", name)[1] for name in names}
    assert covered == set(registry.shipped("algorithm").values())
