"""`lab.compare`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from lab.core.errors import SpecError, suggest
from lab.report.compare import SUMMARY_COLUMNS, summary_rows, write_comparison
from lab.report.notebook import lineup_html
from lab.report.scales import References
from lab.results.lineup import Lineup, is_comparison
from lab.results.summary import columns_with_own
from lab.store.files import new_folder


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` wrote."""

    path: Path
    """The folder with report.html, the tables and the graphs."""
    summary: pd.DataFrame = field(repr=False)
    """A row for each variant on each env."""
    lineup: Lineup = field(repr=False)

    def _repr_html_(self) -> str:
        return lineup_html(self.path.name, self.summary, self.lineup)


def compare(
    paths: Iterable[str | PathLike[str]],
    data_dir: str | PathLike[str] = "data",
    *,
    reference_scores: References | None = None,
) -> Comparison:
    """One report over run folders, or trials in them, in a new folder under `data_dir`."""
    given = [paths] if isinstance(paths, str | PathLike) else paths
    folders = [Path(getattr(path, "path", path)).expanduser() for path in given]
    if sum(not is_comparison(folder) for folder in folders) < 2:
        raise SpecError("compare takes two or more run folders, or trials in them: RUN_DIR RUN_DIR/t3... compare")
    for name, scores in _as_block(reference_scores or {}).items():
        numbers = isinstance(scores, list | tuple) and all(type(score) in (int, float) for score in scores)
        if not (numbers and len(scores) == 2 and -math.inf < scores[0] < scores[1] < math.inf):
            raise SpecError(f"meta.reference_scores.{name}: should be two numbers, [low, high].")
    lineup = Lineup(folders, reference_scores or {})
    envs = [*lineup.tasks, *(name for entrant in lineup.entrants for name in (entrant.env, entrant.env_label))]
    for name in (name for name in reference_scores or () if name not in envs):
        raise SpecError(f"meta.reference_scores.{name}: is no env of these runs. {suggest(name, envs)}")
    write_comparison(lineup, folder := new_folder(Path(data_dir).expanduser(), "compare"))
    return Comparison(
        folder, pd.DataFrame(rows := summary_rows(lineup), columns=columns_with_own(SUMMARY_COLUMNS, rows)), lineup
    )


def _as_block(references: References) -> References:
    if not isinstance(references, dict):
        raise SpecError('meta.reference_scores: should be a block, such as {"MyEnv-v0": [0, 100]}.')
    return references
