"""Run folders with made-up learning curves."""

import json
import re
import zlib
from html.parser import HTMLParser

import numpy as np
import pandas as pd
from pydash import set_

from lab.report.comparison import comparison_page, write_comparison
from lab.report.page import _figure
from lab.report.report import page_of
from lab.report.run import Run
from lab.results.comparison import ComparisonResult
from lab.results.ranking import standings
from lab.results.trial import read_trials

TRAIN_HEADER = "session,frame,opt_step,wall_t,episodes,return,length,policy_loss,value_loss,entropy,lr"
EVAL_HEADER = "session,frame,return,length"
HOSTILE = '=1+1</script><img src=x onerror="console.error(1)"><a href="x">[red]$\\bad{$ %{x} 学\x1b[2J'


def make_spec(name="demo", algorithm="PPO", env="CartPole-v1", lr=3e-4, seed=0):
    return {
        "name": name,
        "agent": {"algorithm": {"name": algorithm, "gamma": 0.99}, "net": {"type": "MLPNet", "optim_spec": {"lr": lr}}},
        "env": {"name": env, "num_envs": 4, "max_frame": 100_000},
        "meta": {"max_session": 4, "seed": seed, "eval": {"episodes": 10, "frequency": 10_000}},
        "search": {},
    }


def write_run(path, *, mode="train", status="done", errors=(), **spec):
    path.mkdir(parents=True)
    (path / "spec.json").write_text(json.dumps(make_spec(**spec)))
    record = {"format_version": 1, "name": spec.get("name", "demo"), "mode": mode, "status": status}
    record |= {"created": "2026-01-02T03:04:05", "seeds": {}, "versions": {"torch": "2.13.0"}, "git_commit": None}
    (path / "run.json").write_text(json.dumps(record | {"errors": list(errors)}))
    return path


def write_trial(run, number, train, evaluations, *, statuses, first_seed=0, **record):
    """A trial from rows. Short training rows leave their last cells empty."""
    folder = run / f"t{number}"
    folder.mkdir()
    (folder / "spec.json").write_text((run / "spec.json").read_text("utf-8"))
    for name, header, rows in (("train.csv", TRAIN_HEADER, train), ("eval.csv", EVAL_HEADER, evaluations)):
        lines = [",".join(map(str, row)) + "," * (header.count(",") + 1 - len(row)) for row in rows]
        (folder / name).write_text("\n".join([header, *lines]) + "\n")
    sessions = [
        {"session": i, "seed": first_seed + i, "status": status, "frame": 0} for i, status in enumerate(statuses)
    ]
    defaults = {"format_version": 1, "trial": number, "status": "failed" if "failed" in statuses else "done"}
    defaults |= {"stop_reason": None, "searched": {}, "retrain_of": None, "shared_model": False, "random_return": 20.0}
    defaults |= {"device": "cpu", "errors": [], "sessions": sessions}
    (folder / "trial.json").write_text(json.dumps(defaults | record))
    return folder


