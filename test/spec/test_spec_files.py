import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from spec_samples import ours, saved

from lab.core.errors import SpecError, SpecWarning
from lab.spec.load import load_spec, load_specs, spec_from_dict
from lab.spec.read import read_file
from lab.store.files import new_folder

pytestmark = pytest.mark.filterwarnings("error::lab.core.errors.SpecWarning")
CLEAN = json.dumps({"café": ours({"agent.algorithm.gamma": 0.0003})}, indent=2, ensure_ascii=False)
YAML = """\
_env: &env {name: Acrobot-v1, max_frame: 1e3}
café:
  agent:
    algorithm: {name: PPO, gamma: 3e-4}
  env:
    <<: *env
    name: CartPole-v1
"""
SAVED_AS = {
    "bom.json": CLEAN.encode("utf-8-sig"),
    "utf16.json": CLEAN.encode("utf-16"),
    "utf16 without a mark.json": CLEAN.encode("utf-16-be"),
    "crlf.json": CLEAN.replace("\n", "\r\n").encode(),
    "comments.json": ("// it's mine\n" + CLEAN.replace('"env"', '/* "x", */ "env"') + " # end").encode(),
    "commas.json": CLEAN.replace("1000", "1000, // more\n").encode(),
    "exponent.json": CLEAN.replace("1000", "1e3").encode(),
    "quoted.json": CLEAN.replace("1000", '"1e3"').encode(),
    "case.json": CLEAN.replace("PPO", "ppo").encode(),
    "json5.json": CLEAN.replace('"env"', "env").replace('"PPO"', "'PPO'").encode(),
    "fenced.json": f"```json\n{CLEAN}\n```\n".encode(),
    "schema.json": CLEAN.replace("{", '{"$schema": "http://x/spec.schema.json",', 1).encode(),
    "déjà vu.txt": CLEAN.encode(),
    "anchors.yaml": YAML.encode(),
    "windows.YML": YAML.replace("\n", "\r\n").encode("utf-16"),
    "pasted.yaml": YAML.replace(": ", ":\xa0").encode(),
    "zero.yaml": YAML.replace("1e3", "01000").encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_AS[name])
    assert load_spec(tmp_path / name).to_dict() == spec_from_dict(json.loads(CLEAN)).to_dict()


def test_a_short_utf_8_file_with_a_symbol_is_not_taken_for_another_encoding(tmp_path):
    (tmp_path / "a.yaml").write_bytes("name: €\nagent: {algorithm: PPO}\nenv: CartPole-v1\n".encode())
    assert read_file(tmp_path / "a.yaml", "a.yaml")["name"] == "€"


def test_windows_1252_is_read_with_a_warning(tmp_path):
    (tmp_path / "old.json").write_bytes(CLEAN.encode("cp1252"))
    with pytest.warns(SpecWarning, match="Windows-1252"):
        assert load_spec(tmp_path / "old.json").name == "café"


def test_text_that_looks_like_syntax_stays_text(tmp_path):
    text = 'a // b /* c */ # d ,} "e" it\'s \\'
    assert load_spec(saved(tmp_path, ours({"env.kwargs.note": text}))).env.kwargs == {"note": text}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '/* one\ntwo */ {"a": 1\n  "b": 2}', "line 3, column 3: expecting ','"),
        ("a.json", "{a: 1, b: 2, c 3}", "line 1, column 16"),
        ("a.json", '{"a": [1,,2]}', "line 1, column 10"),
        ("a.json", "{“a”: 1}", "curly quotes"),
        ("a.json", " \n", "is empty"),
        ("a.json", "[1]", "should be a block of keys"),
        ("a.json", '{"a": NaN}', "a: should be a finite number"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.json", " " * 1_000_001, "larger than 1,000,000 bytes"),
        ("a.yaml", "a:\n\tb: 1", "line 2, column 1: indent with spaces"),
        ("a.yaml", "a: *nowhere", "line 1, column 4"),
        ("a.yaml", "a: !!python/name:math.pi ''", "line 1, column 4: could not determine a constructor"),
        ("a.yaml", "a: &a [*a]", "contains itself"),
        ("a.yaml", "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25)), "50,000"),
        (
            "a.yaml",
            "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(25)),
            "50,000",
        ),
    ],
    ids=range(15),
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(SpecError, match=message) as refusal:
        load_spec(path := saved(tmp_path, text, name))
    assert str(refusal.value).startswith(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"a": {"agent": {"algorithm": "PPO"}, "env": {"name": "x", "name": "y"}}}'),
        ("a.yaml", "a:\n  agent: {algorithm: PPO}\n  env: {name: x, name: y}"),
    ],
)
def test_a_repeated_key_is_reported_and_the_last_counts(tmp_path, name, text):
    with pytest.warns(SpecWarning, match=r"a\.env\.name: repeated key"):
        assert load_spec(saved(tmp_path, text, name)).env.name == "y"


def test_a_spec_is_chosen_by_name(tmp_path):
    path = saved(tmp_path, {"first": ours(), "été": ours({"env.max_frame": 7})})
    assert load_spec(path, unicodedata.normalize("NFD", "été")).env.max_frame == 7
    with pytest.raises(SpecError, match=r"holds 2 specs.*first, été"):
        load_specs(path)
    with pytest.raises(SpecError, match="Did you mean 'first'"):
        load_spec(path, "frist")


def test_a_shipped_spec_loads_by_name_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_spec("demo").name == "demo"
    with pytest.raises(SpecError, match=r"no such file.*Did you mean 'demo'"):
        load_spec("demp")


def test_a_spec_saved_and_loaded_five_times_is_unchanged(tmp_path):
    raw = {"mine": ours({"search": {"agent.algorithm.gamma__uniform": [0.9, 1]}})}
    before = json.dumps(raw)
    first = current = spec_from_dict(raw, {"env.num_envs": 2}).to_dict()
    for _ in range(5):
        current = load_spec(saved(tmp_path, current)).to_dict()
    assert current == first
    assert first["name"] == "mine"
    assert json.dumps(raw) == before


def test_python_values_become_json():
    changes = {"agent.net.hid_layers": (np.int64(3), 4), "env.kwargs": {"file": Path("a/b"), "x": np.ones(2)}}
    resolved = spec_from_dict(ours(changes), {"agent.algorithm.gamma": np.float32(0.5)}).to_dict()
    assert resolved["agent"]["net"]["hid_layers"] == [3, 4]
    assert resolved["agent"]["algorithm"]["gamma"] == 0.5
    assert resolved["env"]["kwargs"] == {"file": str(Path("a/b")), "x": {"$array": [1.0, 1.0], "dtype": "float64"}}
    with pytest.raises(SpecError, match=r"agent\.algorithm\.gamma: "):  # only arguments may be any object
        spec_from_dict(ours({"agent.algorithm.gamma": object()}))


@pytest.mark.parametrize("name", ["../../out", "/etc/x", "..", "a\\..\\b"])
def test_a_name_cannot_lead_outside_the_data_folder(tmp_path, name):
    assert new_folder(tmp_path, spec_from_dict({name: ours()}).name).resolve().parent == tmp_path.resolve()
