"""What follows training, once every choice has been made: the user's rules, the test, and traces of the policy."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from pydash import pick

from lab.core.processes import apart, torch_threads
from lab.core.snapshot import current
from lab.ops.streams import Purpose, derive_seed
from lab.policy.behaviour import behaviour
from lab.policy.choosing import best_session, read_policy
from lab.policy.episodes import mean_scores, with_overrides
from lab.policy.saved import SavedPolicy
from lab.report.run import Run
from lab.report.table import ResultTable
from lab.results.trial import TrialResult
from lab.spec.meta_options import MetaOptions
from lab.store.files import write_atomic
from lab.store.records import read_record, write_json
from lab.store.run_folder import RunFolder

log = logging.getLogger("lab")
Rows = list[dict[str, Any]]
_OF_THE_RUN = ("test", "baselines", "traces", "imports")
"""Keys of `meta` that a resume may have added since a trial ended."""


@torch_threads(1)
def conclude(folder: RunFolder) -> None:
    """For the winner of each task, or each cell of a study. A resume that trains further does it all again."""
    run, rules, tested = Run(folder.path), list[dict[str, Any]](), False
    for stale in (
        *folder.path.glob("t*/test.csv"),
        *folder.path.glob("t*/behaviour.json"),
        folder.path / "baselines.csv",
    ):
        stale.unlink(missing_ok=True)
    cells = [TrialResult(run.path, cell["trial"]) for cell in run.record.get("cells", ())]
    for trial in cells or [ordered[0] for ordered in run.tasks.values()]:
        changes = {} if cells else pick(run.spec["meta"], *_OF_THE_RUN)
        if not (trial.sound_sessions and trial.scores):
            continue
        for scored in filter(None, (trial, trial.retraining)):
            rules += apart(partial(_rules_in_evaluation, scored, changes), "A rule")
        policies, own = apart(partial(_test, trial, changes), "The test")
        if policies:
            write_atomic(trial.path / "test.csv", ResultTable(policies).csv())
            rules, tested = rules + own, True
        if traces := apart(partial(_traces, trial, changes), "Tracing the policy"):
            write_json(trial.path / "behaviour.json", traces)
    if rules:
        write_atomic(folder.path / "baselines.csv", ResultTable(rules, ["baseline", "stage", "session"]).csv())
    if tested:
        folder.note(tests=folder.record.get("tests", 0) + 1)


def _opened(trial: TrialResult, session: int, which: str, changes: dict[str, Any]) -> tuple[SavedPolicy, MetaOptions]:
    """With the run's own code and its present `meta`, which a policy from before a resume lacks."""
    saved = read_policy(trial.path / f"s{session}" / f"{which}.pt", quiet=True)
    meta = read_record(trial.path / "spec.json")["meta"] | changes
    return replace(saved, spec=saved.spec | {"meta": meta}, code=current()), MetaOptions.model_validate(meta)


def _rule_rows(saved: SavedPolicy, meta: MetaOptions, seed: int, episodes: int, stage: str, trial: int) -> Rows:
    where = {"stage": stage, "session": saved.session}
    return [
        {"baseline": label, **where, **mean_scores(saved, seed, episodes, rule), "trial": trial}
        for label, rule in meta.baselines.items()
    ]


def _rules_in_evaluation(trial: TrialResult, changes: dict[str, Any]) -> Rows:
    """They play the episodes of each session's last evaluation."""
    rows = []
    for session in (one for one in trial.sound_sessions if len(one.eval["frame"])):
        saved, meta = _opened(trial, session.number, "last", changes)
        seed = derive_seed(derive_seed(meta.seed, session.number), int(session.eval["frame"][-1]))
        episodes = meta.eval.final_episodes or meta.eval.episodes
        rows += _rule_rows(with_overrides(saved, {}), meta, seed, episodes, "eval", trial.number)
    return rows


def _test(trial: TrialResult, changes: dict[str, Any]) -> tuple[Rows, Rows]:
    """Of each session's best policy, and of the rules on the same episodes."""
    policies, rules = [], []
    for session in trial.sound_sessions:
        saved, meta = _opened(trial, session.number, "best", changes)
        if meta.test:
            saved.spec["meta"]["eval"] = saved.spec["meta"]["eval"] | {"env": meta.test.env}
            saved, seed = with_overrides(saved, {}), derive_seed(meta.seed, session.number, Purpose.TEST)
            policies.append({"session": session.number, **mean_scores(saved, seed, meta.test.episodes)})
            rules += _rule_rows(saved, meta, seed, meta.test.episodes, "test", trial.number)
    return policies, rules


def _traces(trial: TrialResult, changes: dict[str, Any]) -> dict[str, Any] | None:
    saved, meta = _opened(trial, best_session(trial.path), "best", changes)
    wanted = meta.traces is True or (meta.traces == "auto" and bool(meta.baselines or meta.test or trial.limits))
    return behaviour(with_overrides(saved, {}), meta.baselines) if wanted and saved.spaces.agents == 1 else None
