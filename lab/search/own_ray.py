"""The lab's own Ray: it loads while the caller does, and stays up for the next search of the same program.

Nothing here imports Ray or torch.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from lab.search.nodes import Node
from lab.search.ray_process import RayProcess, cluster_address, import_paths

_idle: list["OwnRay"] = []
"""The one that no search is using, if there is one."""


class OwnRay(RayProcess):
    def __init__(self) -> None:
        super().__init__(None)
        self.began, self.worth_keeping = time.time(), False

    @contextlib.contextmanager
    def serving(self, code: Mapping[str, bytes], interrupt: threading.Event) -> Iterator[None]:
        """For one search. If that comes to its end, so that no job is left, this can serve the next."""
        self.inherited, self.code, self.worth_keeping = _inherited(), dict(code), False
        yield
        with contextlib.suppress(psutil.Error):
            self.parts = [tuner := psutil.Process(self.process.pid), *tuner.children()]
            self.worth_keeping = self.started and not interrupt.is_set()

    def is_as_new(self, machine: Node, code: Mapping[str, bytes]) -> bool:
        """Whether it is whole, and its workers have neither inherited nor run anything that new ones would not."""
        with contextlib.suppress(psutil.Error):
            whole = all(part.is_running() and part.status() != psutil.STATUS_ZOMBIE for part in self.parts)
            same = (machine, _inherited()) == (self.machine, self.inherited) and self.code.items() <= code.items()
            return whole and same and self.inbox.empty() and not _modules_changed_since(self.began)
        return False


@contextlib.contextmanager
def loading_ray(mode: str, address: str | None) -> Iterator[None]:
    """Around all of a call that may search, before it imports anything heavy."""
    early = None
    _idle[:] = [ray for ray in _idle if ray.is_open]
    if mode in ("search", "study") and not (address or _idle or cluster_address(None)):
        _idle.append(early := OwnRay())
    try:
        yield
    finally:
        if early and early in _idle and not early.tries:  # the call has been refused, or had nothing left to do
            _idle.remove(early)
            early.close()


@contextlib.contextmanager
def own_ray(machine: Node, code: Mapping[str, bytes]) -> Iterator[OwnRay]:
    """The last search's if that is as good as a new one. `code` has the user's files that this search will run."""
    try:
        ray = _idle.pop()
    except IndexError:
        ray = OwnRay()
    try:
        if not ray.is_open or (ray.tries and not ray.is_as_new(machine, code)):
            ray.close()
            ray = OwnRay()
        if not ray.tries:
            ray.start(machine)
        yield ray
    finally:
        if ray.worth_keeping and not _idle:
            _idle.append(ray)
        else:
            ray.close()


def end_idle_ray() -> None:
    """Before joining a cluster, since the address `auto` might find this one."""
    while _idle:
        _idle.pop().close()


def _inherited() -> object:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return dict(os.environ), import_paths(), Path.cwd(), cores


def _modules_changed_since(moment: float) -> bool:
    """As when a package is upgraded. Workers import the same ones as this process does."""
    for module in sys.modules.copy().values():
        with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
            status = Path(object.__getattribute__(module, "__dict__")["__file__"]).stat()  # a lazy module stays so
            if max(status.st_mtime, status.st_ctime) > moment:
                return True
    return False
