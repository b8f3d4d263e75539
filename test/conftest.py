import pytest
import torch
from hypothesis import settings
from ray_guard import guarded

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_display_and_a_private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DISPLAY", raising=False)
        patch.delenv("WAYLAND_DISPLAY", raising=False)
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


@pytest.fixture(scope="module")
def modules_ray():
    started = []
    yield started
    for process in started:
        type(process).close(process)


@pytest.fixture
def shared_ray(modules_ray, monkeypatch):
    """The searches of a file take turns on one private Ray, and so on workers that have started already."""
    from lab.search import ray_process

    def shared(address, start=ray_process.RayProcess):
        if not modules_ray:
            modules_ray.append(start(address))
            modules_ray[0].close = lambda: None
        return modules_ray[0]

    monkeypatch.setattr(ray_process, "RayProcess", shared)
    with guarded():
        yield
