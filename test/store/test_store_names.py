import json
import re
from pathlib import Path

from group_kit import LEARNERS, RAW, advance, hasty, sampler, start, usual_actions
from gymnasium.spaces import Discrete

PINNED = Path(__file__).with_name("stored_names.json")
UNUSUAL = [
    ("SAC", sampler(None, Discrete(3)), {}),
    ("DQN", {"name": "CartPole-v1", "normalize_obs": True, "normalize_reward": True}, {"memory": "PrioritizedReplay"}),
    ("DQN", {"name": "CartPole-v1"} | RAW, {}),
    ("DQN", "goal_envs:Line", {"memory": "HindsightReplay"}),
    ("PPO", "CartPole-v1", {"meta": {"overlap": True}}),
]


def paths(saved, at=""):
    """Of its keys, without those that count something or name a metric."""
    if isinstance(saved, dict) and not at.endswith(
        ("links", "metrics.sessions", "generators", "unlogged", "copies", "collector")
    ):
        return {path for key, item in saved.items() for path in paths(item, at + "." + re.sub(r"^\d+_\w+", "*", key))}
    return {path for item in saved for path in paths(item, at)} if isinstance(saved, list) and saved else {at[1:]}


def stored_names():
    cases = [(name, sampler(None, usual_actions(name)), {}) for name in LEARNERS] + UNUSUAL
    states = (advance(start(hasty(name), env, **agent), 12).state_dict() for name, env, agent in cases)
    return sorted({path.removesuffix(".__array__") for state in states for path in paths(state)})


def test_the_stored_names_are_those_of_the_current_format():
    """A name that goes, or that a resume comes to need, takes a new format version and a migration."""
    assert stored_names() == json.loads(PINNED.read_text("utf-8"))
