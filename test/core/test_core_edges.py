"""Unusual values that the shared helpers meet."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lab
from lab.core.processes import how_it_ended
from lab.core.registry import Choice
from lab.core.row_values import RowNumber
from lab.core.sources import data_named


def test_whole_numbers_that_come_from_a_comparison_keep_their_values_in_each_row():
    weight = (RowNumber(np.array([0.0, 0.5])) > 0) * 5
    assert (weight * torch.ones(2, 1)).tolist() == [[0], [5]]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_comparisons_add_up_in_each_row_as_plain_ones_do(kind):
    weight = RowNumber(kind([0.0, 0.5, 2.0]))
    assert (((weight > 0) + (weight > 1)) * torch.ones(3, 1)).tolist() == [[0], [1], [2]]


def test_secrets_are_filled_in_within_inner_blocks_and_tuples(monkeypatch):
    class Login(lab.Options):
        password: str

    class Server(lab.Options):
        login: Login
        headers: tuple[str, ...]

    monkeypatch.setenv("LAB_TEST_WORD", "sesame")
    written = Server(login={"password": "${env:LAB_TEST_WORD}"}, headers=["Bearer ${env:LAB_TEST_WORD}"])
    filled = Choice("Server", None, written, lab.Options()).with_secrets()
    assert (filled.login.password, filled.headers) == ("sesame", ("Bearer sesame",))
    assert "sesame" not in repr(written)


def test_a_data_file_that_is_named_with_its_drive_is_not_stored(tmp_path):
    """Elsewhere than on Windows, a folder stands in for the drive."""
    folder = tmp_path if tmp_path.drive else tmp_path / "D:"
    folder.mkdir(exist_ok=True)
    for file in (folder / "far.csv", tmp_path / "near.csv"):
        file.write_bytes(b"1")
    source = repr([f"{tmp_path.as_posix() if tmp_path.drive else 'D:'}/far.csv", "/near.csv"]).encode()
    assert [path.name for _, path in data_named(source, [tmp_path])] == ["near.csv"]


def test_a_process_may_be_killed_by_a_signal_that_has_no_name():
    ends = [how_it_ended(SimpleNamespace(exitcode=code)) for code in (-signal.SIGTERM, -40, 3)]
    assert ends == ["was killed by SIGTERM", "was killed by signal 40", "exited with status 3"]
