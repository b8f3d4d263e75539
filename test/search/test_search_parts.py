"""Placement, pruning, mirroring and the table, without starting Ray."""

import io
import operator
import re
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
from ray_guard import WouldSend, check
from rich.console import Console

import lab
from lab.experiment.progress import Board
from lab.experiment.search import worth_retraining
from lab.experiment.trial import Trial
from lab.results.trial import TrialResult
from lab.search import mirror
from lab.search.nodes import Node
from lab.search.placement import Placement, form_packs
from lab.search.sampling import Sampler, random_values
from lab.search.schedulers import Pruner, parents, perturbed
from lab.spec.load import spec_from_dict
from lab.spec.meta_options import PBT
from lab.spec.search_space import Choices, Range, SearchSpace
from lab.store.logs import Report
from lab.store.records import write_json
from lab.store.run_folder import RunFolder
from lab.store.trial_record import LOST_WORKER, Failure, TrialRecord, is_settled
from lab.train import resources
from lab.train.checks import check as check_spec

RAW = {
    "agent": {"algorithm": {"name": "PPO"}, "net": {"hid_layers": [256, 256]}},
    "env": {"name": "CartPole-v1", "max_frame": 900},
}
PLENTY = 1e12


def placement(nodes, **overrides):
    spec = spec_from_dict(RAW, overrides)
    return Placement(spec, {"": check_spec(spec)[0]}, nodes)


@pytest.mark.parametrize(
    ("nodes", "trials", "overrides", "expected"),
    [
        ([(8, 0)], 20, {}, (1, 0, 8)),
        ([(8, 0)], 2, {}, (4, 0, 2)),
        ([(8, 0)], 2, {"meta.cores": 3}, (1, 0, 2)),
        ([(8, 0)], 20, {"meta.cores": 3}, (1, 0, 3)),
        ([(8, 0)], 2, {"meta.search_resources.cpu": 3}, (3, 0, 2)),
        ([(8, 0), (8, 0)], 3, {}, (4, 0, 3)),
        ([(8, 2)], 2, {}, (4, 1, 2)),
        ([(8, 2)], 6, {}, (1, 0.3333, 6)),
        ([(8, 2)], 50, {}, (1, 0.25, 8)),
        ([(8, 2)], 50, {"agent.net.gpu": False}, (1, 0, 8)),
        ([(8, 2)], 50, {"meta.search_resources.gpu": 0.5}, (2, 0.5, 4)),
        ([(2, 0)], 50, {"meta.search_resources.cpu": 0.5}, (0.5, 0, 4)),
    ],
)
def test_cores_and_gpus_are_shared_out(nodes, trials, overrides, expected):
    assert placement([Node(*node, PLENTY) for node in nodes], **overrides).reserve(trials)[:3] == expected


def test_no_more_trials_run_at_once_than_fit_in_memory():
    size = placement([Node(8, 0, PLENTY)]).trial_bytes
    assert placement([Node(8, 0, 3 * size)]).reserve(20) == (4, 0, 2, 0)
    assert placement([Node(8, 0, 10 * size)]).reserve(20, 4) == (4, 0, 2, 0)


@pytest.mark.parametrize(
    ("widths", "meta", "memory", "expected"),
    [
        ([8] * 6, {}, PLENTY, [[0, 1, 2], [3, 4, 5]]),
        ([8, 9] * 3, {}, PLENTY, [[0, 2, 4], [1, 3, 5]]),
        ([8] * 4, {"meta.max_session": 100}, PLENTY, [[0], [1], [2], [3]]),
        ([8] * 4, {"meta.search_pack": 4}, PLENTY, [[0, 1, 2, 3]]),
        ([8] * 3, {"meta.search_pack": 1}, PLENTY, [[0], [1], [2]]),
        ([8] * 3, {"meta.search_pack": 3}, 1e6, [[0], [1], [2]]),
    ],
)
def test_packs_are_as_large_as_pays_and_fits_and_stay_at_a_resume(widths, meta, memory, expected, tmp_path):
    specs = {
        k: spec_from_dict(RAW, meta | {"agent.net.hid_layers": [width], "agent.algorithm.gamma": k / 10})
        for k, width in enumerate(widths)
    }
    folder = RunFolder.create(specs[0], "search", tmp_path)
    narrow = placement([Node(2, 0, memory)], **{"agent.net.hid_layers": [8]})
    assert form_packs(folder, narrow, specs, specs, len(specs)) == expected
    assert form_packs(RunFolder(folder.path), placement([Node(64, 0, PLENTY)]), specs, specs, 99) == expected


