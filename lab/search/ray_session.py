"""Starts a private Ray or joins a cluster, quietly, and leaves the process as it found it.

Ray has no settings for some of this, so its private names are used here. If one goes, Ray is not started at all.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from lab.errors import SpecError, describe
from lab.search.janitor import janitor
from lab.search.placement import Node
from lab.train import devices, resources

log = logging.getLogger("lab")
CONNECT_SECONDS = 10
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output cannot be silenced
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
_LONGEST_TEMP_PATH = 28
"""Ray keeps sockets below its folder, and a socket's path is limited to about 100 bytes."""


class RaySession(NamedTuple):
    storage: Path
    """For Tune's own files. It is removed afterwards."""
    private: bool
    """Whether Ray is ours, and so runs on this machine alone."""


def find_nodes(address: str | None) -> list[Node]:
    if not address and not _already_connected():
        return [Node(resources.usable_cores(), devices.usable_gpus(), resources.usable_memory())]
    with ray_session(address):
        import ray

        totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [Node(total.get("CPU", 0), total.get("GPU", 0), total.get("memory", 0)) for total in totals]


@contextlib.contextmanager
def ray_session(address: str | None) -> Iterator[RaySession]:
    """If the caller has called `ray.init` itself, that connection is used and left open."""
    short = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH or os.name != "posix" else "/tmp"
    with (
        patch.dict(os.environ, _SETTINGS),
        tempfile.TemporaryDirectory(prefix="lab-", dir=short, ignore_cleanup_errors=True) as scratch,
        _quiet(),
        contextlib.ExitStack() as stack,
    ):
        private = not address and not _already_connected()
        if private:
            stack.enter_context(_private_ray(scratch))
        elif address:
            stack.enter_context(_cluster(address))
        yield RaySession(Path(scratch) / "tune", private)


def _already_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextlib.contextmanager
def _private_ray(scratch: str) -> Iterator[None]:
    from ray._private.node import Node as RayNode

    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # in place of a file in the user's home
    os.environ.setdefault("RAY_worker_niceness", "0")  # or any other busy program starves the trials
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with (
        _on_loopback(),
        _fresh_token(),
        # The dashboard starts even when it is turned off, and asks cloud metadata services where it is.
        patch.object(RayNode, "start_api_server", lambda *_, **__: None),
        janitor(scratch) as hand_over,
        contextlib.ExitStack() as stack,
    ):
        machine = {"num_cpus": resources.usable_cores(), "num_gpus": devices.usable_gpus()}
        small = {"include_dashboard": False, "object_store_memory": 100 * 2**20}
        try:
            stack.enter_context(_connection("local", _temp_dir=scratch, **machine, **small))
        finally:
            hand_over()  # also what an interrupted start has left
        yield


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[None]:
    import ray
    from ray.exceptions import AuthenticationError

    if _already_connected():
        if address not in ("auto", connected := ray.get_runtime_context().gcs_address):
            raise SpecError(f"--ray-address: this process is connected to {connected}. Call ray.shutdown() first.")
        yield
        return
    with _fresh_token(), contextlib.ExitStack() as stack:
        try:
            if address != "auto" and _is_loopback_cluster(address):
                stack.enter_context(_on_loopback())
            stack.enter_context(_connection(address))
        except AuthenticationError:
            raise SpecError(
                f"--ray-address: the cluster at {address} needs its token, and this machine has none or another. "
                "Copy the head node's ~/.ray/auth_token here, or set RAY_AUTH_TOKEN."
            ) from None
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise SpecError(
                f"--ray-address: cannot join a Ray cluster at {address} ({describe(error)}). Give the HOST:PORT that "
                "`ray start --head` printed, and run this on one of the cluster's nodes."
            ) from None
        yield


def _is_loopback_cluster(address: str) -> bool:
    """Also raises within seconds if nothing is there, where `ray.init` would go on trying for minutes."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError("it should be HOST:PORT or auto")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    nodes = GcsClient(address=address).get_all_node_info(timeout=CONNECT_SECONDS).values()
    return all(node.node_manager_address in ("127.0.0.1", "::1") for node in nodes)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Otherwise Ray swaps even a requested 127.0.0.1 for the machine's outside address."""
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # it reads the variable once, on import
        yield


@contextlib.contextmanager
def _fresh_token() -> Iterator[None]:
    """Ray remembers the first token that a process reads."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _connection(address: str, **options: Any) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address, log_to_driver=False, configure_logging=False, **options)
        except SystemExit:  # what the SIGTERM handler that Ray installs does
            raise KeyboardInterrupt from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        ray.shutdown()


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Tune misses its own result files, which are turned off, and frets at the time that the driver's work takes.
        if not (record.name.endswith("experiment_analysis") or "performance bottleneck" in record.getMessage()):
            log.debug("Ray: %s", self.format(record))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Sends what Ray has to say to run.log."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"ray\b")
        import ray._private.worker
        import ray.tune

        for logger in map(logging.getLogger, ("ray", "ray.tune", "ray.train")):
            stack.enter_context(patch.multiple(logger, handlers=[_ToRunLog(logging.WARNING)], propagate=False))
        stack.enter_context(patch.object(ray._private.worker, "print_to_stdstream", _log_lines))
        yield


def _log_lines(message: dict[str, Any], *_: object, **__: object) -> None:
    log.debug("Ray: %s", " ".join(message["lines"]))
