"""The Ray worker's side: it carries out one order, and each of Tune's steps brings the news."""

import pickle
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune

LAST_NEWS = "news.json"
IDLE_SECONDS = 0.02


class PackWorker(tune.Trainable):
    """Its first step only says that it is there. Tune's next call of `step` means "go on", and a checkpoint "stop"."""

    def setup(self, config: dict[str, Any]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lab-", dir=Path(self.logdir).parent))
        self.errand: Any = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.errand = None
        return True

    def step(self) -> dict[str, Any]:
        if not self.iteration:
            return {"news": None, "over": False}
        if self.errand is None:
            from lab.search.errand import Errand

            order, shipped = map(pickle.loads, ray.get([self.config["order"], self.config["shipped"]]))
            self.errand = Errand(order, shipped, self.config["storage"], self.scratch)
        elif self.errand.over:
            time.sleep(IDLE_SECONDS)
        return {"news": self.errand.news(), "over": self.errand.over}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The trials' state goes to their own folders, which outlast Ray. Tune's copy has only the last news."""
        (Path(checkpoint_dir) / LAST_NEWS).write_text(self.errand.stop() if self.errand else "[]")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Every order begins from the trials' folders."""

    def cleanup(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