def test_one_trials_sessions_go_to_every_gpu_or_every_core_of_a_cluster():
    nodes = [Node(2, 2, PLENTY), Node(2, 1, PLENTY)]
    for gpu, expected in ((True, [2, 3, 3]), (False, [2, 2, 2, 2])):
        place = placement(nodes, **{"meta.max_session": 8, "agent.net.gpu": gpu})
        assert list(map(len, groups := place.groups(place.agent.spec))) == expected
        assert place.reserve(len(groups)) == (1, int(gpu), len(groups), 0)


@pytest.mark.parametrize(("request_", "message"), [({"cpu": 5}, "5 CPU.* has 2"), ({"gpu": 0.5}, "0.5 GPU.* has 0")])
def test_a_request_that_this_machine_can_never_meet_is_refused_at_once(request_, message, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    spec = RAW | {"meta": {"search_resources": request_}, "search": {"agent.algorithm.gamma__choice": [0.9]}}
    with pytest.raises(lab.SpecError, match=message):
        lab.run(spec, "search", tmp_path)
    assert not list(tmp_path.iterdir())


def pruner():
    spec = spec_from_dict(RAW, {"meta.search_scheduler": {"grace_period": 100}})
    return Pruner(spec, spec.meta.search_scheduler, 900)


def test_a_pack_is_judged_as_a_whole_against_its_own_task_and_rung():
    asha = pruner()
    assert asha.rungs == [100, 300]
    assert asha.judge(100, "easy", dict(enumerate([1, 2, 3, 4, 5, 6]))) == [0, 1, 2, 3]
    assert asha.judge(100, "hard", {6: -9}) == asha.judge(300, "easy", {4: 0}) == []
    assert asha.judge(100, "easy", {7: 3, 8: 7}) == [7]


def test_the_weakest_take_after_the_strongest_and_move_within_their_ranges():
    chosen = parents(dict(enumerate([5, 1, 9, 4, 0, 8, 6, 7])), PBT(), 0, 100)
    assert chosen.keys() == {1, 4} and set(chosen.values()) <= {2, 5}
    assert parents({0: 500, 1: 500}, PBT(), 0, 100) == {}
    space = SearchSpace([Range("lr", 1e-5, 1, True, None), Choices("n", [1, 2, 3], False)], 9)
    moved = [
        perturbed(space, {"lr": 1e-3, "n": 1}, PBT(perturbation=0.2, resample_probability=0), k) for k in "abcdefgh"
    ]
    assert {round(one["lr"], 9) for one in moved} == {1e-4, 1e-2} and {one["n"] for one in moved} == {1, 2}
    afresh = {perturbed(space, {"lr": 1e-3, "n": 1}, PBT(resample_probability=1), k)["lr"] for k in "abcdefgh"}
    assert len(afresh) == 8


def finished(folder, results):
    """Trials from pairs of searched values and a score."""
    for number, (searched, score) in enumerate(results):
        record = {"format_version": 1, "trial": number, "status": "done", "searched": searched, "sessions": []}
        write_json(folder / f"t{number}/trial.json", record)
        (folder / f"t{number}/eval.csv").write_text(f"session,frame,return,length\n0,100,{score},1\n")
    return [TrialResult(folder, number) for number in range(len(results))]


def test_tpe_neither_picks_the_easy_task_nor_learns_from_another(tmp_path):
    space = SearchSpace([Choices("env.name", ["easy", "hard"], False), Range("agent.x", 0, 1, False, None)], 99)
    results = [({"env.name": "easy", "agent.x": x / 20}, 500 + x) for x in range(20)]
    results += [({"env.name": "hard", "agent.x": x / 20}, -x) for x in range(20)]
    sampler = Sampler(space, spec_from_dict(RAW, {"meta.search_sampler": "tpe"}))
    for result in finished(tmp_path, results):
        sampler.ask(result.number, result.searched)
        sampler.tell(result.number, result)
    draws = [sampler.ask(number) for number in range(40, 50)]
    assert [draw["env.name"] for draw in draws] == [random_values(space, 0, n)["env.name"] for n in range(40, 50)]
    assert {(draw["env.name"], draw["agent.x"] > 0.5) for draw in draws} == {("easy", True), ("hard", False)}


def test_the_best_of_each_contested_task_are_trained_again(tmp_path):
    results = [("easy", 400), ("easy", 500), ("hard", -80), ("hard", -90), ("alone", 0)]
    trials = finished(tmp_path, [({"env.name": env}, score) for env, score in results])
    assert [trial.number for trial in worth_retraining(trials, 1)] == [1, 2]


def test_a_resume_retries_a_trial_that_lost_its_worker_but_not_one_that_failed_itself(tmp_path):
    for number, field in enumerate([LOST_WORKER, None]):
        record = TrialRecord(tmp_path / f"t{number}", number, None, {"searched": {"env.max_t": 5}})
        record.fail(Failure("why", field=field))
        record.write()
    trials = [TrialResult(tmp_path, number) for number in range(2)]
    assert [(trial.status, is_settled(trial.record)) for trial in trials] == [("failed", False), ("failed", True)]
    assert trials[0].searched == {"env.max_t": 5}


def test_a_mirror_fetches_what_training_needs_and_sends_back_what_changed(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    for name in ("t0/train.csv", "t0/checkpoint/g0-1.pt", "t0/s0/last.pt", "t1/checkpoint/g0-1.pt"):
        write_json(run / name, name)
    mine = mirror.Mirror(operator.call, run, copy, [0])
    assert sorted(path.name for path in copy.rglob("*.*")) == ["g0-1.pt", "last.pt"]
    (copy / "t0/checkpoint/g0-1.pt").rename(copy / "t0/checkpoint/g0-2.pt")
    (run / "t0/s0/last.pt").write_text("another worker's")
    mine.send_changes()
    assert [path.name for path in (run / "t0/checkpoint").iterdir()] == ["g0-2.pt"]
    assert (run / "t0/s0/last.pt").read_text("utf-8") == "another worker's"


@pytest.mark.parametrize("size", [0, 3, 4, 8, 9])
def test_a_mirror_moves_large_files_in_pieces(size, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PIECE_BYTES", 4)
    run, copy, content = tmp_path / "run", tmp_path / "copy", bytes(range(size))
    (run / "t0/checkpoint").mkdir(parents=True)
    (run / "t0/checkpoint/g0-1.pt").write_bytes(content)
    mine = mirror.Mirror(operator.call, run, copy, [0])
    (copy / "t0/checkpoint/g0-1.pt").rename(copy / "t0/checkpoint/g0-2.pt")
    mine.send_changes()
    assert {path.name: path.read_bytes() for path in (run / "t0/checkpoint").iterdir()} == {"g0-2.pt": content}


def test_the_table_shows_progress_and_keeps_a_users_text_as_text(tmp_path):
    spec = spec_from_dict(RAW, {"meta.max_session": 2})
    trial = Trial(tmp_path, 0, spec, threading.Event(), searched={"env.kwargs.x": "[bold]"})
    board = Board("[red]mine", {0: trial})
    board.total = 3
    trial.hear([Report(0, session, 450, "train", {"return": value}) for session, value in enumerate([10.0, 30.0])])
    Console(file=(screen := io.StringIO()), width=100).print(board.table())
    assert "[red]mine: 1 running, 2 waiting" in screen.getvalue()
    assert re.search(r"0 +running +50% +20 +- +x=\[bold\]", screen.getvalue())


def test_no_new_part_of_ray_knows_a_metadata_or_telemetry_address():
    """If this fails after an upgrade, read the new file, and keep it from running in tuner.py."""
    root = Path(find_spec("ray").origin).parent
    wanted = re.compile(
        rb"169\.254\.169\.254|metadata\.google\.internal|usage-stats\.ray\.io"
        rb"|get_cloud_from_metadata_requests|get_cluster_config_to_report|UsageReportClient"
    )
    assert {path.relative_to(root).as_posix() for path in root.rglob("*.py") if wanted.search(path.read_bytes())} <= {
        "_common/usage/usage_lib.py",
        "dashboard/modules/usage_stats/usage_stats_head.py",  # in the dashboard, which is never started
        "_private/accelerators/tpu.py",  # only where there is a TPU
        "autoscaler/_private/_azure/node_provider.py",
        "_private/test_utils.py",
        "experimental/sandbox/config.py",
    }


@pytest.mark.parametrize(
    "command",
    [["python", "-u", "/lib/ray/dashboard/dashboard.py"], ["/lib/ray/core/raylet", "--node_ip_address=192.0.2.1"]],
)
def test_the_guard_of_these_tests_refuses_a_dashboard_or_an_outside_address(command):
    with pytest.raises(WouldSend):
        check("subprocess.Popen", (command[0], command, None, None))  # only the words are looked at
