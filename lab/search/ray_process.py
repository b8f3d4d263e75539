"""Starts `tuner.py`, and talks to it. Nothing here imports Ray."""

import contextlib
import itertools
import logging
import os
import pickle
import queue
import secrets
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
from lab.search.placement import Node, Reservation
from lab.train import devices, resources

log = logging.getLogger("lab")
CONNECT_SECONDS, CLOSE_SECONDS, NODE_SECONDS = 10, 10, 1800
MOST_DEMANDS = 64
START_SECONDS = (120, 600)
"""How long each try at starting or joining Ray may take."""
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


def this_machine() -> Node:
    return Node(resources.usable_cores(), devices.usable_gpus(), resources.usable_memory(), devices.gpu_memory())


def cluster_address(asked: str | None) -> str | None:
    """If the caller has called `ray.init` itself, that Ray is the cluster."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return asked
    if asked not in (None, "auto", connected := ray.get_runtime_context().gcs_address):
        raise SpecError(f"--ray-address: this process is connected to {connected}. Call ray.shutdown() first.")
    return str(connected)


class RayProcess:
    """Without an `address`, it starts a private Ray. Making one does not wait for that. Close it.

    It holds nothing of any one search, so several can use it in turn.
    """

    def __init__(self, address: str | None, measures_gpus: bool = False) -> None:
        self.address, self.measures_gpus = address, measures_gpus
        self.started, self.tries, self.numbers = False, 0, itertools.count()
        self.unsent: list[Any] = []
        """Messages wait here until Ray has started, since that may need a second try."""
        self.up: list[Node] = []
        """Those of a cluster that are up now."""
        self.grows = False
        """Whether an autoscaler seems to look after that cluster."""
        self.demand: list[dict[str, float]] = []
        self._start()

    def nodes(self, least: Reservation) -> list[Node]:
        """The cluster's nodes. If it can grow, and none has room for `least`, that is once it has added one."""
        while not self.started:
            self.receive(1)
        until = time.monotonic() + NODE_SECONDS
        while self.grows and not least.slots(self.up):
            wanted = least if (anywhere := least._replace(memory=0)).slots(self.up) else anywhere
            if self.demand != [wanted.bundle]:
                log.warning("Waiting for the cluster to add a node with %s. Ctrl-C gives up.", wanted.bundle)
                self.ask_for([wanted])
            if (message := self.receive(1)) and message[0] == "error":
                raise _unreachable(self.address, message[2])
            if time.monotonic() > until:
                raise SpecError(
                    f"--ray-address: the cluster has not added such a node in {NODE_SECONDS // 60} minutes. "
                    "See `ray status` for the cause, or ask for less in meta.search_resources or agent.net.gpu."
                )
        self.ask_for([])
        return self.up

    def ask_for(self, more: list[Reservation]) -> None:
        """Shows a cluster's autoscaler what else could be used."""
        if self.address and self.demand != (demand := [one.bundle for one in more[:MOST_DEMANDS]]):
            self.demand = demand
            self.send("demand", *demand)

    def submit(self, reservation: Reservation, job: object) -> int:
        """Returns the number by which `receive` will name the job."""
        self.send("job", number := next(self.numbers), reservation.bundle, pickle.dumps(job))
        return number

    def send(self, *message: Any) -> None:
        if self.started:
            self._write(message)
        else:
            self.unsent.append(message)

    def receive(self, seconds: float) -> tuple[str, int, Any] | None:
        """What has happened, to which job, and the details. Raises SpecError or RunError if Ray does not start."""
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
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        with self.scratch:
            try:
                self.process.wait(CLOSE_SECONDS)
            except subprocess.TimeoutExpired:  # it is too stuck to clear up
                with contextlib.suppress(psutil.Error):
                    for process in psutil.Process(self.process.pid).children(recursive=True):
                        process.kill()
                self.process.kill()
                self.process.wait()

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
        self._start()

    def _start(self) -> None:
        settings, options = _for_cluster(self.address) if self.address else _for_private_ray()
        short = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or os.name != "posix" else "/tmp"
        self.scratch = tempfile.TemporaryDirectory(prefix="lab-", dir=short, ignore_cleanup_errors=True)
        paths = {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", "from lab.search.tuner import main; main()"],
            env=os.environ | _SETTINGS | settings | paths,
            start_new_session=True,  # Ctrl-C is for the caller to pass on
            **pipes,
        )
        self.deadline, self.tries = time.monotonic() + START_SECONDS[self.tries], self.tries + 1
        self.inbox: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        self._write((self.address, self.scratch.name, options, self.measures_gpus))
        threading.Thread(target=_read_messages, args=(self.process.stdout, self.inbox), daemon=True).start()
        threading.Thread(target=_read_remarks, args=(self.process.stderr,), daemon=True).start()

    def _write(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` says that it has gone
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()


def _read_messages(pipe: IO[bytes], inbox: "queue.SimpleQueue[Any]") -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(pipe))
    inbox.put(("error", 0, "its process has ended"))


def _read_remarks(pipe: IO[bytes]) -> None:
    with pipe:
        for line in pipe:
            log.debug("Ray: %s", line.decode(errors="replace").rstrip())


def _for_private_ray() -> tuple[dict[str, str], dict[str, Any]]:
    settings = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # in place of a file in the user's home
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112  # or any busy program starves them
    }
    machine = this_machine()
    # Told of no TPU, Ray does not look for one. It would ask cloud metadata services about any that it found.
    return settings | _ON_LOOPBACK, {"num_cpus": machine.cpus, "num_gpus": machine.gpus, "resources": {"TPU": 0}}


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
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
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
