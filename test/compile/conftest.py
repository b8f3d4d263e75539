import pytest


@pytest.fixture
def traced(monkeypatch):
    """Runs traced graphs as they are. That freezes what machine code would, without the wait for it."""
    monkeypatch.setattr(
        "lab.compile.machine_code.machine_code", lambda graph, _, state: lambda tensors: graph(*tensors, *state)
    )
