import os
import sys

import pytest
import torch
from hypothesis import settings
from ray_guard import guarded

from lab.search import own_ray, ray_process

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_display_and_a_private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DISPLAY", raising=False)
        patch.delenv("WAYLAND_DISPLAY", raising=False)
        if sys.platform != "linux":  # where there is always a display
            patch.setenv("SDL_VIDEODRIVER", "offscreen")
        yield


def pytest_collection_modifyitems(items):
    """Files with a few long tests go first, so that no worker is left running one alone at the end."""
    long_files = ("test_search_local", "test_search_cluster", "test_probes", "test_variants")
    long_files += (
        "test_released_format_1",
        "test_released_format_2",
        "test_resume_command",
        "test_resume_exact",
        "test_report_browser",
    )
    items.sort(key=lambda item: item.path.stem not in long_files)


def pytest_runtest_setup(item):
    for system, is_here in {"posix": os.name == "posix", "linux": sys.platform == "linux"}.items():
        if item.get_closest_marker(system) and not is_here:
            pytest.skip(f"needs {system}")


@pytest.fixture(scope="module", autouse=True)
def no_ray_outlives_its_file():
    yield
    ray_process.close_all()


@pytest.fixture
def shared_ray(monkeypatch):
    """The searches of a file take turns on one private Ray, although each test has its own files and variables."""
    monkeypatch.setattr(own_ray.OwnRay, "is_as_new", lambda *_: True)
    with guarded():
        yield
