"""Refuses what cannot run on Ray, before anything is written."""

import contextlib
import threading
from collections.abc import Callable

from lab.errors import SpecError
from lab.experiment.events import Callback
from lab.experiment.interruption import stopping_at_once
from lab.experiment.plan import check
from lab.experiment.run_folder import RunFolder
from lab.experiment.search.batch import Driver
from lab.experiment.search.placement import Placement
from lab.experiment.search.ray_session import find_nodes, ray_session
from lab.experiment.user_code import keep_code
from lab.processes import torch_threads
from lab.spec.search_space import parse_search
from lab.spec.spec import Spec, blaming


def prepare_on_ray(
    spec: Spec, mode: str, callback: Callback | None, ray_address: str | None, resuming: bool = False
) -> Callable[[RunFolder, threading.Event], str]:
    """The work of a search, or of `train` on a cluster. Ray runs only while that work does."""
    if mode == "dev":
        raise SpecError("ray_address: a dev run stays on this machine. Remove it, or use train or search.")
    space = parse_search(spec) if mode == "search" else None
    spaces, _ = check(spec, resuming=resuming)
    nodes = find_nodes(ray_address)
    with blaming(spec.source), torch_threads(1):
        placement = Placement(spec, spaces, nodes)

    def work(folder: RunFolder, interrupt: threading.Event) -> str:
        with contextlib.ExitStack() as stack:
            with stopping_at_once(interrupt):
                session = stack.enter_context(ray_session(ray_address))
            from lab.experiment.search.experiment import Search, train

            # Each new worker reads the files afresh.
            stack.callback(keep_code, folder.path, spec, folder.record, "while this run trained")
            driver = Driver(spec, folder, session, placement, interrupt, callback)
            return Search(space, driver).run() if space else train(driver)

    return work
