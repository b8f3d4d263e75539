"""Placement, pruning, mirroring and the table, without starting Ray."""

import io
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from ray_guard import WouldSend, check
from rich.console import Console

import lab
from lab.analysis.tasks import task_key
from lab.analysis.trial import TrialResult
from lab.experiment.search import worth_retraining
from lab.search import mirror
from lab.search.board import Board
from lab.search.placement import Node, Placement
from lab.search.pruning import Pruner
from lab.search.sampling import random_values, tpe_values
from lab.spec.load import spec_from_dict
from lab.spec.search_space import Choices, Range, SearchSpace
from lab.store.logs import Report
from lab.store.records import write_json
from lab.store.trial_record import LOST_WORKER, is_settled, open_record, record_failure
from lab.train import resources
from lab.train.checks import check as check_spec

RAW = {
    "agent": {"algorithm": {"name": "PPO"}, "net": {"hid_layers": [256, 256]}},
    "env": {"name": "CartPole-v1", "max_frame": 900},
}
PLENTY = 1e12


def placement(nodes, **overrides):
    spec = spec_from_dict(RAW, overrides)
    return Placement(spec, check_spec(spec)[0], nodes)


@pytest.mark.parametrize(
    ("nodes", "trials", "overrides", "expected"),
    [
        ([(8, 0)], 20, {}, (1, 0, 8)),
        ([(8, 0)], 2, {}, (4, 0, 2)),
        ([(8, 0)], 2, {"meta.cores": 3}, (3, 0, 2)),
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
    assert placement([Node(8, 0, 3 * size)]).reserve(20) == (4, 0, 2, True)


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


def test_pruning_waits_for_every_session_and_goes_by_their_mean():
    asha = pruner()

    def verdicts(trial, frame, *returns):
        return [asha.hear(trial, 2, session, frame, value) for session, value in enumerate(returns)]

    assert asha.rungs == [100, 300]
    assert verdicts(0, 100, 10, 10) == [False, False]
    assert verdicts(1, 100, 0, 30) == [False, False]
    assert verdicts(2, 99, 0, 0) == [False, False]
    assert verdicts(3, 100, 20, -10) == [False, True]
    assert verdicts(0, 900, 10, 10) == [False, False]


def test_a_resumed_search_prunes_against_the_earlier_trials(tmp_path):
    (tmp_path / "t0").mkdir()
    (tmp_path / "t0" / "eval.csv").write_text("session,frame,return,length\n0,100,50,1\n")
    asha = pruner()
    asha.recall(TrialResult(tmp_path, 0))
    task = task_key({})
    assert asha.hear(1, 1, 0, 100, 10, task) and not pruner().hear(1, 1, 0, 100, 10, task)


def test_a_trial_is_pruned_only_against_its_own_task():
    asha, results = pruner(), [(500, "easy"), (-90, "hard"), (400, "easy"), (-80, "hard")]
    assert [asha.hear(trial, 1, 0, 100, *result) for trial, result in enumerate(results)] == [False, False, True, False]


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
    earlier = finished(tmp_path, results)
    draws = [tpe_values(space, 0, number, earlier) for number in range(40, 50)]
    assert [draw["env.name"] for draw in draws] == [random_values(space, 0, n)["env.name"] for n in range(40, 50)]
    assert {(draw["env.name"], draw["agent.x"] > 0.5) for draw in draws} == {("easy", True), ("hard", False)}


def test_the_best_of_each_contested_task_are_trained_again(tmp_path):
    results = [("easy", 400), ("easy", 500), ("hard", -80), ("hard", -90), ("alone", 0)]
    trials = finished(tmp_path, [({"env.name": env}, score) for env, score in results])
    assert [trial.number for trial in worth_retraining(trials, 1)] == [1, 2]


def test_a_resume_retries_a_trial_that_lost_its_worker_but_not_one_that_failed_itself(tmp_path):
    for number, field in enumerate([LOST_WORKER, None]):
        open_record(tmp_path / f"t{number}", number, {"searched": {"env.max_t": 5}})
        record_failure(tmp_path / f"t{number}", "why", field)
    trials = [TrialResult(tmp_path, number) for number in range(2)]
    assert [(trial.status, is_settled(trial.record)) for trial in trials] == [("failed", False), ("failed", True)]
    assert trials[0].searched == {"env.max_t": 5}


def test_a_mirror_sends_rows_before_checkpoints_and_shows_only_whole_files(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PIECE_BYTES", 4)
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "checkpoint").mkdir(parents=True)
    contents = {"train.csv": "rows", "checkpoint/g0-1.pt": "0123456789", "trial.json": "{}"}
    for name, text in contents.items():
        (source / name).write_text(text)
    sender, arrived = mirror.Mirror(source), []
    for piece in sender.changes():
        mirror.receive(copy, piece)
        assert (copy / piece.name).exists() == piece.last
        arrived += [(piece.name, (copy / piece.name).read_text())] if piece.last else []
    assert arrived == list(contents.items()) and not list(sender.changes())
    (source / "checkpoint/g0-1.pt").rename(source / "checkpoint/g0-2.pt")
    for piece in sender.changes():
        mirror.receive(copy, piece)
    assert [path.name for path in (copy / "checkpoint").iterdir()] == ["g0-2.pt"]


def test_the_table_shows_progress_and_keeps_a_users_text_as_text():
    board = Board("[red]mine", 3)
    board.start(0, spec_from_dict(RAW, {"meta.max_session": 2}), {"searched": {"env.kwargs.x": "[bold]"}})
    for session, value in enumerate([10.0, 30.0]):
        board.hear(Report(0, session, 450, "train", {"return": value}))
    Console(file=(screen := io.StringIO()), width=100).print(board.table())
    assert "[red]mine: 1 running, 2 waiting" in screen.getvalue()
    assert re.search(r"0 +running +50% +20 +- +x=\[bold\]", screen.getvalue())


def test_no_new_part_of_ray_knows_a_metadata_or_telemetry_address():
    """If this fails after an upgrade, read the new file, and keep it from running in ray_session.py."""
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
