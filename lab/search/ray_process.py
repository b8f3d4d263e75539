"""Starts `tuner.py`, and talks to it. Nothing here imports Ray or torch."""

import atexit
import contextlib
import itertools
import logging
import os
import pickle
import queue
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

import psutil

from lab.core.errors import RunError, SpecError, describe
from lab.search.nodes import Node, Reservation

log = logging.getLogger("lab")
_CONNECT_SECONDS, _NODE_SECONDS = 10, 1800
_MOST_DEMANDS = 64
START_SECONDS = (120, 600)
"""How long to wait for each try at starting or joining Ray."""
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # the lab hands over no more than can run
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # a resume reads only the run folder
    "TUNE_WARN_THRESHOLD_S": "1e9",
}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Otherwise Ray swaps even a requested 127.0.0.1 for the machine's outside address."""
_LONGEST_TEMP_PATH = 28
"""Ray keeps sockets below its folder, and a socket's path is limited to about 100 bytes."""
_open: set["RayProcess"] = set()


def cluster_address(asked: str | None) -> str | None:
    """If the caller has called `ray.init` itself, that Ray is the cluster."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return asked
    if asked not in (None, "auto", connected := ray.get_runtime_context().gcs_address):
        raise SpecError(f"--ray-address: this process is connected to {connected}. Call ray.shutdown() first.")
    return str(connected)


@atexit.register
def close_all() -> None:
    for ray in list(_open):
        ray.close()


def _disown() -> None:
    """In a forked process. Ray ends when its pipe does, so only its owner may hold that."""
    for ray in _open:
        with contextlib.suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), ray.process.stdin.fileno(), inheritable=False)
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


class RayProcess:
    """Making one begins to load Ray, and `start` joins the cluster at `address` or starts a private one. Neither waits.

    It holds nothing of any one search, so several can use it in turn. Close it.
    """

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.started, self.tries, self.numbers = False, 0, itertools.count()
        self.unsent: list[Any] = []
        """Messages wait here until Ray has started, since that may need a second try."""
        self.up: list[Node] = []
        """Those of a cluster that are up now."""
        self.grows = False
        """Whether an autoscaler seems to look after that cluster."""
        self.demand: list[dict[str, float]] = []
        self._load()

    def start(self, machine: Node | None = None, measures_gpus: bool = False) -> None:
        """A private Ray is told of the `machine`. Its workers get this process's environment as it is now."""
        self.machine, self.measures_gpus, now = machine, measures_gpus, self._environment()
        self.deadline, self.tries = 0.0, self.tries + 1
        # Told of no TPU, Ray does not look for one. It would ask cloud metadata services about any that it found.
        sizes = {"num_cpus": machine.cpus, "num_gpus": machine.gpus, "resources": {"TPU": 0}} if machine else {}
        changed = dict.fromkeys(self.loaded_with.keys() - now.keys()) | dict(now.items() - self.loaded_with.items())
        self._write((self.address, self.options | sizes, measures_gpus, changed))

    @property
    def is_open(self) -> bool:
        """Not in a forked process."""
        return self in _open

    def nodes(self, least: Reservation) -> list[Node]:
        """The cluster's nodes. If it can grow, and none has room for `least`, that is once it has added one."""
        while not self.started:
            self.receive(1)
        until = time.monotonic() + _NODE_SECONDS
        while self.grows and not least.slots(self.up):
            wanted = least if (anywhere := least._replace(memory=0)).slots(self.up) else anywhere
            if self.demand != [wanted.bundle]:
                log.warning("Waiting for the cluster to add a node with %s. Ctrl-C gives up.", wanted.bundle)
                self.ask_for([wanted])
            if (message := self.receive(1)) and message[0] == "error":
                raise _unreachable(self.address, message[2])
            if time.monotonic() > until:
                raise SpecError(
                    f"--ray-address: the cluster has not added such a node in {_NODE_SECONDS // 60} minutes. "
                    "See `ray status` for the cause, or ask for less in meta.search_resources or agent.net.gpu."
                )
        self.ask_for([])
        return self.up

    def ask_for(self, more: list[Reservation]) -> None:
        """Shows a cluster's autoscaler what else could be used."""
        if self.address and self.demand != (demand := [one.bundle for one in more[:_MOST_DEMANDS]]):
            self.demand = demand
            self.send("demand", *demand)

    def submit(self, reservation: Reservation, job: object) -> int:
        """Returns the number by which `receive` will name the job."""
        # Tune reuses a worker only for the same request, and a new one takes seconds. Nobody else uses a private
        # Ray, so there each job asks for one core, and `has_cores` does the counting.
        asked = reservation if self.address else reservation._replace(cpu=min(1, reservation.cpu))
        self.send("job", number := next(self.numbers), asked.bundle, pickle.dumps(job))
        return number

    def has_cores(self, reservations: list[Reservation]) -> bool:
        """For all these at once. A cluster makes a job wait by itself."""
        return not self.machine or round(sum(one.cpu for one in reservations), 4) <= self.machine.cpus

    def send(self, *message: Any) -> None:
        if self.started:
            self._write(message)
        else:
            self.unsent.append(message)

    def receive(self, seconds: float) -> tuple[str, int, Any] | None:
        """What has happened, to which job, and the details. Raises SpecError or RunError if Ray does not start."""
        self._log_remarks()
        self.deadline = self.deadline or time.monotonic() + START_SECONDS[self.tries - 1]
        try:
            kind, number, detail = self.inbox.get(timeout=seconds)
        except queue.Empty:
            if not self.started and time.monotonic() > self.deadline:
                self._try_again(f"no answer in {START_SECONDS[self.tries - 1]} seconds")
            return None
        if kind == "nodes":
            self.started, self.up, self.grows = True, [Node(*node) for node in detail[0]], self.grows or detail[1]
            while self.unsent:
                self._write(self.unsent.pop(0))
        elif self.started:
            return kind, number, detail
        else:
            self._try_again(detail)
        return None

    def close(self) -> None:
        if not self.is_open:
            return
        _open.discard(self)
        end_ray(self.process.pid, self.scratch)
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self._log_remarks()

    def _try_again(self, cause: str) -> None:
        if cause.startswith("AuthenticationError") and self.address:
            raise SpecError(
                f"--ray-address: the cluster at {self.address} needs its token, and this machine has none or another. "
                "Copy the head node's ~/.ray/auth_token here, or set RAY_AUTH_TOKEN."
            )
        if self.tries == len(START_SECONDS):
            if self.address:
                raise _unreachable(self.address, cause)
            raise RunError(f"Ray did not start in two tries ({cause}). run.log has its messages. Resume the run.")
        log.warning("Ray did not start (%s), so it gets a second try.", cause)
        self.close()
        self._load()
        self.start(self.machine, self.measures_gpus)

    def _load(self) -> None:
        self.settings, self.options = _for_cluster(self.address) if self.address else (_for_private_ray(), {})
        short = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or os.name != "posix" else "/tmp"
        self.scratch, self.loaded_with = tempfile.mkdtemp(prefix="lab-", dir=short), self._environment()
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", "from lab.search.tuner import main; main()", self.scratch],
            env=self.loaded_with,
            start_new_session=True,  # Ctrl-C is for the caller to pass on
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
            **pipes,
        )
        _open.add(self)
        self.inbox: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        self.remarks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_read_messages, args=(self.process.stdout, self.inbox), daemon=True).start()
        threading.Thread(target=_read_remarks, args=(self.process.stderr, self.remarks), daemon=True).start()

    def _environment(self) -> dict[str, str]:
        return os.environ | _SETTINGS | self.settings | {"PYTHONPATH": os.pathsep.join(import_paths())}

    def _log_remarks(self) -> None:
        """Not as they come, since that may be before there is a run.log."""
        while not self.remarks.empty():
            log.debug("Ray: %s", self.remarks.get().decode(errors="replace").rstrip())

    def _write(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` says that it has gone
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()


def _read_messages(pipe: IO[bytes], inbox: "queue.SimpleQueue[Any]") -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(pipe))
    inbox.put(("error", 0, "its process has ended"))


def _read_remarks(pipe: IO[bytes], remarks: "queue.SimpleQueue[bytes]") -> None:
    with pipe:
        for line in pipe:
            remarks.put(line)


def end_ray(tuner: int, scratch: str) -> None:
    """Ends all that the process `tuner` has started, and removes its files. Either side of the pipe may call it."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(tuner).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    if tuner == os.getpid():  # it will not get any further
        shutil.rmtree(scratch, ignore_errors=True)
    if os.name == "posix":
        with contextlib.suppress(OSError):
            os.killpg(tuner, signal.SIGKILL)  # its own group, with whatever Ray was just starting
            os.waitpid(tuner, 0)
    shutil.rmtree(scratch, ignore_errors=True)


def import_paths() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def _for_private_ray() -> dict[str, str]:
    return _ON_LOOPBACK | {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # in place of a file in the user's home
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112  # or any busy program starves them
    }


def _for_cluster(address: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Raises within seconds if nothing is there, where Ray would go on trying for minutes."""
    connected = (ray := sys.modules.get("ray")) and ray.is_initialized()
    options = {"runtime_env": dict(ray.get_runtime_context().runtime_env)} if ray and connected else {}
    if address == "auto":
        return {}, options
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65_535:
        raise _unreachable(address, "it should be HOST:PORT or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise _unreachable(address, describe(error)) from None
    # Elsewhere Ray keeps to loopback unless it is told otherwise.
    listening = psutil.net_connections("tcp") if sys.platform == "linux" else []
    hosts = {end.laddr.ip for end in listening if end.status == "LISTEN" and end.laddr and end.laddr.port == int(port)}
    on_loopback = hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return _ON_LOOPBACK if on_loopback else {}, options


def _unreachable(address: str | None, reason: str) -> SpecError:
    return SpecError(
        f"--ray-address: cannot join a Ray cluster at {address} ({reason}). Give the HOST:PORT that "
        "`ray start --head` printed, and run this on one of the cluster's nodes."
    )
