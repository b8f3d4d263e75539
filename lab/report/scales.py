"""What 0 and 1 are on each task, so that scores can be aggregated over tasks."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from pydash import get

from lab.results.entrants import Entrant
from lab.results.reference_scores import known_scores
from lab.results.tasks import scoring_notes

References = Mapping[str, Sequence[float]]


class Scale(NamedTuple):
    zero: float
    one: float
    source: str
    fixed: bool = True
    """Whether it stays as it is when a run is added."""

    def normalised(self, score: Any) -> Any:
        return (score - self.zero) / (self.one - self.zero or 1.0)


def scale_of(task: str, rivals: Sequence[Entrant], given: References) -> Scale:
    first, sign = rivals[0], rivals[0].trial.sign
    for references in (given, *(get(rival.run.spec, "meta.reference_scores") or {} for rival in rivals)):
        for name in (task, *(rival.env_label for rival in rivals), first.env):
            if name in references:
                zero, one = references[name][::sign]
                return Scale(zero, one, "meta.reference_scores")
    env = get(first.trial.spec, "env") or {}
    usual = not (env.get("kwargs") or env.get("max_t") or (first.trial.wrappers and first.trial.scored_by == "return"))
    usual &= not (scoring_notes(first.trial) or env.get("curriculum"))
    if usual and (known := known_scores(first.env)):
        return Scale(*known)
    scores = [score for rival in rivals for score in rival.trial.scores]
    random = [rival.trial.random_return for rival in rivals if rival.trial.random_return is not None]
    if sign < 0:
        return Scale(max(scores), min(scores), "the worst and the best session here", fixed=False)
    if random and fmean(random) < max(scores):
        return Scale(fmean(random), max(scores), "a random policy, and the best session here", fixed=False)
    return Scale(min(scores), max(scores), "the worst and the best session here", fixed=False)
