"""The process that starts or joins Ray and runs Tune. One Tune trial is one remote job.

It knows nothing of training. Jobs and replies come pickled from the caller, and the jobs' messages go back.
Ray reads its settings once, on import, and prints as it likes. In a process of its own, it gets the lab's settings and
leaves the caller's as they are. When the caller closes stdin or dies, all that was started here goes with it.
"""

import contextlib
import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from lab.core.waiting import importing
from lab.search.ray_process import end_ray

with importing(for_good=True):
    import ray
    from ray import tune
    from ray.tune.search import Searcher

    from lab.search.cluster import Watcher, calling_here

_RESTARTS = 3
_HANDOVER_SECONDS, _IDLE_SECONDS, _HOLD_SECONDS = 3.0, 60.0, 1.0
_NAP_SECONDS = (0.005, 0.1)
"""The first and the longest step of an idle worker. The next job often comes at once, and each step costs Tune time."""


class PackWorker(tune.Trainable):
    """On a Ray worker. Its first step only says where it is, and each later one brings the job's latest messages."""

    def setup(self, config: dict[str, Any]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lab-", dir=Path(self.logdir).parent))
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.job: Any = None
        self.over, self.nap = False, _NAP_SECONDS[0]
        return True

    def step(self) -> dict[str, Any]:
        if not self.iteration:
            return {"actor": ray.get_runtime_context().current_actor, "messages": None, "over": False}
        if self.over:
            time.sleep(self.nap)
            self.nap = min(1.5 * self.nap, _NAP_SECONDS[1])
            return {"messages": None, "over": True}
        if self.job is None:
            with importing(for_good=True):
                self.job, code = map(pickle.loads, ray.get([self.config["job"], self.config["code"]]))
            self.job.start(code, self.scratch, self.config["on_caller"])
        messages, self.over = self.job.collect()
        return {"messages": messages, "over": self.over}

    def answer(self, stop: bool, rows_written: bool) -> None:
        """The caller's reply to a step. A job that is stopped before it has begun never does."""
        if self.job is None:
            self.over = stop
        else:
            self.job.answer(stop, rows_written)

    def cleanup(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


class _CallerLink:
    """The far end of a `RayProcess`."""

    def __init__(self, scratch: str) -> None:
        """It takes stdin and stdout for itself. On Windows, a child that inherits a pipe hangs while that is read."""
        self.orders, self.pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.scratch, self.speaking = scratch, threading.Lock()
        self.inbox: dict[str, queue.SimpleQueue[Any]] = {"job": queue.SimpleQueue(), "reply": queue.SimpleQueue()}
        self.demand: list[dict[str, float]] = []
        """What the caller could use beyond the nodes that are up."""

    def tell(self, *message: Any) -> None:
        with self.speaking:
            pickle.dump(message, self.pipe)
            self.pipe.flush()

    def listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                kind, *content = pickle.load(self.orders)
                if kind == "demand":
                    self.demand = content
                elif kind == "code":  # the user's, for the jobs that follow
                    self.code = ray.put(*content)
                else:
                    self.inbox[kind].put(content)
        self.clear_up()

    def clear_up(self) -> NoReturn:
        end_ray(os.getpid(), self.scratch)
        os._exit(0)


class _Steering(Searcher, tune.Stopper, tune.Callback):
    """As a searcher it gives Tune the jobs, as a stopper it sees their results, and as a callback their faults.

    Tune ends a worker at once unless another job is waiting for one. So one that is through waits until then.
    """

    def __init__(self, caller: _CallerLink, on_caller: Any) -> None:
        super().__init__()
        self.caller, self.on_caller = caller, on_caller
        # All by Tune's ids: the caller's numbers of the jobs that are not over, and the workers of those that have one.
        self.jobs: dict[str, int] = {}
        self.actors: dict[str, Any] = {}
        self.idle_since: dict[str, float] = {}
        self.released: list[float] = []
        """When each worker was let go that no waiting job has taken yet."""

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        """With no job under way it holds Tune up, so that a Ray between two searches takes no time from others."""
        try:
            patience = _HOLD_SECONDS if self.idle_since else None
            self.jobs[trial_id], resources, job = self.caller.inbox["job"].get(not self.jobs, patience)
        except queue.Empty:
            return None
        return {"job": ray.put(job), "code": self.caller.code, "resources": resources, "on_caller": self.on_caller}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Passes a result on, and the reply back. Says whether to let the worker go."""
        actor, messages, now = result.pop("actor", None), result.pop("messages"), time.monotonic()
        if trial_id in self.jobs and actor:
            self.actors[trial_id] = actor
            del self.released[:1]
        if trial_id in self.jobs and not result["over"]:
            self.caller.tell("messages", self.jobs[trial_id], messages)
            self.actors[trial_id].answer.remote(*self.caller.inbox["reply"].get())  # it comes before Tune's next step
            return False
        self._end(trial_id, "over", messages)
        self.released = [at for at in self.released if now - at < _HANDOVER_SECONDS]
        wanted = len(self.jobs) - len(self.actors) > len(self.released)
        self.released += [now] * wanted
        if goes := wanted or actor is not None or now - self.idle_since.setdefault(trial_id, now) > _IDLE_SECONDS:
            self.idle_since.pop(trial_id, None)
        return goes

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        self.actors.pop(trial.trial_id, None)
        if trial.trial_id in self.jobs:
            self.caller.tell("lost", self.jobs[trial.trial_id], None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        cause = " ".join(str(trial.get_error() or "see run.log").split())[-500:]  # it comes last, after a traceback
        self.idle_since.pop(trial.trial_id, None)
        self._end(trial.trial_id, "failed", f"its Ray worker failed {_RESTARTS + 1} times: {cause}")

    def _end(self, trial_id: str, kind: str, detail: Any) -> None:
        self.actors.pop(trial_id, None)
        if trial_id in self.jobs:
            self.caller.tell(kind, self.jobs.pop(trial_id), detail)

    def __deepcopy__(self, memo: Any) -> "_Steering":
        return self

    def _nothing(self, *_: Any, **__: Any) -> Any:
        """For hooks that have no use here. Tune saves its helpers for `Tuner.restore`, which is never called."""

    on_trial_complete = on_trial_result = stop_all = get_state = __getstate__ = _nothing

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def _connect(address: str | None, scratch: str, options: dict[str, Any]) -> None:
    if not address:
        from ray._private.node import Node

        # The dashboard starts even when it is turned off, and asks cloud metadata services where it is.
        assert hasattr(Node, "start_api_server"), "this Ray would start its dashboard"
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        # These serve only an autoscaler and the printing of workers' output.
        Node.start_monitor = Node.start_log_monitor = lambda *_, **__: None  # type: ignore[method-assign]
        # With a variable of its own to set, Tune cannot use the workers that Ray starts ahead, and starts others.
        getattr(sys.modules.get("ray.tune.execution.class_cache"), "DEFAULT_ENV_VARS", {}).clear()
        options |= {"include_dashboard": False, "object_store_memory": 100 * 2**20, "_temp_dir": scratch}
    ray.init(address or "local", log_to_driver=False, **options)


def main() -> None:
    caller = _CallerLink(scratch := sys.argv[1])
    try:
        address, options, measures_gpus, variables = pickle.load(caller.orders)
        for name, value in variables.items():  # those that the user's code has changed since this process began
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        threading.Thread(target=caller.listen, daemon=True).start()
        _connect(address, scratch, options)
        if address:
            Watcher(lambda survey: caller.tell("nodes", 0, survey), lambda: caller.demand, measures_gpus).start()
        else:
            caller.tell("nodes", 0, ([], False))
        # Tune would import each of these that is installed, only to see whether a callback is theirs.
        sys.modules.update(dict.fromkeys(("mlflow", "wandb", "comet_ml", "aim")))  # type: ignore[arg-type]
        steering = _Steering(caller, calling_here() if address else None)
        tune.Tuner(
            tune.with_resources(PackWorker, lambda config: tune.PlacementGroupFactory([config["resources"]])),
            tune_config=tune.TuneConfig(
                search_alg=steering,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,  # Tune's own names are too long for Windows
            ),
            run_config=tune.RunConfig(
                name="lab",
                storage_path=str(Path(scratch) / "tune"),
                callbacks=[steering],
                stop=steering,
                failure_config=tune.FailureConfig(max_failures=_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # they are in the run folder
                verbose=0,
            ),
        ).fit()
    except BaseException as error:
        with contextlib.suppress(OSError):
            caller.tell("error", 0, f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}")
    finally:
        caller.clear_up()
