"""Classes from a notebook are stored with their run, with all that they read."""

import ast
import linecache
import multiprocessing
import shutil
import sys
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from resume_kit import no_report  # noqa: F401
from snapshot_kit import (
    ENV,
    LONGER,
    SEEN,
    elsewhere,  # noqa: F401
    paid,
    project,
    record,
    spec_of,
)

import lab
from lab.cli import main
from lab.core import registry


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr("lab.core.processes.process_context", lambda: multiprocessing.get_context("spawn"))


@pytest.fixture
def cell(monkeypatch):
    """Runs a cell as IPython does: statement by statement, in a `__main__` that has no file."""
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    monkeypatch.setattr(linecache, "cache", {})

    def run(text):
        name = f"<ipython-input-{len(linecache.cache)}>"
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        for statement in ast.parse(text).body:
            exec(compile(ast.Module([statement], []), name, "exec"), vars(sys.modules["__main__"]))

    run("import lab\n" + ENV.replace("PAY", "return SCALE") + "lab.register(Shop)\nSCALE = 1")
    return run


def forget_the_notebook():
    registry.callers.clear()
    gym.registry.pop("SnapInner-v0", None)
    linecache.cache.clear()
    sys.modules["__main__"] = ModuleType("__main__")


CELLS = {
    "global": ["SCALE = 7"],
    "derived from itself": [
        "@lab.register\nclass Shop(Shop):\n    def pay(self):\n        return super().pay() + 2",
        "@lab.register\nclass Shop(Shop):\n    def pay(self):\n        return super().pay() + 4",
    ],
    "helpers": [
        "import functools, math as m\n@functools.cache\n"
        "def whole(x):\n    return m.floor(x) if x < 9 else whole(x - 9)",
        "twice, half = lambda x: 2 * x, lambda x: x / 2\nShop.pay = lambda self: whole(half(twice(16.5)))",
    ],
    "earlier values": [
        "SCALE = 3\n@lab.register\nclass Shop(Shop):\n    own = SCALE\n"
        "    def pay(self, more=SCALE):\n        return self.own + more + SCALE",
        "SCALE = 1",
    ],
    "closure": [
        "def make(n):\n    class Paying(Shop):\n        def pay(self):\n            return n\n    return Paying",
        "lab.register(make(7), 'Shop')",
    ],
    "objects": [
        "import dataclasses, enum, collections, torch, pandas as pd, typing\n"
        "@dataclasses.dataclass\nclass Config:\n    a: float = 0\n"
        "    b: list = dataclasses.field(default_factory=list)\n"
        "class Kind(enum.Enum):\n    ONE = 1\nclass Pair(typing.NamedTuple):\n    x: int\n"
        "Old = collections.namedtuple('Old', 'x')\nrng = np.random.default_rng()\n"
        "ALL = {'c': Config(1), 'k': Kind.ONE, 'p': [Pair(1), Old(1)], 't': torch.eye(2), 'n': np.eye(30)}\n"
        "table = pd.DataFrame({'a': [1.0, float('nan')]})",
        "def pay(self):\n    first = ALL['c'].a + ALL['k'].value + sum(p.x for p in ALL['p']) + 0 * rng.random()\n"
        "    return first + ALL['t'][0, 0] + ALL['n'][3, 3] + table.a.sum()\nShop.pay = pay",
    ],
    "annotations": [
        "import dataclasses, typing\n@dataclasses.dataclass\nclass Config:\n"
        "    shared: typing.ClassVar[float] = 3\n    own: float = 0\n"
        "class Plain:\n    size: int = 1\n    def more(self, by: int) -> int:\n        return self.size + by",
        "def pay(self):\n    return Config(2).own + Config.shared + Plain().more(1)\nShop.pay = pay",
    ],
    "another env": [
        "class Inner(Shop):\n    price = np.full(999, 7.0)\ngym.register('SnapInner-v0', Inner)",
        "def pay(self):\n    return gym.make('SnapInner-v0').unwrapped.price[0]\nShop.pay = pay",
    ],
    "each other": [
        "@lab.register\nclass Shop(Shop):\n    @property\n    def other(self):\n        return Child.price\n"
        "    def pay(self):\n        return self.other\nclass Child(Shop):\n    price = 7"
    ],
}


@pytest.mark.parametrize("kind", CELLS)
def test_a_notebooks_env_is_rebuilt_from_the_run(cell, kind, capsys):
    plain = lab.run(spec_of("Shop"))
    for text in CELLS[kind]:
        cell(text)
    run = lab.run(spec_of("Shop"))
    assert "warning" not in capsys.readouterr().err and record(run)["code"]["env"] != record(plain)["code"]["env"]
    forget_the_notebook()
    assert run.summary.score[0] == paid(lab.load_policy(run.path)) == 7 and paid(lab.load_policy(plain.path)) == 1


NOTEBOOK_NET = """
import torch, torch.nn.functional as F
from torch import nn
class Block(nn.Module):
    def forward(self, x):
        return ACTIVATION(x) + F.relu(x)
@lab.register
class MyNet(lab.Net):
    class Options(lab.Options):
        width: lab.PositiveCount = WIDTH
        "Of its layer."
    def __init__(self, options, inputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs.size, options.width), Block())
    def forward(self, x):
        return self.layers(x)
"""


