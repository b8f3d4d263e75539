import importlib.util
import json
import os
import shutil
import sys
import threading
from collections import defaultdict

import pytest
import torch
from policy_kit import spec_for

import lab
from lab.spec.resolve import resolve
from lab.track import delivery, tracking
from lab.track.mlflow import sqlite_uri

pytestmark = pytest.mark.slow

SWITCHES = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def short_run(trackers=(), max_frame=128):
    meta = {"max_session": 2, "log_frequency": 32, "eval": {"frequency": 64, "episodes": 1}, "trackers": list(trackers)}
    return spec_for({"name": "PPO", "time_horizon": 32}, None, "CartPole-v1", meta, max_frame=max_frame)


@lab.register
class PolicyTestJournal(lab.Tracker):
    """Writes down each call, and raises in the one that it is told to."""

    class Options(lab.Options):
        breaks_in: str | None = None

    def __init__(self, options, spec, folder):
        super().__init__(options, spec, folder)
        self.note("start", spec["env"]["max_frame"])

    def log(self, report):
        self.note("log", report.kind, report.session, report.frame)

    def finish(self, status):
        self.note("finish", status)

    def note(self, *call):
        if call[0] == self.options.breaks_in:
            raise ConnectionError("the server has gone")
        with (self.folder / f"journal_{self.options.breaks_in}").open("a") as file:
            print(json.dumps(call), file=file)


def journal(folder, breaks_in=None):
    return [tuple(json.loads(line)) for line in (folder / f"journal_{breaks_in}").read_text("utf-8").splitlines()]


