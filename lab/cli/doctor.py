"""The mode that tries this machine's fast paths for real."""

import platform
import re
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lab
from lab.compile.toolchain import cache_folder, kernels
from lab.core.errors import SpecError, describe
from lab.train import devices, resources

SHORT, TIMED, TOLERANCE = 256, 20_480, 1e-3
RATES = [1e-3, 3e-3]


def doctor_mode(targets: list[str], arguments: Namespace) -> bool:
    if targets:
        raise SpecError("doctor takes no target.")
    return doctor()


def doctor() -> bool:
    """The `doctor` mode. It prints what it finds, and says whether all is well."""
    no_gpu = devices.gpu_obstacle()
    print(f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}")
    print(f"CPU: {resources.usable_cores()} usable cores, {torch.backends.cpu.get_cpu_capability()}")
    print(f"GPU: {no_gpu or torch.cuda.get_device_name()}", flush=True)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        doctor = Doctor(Path(scratch))
        trials: dict[str, Callable[[], str]] = {"CPU, native kernels": _build_kernels}
        for gpu in (False,) if no_gpu else (False, True):
            place, fast = ("GPU", "CUDA graph") if gpu else ("CPU", "compiled")
            trials[f"{place}, eager"] = partial(doctor.training, gpu, False)
            trials[f"{place}, {fast}"] = partial(doctor.training, gpu, True)
            trials[f"{place}, whole rounds"] = partial(doctor.rounds, gpu)
            trials[f"{place}, resume"] = partial(doctor.resume, gpu)
        trials[f"{'CPU' if no_gpu else 'GPU'}, packed search"] = partial(doctor.search, not no_gpu)
        return all([_tried(name, trial) for name, trial in trials.items()])  # noqa: C419 (each is tried)


def _build_kernels() -> str:
    kernels()
    return f"kept in {cache_folder()}"


def _tried(name: str, trial: Callable[[], str]) -> bool:
    began = time.perf_counter()
    try:
        verdict, sound = trial(), True
    except Exception as error:
        verdict, sound = describe(error), False
    print(f"{'ok' if sound else 'FAILED':6} {name}: {verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
    return sound


class Doctor:
    """Each trial learns CartPole, and is set against plain torch on the CPU. One that fails raises."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def training(self, gpu: bool, compiled: bool) -> str:
        gap = self._gap(self._run(gpu, compiled).path / "t0")
        rates = []
        for sessions in (1, 64):
            frames = TIMED * (5 if compiled and not gpu else 1) // (1 if compiled and sessions == 1 else 5)
            rows = self._run(gpu, compiled, frames, max_session=sessions, cores=1).train.query("session == 0")
            first, last = rows.iloc[len(rows) // 4], rows.iloc[-1]
            rates.append(sessions * (last.frame - first.frame) / (last.wall_t - first.wall_t))
        return f"{gap}; {rates[0]:,.0f} frames/s with 1 seed, {rates[1]:,.0f} with 64"

    def rounds(self, gpu: bool) -> str:
        """DQN has its updates in the same call as its steps."""
        dqn = {"name": "DQN", "training_start_step": 32}
        return self._gap(self._run(gpu, True, algorithm=dqn).path / "t0", algorithm=dqn)

    def resume(self, gpu: bool) -> str:
        resumed = lab.resume(self._run(gpu, True, SHORT // 2 + 8).path, {"env.max_frame": SHORT})
        if not torch.equal(_weights(resumed.path / "t0"), _weights(self._run(gpu, True).path / "t0")):
            raise ValueError("its weights are not those of an unbroken run")
        return "the same weights as an unbroken run"

    def search(self, gpu: bool) -> str:
        spec = _spec(gpu, True, SHORT, search_retrain=0, max_trial=1)
        run = lab.run(spec | {"search": {"agent.net.optim_spec.lr__grid_search": RATES}}, "search", self.folder)
        return self._gap(_sound(run).path / "t0")

    def _run(self, gpu: bool, compiled: bool, frames: int = SHORT, **meta: Any) -> "lab.Run":
        run = _sound(lab.run(_spec(gpu, compiled, frames, **meta), data_dir=self.folder))
        if compiled and (
            re.search("runs eagerly|runs in NumPy", log := (run.path / "run.log").read_text("utf-8"))
            or ", compiled" not in log
        ):
            raise ValueError("it ran eagerly")
        return run

    def _gap(self, trial: Path, **settings: Any) -> str:
        gap = float((_weights(trial) - _weights(self._run(False, False, **settings).path / "t0")).abs().max())
        if not gap <= TOLERANCE:
            raise ValueError(f"its weights are {gap:.0e} from plain torch's on the CPU")
        return f"weights within {gap:.0e} of plain torch on the CPU"


def _spec(gpu: bool, compiled: bool, frames: int, algorithm: Any = None, **meta: Any) -> dict[str, Any]:
    algorithm = algorithm or {"name": "PPO", "time_horizon": 32 if frames <= SHORT else 128, "training_epoch": 4}
    usual = {"max_session": 2, "compile": compiled, "eval": {"episodes": 0}, "random_baseline": False}
    return {
        "agent": {"algorithm": algorithm, "net": {"gpu": gpu, "optim_spec": {"name": "Adam", "lr": RATES[0]}}},
        "env": {"name": "CartPole-v1", "num_envs": 4, "max_frame": frames},
        "meta": usual | {"log_frequency": 512} | meta,
    }


def _sound(run: "lab.Run") -> "lab.Run":
    for error in run.errors:
        raise ValueError(error["message"])
    return run


def _weights(trial: Path) -> torch.Tensor:
    nets = torch.load(trial / "s0" / "last.pt", weights_only=True)["nets"]
    return torch.cat([values.flatten() for net in nets for state in net for values in state.values()])
