"""A remote job and its caller, without Ray between them."""

import operator
import pickle
import threading

import pytest
from resume_kit import results, small_spec

import lab
from lab.core.snapshot import Snapshot
from lab.experiment.remote_job import RemoteJob
from lab.experiment.trial import Trial, deliver, next_segment
from lab.search.nodes import Reservation
from lab.spec.load import spec_from_dict
from lab.store.checkpoints import checkpoint_frames

pytestmark = pytest.mark.slow
CHANGES = {"env.max_frame": 240, "meta.checkpoint_frequency": 80, "meta.cores": 1}


@pytest.fixture
def train(tmp_path, monkeypatch, caplog):
    """Trains one segment in a mirror, as on a cluster. `answer` gives each reply, from the trial."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a job sets these two for its process
    caplog.set_level("DEBUG", "lab")
    code = Snapshot()

    def train(answer):
        trial = Trial(tmp_path / "run", 0, spec_from_dict(small_spec(changes=CHANGES)), threading.Event())
        job = RemoteJob(next_segment([trial]), Reservation(1, 0, 1), True, {}, None, False)
        job.start(code, tmp_path / "scratch", operator.call)
        over = False
        while not over:
            messages, over = job.collect()
            for message in pickle.loads(messages):
                deliver({0: trial}, *message)
            job.answer(*answer(trial))
        trial.close()
        return trial

    return train


def test_a_job_that_is_stopped_and_sent_again_gives_the_results_of_a_local_run(train, tmp_path):
    first = train(lambda trial: (trial.heard.get((0, "train"), 0) >= 120, True))
    assert (first.record.data["status"], max(checkpoint_frames(first.folder))) == ("interrupted", 120)
    assert train(lambda trial: (False, True)).record.data["status"] == "done"
    assert results(tmp_path / "run") == results(lab.run(small_spec(changes=CHANGES), data_dir=tmp_path).path)


def test_no_checkpoint_counts_on_rows_that_the_caller_could_not_write(train):
    trial = train(lambda trial: (False, trial.heard.get((0, "train"), 0) < 120))
    assert checkpoint_frames(trial.folder) == [80]
    assert trial.record.data["errors"][0]["message"].startswith("The checkpoint at frame 160 could not be written")
