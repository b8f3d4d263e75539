"""Consoles that cannot show every character."""

import io
import sys

import pytest

from lab import cli


def printed(monkeypatch, encoding, *words):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding, newline="\n"))
    assert cli.main(words) == 0
    console.flush()
    return console.buffer.getvalue()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_listing_is_whole_on_any_console(monkeypatch, encoding):
    text = printed(monkeypatch, "utf-8", "PPO", "list").decode()
    assert "λ" in text
    assert printed(monkeypatch, encoding, "PPO", "list") == text.encode(encoding, "backslashreplace")


def test_any_mode_escapes_text_and_keeps_the_bytes_of_a_files_name(monkeypatch):
    monkeypatch.setattr(cli, "_carry_out", lambda *_: not print("γ ± 1, in caf\udce9/run"))
    assert printed(monkeypatch, "cp1252", "runs") == b"\\u03b3 \xb1 1, in caf\xe9/run\n"
