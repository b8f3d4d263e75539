"""Only a file's own fault counts as damage."""

import errno
import io
from pathlib import Path

import pytest
import torch

from lab.core.errors import SpecError
from lab.store.checkpoints import Checkpoints, Damaged, checkpoint_frames, load_tensors
from lab.store.policy_files import read_policy_file


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path, 0)
    for frame in (1, 2):
        checkpoints.save(frame, {"weights": torch.arange(4.0) * frame})
    return checkpoints


def assert_raises_and_keeps_both(checkpoints, error, monkeypatch):
    for read in (checkpoints.sound_frame, lambda: checkpoints.load(pytest.fail)):
        with pytest.raises(type(error)) as raised:
            read()
        assert raised.value is error
    monkeypatch.undo()
    assert checkpoint_frames(checkpoints.folder.parent) in ([1, 2], [2, 1])
    assert checkpoints.load(pytest.fail)["weights"].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        torch.OutOfMemoryError("CUDA out of memory"),
        AssertionError("Torch not compiled with CUDA enabled"),
        RuntimeError("unable to mmap 64 bytes from file: Cannot allocate memory (12)"),
        RuntimeError("PytorchStreamReader failed reading file data/0: file read failed"),
        OSError(errno.ESTALE, "Stale file handle"),
        MemoryError(),
    ],
    ids=repr,
)
def test_a_fault_of_the_machine_while_loading_leaves_every_checkpoint(checkpoints, error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch, "load", fail)
    assert_raises_and_keeps_both(checkpoints, error, monkeypatch)


@pytest.mark.parametrize("sound_reads", range(12))
def test_a_read_that_fails_is_not_damage_wherever_it_comes(checkpoints, sound_reads, monkeypatch):
    error = OSError(errno.EIO, "Input/output error")

    class Flaky(io.FileIO):
        reads = 0

        def read(self, *size):
            self.reads += 1
            if self.reads == sound_reads + 1:
                raise error
            return super().read(*size)

    monkeypatch.setattr(Path, "open", lambda path, mode: Flaky(path))
    assert_raises_and_keeps_both(checkpoints, error, monkeypatch)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(checkpoints, monkeypatch):
    error = PermissionError(errno.EACCES, "Permission denied")

    def fail(*_):
        raise error

    monkeypatch.setattr("os.listdir", fail)
    monkeypatch.setattr("os.scandir", fail)
    assert_raises_and_keeps_both(checkpoints, error, monkeypatch)


def test_any_changed_byte_is_damage_or_changes_nothing(checkpoints):
    path = checkpoints.paths()[0]
    sound, damaged = path.read_bytes(), 0
    for place in range(len(sound)):
        with path.open("r+b") as file:
            file.write(sound[:place] + bytes([sound[place] ^ 0xFF]) + sound[place + 1 :])
        try:
            assert load_tensors(path)["weights"].tolist() == [0, 2, 4, 6]
        except Damaged:
            damaged += 1
    assert damaged > len(sound) / 2


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), RuntimeError("CUDA error: unknown")])
def test_a_policy_file_that_cannot_be_read_is_not_called_damaged(checkpoints, error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(SpecError, match=r"cannot be read \((Input/output error|RuntimeError: CUDA error: unknown)\)"):
        read_policy_file(checkpoints.paths()[0])
