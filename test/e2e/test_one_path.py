"""The shipped parts are a user's like any other: copied under other names, they train to the same bits and programs."""

import ast
import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
from group_kit import advance, hasty, raw_spec, start, weights

import lab

LAB = Path(lab.__file__).parent
SHIPPED = {"sac": "SoftActorCritic", "ppo": "PPO", "dqn": "DQN", "rainbow": "Rainbow", "reinforce": "Reinforce"}


def copied(source, folder):
    """The file as a user's module, whose classes are registered as My..."""
    text = re.sub(r"^@register.*\nclass (\w+)", r'@register("My\1")\nclass \1', source.read_text("utf-8"), flags=re.M)
    (folder / f"my_{source.name}").write_text(text)
    importlib.invalidate_caches()
    importlib.import_module(f"my_{source.stem}")


def trained(algorithm, net, memory):
    env = "Pendulum-v1" if "Soft" in algorithm else "CartPole-v1"
    first, second = (start(hasty(algorithm), env, 3, net={"type": net}, **memory) for _ in range(2))
    first.agent.compile(), second.agent.compile()
    second.start(copy.deepcopy(advance(first, 21).state_dict()))
    return advance(second, 160 if "Reinforce" in algorithm else 20)


def work(group):
    """What each compiled call does, and how much is checked before it. That is all that its time depends on."""
    programs = group.agent.updater.compiler.programs.values()
    return [(found.outline.calls, len(found.program.parts), len(found.guards.keys)) for found in programs]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize(("file", "name"), SHIPPED.items())
def test_a_copy_of_a_shipped_algorithm_net_and_memory_trains_alike(file, name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for source in (f"algorithm/{file}.py", "net/mlp.py", "memory/prioritized.py"):
        copied(LAB / source, tmp_path)
    theirs, ours = (
        trained(f"{prefix}{name}", f"{prefix}MLPNet", {"memory": f"{prefix}PrioritizedReplay"} if file == "dqn" else {})
        for prefix in ("My", "")
    )
    assert type(theirs.agent.algorithm).__module__ == f"my_{file}" and theirs.agent.algorithm.opt_steps.all()
    assert torch.equal(weights(theirs), weights(ours))
    assert work(theirs) == work(ours) != []


@pytest.mark.slow
@pytest.mark.filterwarnings("error:meta.compile")
def test_copies_of_the_recurrent_net_and_the_replay_train_alike_with_demonstrations(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for source in ("net/recurrent.py", "memory/replay.py"):
        copied(LAB / source, tmp_path)
    demos = raw_spec("BC")["agent"]["demos"]
    theirs, ours = (
        trained(
            "DQN", f"{prefix}RecurrentNet", {"memory": {"name": f"{prefix}Replay", "batch_size": 8}, "demos": demos}
        )
        for prefix in ("My", "")
    )
    assert theirs.agent.observer.replayed_steps == (8, 8) and theirs.agent.algorithm.opt_steps.all()
    assert torch.equal(weights(theirs), weights(ours)) and work(theirs) == work(ours)


def test_no_code_asks_whether_a_class_is_the_labs():
    def asks(node):
        texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and type(part.value) is str]
        return any(re.fullmatch(r"lab(\.[\w.]*)?", text) for text in texts) and "getLogger" not in ast.unparse(node)

    tests = [
        node
        for path in LAB.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and "startswith" in ast.unparse(node.func))
    ]
    assert len(tests) > 100 and [ast.unparse(node) for node in tests if asks(node)] == []
