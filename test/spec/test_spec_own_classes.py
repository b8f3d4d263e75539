"""A user's classes take the same way through a spec as the lab's."""

import json

import pytest
from spec_samples import ours, saved, upgraded, v5

import lab
from lab.spec.load import load_spec

pytestmark = pytest.mark.filterwarnings("ignore::lab.core.errors.SpecWarning")
HEIRS = """
import lab
from lab.net.conv import ConvNet

@lab.register
class SlmHeir(lab.ActorCritic): ...

@lab.register
class SlmConvHeir(ConvNet): ...
"""


def test_an_slm_spec_means_the_same_for_imported_subclasses(tmp_path):
    (tmp_path / "slm_heirs.py").write_text(HEIRS)
    net = {"type": "ConvNet", "use_same_optim": False, "critic_fc_hid_layers": [3], "layer_norm": True}
    shipped, _ = upgraded(v5({"agent.net": dict(net)}))
    names = {"agent.algorithm.name": "SlmHeir", "agent.net": net | {"type": "SlmConvHeir"}}
    own = load_spec(saved(tmp_path, v5(names | {"meta.imports": ["slm_heirs.py"]}))).to_dict()["agent"]
    assert (own["net"]["batch_norm"], own["net"]["layer_norm"], own["critic_net"]["fc_hid_layers"]) == (
        True,
        False,
        [3],
    )
    assert json.dumps(own).replace("SlmHeir", "ActorCritic").replace("SlmConvHeir", "ConvNet") == json.dumps(
        shipped["agent"]
    )


class OwnKeys(lab.PPO):
    class Options(lab.PPO.Options):
        action_policy: str = "mine"
        normalize_state: bool = False
        entropy_coef_spec: lab.Schedule | None = None


class OwnKeysNet(lab.Net):
    class Options(lab.Options):
        actor_hid_layers: int = 1
        batch_norm: bool = False


@pytest.mark.parametrize("dialect", [ours, v5])
def test_a_key_that_a_class_declares_is_not_taken_for_slm_labs(dialect):
    algorithm = {"name": lab.register(OwnKeys).__name__, "action_policy": "random", "normalize_state": True}
    algorithm["entropy_coef_spec"] = None
    net = {"type": lab.register(OwnKeysNet).__name__, "actor_hid_layers": 2, "batch_norm": True}
    agent = upgraded(dialect({"agent.algorithm": dict(algorithm), "agent.net": dict(net)}))[0]["agent"]
    assert agent["algorithm"].items() >= algorithm.items() and agent["net"].items() >= net.items()
    assert "critic_net" not in agent
