"""Starts `tuner.py`, and talks to it. Nothing here imports Ray."""

import contextlib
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
from pathlib import Path
from typing import Any

import psutil

from lab.errors import SpecError, describe
from lab.search.placement import Node
from lab.train import devices, resources

log = logging.getLogger("lab")
CONNECT_SECONDS, JOIN_SECONDS = 10, 120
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
    return Node(resources.usable_cores(), devices.usable_gpus(), resources.usable_memory())


def cluster_address(asked: str | None) -> str | None:
    """If the caller has called `ray.init` itself, that Ray is the cluster."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return asked
    if asked not in (None, "auto", connected := ray.get_runtime_context().gcs_address):
        raise SpecError(f"--ray-address: this process is connected to {connected}. Call ray.shutdown() first.")
    return str(connected)


class RayProcess:
    """Without an `address`, it starts a private Ray. Making one does not wait for that. Close it."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        settings, options = _for_cluster(address) if address else _for_private_ray()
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
        self.inbox: queue.SimpleQueue[tuple[str, int, Any]] = queue.SimpleQueue()
        for reader in (self._read_messages, self._read_remarks):
            threading.Thread(target=reader, daemon=True).start()
        self.send((address, self.scratch.name, options))

    def nodes(self) -> list[Node]:
        """Waits until the cluster has been joined."""
        detail: Any
        kind, _, detail = self.receive(JOIN_SECONDS) or ("error", 0, "it does not answer")
        if kind == "nodes":
            return [Node(total.get("CPU", 0), total.get("GPU", 0), total.get("memory", 0)) for total in detail]
        if detail.startswith("AuthenticationError"):
            raise SpecError(
                f"--ray-address: the cluster at {self.address} needs its token, and this machine has none or another. "
                "Copy the head node's ~/.ray/auth_token here, or set RAY_AUTH_TOKEN."
            )
        raise _unreachable(self.address, detail)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` says that it has gone
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def receive(self, seconds: float) -> tuple[str, int, Any] | None:
        with contextlib.suppress(queue.Empty):
            return self.inbox.get(timeout=seconds)
        return None

    def close(self) -> None:
        with self.scratch, contextlib.suppress(OSError):
            self.process.stdin.close()
            self.process.wait()

    def _read_messages(self) -> None:
        with self.process.stdout, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self.inbox.put(pickle.load(self.process.stdout))
        self.inbox.put(("error", 0, "its process has ended"))

    def _read_remarks(self) -> None:
        with self.process.stderr:
            for line in self.process.stderr:
                log.debug("Ray: %s", line.decode(errors="replace").rstrip())


def _for_private_ray() -> tuple[dict[str, str], dict[str, Any]]:
    settings = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # in place of a file in the user's home
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112  # or any busy program starves them
    }
    machine = this_machine()
    return settings | _ON_LOOPBACK, {"num_cpus": machine.cpus, "num_gpus": machine.gpus}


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
