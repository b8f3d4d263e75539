import gc
import os
import sys
import time
from functools import partial

import psutil
import pytest

from lab.core import waiting
from lab.core.waiting import importing, on_all_cores

forks = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@forks
def test_calls_are_shared_out_and_their_results_keep_their_order():
    before = psutil.Process().children()
    numbers, processes = zip(*on_all_cores([lambda n=n: (n, os.getpid()) for n in range(21)]), strict=True)
    assert numbers == tuple(range(21)) and len(set(processes)) > 1
    assert psutil.Process().children() == before and on_all_cores([]) == []


@forks
@pytest.mark.parametrize("mishap", [partial(os._exit, 1), partial(time.sleep, 600), partial(int, "x")])
def test_what_a_fork_does_not_bring_is_done_here(mishap, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0.1)
    here, before = os.getpid(), psutil.Process().children()
    assert on_all_cores([lambda n=n: n if os.getpid() == here else mishap() for n in range(4)]) == [0, 1, 2, 3]
    assert psutil.Process().children() == before


def test_an_error_is_raised_as_it_is():
    with pytest.raises(ValueError, match="'x'"):
        on_all_cores([partial(int, "1"), partial(int, "x")])


@pytest.mark.parametrize("enabled", [True, False])
def test_importing_leaves_the_collector_as_it_was(enabled, monkeypatch):
    frozen = gc.get_freeze_count()
    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(ImportError), importing():
            monkeypatch.setitem(sys.modules, "newly_imported", sys)
            raise ImportError
        assert gc.isenabled() == enabled and gc.get_freeze_count() <= frozen
    finally:
        gc.enable()
