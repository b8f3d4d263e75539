"""A run as it is seen and handled from outside: early rows, progress, stop, clean, and searches that go on."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import Report, study_run, train_run

import lab
from lab.cli import main

pytestmark = pytest.mark.slow
SPEC = {
    "agent": {"algorithm": {"name": "PPO", "time_horizon": 64}},
    "env": {"name": "CartPole-v1", "max_frame": 1024},
    "meta": {"max_session": 2, "cores": 1, "log_frequency": 128, "eval": {"episodes": 2, "frequency": 512}},
}


def test_a_long_run_shows_points_at_once_and_stops_when_asked(tmp_path, capsys):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "lab", "demo", "train", "--run-dir", run, "-s", "env.max_frame=1e11"]
    with subprocess.Popen([*map(str, command), "-s", "meta.cores=1"], stderr=subprocess.DEVNULL) as process:
        try:
            while not ((run / "report.html").exists() and (report := Report(run / "report.html")).explorer):
                assert process.poll() is None
                time.sleep(0.3)
            assert "0% done" in report.text and "Written at" in report.text
            assert main([str(run), "clean"]) == 2 and "unfinished (running)" in capsys.readouterr().err
            (row,) = lab.list_runs(tmp_path).to_dict("records")
            assert (row["mode"], row["status"]) == ("train", "running") and 0 < row["progress"] < 0.01
            assert main([str(run), "stop"]) == 0
            assert lab.load_run(run).status == "interrupted" and process.wait(60) == 130
        finally:
            process.kill()
    assert lab.load_run(run).train["frame"].min() < 1024 and any(run.glob("t0/checkpoint/*.pt"))
    with pytest.raises(lab.SpecError, match="interrupted"):
        lab.clean(run)
    assert lab.stop(run) is False and not (run / ".stop").exists()


def test_early_rows_change_no_result(tmp_path):
    def trained(**meta):
        spec = SPEC | {"env": {"name": "CartPole-v1", "max_frame": 204_800}, "meta": {"max_session": 1, **meta}}
        return lab.run(spec | {"agent": {"algorithm": "PPO"}}, data_dir=tmp_path)

    early, plain = trained(), trained(defaults="1.2", log_frequency=1024)
    assert early.train["frame"][:4].tolist() == [512, 1024, 2048, 4096]
    pd.testing.assert_frame_equal(early.eval, plain.eval)
    first = early.train[:3]
    weights = first["episodes"].diff().fillna(first["episodes"][0])
    evenly = [(first["return"] * weights).sum() / weights.sum(), *early.train["return"][3:]]
    assert early.summary["total_reward_ma"][0] == pytest.approx(pd.Series(evenly).mean())


def test_clean_says_what_it_frees_and_keeps_the_rest(tmp_path, capsys):
    run, unfinished = lab.run(SPEC, data_dir=tmp_path), train_run(tmp_path / "other", status="interrupted")
    assert (
        "mujoco" not in (versions := json.loads((run.path / "run.json").read_text("utf-8"))["versions"])
        and "torch" in versions
    )
    before, size = set(run.path.rglob("*")), lab.clean(run, dry_run=True)
    assert size == sum(file.stat().st_size for file in run.path.glob("t0/checkpoint/*")) > 0
    assert main([str(unfinished), str(run.path), "clean"]) == 0
    assert f"freeing {size / 1e6:.1f} MB" in (said := capsys.readouterr()).out and "unfinished" in said.err
    assert before - set(run.path.rglob("*")) == {path for path in before if "checkpoint" in path.parts[-2:]}
    assert len(lab.evaluate(run, 2)) == 2
    with pytest.raises(lab.SpecError, match="init_from"):
        lab.resume(run, {"env.max_frame": 2048})


def test_a_search_grows_and_a_trial_goes_further(tmp_path):
    search = {"agent.net.optim_spec.lr__grid_search": [1e-4, 1e-3, 3e-3]}
    spec = SPEC | {"search": search, "meta": SPEC["meta"] | {"search_keep": 1, "search_retrain": 1}}
    run = lab.run(spec, "search", tmp_path)
    kept = next(number for number in range(3) if (run.path / f"t{number}/checkpoint").exists())
    lost, before = (kept + 1) % 3, run.eval
    further = {number: lab.resume(run, {"env.max_frame": 2048}, trial=number) for number in (kept, lost)}
    pd.testing.assert_frame_equal(lab.load_run(run.path).eval, before)
    with pytest.raises(lab.SpecError, match="gamma: cannot change"):
        lab.resume(run.path / "t0", {"agent.algorithm.gamma": 0.5})
    assert len(list(tmp_path.iterdir())) == 3

    grown = lab.resume(run, {"env.max_frame": 2048})
    assert len(grown.train)  # which is read now
    assert grown.status == "done" and grown.summary["frames"].tolist() == [2048] * 3 + [1024, 2048]
    for number, alone in further.items():
        ours = grown.eval[grown.eval["trial"] == number].drop(columns="trial").reset_index(drop=True)
        pd.testing.assert_frame_equal(ours, alone.eval.drop(columns="trial"))
        assert ours[ours["frame"] <= 1024]["return"].tolist() == before[before["trial"] == number]["return"].tolist()
    assert grown.summary["retrain_score"].dropna().tolist() == [grown.summary["score"][4]]
    assert json.loads((run.path / "best_spec.json").read_text("utf-8"))["env"]["max_frame"] == 2048

    with pytest.raises(lab.SpecError, match="already reached frame 2048"):
        lab.resume(run, {"env.max_frame": 1536}, trial=lost)
    again = lab.resume(run, {"env.max_frame": 3072, "meta.eval.episodes": 7})
    for number in range(3):
        assert json.loads((run.path / f"t{number}/trial.json").read_text("utf-8"))["earlier_budgets"] == [1024, 2048]
        assert json.loads((run.path / f"t{number}/spec.json").read_text("utf-8"))["meta"]["eval"]["episodes"] == 7
        old, new = (
            table[(table["trial"] == number) & (table["frame"] <= 2048)] for table in (grown.train, again.train)
        )
        np.testing.assert_array_equal(old["return"], new["return"])
    assert again.summary["retrain_score"].dropna().tolist() == [again.summary["score"][5]]


def test_a_callback_may_stop_its_own_run(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        lab.run(
            lab.load_spec(SPEC, overrides={"env.max_frame": 1e8}),
            run_dir=tmp_path / "run",
            callback=lambda _: lab.stop(tmp_path / "run"),
        )


def test_variants_are_renamed_and_reordered_after_training(tmp_path, capsys):
    run = study_run(tmp_path / "run", ["PPO", "Aux", "$5 a $day"], {"a": "CartPole-v1"})
    assert main([str(run), "report", "--label", r"Aux=Aux ($\lambda_1$=1)", "--label", "PPO", "--math"]) == 0
    report = Report(lab.write_report(run))
    assert [row["Variant "] for row in report.table("Variant ")] == ["Aux (λ₁=1)", "PPO", "$5 a $day"]
    assert r"\ensuremath{\lambda}\ensuremath{{}_1}" in (run / "table.tex").read_text("utf-8")
    assert main([str(run), "report", "--label", "Aus=x"]) == 2 and "Did you mean 'Aux'" in capsys.readouterr().err
    runs = [train_run(tmp_path / name, name="run", algorithm=name) for name in ("Risky", "Random")]
    assert lab.compare(runs, tmp_path).summary["variant"].tolist() == ["Risky", "Random"]
