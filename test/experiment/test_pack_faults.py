"""What goes wrong in one trial of a pack stays there."""

import os
import threading
from functools import partial

import pandas as pd
import pytest

import lab
from lab.experiment.pack import Pack
from lab.experiment.trial import Trial, deliver, next_segment
from lab.spec.load import spec_from_dict
from lab.store.checkpoints import Checkpoints, checkpoint_frames, rewind_to_common_frame

pytestmark = pytest.mark.slow


class Brittle(lab.PPO):
    class Options(lab.PPO.Options):
        fault: lab.PerRow[float] = 0.0

    def value_loss(self, value, batch):
        fault = self.options.fault + 0 * value
        if self.frame > 100 and (fault == 1).any():
            raise KeyError("its own")
        if self.frame > 100 and (fault == 2).any():
            os._exit(3)
        self.log(rows=0 * value + len(value))
        return super().value_loss(value, batch) / (fault != 3)


def trained(folder, faults):
    lab.register(Brittle)
    algorithm = {"name": "Brittle", "time_horizon": 16, "training_epoch": 1}
    meta = {"max_session": 2, "log_frequency": 32, "checkpoint_frequency": 64, "eval": {"episodes": 0}}
    raw = {"agent": {"algorithm": algorithm}, "env": {"name": "CartPole-v1", "num_envs": 2, "max_frame": 256}}
    specs = {
        k: spec_from_dict(raw | {"meta": meta}, {"agent.algorithm.fault": fault, "meta.seed": k})
        for k, fault in enumerate(faults)
    }
    interrupt = threading.Event()
    trials = {k: Trial(folder, k, spec, interrupt) for k, spec in specs.items()}
    Pack(specs, cores=1).run(next_segment([*trials.values()]), partial(deliver, trials), interrupt)
    for trial in trials.values():
        trial.close()
    return [(trial.record.data, pd.read_csv(trial.folder / "train.csv")) for trial in trials.values()]


@pytest.mark.parametrize(("fault", "cause"), [(1, "its own"), (2, "status 3"), (3, "diverged")])
def test_a_trial_that_raises_crashes_or_diverges_leaves_and_the_others_learn_the_same(tmp_path, fault, cause):
    sound, troubled = trained(tmp_path / "sound", [0, 0, 0]), trained(tmp_path / "troubled", [0, fault, 0])
    assert [record["status"] for record, _ in troubled] == ["done", "failed", "done"]
    assert all(cause in error["message"] for error in troubled[1][0]["errors"])
    for k in (0, 2):
        ours, theirs = (side[k][1].drop(columns=["wall_t", "rows"]) for side in (troubled, sound))
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-5)
        assert troubled[k][1].rows.iloc[-1] == (4 if fault == 3 else 2) and sound[k][1].rows.iloc[-1] == 6


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([[1, 2], [1]], [[1], [1]]),
        ([[1], []], [[], []]),
        ([[2, 3], [1, 2]], [[2], [1, 2]]),
        ([[1, 2], []], [[1, 2], []]),
    ],
)
def test_a_kill_between_a_packs_checkpoints_goes_back_to_the_last_that_all_have(tmp_path, before, after):
    trials = [Checkpoints(tmp_path / f"t{k}", 0) for k in range(2)]
    for checkpoints, frames in zip(trials, before, strict=True):
        for frame in frames:
            checkpoints.save(frame, {})
    rewind_to_common_frame(trials)
    assert [sorted(checkpoint_frames(tmp_path / f"t{k}")) for k in range(2)] == after