def rows(run):
    tables = {"train": run.train, "eval": run.eval}
    return sorted((kind, *row) for kind, table in tables.items() for row in table[["session", "frame"]].to_numpy())


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A run with every tracker, killed with damaged checkpoints and then extended, so that its frames came twice."""
    for library in ("tensorboard", "mlflow", "wandb"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SWITCHES | {f"WANDB_{use}_DIR": str(home) for use in ("CACHE", "CONFIG", "DATA")}).items():
            patch.setenv(name, value)
        spec = short_run(["TensorBoard", "MLflow", "WandB", "PolicyTestJournal"])
        path = lab.run(spec, data_dir=home / "odd? 100%41 #data").path
        for record in (path / "run.json", path / "t0/trial.json"):
            record.write_text(record.read_text("utf-8").replace('"done"', '"running"'))
        for checkpoint in (path / "t0/checkpoint").iterdir():
            checkpoint.write_bytes(b"")
        yield lab.resume(path, {"env.max_frame": 192})
        sys.modules["wandb"].teardown()


def mlflow_client(data):
    from mlflow import MlflowClient

    assert (data / "mlflow.db").stat().st_size
    return MlflowClient(sqlite_uri(data / "mlflow.db"))


def curve(run, kind, column, session):
    table = getattr(run, kind).query(f"session == {session}").dropna(subset=column)
    assert len(table) >= 3
    return [(frame, pytest.approx(value, rel=1e-5)) for frame, value in zip(table.frame, table[column], strict=True)]


def test_a_tracker_gets_each_row_once_across_a_resume(tracked):
    calls = journal(tracked.path / "t0")
    assert sorted(call[1:] for call in calls if call[0] == "log") == rows(tracked)
    others = [call for call in calls if call[0] != "log"]
    assert others == [("start", 128), ("finish", "done"), ("start", 192), ("finish", "done")]
    assert "goes on without" not in (tracked.path / "run.log").read_text("utf-8")


def test_tensorboard_reads_the_curves_and_the_spec_back(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    for session in (0, 1):
        events = EventAccumulator(str(tracked.path / f"t0/tensorboard/s{session}")).Reload()
        for kind, column in (("eval", "return"), ("train", "entropy")):
            points = [(event.step, event.value) for event in events.Scalars(f"{kind}/{column}")]
            assert points == curve(tracked, kind, column, session)
        start = parse_session_start_info_plugin_data(
            events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        )
        assert start.hparams["agent.algorithm.time_horizon"].number_value == 32


def test_tensorboard_shows_the_columns_of_unlike_runs_side_by_side(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
    from werkzeug.test import Client

    for name in ("PPO", "DQN"):
        spec = resolve(spec_for({"name": name}, None, "CartPole-v1", {"max_session": 1, "trackers": ["TensorBoard"]}))
        with tracking(spec, tmp_path / name / "t0", 0) as track:
            track(lab.Report(0, 0, 1, "eval", {"return": 7.0}))
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    plugin = HParamsPlugin(TBContext(data_provider=data_provider.MultiplexerDataProvider(events, str(tmp_path))))
    shown = Client(plugin.get_plugin_apps()["/experiment"]).post(json={}).json
    columns = {column["name"] for column in shown["hparamInfos"]}
    assert {"agent.algorithm.time_horizon", "agent.algorithm.training_start_step"} <= columns
    assert [metric["name"]["tag"] for metric in shown["metricInfos"]] == ["eval/return"]


def test_mlflow_holds_one_run_with_curves_spec_score_and_best_policy(tracked, tmp_path):
    client = mlflow_client(tracked.path.parent)
    (run,) = client.search_runs([client.get_experiment_by_name("kit").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", f"{tracked.path.name}/t0")
    assert (run.data.params["agent.algorithm.name"], run.data.tags["env.max_frame"]) == ("PPO", "192")
    assert run.data.metrics["score"] == pytest.approx(tracked.summary.score[0])
    history = client.get_metric_history(run.info.run_id, "eval/return/s1")
    assert sorted((point.step, point.value) for point in history) == curve(tracked, "eval", "return", 1)
    artifact = client.download_artifacts(run.info.run_id, "best.pt", str(tmp_path))
    best = tracked.path / f"t0/s{lab.load_policy(tracked.path).session}/best.pt"
    torch.testing.assert_close(torch.load(artifact)["nets"], torch.load(best)["nets"], rtol=0, atol=0)


@pytest.mark.skipif(not importlib.util.find_spec("mlflow"), reason="needs mlflow")
@pytest.mark.parametrize("uri", ["./mlruns", "file:///mlruns"])
def test_mlflow_refuses_a_folder_as_its_store_before_training(uri):
    with pytest.raises(lab.SpecError, match="tracking_uri cannot be a folder"):
        lab.load_spec("demo", overrides={"meta.trackers": [{"name": "MLflow", "tracking_uri": uri}]})


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run that a callback stopped, in a data folder of its own with an MLflow store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        pytest.importorskip("mlflow")
        spec = lab.load_spec(
            "demo", overrides={"meta.trackers": ["MLflow"], "meta.max_session": 1, "meta.eval.episodes": 0}
        )
        yield lab.run(spec, data_dir=tmp_path_factory.mktemp("stopped") / "My Data", callback=lambda report: False).path


def copied(run, data):
    return shutil.copytree(run.parent, data) / run.name


def track_again(run, **overrides):
    """Starts and ends the trial's tracker as a resume does. Returns the store's client, and the trial's run there."""
    spec = lab.load_spec("demo", overrides={"meta.trackers": ["MLflow"]} | overrides)
    with tracking(resolve(spec), run / "t0", 0):
        pass
    client = mlflow_client(run.parent)
    (found,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    return client, found


def test_mlflow_tags_a_trial_with_why_it_stopped(stopped):
    client = mlflow_client(stopped.parent)
    (run,) = client.search_runs([client.get_experiment_by_name("demo").experiment_id])
    assert run.data.tags["stop_reason"] == "callback"
    assert [path.name for path in stopped.parent.parent.iterdir()] == ["My Data"]


def test_mlflow_tags_follow_each_resume(stopped, tmp_path):
    run = copied(stopped, tmp_path / "data")
    record = json.loads((run / "t0/trial.json").read_text("utf-8"))
    (run / "t0/trial.json").write_text(json.dumps(record | {"status": "done", "stop_reason": None}))
    first = track_again(run)[1].data.params["env.max_frame"]
    tags = [track_again(run, **{"env.max_frame": frames})[1].data.tags for frames in (3200, int(first))]
    assert [each["env.max_frame"] for each in tags] == ["3200", first] and "stop_reason" not in tags[0]


def test_mlflow_artifacts_follow_a_data_folder_that_moved(stopped, tmp_path):
    run = copied(stopped, tmp_path / "moved 100%")
    shutil.rmtree(artifacts := run.parent / "mlflow-artifacts")
    client, found = track_again(run)
    assert [path.name for path in artifacts.rglob("*.pt")] == ["best.pt"]
    assert [file.path for file in client.list_artifacts(found.info.run_id)] == ["best.pt"]
    assert client.create_run(found.info.experiment_id).info.artifact_uri.startswith(artifacts.as_uri())


def test_mlflow_logs_to_a_new_experiment_in_place_of_a_deleted_one(stopped, tmp_path):
    run = copied(stopped, tmp_path / "data")
    client, old = track_again(run)
    client.delete_experiment(old.info.experiment_id)
    new = track_again(run)[1]
    assert (new.info.status, new.data.params["env.name"]) == ("FINISHED", "CartPole-v1")
    assert client.get_run(old.info.run_id).info.lifecycle_stage == "deleted"


def wandb_records(file):
    """The file is a 7-byte header, then chunks in blocks of 32 KiB, as in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(payload)
            payload = b""


def test_wandb_writes_one_offline_run(tracked):
    files = sorted(tracked.path.glob("t0/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    records = defaultdict(list)
    for record in (record for file in files for record in wandb_records(file)):
        records[record.WhichOneof("record_type")].append(record)
    config = {item.key: json.loads(item.value_json) for item in records["run"][0].run.config.update}
    assert config["env.name"] == "CartPole-v1" and str(records["run"][1].run).count("resume")
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records["history"]
    ]
    points = [(row["frame"], row["eval/return/s0"]) for row in history if "eval/return/s0" in row]
    assert points == curve(tracked, "eval", "return", 0)
    assert not records["stats"] and not records["output_raw"]


@pytest.mark.parametrize(("name", "switch"), list(zip(("MLflow", "WandB"), SWITCHES, strict=True)))
def test_telemetry_is_off_before_a_library_loads(tmp_path, monkeypatch, name, switch):
    monkeypatch.setenv(switch, "")  # so that it is put back afterwards
    monkeypatch.delenv(switch)
    monkeypatch.setitem(sys.modules, name.lower(), None)
    with tracking(resolve(short_run([name])), tmp_path / "run/t0", 0):
        assert os.environ[switch] == SWITCHES[switch]


@pytest.mark.parametrize("name", ["TensorBoard", "MLflow", "WandB"])
def test_a_missing_library_is_refused_before_any_work(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name.lower(), None)
    with pytest.raises(lab.SpecError, match=rf"meta\.trackers: .*pip install \"\.\[{name.lower()}\]\""):
        lab.run(short_run([name]), data_dir=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_tracker_that_fails_costs_one_warning(tmp_path, capsys):
    trackers = [{"name": "PolicyTestJournal", "breaks_in": call} for call in ("start", "log", "finish", None)]
    run = lab.run(short_run(trackers), data_dir=tmp_path)
    assert (run.status, run.errors) == ("done", [])
    assert capsys.readouterr().err.count("the server has gone") == 3
    assert journal(run.path / "t0", "log") == [("start", 128), ("finish", "done")]
    assert len(journal(run.path / "t0")) == len(rows(run)) + 2


def test_a_tracker_that_hangs_is_left_behind(tmp_path, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(PolicyTestJournal, "log", lambda self, report: release.wait())
    with tracking(resolve(short_run(["PolicyTestJournal"])), tmp_path, 0) as track:
        monkeypatch.setattr(delivery, "PATIENCE_SECONDS", 0.01)
        track(lab.Report(0, 0, 1, "train", {}))
    release.set()
    assert "did not finish" in caplog.text


def test_a_callback_hears_each_row_and_can_stop_the_run(tmp_path):
    heard = []

    def until_frame_96(report):
        heard.append(report)
        return report.frame < 96

    spec = short_run(max_frame=6400)
    spec["meta"]["cores"] = 1  # in two processes, the sessions would be at different frames
    run = lab.run(spec, data_dir=tmp_path, callback=until_frame_96)
    assert run.status == "stopped" and sorted((r.kind, r.session, r.frame) for r in heard) == rows(run)
    assert run.eval.frame.tolist() == [64, 96, 64, 96]
    assert sorted(r.values["return"] for r in heard if r.kind == "eval") == sorted(run.eval["return"])
    assert lab.load_policy(run.path, which="last").frame == 96
