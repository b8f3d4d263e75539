"""What a comparison holds, and what its reader must be told: what differs, what is pooled and what is left out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydash import group_by

from lab.report.methods import methods
from lab.report.run import load_run
from lab.report.scales import References, scale_of
from lab.results.code import changed_files
from lab.results.entrants import Entrant, Source, enter, rivals_by_task
from lab.results.ranking import is_flattered
from lab.results.tasks import ENV_RETURN_NOTE
from lab.results.wording import brief, counted

Concern = tuple[str, list[str]]  # a sentence, and the runs or tasks of which it is true


class Lineup:
    """Reads all that a comparison needs, so that a damaged run is refused before anything is written."""

    def __init__(self, folders: Sequence[Path], references: References | None = None) -> None:
        """A folder is a run's, or a trial's within one."""
        sources: dict[Path, Source] = {}
        self._repeated, self._skipped = [], []
        for folder in folders:
            whole = folder.resolve()
            if is_comparison(folder):
                self._skipped.append(str(folder))
            elif whole in sources:
                self._repeated.append(str(folder))
            elif re.fullmatch(r"t\d+", whole.name) and (whole / "trial.json").is_file():
                sources[whole] = load_run(whole.parent), int(whole.name[1:])
            else:
                sources[whole] = load_run(folder)
        self.sources = list(sources.values())
        self.entrants = enter(self.sources)
        self.tasks = rivals_by_task(self.entrants)
        self.methods = methods(self.entrants)
        scored = rivals_by_task(entrant for entrant in self.entrants if entrant.has_score)
        self.scales = {task: scale_of(task, scored[task], references or {}) for task in self.tasks if task in scored}
        self.concerns = [
            (text, names)
            for text, names in (*self._of_tasks(), *self._of_omissions(), *self._of_pooling(), *self._of_scores())
            if names
        ]

    def _of_tasks(self) -> Iterator[Concern]:
        yield (
            "The runs played different tasks, and scores are set against each other only within one",
            list(self.tasks) if len(self.tasks) > 1 and len(self.sources) > 1 else [],
        )
        yield (
            "The return beneath their wrappers was not logged, so runs with other wrappers count as another task",
            [
                entrant.label
                for rivals in group_by(self.entrants, lambda e: e.env).values()
                if any(e.trial.wrappers != rivals[0].trial.wrappers for e in rivals)
                for entrant in rivals
                if not entrant.trial.knows_env_return
            ],
        )
        yield (
            f"{ENV_RETURN_NOTE} This applies to",
            [
                task
                for task, rivals in self.tasks.items()
                if any(e.trial.unwrapped and e.trial.scored_by == "env_return" for e in rivals)
            ],
        )
        for task, rivals in self.tasks.items():
            files, doubtful = changed_files([e.code for e in rivals]), _maybe_env(rivals)
            differs = f"The runs on {brief(task, 80)} differ in their code"
            yield f"{differs}, so they are different methods. Files", [name for name in files if name not in doubtful]
            yield f"{differs}, and the env may have changed too. Files", doubtful
        yield (
            "Resumed with changed code, so the results mix its versions",
            [f"{e.label} ({', '.join(e.run.changed_files)})" for e in self.entrants if e.run.changed_files],
        )

    def _of_omissions(self) -> Iterator[Concern]:
        yield "Left out, being earlier comparisons", self._skipped
        yield "Given more than once, and counted once", self._repeated
        yield (
            "Without a score, so left out of verdicts and aggregates",
            self._labels(not (e.has_score or e.trial.failed_sessions) for e in self.entrants),
        )
        yield (
            "With failed sessions, so without a score, since the survivors' would flatter it",
            [f"{e.label} ({n} of {len(e.trial.sessions)})" for e in self.entrants if (n := e.trial.failed_sessions)],
        )
        yield (
            "A search counts by its best trial alone",
            [f"{e.label} (1 of {len(e.rivals)})" for e in self.entrants if len(e.rivals) > 1 and not e.variant],
        )
        tuned = {e.task for e in self.entrants if e.variant and e.rivals}
        yield (
            "Not tuned, though others were",
            self._labels(bool(e.variant) and not e.rivals and e.task in tuned for e in self.entrants),
        )

    def _of_pooling(self) -> Iterator[Concern]:
        yield (
            "Pooled as one variant",
            [
                f"{m.label} = {' + '.join(run.label for run in m.runs)}"
                for m in self.methods
                if len({run.run for run in m.runs}) > 1
            ],
        )
        yield (
            "Duplicate seeds, with the same scores as an earlier run's, count once",
            [f"{label} ({counted(n, 'seed')})" for m in self.methods for label, n in m.repeated.items()],
        )
        yield (
            "The same settings, code and seeds as an earlier run but other scores, so kept apart",
            [run.label for method in self.methods if method.disputes for run in method.runs],
        )
        yield (
            "No reference scores, so aggregates are scaled by the best session and move when a run is added. "
            'Set meta.reference_scores, as in {"ENV": [low, high]}, for',
            [task for task, scale in self.scales.items() if not scale.fixed and len(self.tasks) > 1],
        )

    def _of_scores(self) -> Iterator[Concern]:
        entrants = self.entrants
        yield (
            "Did not finish, so the score is the latest there is",
            self._labels(
                not (e.trial.finished or e.trial.failed_sessions)
                or (e.run.status in ("running", "interrupted") and not e.variant)
                for e in entrants
            ),
        )
        yield (
            "The best of a search, on seeds that helped to choose it, so the score is likely too high",
            self._labels(bool(e.rivals and not e.variant and e.has_score and is_flattered(e.rivals)) for e in entrants),
        )
        yield (
            "Scored by training return, for lack of a greedy evaluation",
            self._labels(e.has_score and not e.trial.evaluated for e in entrants),
        )
        yield (
            "Runs differ in length, so the report adds the return at a frame that all reached. On",
            [task for task, rivals in self.tasks.items() if shared_budget(rivals)],
        )

    def _labels(self, chosen: Iterable[bool]) -> list[str]:
        return [entrant.label for entrant, wanted in zip(self.entrants, chosen, strict=True) if wanted]


def is_comparison(folder: Path) -> bool:
    """`data/*` takes in earlier comparisons too."""
    return folder.name.startswith("compare_") and folder.is_dir() and not (folder / "run.json").exists()


def shared_budget(rivals: Sequence[Entrant]) -> int | None:
    """The frames that all runs reached, if some went on for noticeably longer."""
    frames = [entrant.trial.frames for entrant in rivals if entrant.trial.frames and not entrant.trial.offline]
    return min(frames) if frames and min(frames) < 0.95 * max(frames) else None


def _maybe_env(rivals: Sequence[Entrant]) -> list[str]:
    """The differing files that are not known to be only the agent's, or a wrapper that some of the runs lack."""
    codes = [entrant.code for entrant in rivals]
    agent, env = (set().union(*(getattr(code, role) for code in codes)) for role in ("agent", "env"))
    bare = [entrant.code for entrant in rivals if not entrant.trial.wrappers]
    wrappers = env - agent - {name for code in bare for name in code.files} if 0 < len(bare) < len(codes) else set()
    return [name for name in changed_files(codes) if name not in wrappers and (name in env or name not in agent)]
