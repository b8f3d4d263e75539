"""All that can be known of a spec without training it. It writes nothing."""

import warnings

from lab.core.errors import SpecError, SpecWarning
from lab.spaces.spaces import Spaces
from lab.spec.search_space import parse_search
from lab.spec.spec import Spec
from lab.spec.study import study_cells
from lab.train.checks import check, completed
from lab.train.rehearsal import rehearse


def _check_thoroughly(spec: Spec) -> Spaces:
    spaces, _ = check(spec, depth="episode")
    rehearse(spec, spaces)
    return spaces


def verdict(spec: Spec) -> str:
    """Raises SpecError unless it can run."""
    if (spec := completed(spec)).study:
        from lab.experiment.study import check_cells

        check_cells(cells := study_cells(spec), _check_thoroughly)
        tuning = sum(cell.space.trials for cell in cells if cell.space)
        return f"{spec.name}: ok. A study of {len(cells)} cell(s) of {spec.meta.max_session} session(s)" + (
            f", after {tuning:,} trials of tuning." if tuning else "."
        )
    _check_thoroughly(spec)
    sessions = spec.meta.max_session
    verdict = (
        f"{spec.name}: ok. {spec.algorithm.name} on {spec.env.name}, "
        f"{sessions} session{'s' * (sessions > 1)} of {spec.session_frames:,} frames"
    )
    if spec.search:
        try:
            trials = parse_search(spec).trials
            verdict += f"; a search runs {trials:,} trial{'s' * (trials > 1)}"
        except SpecError as error:
            warnings.warn(f"{error} (This stops search, but not train.)", SpecWarning, stacklevel=1)
    return f"{verdict}." + f"\n{spec.explanation}" * bool(spec.choices)
