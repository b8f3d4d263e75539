"""The driver's files as a file system that every node can reach, so that a cluster needs no shared storage."""

import os
from pathlib import Path
from typing import Any

import ray
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def driver_storage() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    depot = (
        ray.remote(Depot).options(num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=3).remote()
    )
    return PyFileSystem(FSSpecHandler(DepotFiles(depot)))


class Depot:
    def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return getattr(self if method == "write" else LocalFileSystem(), method)(*arguments, **keywords)

    def write(self, name: str, offset: int, data: bytes, last: bool) -> None:
        """A file takes its place only once it is whole."""
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        with partial.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if last:
            partial.replace(path)


def _forwarded(method: str) -> Any:
    return lambda self, *arguments, **keywords: ray.get(self.depot.call.remote(method, arguments, keywords))


class DepotFiles(AbstractFileSystem):
    cachable = False
    info, ls, find, mkdir, rm, mv, cat_file, write = map(
        _forwarded, ("info", "ls", "find", "mkdir", "rm", "mv", "cat_file", "write")
    )

    def __init__(self, depot: Any) -> None:
        super().__init__()
        self.depot = depot

    def _open(self, path: str, mode: str = "rb", *_: Any, **__: Any) -> Any:
        return DepotFile(self, path, mode)


class DepotFile(AbstractBufferedFile):
    def _upload_chunk(self, final: bool = False) -> None:
        self.fs.write(self.path, self.offset, self.buffer.getvalue(), final)
