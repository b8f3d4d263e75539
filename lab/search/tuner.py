"""The process that starts or joins Ray and runs Tune. It knows nothing of training: it passes orders and news along.

Ray reads its settings once, on import, and prints as it likes. In a process of its own, it gets the lab's settings and
leaves the caller's as they are. When the caller closes stdin or dies, all that was started here goes with it.
"""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil
import ray
from ray import tune
from ray.tune.search import Searcher

from lab.search.cluster import Watcher
from lab.search.storage import driver_storage
from lab.search.trainable import LAST_NEWS, PackWorker

RESTARTS = 3
HANDOVER_SECONDS, IDLE_SECONDS = 3.0, 60.0


class Caller:
    def __init__(self, answers: BinaryIO, scratch: str) -> None:
        self.answers, self.scratch = answers, scratch
        self.orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.verdicts: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.demand: list[dict[str, float]] = []
        """What the caller could use beyond the nodes that are up."""
        self.speaking = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, *message: Any) -> None:
        with self.speaking:
            pickle.dump(message, self.answers)
            self.answers.flush()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                message = pickle.load(sys.stdin.buffer)
                if isinstance(message, list):
                    self.demand = message
                else:
                    (self.verdicts if isinstance(message, bool) else self.orders).put(message)
        self.clear_up()

    def clear_up(self) -> NoReturn:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)
        if os.name == "posix":
            os.killpg(0, signal.SIGKILL)  # this process's own group, with whatever Ray was just starting
        os._exit(0)


class Turns:
    """A Tune trial is one turn of a pack on a worker. A worker that is through waits to be reused by the next."""

    def __init__(self, caller: Caller, common: dict[str, Any]) -> None:
        self.caller, self.common = caller, common
        self.numbers: dict[str, int] = {}
        """The caller's, of the turns that are not over, by Tune's ids."""
        self.pending: set[str] = set()
        self.idle_since: dict[str, float] = {}
        self.released: list[float] = []

    def suggest(self, name: str) -> dict[str, Any] | None:
        if self.caller.orders.empty() and (self.numbers or self.idle_since):
            return None
        while isinstance(message := self.caller.orders.get(), bytes):  # the user's code, for the orders that follow
            self.common["shipped"] = ray.put(message)
        self.numbers[name], resources, order = message
        self.pending.add(name)
        return {"order": ray.put(order), "resources": resources, **self.common}

    def should_stop(self, name: str, result: dict[str, Any]) -> bool:
        news, over, now = result.pop("news"), result.pop("over"), time.monotonic()
        if name in self.pending:
            self.pending.remove(name)
            del self.released[:1]
        if name in self.numbers and over:
            self.end(name, "over", news)
            self.idle_since[name] = now
        elif name in self.numbers:
            self.caller.tell("news", self.numbers[name], news)
            return self.caller.verdicts.get()
        self.released = [at for at in self.released if now - at < HANDOVER_SECONDS]
        wanted = len(self.pending) > len(self.released)
        self.released += [now] * wanted
        return wanted or news is None or now - self.idle_since[name] > IDLE_SECONDS

    def end(self, name: str, kind: str, detail: str) -> None:
        self.pending.discard(name)
        self.idle_since.pop(name, None)
        if name in self.numbers:
            self.caller.tell(kind, self.numbers.pop(name), detail)


class Steering(Searcher, tune.Stopper, tune.Callback):
    """Tune's three ways in. Tune pickles them for `Tuner.restore`, which is never used, so the state is kept apart."""

    turns: Turns

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self.turns.suggest(trial_id)

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass

    def on_trial_result(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.turns.should_stop(trial_id, result)

    def stop_all(self) -> bool:
        return False

    def on_checkpoint(self, iteration: int, trials: list[Any], trial: Any, checkpoint: Any, **_: Any) -> None:
        self.turns.end(trial.trial_id, "over", (Path(checkpoint.path) / LAST_NEWS).read_text())

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if trial.trial_id in self.turns.numbers:
            self.turns.caller.tell("lost", self.turns.numbers[trial.trial_id], None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        cause = " ".join(str(trial.get_error()).split())[-500:]  # it comes last, after a traceback
        self.turns.end(trial.trial_id, "failed", f"its Ray worker failed {RESTARTS + 1} times: {cause}")

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def _connect(address: str | None, scratch: str, options: dict[str, Any]) -> None:
    if not address:
        from ray._private.node import Node

        # The dashboard starts even when it is turned off, and asks cloud metadata services where it is.
        assert hasattr(Node, "start_api_server"), "this Ray would start its dashboard"
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        options |= {"include_dashboard": False, "object_store_memory": 100 * 2**20, "_temp_dir": scratch}
    ray.init(address or "local", log_to_driver=False, **options)


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    address, scratch, options, measures_gpus = pickle.load(sys.stdin.buffer)
    caller = Caller(answers, scratch)
    try:
        _connect(address, scratch, options)
        if address:
            Watcher(lambda survey: caller.tell("nodes", 0, survey), lambda: caller.demand, measures_gpus).start()
        else:
            caller.tell("nodes", 0, {"nodes": [], "grows": False})
        storage = driver_storage() if address else None
        Steering.turns = Turns(caller, {"storage": storage})
        steering = Steering()
        tune.Tuner(
            tune.with_resources(PackWorker, lambda config: tune.PlacementGroupFactory([config["resources"]])),
            tune_config=tune.TuneConfig(search_alg=steering, num_samples=-1, reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=str(Path(scratch) / "tune"),
                storage_filesystem=storage,
                callbacks=[steering],
                stop=steering,
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
                verbose=0,
            ),
        ).fit()
    except BaseException as error:
        with contextlib.suppress(OSError):
            caller.tell("error", 0, f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}")
    finally:
        caller.clear_up()
