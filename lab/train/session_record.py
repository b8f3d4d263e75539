"""What a group keeps about each of its sessions."""

from statistics import fmean
from typing import Any

from lab.core.state import State, Stateful, copied
from lab.env.batch import Episode
from lab.policy.scoring import Totals, add_to
from lab.store.trial_record import Failure, SessionState, Status

_RECENT = 100


class Session(Stateful):
    """One seed's record."""

    unsaved = ("trial", "number")

    def __init__(self, trial: int, number: int) -> None:
        self.trial, self.number = trial, number
        self.status: Status = "running"
        self.frame = 0
        self.failure: tuple[Any, ...] | None = None
        self.episodes = 0
        self.recent: list[float] = []  # the returns of the last 100 episodes
        self.unlogged: Totals = {}  # of the episodes since the last row
        self.evaluation: dict[str, float] | None = None
        self.reported = {"train": 0, "eval": 0}  # the frame of the last row of each kind
        self.policies: dict[str, dict[str, Any]] = {}  # best and last: weights, frame and return
        self.endless = False  # whether one of its evaluations has shown that an episode may never end
        self.changed = False  # whether it has failed or may have reached the goal, and is yet to be reported
        self.next_goal_check = 0  # the earliest frame

    def load_state_dict(self, state: State) -> None:
        """Its policies stay in their saved form, since they only go to files."""
        super().load_state_dict(state | {"policies": {}})
        self.policies = copied(state["policies"])

    @property
    def running(self) -> bool:
        return self.status == "running"

    def count(self, episode: Episode) -> None:
        self.episodes += 1
        self.recent.append(episode.score)
        del self.recent[:-_RECENT]
        add_to(self.unlogged, episode.columns)

    def may_have_reached(self, goal: float, frame: int) -> bool:
        """Training's episodes only suggest it: the short ones end first, and a curriculum's are easier."""
        return len(self.recent) == _RECENT and frame >= self.next_goal_check and sum(self.recent) / _RECENT >= goal

    def state(self) -> SessionState:
        best = self.policies["best"]["return"] if "best" in self.policies else None
        failure = Failure(*self.failure) if self.failure else None
        return SessionState(self.number, self.status, self.frame, best, failure, self.trial)

    @property
    def recent_return(self) -> float | None:
        return fmean(self.recent) if self.recent else None
