"""Runs the manual's code blocks, a page at a time, with a hundredth of their frames.

A block with a title is that file. One after a comment `not run` is only parsed.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lab
from lab.cli import main
from lab.report.findings import explanations

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r'^(<!-- not run: .*? -->\n)?```(\w+)(?: title="(.*?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
NEEDS = {"demos": "Box2D", "multi-agent": "mpe2", "policies": "onnxruntime", "tracking": "tensorboard"}
NEEDS |= {"sb3": "Box2D"}
FEWEST_FRAMES = 256
BRIEF = ["meta.max_session=2", "meta.eval.episodes=2", "meta.eval.final_episodes=2", "meta.eval.frequency=1e6"]


def blocks_of(page):
    return BLOCK.findall(PAGES[page].read_text("utf-8"))


def shrunk(text):
    def fewer(found):
        return found[1] + str(max(FEWEST_FRAMES, int(float(found[2])) // 100))

    return re.sub(r'(max_frame"?[=:] ?)([\d_e.]+)', fewer, text)


def run_command(line):
    python, script, *words = shlex.split(shrunk(line), comments=True)
    assert python == "python"
    if script != "run_lab.py":
        return subprocess.run([sys.executable, script, *words], env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode
    if {"train", "search", "study", "dev"} & set(words):
        is_shrunk = "max_frame" in line or (Path(words[0]).is_file() and not words[0].startswith("examples/"))
        words += [] if is_shrunk else ["-s", f"env.max_frame={FEWEST_FRAMES}"]
        words += [word for setting in BRIEF + ["meta.max_trial=4"] * ("search" in words) for word in ("-s", setting)]
    return main(words)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != "benchmarks" and blocks_of(page)])
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch, shared_ray):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lab.report.report.write_graphs", lambda *_, **__: [])
    names = {"__name__": "manual"}
    for not_run, language, title, text in blocks_of(page):
        if title.startswith("examples/"):
            assert set(text.splitlines()) <= set(Path(title).read_text("utf-8").splitlines()), title
        elif title:
            Path(title).write_text(shrunk(text), "utf-8")
        elif language == "json":
            json.loads(text if text.startswith("{") else f"{{{text}}}")
        elif language == "python":
            code = compile(shrunk(text), page, "exec")
            not_run or exec(code, names)
        elif language == "sh" and not not_run:
            for line in text.splitlines():
                assert run_command(line) == 0, line


@pytest.mark.slow
def test_the_site_builds_with_every_link_whole(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "Population-based training" in (tmp_path / "search/search_index.json").read_text("utf-8")


def test_the_links_of_the_readme_lead_somewhere():
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES["README"].read_text("utf-8"))
    assert len(targets) > 5 and [target for target in targets if not (ROOT / target).exists()] == []


def test_each_kind_of_finding_is_explained():
    source = Path(lab.__file__).with_name("results").joinpath("findings.py").read_text("utf-8")
    kinds = set(re.findall(r'yield \(?\s*"(\w+)",', source))
    assert len(kinds) == 13 and kinds <= {heading.lower().replace(" ", "_") for heading in explanations()}