def add_trial(run, number, scores, *, frames=100_000, rows=20, statuses=None, evaluate=True, speed=8.0, **record):
    """A trial whose sessions rise to the given final evaluations. A failed session ends half way."""
    statuses = statuses or [record.get("status", "done")] * len(scores)
    start = record.get("random_return", 20.0) or 0.0
    rng = np.random.default_rng([number, rows, int(speed * 100)])
    train, evaluations = [], []
    for session, (score, status) in enumerate(zip(scores, statuses, strict=True)):
        middle, last = rng.uniform(2.5, 4) / speed, max(rows // 2, 1) if status == "failed" else rows
        for row in range(1, last + 1):
            frame, done = frames * row // rows, row / rows
            level = start + (score - start) / (1 + np.exp(-1.5 * speed * (done - middle)))
            noisy = round(level + (level - start) * rng.normal(-0.08, 0.06), 3)
            losses = [rng.normal(-0.01, 0.004), 60 * np.exp(-3 * done) * rng.uniform(0.7, 1.3), 0.69 - 0.2 * done]
            updates = [*np.round(losses, 5), 3e-4 * (1 - done)] if row > 1 else []
            train.append([session, frame, frame // 10, frame / 500 / speed, 7 * row, noisy, abs(noisy), *updates])
            if evaluate and (row == last or row % max(rows // 10, 1) == 0):
                evaluations.append([session, frame, score if row == last else round(level, 3), 100])
    return write_trial(run, number, train, evaluations, statuses=statuses, **record)


def train_run(path, scores=(480, 500, 430, 490), trial=None, **run):
    add_trial(write_run(path, **run), 0, scores, **(trial or {}))
    return path


def edit(file, values):
    """Sets values by dotted path in a JSON file."""
    content = json.loads(file.read_text("utf-8"))
    for path, value in values.items():
        set_(content, path, value)
    file.write_text(json.dumps(content))


def with_bonus(trial, bonus, *, logged=True):
    """Puts a trial under a wrapper that adds to its returns."""
    edit(trial / "spec.json", {"env.wrappers": [{"name": "Bonus", "kwargs": {"bonus": bonus}}]})
    for file in (trial / "train.csv", trial / "eval.csv"):
        table = pd.read_csv(file)
        table = table.assign(env_return=table["return"]) if logged else table
        table.assign(**{"return": table["return"] + bonus}).to_csv(file, index=False)


def ranked_trials(run):
    return [trial.number for trial in standings(read_trials(run.path)) if trial.scored]


def compare(folder, *runs, graphs=False):
    (out := folder / "out").mkdir()
    path = write_comparison(result := ComparisonResult(runs), out, graphs).path
    return Report(path / "report.html", comparison_page(result, out)), pd.read_csv(out / "summary.csv")


def search_run(path, count, *, rows=20, name="tuning"):
    """The score depends on lr, a little on the layers and not on gamma. The three best are trained again."""
    run = write_run(path, mode="search", name=name)
    rng = np.random.default_rng(0)
    finished = {}
    for number in range(count):
        lr, layers = 10 ** rng.uniform(-5, -2), [[32], [64, 64], [256, 256]][number % 3]
        searched = {"agent.net.optim_spec.lr": lr, "agent.algorithm.gamma": rng.uniform(0.9, 0.999)}
        searched |= {"agent.net.hid_layers": layers}
        level = 40 + 380 * np.exp(-((np.log10(lr) + 3.3) ** 2)) + 20 * len(layers)
        scores = rng.normal(level, 0.07 * level, 4).round(1)
        if number % 11 == 5:
            error = {"trial": number, "session": 1, "frame": 50_000, "field": "reward", "message": "The reward is NaN."}
            statuses = ["done", "failed", "done", "done"]
            add_trial(run, number, scores, rows=rows, searched=searched, statuses=statuses, errors=[error])
        elif level < 150 and number % 2:
            pruned = {"status": "stopped", "stop_reason": "pruned", "frames": 30_000, "rows": max(rows // 3, 1)}
            add_trial(run, number, scores / 2, searched=searched, **pruned)
        else:
            add_trial(run, number, scores, rows=rows, searched=searched)
            finished[number] = scores.mean(), searched
    for place, number in enumerate(sorted(finished, key=lambda number: -finished[number][0])[:3]):
        score, searched = finished[number]
        scores = rng.normal(0.95 * score, 25, 4).round(1)
        add_trial(run, count + place, scores, rows=rows, searched=searched, retrain_of=number, first_seed=100)
    return run


def hostile_search(path):
    error = {"trial": 0, "session": 0, "env": None, "frame": 1, "field": HOSTILE, "message": HOSTILE}
    run = write_run(path, mode="search", name=HOSTILE, algorithm=HOSTILE, env=HOSTILE, errors=[error])
    for number in range(4):
        searched = {HOSTILE: HOSTILE if number % 2 else "-cmd", "env.kwargs.gravity": -9.5 - number}
        add_trial(run, number, [-100 - number, -110], searched=searched, random_return=None)
    return run


def unpacked(text):
    digits = np.frombuffer(text.replace("~", "<").encode(), np.uint8).reshape(-1, 5) - 40
    return zlib.decompressobj().decompress((digits @ 85 ** np.arange(5)).astype("<u4").tobytes()[4:])


class Report(HTMLParser):
    """What a report shows: its text, its tables as lists of dicts, its explorer, and each chart's figures by name.

    Charts that are only drawn into files are taken from `page`, or from that of the run which holds the report.
    """

    def __init__(self, path, page=None):
        super().__init__()
        self.tags, self.text, self._tables, self._plots, self._tag = [], "", [], [], None
        self.feed(path.read_text(encoding="utf-8"))
        self.tables = [[dict(zip(rows[0], row, strict=True)) for row in rows[1:]] for rows in self._tables]
        page = page or ((path.parent / "run.json").exists() and page_of(Run(path.parent)))
        filed = [chart for chart in page.filed if chart.panels] if page else []
        self.charts = {chart.name: list(map(_figure, chart.panels)) for chart in filed}
        for name, figure in zip(self._plots, self._data["figures"], strict=True):
            self.charts.setdefault(name, []).append(figure)
        self.explorer, self.figures = self._data["explorer"], self._data["figures"]

    def table(self, heading):
        return next(table for table in self.tables if table and heading in table[0])

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if not (tag == "a" and re.fullmatch(r"#finding-\w+", attrs.get("href", ""))):  # the page's only own links
            self.tags.append(tag)
        if tag == "table":
            self._tables.append([])
        elif tag == "tr":
            self._tables[-1].append([])
        elif tag in ("td", "th"):
            self._tables[-1][-1].append("")
        elif tag == "figure":
            self._chart = attrs["id"]
        elif attrs.get("class") == "plot":
            self._plots.append(self._chart)
        if tag not in ("span", "input", "a"):
            self._tag = attrs.get("id", tag)

    def handle_endtag(self, tag):
        if tag != "span":
            self._tag = None

    def handle_data(self, data):
        if self._tag == "data":
            self._data = json.loads(unpacked(data))
        elif self._tag not in ("script", "style", "numbers", "plotly"):
            self.text += data + " "
        if self._tag in ("td", "th"):
            self._tables[-1][-1][-1] += data


def study_run(path, variants, envs, seeds=5, tuning=0):
    """Each variant scores a little less than the one before. `envs` maps labels to names."""
    run, rng, cells = write_run(path, mode="study"), np.random.default_rng(0), []
    for env, name in envs.items():
        for place, variant in enumerate(variants):
            first, level = len(cells) * (1 + tuning), 470 - 45 * place + rng.normal(0, 25)
            cells.append(
                {"variant": variant, "env": env, "trial": first, "tuning": [*range(first + 1, first + 1 + tuning)]}
            )
            for draw in range(1 + tuning):
                labels = {"variant": variant, "env": env} | ({"searched": {"agent.lr": max(draw, 1)}} if tuning else {})
                labels |= {"tuning": True} if draw else {"retrain_of": first + 1} if tuning else {}
                scores = [level - 20 * (place + 1) * (draw - 1)] if draw else rng.normal(level, 25, seeds)
                edit(
                    add_trial(run, first + draw, scores, speed=8 - place / 2, **labels) / "spec.json",
                    {"env.name": name},
                )
    edit(run / "run.json", {"cells": cells})
    return run
