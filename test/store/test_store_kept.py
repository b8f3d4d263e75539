"""Nothing that a run folder holds is lost, rewritten unread, or mixed with other code unseen."""

import collections
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from resume_kit import ROOT, checkpoints, contents, no_report, results, small_spec, stop_at  # noqa: F401

import lab
from lab.cli import main
from lab.store.log_writer import Table
from lab.store.logs import Report

pytestmark = pytest.mark.slow

QUIRKY = {"meta.imports": [str(ROOT / "test/kits/quirky_envs.py")]}
LONGER = {"env.max_frame": 320}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return lab.run(small_spec("PPO"), data_dir=tmp_path_factory.mktemp("runs")).path


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def edit(run, change, names=("train", "eval")):
    for path in (run / "t0" / f"{name}.csv" for name in names):
        path.write_bytes(change(path.read_bytes()))


def each_line(change):
    return lambda data: b"".join(change(line.split(b",")) + b"\n" for line in data.splitlines())


RESAVED = {
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "no final newline": bytes.rstrip,
    "Windows": lambda data: data.replace(b"\n", b"\r\n"),
    "old Mac": lambda data: data.replace(b"\n", b"\r"),
    "empty rows": lambda data: data.replace(b"\n", b"\n\n", 2) + b",,,\n",
    "quoted": each_line(lambda cells: b",".join(b'"%s"' % cell for cell in cells)),
    "spaced": each_line(b", ".join),
    "columns moved": each_line(lambda cells: b",".join(cells[::-1])),
    "rows sorted": lambda data: b"\n".join([data.splitlines()[0], *data.splitlines()[:0:-1]]),
    "frames as reals": lambda data: data.replace(b",200,", b",2.00E+02,"),
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_log_that_was_saved_again_reads_and_resumes_the_same(form, run, tmp_path):
    clean = shutil.copytree(run, tmp_path / "clean")
    edit(run, RESAVED[form])
    assert lab.load_run(run).summary.equals(lab.load_run(clean).summary)
    ours, theirs = (lab.resume(path, LONGER) for path in (run, clean))
    assert ours.train.drop(columns="wall_t").equals(theirs.train.drop(columns="wall_t"))
    assert ours.eval.equals(theirs.eval)


UNREADABLE = {
    "has no column 'session'": lambda data: data.replace(b",", b";"),
    "is not UTF-8 text": lambda data: data.decode().encode("utf-16"),
    "line 3 does not have": lambda data: data.replace(b"\n0,80,", b"\n# good so far\n0,80,"),
    "other than whole numbers, in line 3": lambda data: data.replace(b"\n0,80,", b"\n,80,"),
    "other than numbers, in line 3": lambda data: data.replace(b"\n0,80,", b"\n0,80,x"),
    "line 13 does not have": lambda data: data[:-60],
    "missing or empty": lambda data: b"",
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_a_log_that_cannot_be_read_is_refused_by_name_and_left_alone(message, run):
    edit(run, UNREADABLE[message], ["train"])
    before = contents(run)
    for use in (lambda: lab.resume(run, LONGER), lambda: lab.load_run(run).summary):
        with pytest.raises(lab.SpecError, match=f"t0/train.csv: .*{message}"):
            use()
    assert contents(run) == before


def test_rows_that_were_deleted_are_missed_aloud(run, capsys):
    edit(run, lambda data: b"".join(data.splitlines(True)[:8]), ["train"])
    lab.resume(run, LONGER)
    assert "train.csv has lost rows of session(s) [1]" in capsys.readouterr().err


def test_rewriting_a_long_log_takes_memory_in_proportion(tmp_path):
    rows = "".join(f"{row % 2},{row // 2 + 1},0.123456789,12.5\n" for row in range(100_000))
    (path := tmp_path / "eval.csv").write_text(f"session,frame,return,length\n{rows}")
    Table(tmp_path, "eval")
    tracemalloc.start()
    table = Table(tmp_path, "eval")
    table.keep_until({1: 10})
    table.add(Report(0, 1, 11, "eval", {"return": 1.0, "length": 2.0, "env_return": 3.0}))
    table.sort()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * len(rows)
    assert path.read_text("utf-8").splitlines()[-2:] == ["1,10,0.123456789,12.5,", "1,11,1,2,3"]


LOSSES = {
    "every checkpoint": lambda run: shutil.rmtree(run / "t0/checkpoint"),
    "the last checkpoint": lambda run: checkpoints(run)[-1].unlink(),
    "their content": lambda run: [path.write_bytes(b"") for path in checkpoints(run)],
    "the record": lambda run: (run / "t0/trial.json").unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_finished_work_is_never_trained_over(loss, run):
    LOSSES[loss](run)
    before = contents(run)
    with pytest.raises(lab.SpecError, match=r"would train again over its results.*meta\.init_from"):
        lab.resume(run, LONGER)
    assert contents(run) == before


def test_stray_files_are_left_alone(run, tmp_path):
    clean = shutil.copytree(run, tmp_path / "clean")
    shutil.copytree(run / "t0", run / "t0 copy")
    strays = [run / "t0/checkpoint" / name for name in ("g0-200 copy 2.pt", "g0-999.pt", "g0-final.pt", ".DS_Store")]
    for stray in strays:
        stray.write_text("mine")
    assert results(lab.resume(run, LONGER).path) == results(lab.resume(clean, LONGER).path)
    assert [stray.read_text("utf-8") for stray in strays] == ["mine"] * 4


@pytest.mark.parametrize("name", ["spec.json", "run.json", "t0/spec.json", "t0/trial.json"])
@pytest.mark.parametrize("text", ["{}", '{"format_version": 1, "sessions": 3}', "[", "[]"])
def test_a_record_that_is_not_one_gets_one_line(name, text, run, capsys):
    (run / name).write_text(text)
    assert main([str(run), "resume", "-s", "env.max_frame=320"]) == 2
    said = capsys.readouterr().err
    assert said.startswith(f"error: {run / name}: ") and said.count("\n") == 1


@lab.register
class OwnModule(lab.OffPolicy):
    """Its rewards come from a module with an optimiser of its own, and from what a tally has counted."""

    action_kinds = ("Discrete",)

    class Tally:
        def __init__(self):
            self.counts, self.recent = collections.defaultdict(int), collections.deque(maxlen=2)

        def state_dict(self):
            return {"counts": self.counts, "recent": self.recent, "odd": np.float32(1)}

        def load_state_dict(self, state):
            self.counts, self.recent = state["counts"], state["recent"]

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.actor, self.layers, self.tally = setup.nets.actor("q"), [torch.nn.Linear(1, 1)], self.Tally()
        self.sgd = torch.optim.SGD(self.layers[0].parameters(), 0.1, momentum=0.9)

    def update(self, batch):
        self.sgd.zero_grad()
        (bonus := self.layers[0](torch.ones(1)).square().sum()).backward()
        self.sgd.step()
        self.tally.counts[self.frame // 50] += 1
        self.tally.recent.append(self.frame)
        target = bonus.detach() + len(self.tally.counts) + sum(self.tally.recent) / 100
        loss = (self.actor(batch.obs).amax(-1) - target).square()
        self.descend(loss, self.actor)
        return {"q_loss": loss}


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("OwnModule", "CartPole-v1", {}),
        ("DQN", "quirky_envs:Plain", {"env.wrappers": ["quirky_envs:SavedSteps"]}),
        ("DQN", "quirky_envs:Plain", {"env.wrappers": ["quirky_envs:StepsSoFar"]}),
        ("DQN", "quirky_envs:OwnDice", {}),
        *(("DQN", "quirky_envs:Lottery", {"env.kwargs.source": source}) for source in ("numpy", "python", "torch")),
    ],
)
def test_state_of_the_users_own_comes_back(algorithm, env, changes, tmp_path, capsys):
    spec = small_spec(algorithm, env, QUIRKY | changes | {"meta.log_frequency": 22})
    broken = lab.run(spec, data_dir=tmp_path, callback=stop_at(120)).path
    assert results(lab.resume(broken).path) == results(lab.run(spec, data_dir=tmp_path).path)
    assert "warning" not in capsys.readouterr().err


def test_state_that_cannot_come_back_draws_a_warning_even_if_only_rewards_show_it(tmp_path, capsys):
    changes = QUIRKY | {"env.wrappers": ["quirky_envs:HiddenSteps"], "meta.log_frequency": 22}
    lab.resume(lab.run(small_spec("DQN", "quirky_envs:Plain", changes), data_dir=tmp_path, callback=stop_at(120)).path)
    assert "did not repeat its episode" in capsys.readouterr().err


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An env whose reward comes from a package beside it. Returns its spec, and the file with that reward."""
    name = f"prices_{abs(hash(tmp_path))}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("from .table import PRICE\n")
    (table := tmp_path / name / "table.py").write_text("PRICE = 1\n")
    (tmp_path / "shop.py").write_text(
        f"from quirky_envs import Plain\nimport {name}\n"
        f"class Shop(Plain):\n    def pay(self, action):\n        return {name}.PRICE\n"
    )
    monkeypatch.syspath_prepend(ROOT / "test/kits")
    return small_spec("PPO", "shop:Shop", {"meta.imports": [str(tmp_path / "shop.py")]}), table


def test_changed_code_is_named_recorded_and_kept(project, tmp_path, capsys):
    spec, table = project
    path, name = lab.run(spec, data_dir=tmp_path).path, f"{table.parent.name}/table.py"
    before = json.loads((path / "run.json").read_text("utf-8"))
    table.write_text("PRICE = 9\n")
    assert lab.load_policy(path).make_env().unwrapped.pay(0) == 1
    assert set(lab.resume(path, LONGER, edited_code=True).eval["return"]) == {5, 45}
    assert f"warning: {name} has changed since this run last trained" in capsys.readouterr().err
    after = json.loads((path / "run.json").read_text("utf-8"))
    (change,) = after["code_changes"]
    assert (change["file"], (path / change["kept"]).read_text("utf-8")) == (name, "PRICE = 1\n")
    assert (path / "imports" / name).read_text("utf-8") == "PRICE = 9\n"
    assert before["code"]["env"][name] != after["code"]["env"][name] and after["code"]["agent"] == {}


def test_an_env_whose_spaces_have_changed_is_refused(project, tmp_path):
    path = lab.run(project[0], data_dir=tmp_path).path
    with (tmp_path / "shop.py").open("a") as file:
        file.write("    def __init__(self):\n        super().__init__()\n        self.action_space.n = 2\n")
    before = contents(path)
    with pytest.raises(lab.SpecError, match="no longer those that this run trained on"):
        lab.resume(path, LONGER, edited_code=True)
    assert contents(path) == before