def test_a_notebooks_policy_keeps_its_net_when_the_cell_changes(cell, tmp_path, capsys):
    cell(f"import torch\nWIDTH, ACTIVATION = 3, torch.tanh\n{NOTEBOOK_NET}")
    first = lab.run(spec_of("Shop", "MyNet"))
    before = lab.load_policy(first.path).act(SEEN)
    cell("ACTIVATION = torch.sigmoid")
    second = lab.run(spec_of("Shop", "MyNet"))
    codes = [record(run)["code"] for run in (first, second)]
    assert codes[0]["env"] == codes[1]["env"] and codes[0]["agent"] != codes[1]["agent"]
    assert np.array_equal(lab.load_policy(first.path).act(SEEN), before) and "warning" not in capsys.readouterr().err
    cell("SCALE = 2")
    assert list(lab.resume(first.path, LONGER).eval["return"]) == [1, 1] and record(first)["code"] == codes[0]
    assert list(lab.resume(first.path, {"env.max_frame": 48}, edited_code=True).eval["return"]) == [1, 2, 2]
    forget_the_notebook()
    assert main([str(shutil.copy(second.path / "t0/s0/best.pt", tmp_path)), "export"]) == 0
    assert lab.run(lab.load_spec(second.path / "spec.json")).summary.score[0] == 1


def test_a_generators_state_does_not_make_another_task(cell):
    cell("rng = np.random.default_rng()\nShop.pay = lambda self: rng.random()")
    first = lab.run(spec_of("Shop"), "dev")
    assert record(lab.run(spec_of("Shop")))["code"] == record(first)["code"]


@pytest.mark.parametrize(
    ("held", "why"),
    [
        pytest.param("import threading\nheld = threading.Lock()", "holds a lock", marks=pytest.mark.linux),
        ("held = {'api_key': 'k3y'}", "secret"),
    ],
)
def test_what_cannot_be_stored_is_said_and_still_trains(cell, capsys, held, why):
    cell(f"{held}\nShop.pay = lambda self: 2 * bool(held)")
    run = lab.run(spec_of("Shop"))
    said = capsys.readouterr().err
    assert "Shop cannot be stored with the run" in said and why in said
    assert run.summary.score[0] == paid(lab.load_policy(run.path)) == 2
    assert b"k3y" not in (run.path / "t0/s0/best.pt").read_bytes()
    cell("Shop.pay = lambda self: 3 * bool(held)")
    with pytest.raises(lab.SpecError, match="is not defined as it was then"):
        lab.resume(run.path, LONGER)


@pytest.mark.linux
@pytest.mark.parametrize("edit", ["def helper(): return 3", "TABLE = [3]", "Shop.bonus = 3", "MODE = 'dear'"])
def test_an_edit_to_anything_that_an_unstored_class_reads_is_noticed(cell, edit):
    cell("import threading\nheld, TABLE, MODE, Shop.bonus = threading.Lock(), [2], 'cheap', 2\ndef helper(): return 2")
    cell("Shop.pay = lambda self: bool(held) * helper() * TABLE[0] * self.bonus * len(MODE)")
    run = lab.run(spec_of("Shop"))
    cell("held = threading.Lock()")
    assert lab.resume(run.path, LONGER).summary.score[0] == 40
    cell(edit)
    with pytest.raises(lab.SpecError, match="is not defined as it was then"):
        lab.resume(run.path, {"env.max_frame": 48})
    assert record(lab.run(spec_of("Shop")))["code"] != record(run)["code"]


SHARING = """
API_KEY, LEVEL = "k3y", [1]
Shop.pay = lambda self: LEVEL[0] * bool(API_KEY)

@lab.register
class Raising(lab.SAC):
    def observe(self, transition):
        LEVEL[0] = 1 + self.frame // 16
        return super().observe(transition)
"""


@pytest.mark.parametrize("spawned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_class_that_cannot_be_stored_shares_its_variables_with_those_that_can(cell, request, spawned):
    cell(SHARING)
    if spawned:
        request.getfixturevalue("spawning")
    spec = spec_of("Shop")
    spec["agent"] = {"algorithm": {"name": "Raising", "training_start_step": 8}}
    run = lab.run(spec)
    assert list(lab.resume(run.path, LONGER).eval["return"]) == [2, 3]
    cell("Raising.observe = lab.SAC.observe")
    with pytest.raises(lab.SpecError, match=r"Shop could not be stored.*Raising is not defined as it was"):
        lab.resume(run.path, {"env.max_frame": 48})


@pytest.mark.slow
def test_a_class_that_can_be_neither_stored_nor_sent_is_named(cell, spawning):
    cell("import threading\nheld = threading.Lock()\nShop.pay = lambda self: 2 * bool(held)")
    with pytest.raises(lab.RunError, match=r"Shop cannot be sent to another process .*lock.*meta\.imports"):
        lab.run(spec_of("Shop"))


@pytest.mark.slow
def test_a_spawned_worker_runs_the_snapshot(cell, spawning, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(project(tmp_path / "mine", **{"config.py": "PAY = 3\n"}))
    cell("SCALE = 2\ndef pay(self):\n    import config\n    return SCALE * config.PAY\nShop.pay = pay")
    start = multiprocessing.context.SpawnProcess.start

    def after_an_edit(*arguments):
        (tmp_path / "mine/config.py").write_text("PAY = 100\n")
        return start(*arguments)

    monkeypatch.setattr(multiprocessing.context.SpawnProcess, "start", after_an_edit)
    assert lab.run(spec_of("Shop")).summary.score[0] == 6
    sys.modules.pop("config", None)
