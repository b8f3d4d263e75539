"""What follows training, once every choice has been made: the user's rules, the test, and traces of the policy."""

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydash import get, pick

from lab.core.processes import apart, torch_threads
from lab.core.snapshot import current
from lab.ops.streams import Purpose, derive_seed
from lab.policy.behaviour import behaviour
from lab.policy.choosing import best_session, read_policy
from lab.policy.episodes import mean_scores, with_overrides
from lab.policy.saved import SavedPolicy
from lab.report.run import Run
from lab.report.table import ResultTable
from lab.results.trial import SessionResult, TrialResult
from lab.spec.meta_options import MetaOptions
from lab.store.files import write_atomic
from lab.store.housekeeping import STOP
from lab.store.records import read_record
from lab.store.run_folder import RunFolder

_Rows = list[dict[str, Any]]
_OF_THE_RUN = ("test", "traces", "imports")
"""Keys of `meta` that a resume may have changed since a trial of a search ended."""


@torch_threads(1)
def conclude(folder: RunFolder, interrupt: threading.Event, plays: bool) -> None:
    """For the winner of each task, or each cell of a study. Earlier results stay until the policies have changed.

    Unless it `plays`, it only removes those that are out of date.
    """

    def played(work: Callable[..., Any], *arguments: Any) -> Any:
        if interrupt.is_set() or (folder.path / STOP).exists():
            raise KeyboardInterrupt
        return apart(partial(work, *arguments), "Playing the rules and the test")

    run, rules, files = Run(folder.path), _Rows(), dict[Path, str]()
    cells = [TrialResult(run.path, cell["trial"]) for cell in run.record.get("cells", ())]
    chosen = [trial for trial in cells or run.winners.values() if trial.sound_sessions and trial.scores]
    frames = {trial.path.name: [session.frames for session in trial.sessions] for trial in chosen}
    earlier = [path for name in ("t*/test.csv", "t*/behaviour.json", "baselines.csv") for path in run.path.glob(name)]
    for path in earlier if frames != folder.record.get("concluded") else ():
        path.unlink()
    if not plays:
        return
    for trial in chosen:
        changes, tests = {} if cells else pick(run.spec["meta"], *_OF_THE_RUN), _Rows()
        for scored in filter(None, (trial, trial.retraining)):
            for session in scored.sound_sessions if get(scored.spec, "meta.baselines") else ():
                rules += played(_rules_in_evaluation, scored, session, changes)
        for session in trial.sound_sessions:
            policies, own = played(_test, trial, session.number, changes)
            tests, rules = tests + policies, rules + own
        files |= {trial.path / "test.csv": ResultTable(tests).csv()} if tests else {}
        if traces := played(_traces, trial, changes):
            files[trial.path / "behaviour.json"] = json.dumps(traces)
    files |= {run.path / "baselines.csv": ResultTable(rules, ["baseline", "stage", "session"]).csv()} if rules else {}
    for path in {*earlier, *files}:
        write_atomic(path, files[path]) if path in files else path.unlink(missing_ok=True)
    tests_before, is_tested = folder.record.get("tests", 0), any(path.name == "test.csv" for path in files)
    # More sessions or cells are new evidence. Only more training, or a new winner, may follow from the test.
    before = folder.record.get("concluded", {})
    has_moved = any(frames.get(name, [])[: len(own)] != own for name, own in before.items())
    folder.note(concluded=frames, tests=tests_before + (is_tested and (has_moved or not tests_before)))


def _opened(trial: TrialResult, session: int, which: str, changes: dict[str, Any]) -> tuple[SavedPolicy, MetaOptions]:
    """With the run's own code and its present `meta`, which a policy from before a resume lacks."""
    saved = read_policy(trial.path / f"s{session}" / f"{which}.pt", quiet=True)
    meta = read_record(trial.path / "spec.json")["meta"] | changes
    return replace(saved, spec=saved.spec | {"meta": meta}, code=current()), MetaOptions.model_validate(meta)


def _rule_rows(saved: SavedPolicy, meta: MetaOptions, seed: int, episodes: int, stage: str, trial: int) -> _Rows:
    where = {"stage": stage, "session": saved.session}
    return [
        {"baseline": label, **where, **mean_scores(saved, seed, episodes, rule), "trial": trial}
        for label, rule in meta.baselines.items()
    ]


def _rules_in_evaluation(trial: TrialResult, session: SessionResult, changes: dict[str, Any]) -> _Rows:
    """They play the episodes of the session's last evaluation."""
    saved, meta = _opened(trial, session.number, "last", changes)
    seeds = [derive_seed(derive_seed(meta.seed, session.number), int(frame)) for frame in session.eval["frame"][-1:]]
    episodes = meta.eval.final_episodes or meta.eval.episodes
    return [
        row
        for seed in seeds
        for row in _rule_rows(with_overrides(saved, {}), meta, seed, episodes, "eval", trial.number)
    ]


def _test(trial: TrialResult, session: int, changes: dict[str, Any]) -> tuple[_Rows, _Rows]:
    """Of the session's best policy, and of the rules on the same episodes."""
    saved, meta = _opened(trial, session, "best", changes)
    if not meta.test:
        return [], []
    cut = {"max_t": None} if meta.test.env.get("max_t") else {}
    saved.spec["meta"]["eval"] = saved.spec["meta"]["eval"] | {"env": meta.test.env} | cut
    saved, seed = with_overrides(saved, {}), derive_seed(meta.seed, session, Purpose.TEST)
    own = {"session": session, **mean_scores(saved, seed, meta.test.episodes)}
    return [own], _rule_rows(saved, meta, seed, meta.test.episodes, "test", trial.number)


def _traces(trial: TrialResult, changes: dict[str, Any]) -> dict[str, Any] | None:
    saved, meta = _opened(trial, best_session(trial.path), "best", changes)
    wanted = meta.traces is True or (meta.traces == "auto" and bool(meta.baselines or meta.test or trial.limits))
    return behaviour(with_overrides(saved, {}), meta.baselines) if wanted and saved.spaces.agents == 1 else None
