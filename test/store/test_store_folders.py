"""Finding, locking and labelling a run folder."""

import os

import pytest
from synthetic_runs import train_run

import lab
from lab.store.housekeeping import locked, remove
from lab.store.run_folder import _git_commit


def test_a_run_is_found_from_the_home_folder(tmp_path, monkeypatch):
    path = train_run(tmp_path / "run")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert lab.load_run(f"~/{path.relative_to(tmp_path)}").path == path


def test_checkpoints_stay_if_the_run_has_been_taken_up_again(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    with locked(tmp_path), pytest.raises(lab.SpecError, match="another process is writing"):
        remove(tmp_path, [folder])
    assert folder.is_dir()


@pytest.mark.skipif(os.name == "nt", reason="its git is a shell script")
def test_git_may_complain_in_any_encoding(tmp_path, monkeypatch):
    (git := tmp_path / "git").write_bytes(b"#!/bin/sh\necho 'd\xe9p\xf4t' >&2\nexit 128\n")
    git.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert _git_commit() is None
