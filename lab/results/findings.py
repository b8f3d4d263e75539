"""Why a trial did badly, read from its logs: each finding with its evidence, and a setting to try.

Some signs, such as low entropy, are also those of a policy that has solved its task. They count only in a trial that is
doing badly: by its own curves, by its env's reference scores, or beside the best trial of its run.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pydash import get

from lab.core.limits import excess
from lab.results.curves import resampled
from lab.results.trial import TrialResult
from lab.results.wording import brief, counted, listed, rough

PARTS = 20
"""Training is judged in this many stretches."""
FEWEST_ROWS, FEWEST_EPISODES = 5, 10
Remarks = Iterator[tuple[str, str]]


class Finding(NamedTuple):
    trial: int
    kind: str
    message: str


def findings_of(trials: Sequence[TrialResult], reference: tuple[float, float] | None = None) -> list[Finding]:
    """Of the trials on one task. `reference` has its poor score and its good one, if those are known."""
    leader = max((trial.merit for trial in trials if trial.scored), default=math.nan)
    return [
        Finding(trial.number, *remark) for trial in trials for remark in Examination(trial, leader, reference).remarks()
    ]


class Examination:
    def __init__(self, trial: TrialResult, leader: float, reference: tuple[float, float] | None) -> None:
        self.trial, self.leader, self.reference, self.sign = trial, leader, reference, trial.sign
        self.sessions = trial.sound_sessions
        self.lr = f"agent.net.optim_spec.lr, which is {brief(get(trial.spec, 'agent.net.optim_spec.lr'))}"

    def remarks(self) -> Remarks:
        trial = self.trial
        for error in trial.record.get("errors", [])[:1]:
            advice = f" Lower {self.lr}." if "diverged" in error["message"] or "finite" in error["message"] else ""
            failed = (
                f"{trial.failed_sessions} of {counted(len(trial.sessions), 'session')} failed"
                if trial.sessions
                else "It failed"
            )
            yield "error", f"{failed}: {error['message'].rstrip('.')}.{advice}"
        if not self.sessions or trial.algorithm == "Random" or trial.stop_reason == "stop_at_return":
            return
        if trial.frames and (silence := list(self.no_reward())):
            yield from silence
            return
        if self.frames.size < FEWEST_ROWS:
            return
        yield from self.diverging_values()
        if trial.status in ("running", "interrupted"):  # how it ends is yet to be seen
            return
        # Under a limit, the return has to fall, and random play may earn much by breaking it.
        symptoms = [*self.over_limit()] if trial.limits else [*self.collapse()] or [*self.no_better_than_random()]
        symptoms += [*self.split_seeds(), *([] if trial.limits else self.greedy_gap())]
        yield from symptoms
        if symptoms or self.is_far_behind or self.has_done_better:
            yield from [*self.early_certainty(), *self.stuck_actions(), *self.dormancy()] or self.useless_values()
        if trial.status == "done" and not symptoms:
            yield from self.still_rising()

    # What the checks read. Higher is better in all of it.

    @cached_property
    def frames(self) -> np.ndarray:
        return resampled(self.trial, "train", ["return"], PARTS)[0]

    def column(self, name: str) -> np.ndarray:
        """`[session, stretch]`, with NaN where nothing is known."""
        return resampled(self.trial, "train", [name], PARTS)[1][0]

    @cached_property
    def returns(self) -> np.ndarray:
        return self.sign * self.column("return")

    @cached_property
    def curve(self) -> np.ndarray:
        """The mean over sessions, from where it is known."""
        return _known(_mean(self.returns))

    @cached_property
    def episodes(self) -> float:
        """Of a session."""
        return fmean(session.train["episodes"].max(initial=0) for session in self.sessions)

    @cached_property
    def noise(self) -> np.ndarray:
        """The standard deviation of an episode's return, in the first third of training and in the last."""
        thirds: list[list[float]] = [[], []]
        for log in (session.train for session in self.sessions):
            counts, known = np.diff(log["episodes"], prepend=0), ~np.isnan(log["return"])
            counts = counts[known].clip(min=1)
            steps = np.abs(np.diff(log["return"][known])) / np.sqrt(1 / counts[1:] + 1 / counts[:-1])
            for own, part in zip(thirds, (steps[: len(steps) // 3 + 1], steps[-len(steps) // 3 :]), strict=True):
                own.extend(part)
        return np.array([math.sqrt(fmean(np.square(own))) if own else math.nan for own in thirds])

    @cached_property
    def start(self) -> float:
        """What it takes no learning to get."""
        random = self.trial.random_return
        return self.sign * random if random is not None else float(self.curve[0]) if self.curve.size else math.nan

    @cached_property
    def final(self) -> float:
        """The better of its score and of where its training ended."""
        return float(np.nanmax([-math.inf, self.trial.merit, *self.curve[-1:]]))

    @property
    def is_far_behind(self) -> bool:
        poor, good = (self.sign * x for x in self.reference) if self.reference else (self.start, self.leader)
        return self.trial.merit < (min(poor, good) + max(poor, good)) / 2 and good - poor > self.noise[0]

    @property
    def has_done_better(self) -> bool:
        """Whether its play has settled far below what some earlier episodes paid."""
        rows = _known(np.concatenate([self.sign * session.train["return"] for session in self.sessions]))
        margin = max((self.final - self.start) / 2, 6 * self.noise[1])
        return bool(rows.size and rows.max() > self.final + margin)

    def shown(self, merit: float) -> str:
        return rough(self.sign * merit)

    # Symptoms

    def no_reward(self) -> Remarks:
        logs = [log for session in self.trial.logged_sessions for log in (session.train, session.eval)]
        returns = _known(np.concatenate([log["return"] for log in logs]))
        if (
            returns.size
            and not returns.any()
            and self.trial.scored_by in ("return", "env_return")
            and not self.trial.offline
        ):
            yield (
                "no_reward",
                (
                    f"Every return in {self.trial.frames:,} frames was 0, so there was nothing to learn from. Check "
                    "that the env pays at all. If its reward is only hard to find, raise env.max_frame, or add "
                    "agent.demos or an env.curriculum."
                ),
            )

    def no_better_than_random(self) -> Remarks:
        if self.episodes < FEWEST_EPISODES or self.curve.size < FEWEST_ROWS or get(self.trial.spec, "meta.eval.env"):
            return
        third, noise = max(1, self.curve.size // 3), self.noise[0]
        gain, error = (
            self.curve[-third:].mean() - self.curve[0],
            noise * math.sqrt(25 / self.episodes / len(self.sessions)),
        )
        is_known = self.trial.random_return is not None
        if not is_known and (get(self.trial.spec, "meta.init_from") or get(self.trial.spec, "env.curriculum")):
            return
        if self.final <= self.start - noise / 2 or (self.final <= self.start + noise / 2 and gain <= 3 * error):
            other = "a random policy gets" if is_known else "it began at"
            yield (
                "no_better_than_random",
                (
                    f"It scores {self.shown(self.trial.merit)}, and {other} {self.shown(self.start)}. Check that the "
                    f"observation shows what the reward depends on. Then try {self.pace_advice}, or a larger "
                    "env.max_frame."
                ),
            )

    @property
    def pace_advice(self) -> str:
        rate = get(self.trial.spec, "agent.net.optim_spec.lr")
        way = (
            "another" if not isinstance(rate, float) or 5e-5 < rate < 5e-3 else "a higher" if rate < 1e-3 else "a lower"
        )
        return f"{way} {self.lr}"

    def collapse(self) -> Remarks:
        if (
            self.curve.size < FEWEST_ROWS
            or get(self.trial.spec, "env.curriculum")
            or get(self.trial.spec, "meta.eval.env")
        ):
            return
        held = np.minimum(self.curve[1:], self.curve[:-1])  # one lucky stretch is no peak
        peak, error = held.max(), np.nanmax(self.noise) * math.sqrt(PARTS / max(1, self.episodes) / len(self.sessions))
        lost = peak - self.final
        if lost > max((peak - self.start) / 2, 4 * error) and peak - self.start > 4 * error:
            frame = self.frames[-self.curve.size :][held.argmax()]
            yield (
                "collapse",
                (
                    f"Its training return reached {self.shown(peak)} near frame {frame:,.0f}, and ended at "
                    f"{self.shown(self.curve[-1])}. best.pt holds the best policy that was evaluated. Lower "
                    f"{self.lr}, or let it fall with agent.net.lr_scheduler_spec."
                ),
            )

    def over_limit(self) -> Remarks:
        trial, limits = self.trial, self.trial.limits
        nearest = [
            min((over, at, row) for row, over in enumerate(own))
            for at, one in enumerate(self.sessions)
            if (own := trial.excesses(one))
        ]
        if over := [one for one in nearest if one[0]]:
            _, at, row = min(over)
            costs = {key: self.sessions[at].eval[f"info.{key}"][row] for key in limits}
            key = max(limits, key=lambda key: excess({key: limits[key]}, {f"info.{key}": costs[key]}))
            other = " The limit is kept on the training env, so it must mean the same there." * bool(
                get(trial.spec, "meta.eval.env")
            )
            yield (
                "over_limit",
                (
                    f"In {len(over)} of {counted(len(nearest), 'session')}, no policy kept within env.constraints. The "
                    f"nearest had {brief(key)} at {rough(costs[key])}, against a limit of {rough(limits[key])}. Check "
                    f"that some policy can keep it, or raise env.max_frame.{other}"
                ),
            )

    def split_seeds(self) -> Remarks:
        if len(merits := np.sort(self.trial.merits)) < 3 or not np.isfinite(merits).all():
            return
        cut = int(np.diff(merits).argmax()) + 1
        low, high, gap = merits[:cut], merits[cut:], merits[cut] - merits[cut - 1]
        episodes = get(self.trial.spec, "meta.eval.final_episodes") or get(self.trial.spec, "meta.eval.episodes") or 100
        apart = gap > max(3 * np.ptp(low), 3 * np.ptp(high), 4 * np.nan_to_num(self.noise[1]) / math.sqrt(episodes))
        if apart and gap > (high.mean() - self.start) / 2 > 0:
            yield (
                "seeds_split",
                (
                    f"{counted(len(high), 'session')} ended near {self.shown(high.mean())} and {len(low)} near "
                    f"{self.shown(low.mean())}, so the mean describes none of them. More sessions would show how "
                    f"often each happens. Raise {self.exploring}, or try {self.pace_advice}."
                ),
            )

    @property
    def exploring(self) -> str:
        keys = ("entropy_coef_spec", "explore_var_spec.end_step", "target_entropy")
        known = (key for key in keys if get(self.trial.spec, f"agent.algorithm.{key}", ...) is not ...)
        return f"agent.algorithm.{key}" if (key := next(known, None)) else "env.max_frame"

    def greedy_gap(self) -> Remarks:
        spec, trial = self.trial.spec, self.trial
        if not (trial.evaluated and self.curve.size) or get(spec, "meta.eval.env") or get(spec, "env.curriculum"):
            return
        trained = self.sign * trial.metrics["train_return"]
        played = len(self.sessions) * min(get(spec, "meta.eval.episodes") or 10, max(1, self.episodes / 10))
        floor = 4 * np.nan_to_num(self.noise[1]) / math.sqrt(played)
        if trained - trial.merit > max(abs(trained - self.start) / 2, floor, 1e-9):
            yield (
                "greedy_gap",
                (
                    f"Greedy play scores {self.shown(trial.merit)}, and training with exploration "
                    f"{self.shown(trained)}. The policy relies on chance, as it must where states look alike. Show it "
                    "more with env.frame_op, or play it with act(greedy=False)."
                ),
            )

    def still_rising(self) -> Remarks:
        if self.curve.size < 2 * FEWEST_ROWS or self.episodes < FEWEST_EPISODES:
            return
        fifth = self.curve.size // 5
        late, before = self.curve[-fifth:].mean(), self.curve[-2 * fifth : -fifth].mean()
        error = self.noise[1] * math.sqrt(10 / self.episodes / len(self.sessions))
        rising = late - before > max((late - min(self.start, self.curve[0])) / 6, 3 * error)
        scores = _known(self.sign * _mean(resampled(self.trial, "eval", ["return"], PARTS)[1][0]))
        if scores.size > 3:  # training also rises as exploring ends
            rising &= scores[-1] - scores[: max(1, 7 * scores.size // 10)].max() > (scores[-1] - self.start) / 10
        if rising and not (self.reference and self.trial.merit >= max(self.sign * x for x in self.reference)):
            yield (
                "still_rising",
                (
                    f"Its training return rose from {self.shown(before)} to {self.shown(late)} over the last fifth of "
                    f"the run. Go on with resume -s env.max_frame={2 * self.trial.budget}."
                ),
            )

    # Causes

    def diverging_values(self) -> Remarks:
        logs = [session.train for session in self.sessions if "return_seen" in session.train]
        for name in ("value_estimate", "q") if logs else ():
            seen = _known(np.abs(np.concatenate([log["return_seen"] for log in logs])))
            ends = [x for log in logs if name in log for x in _known(log[name])[-1:]]
            floor = 1.0 if get(self.trial.spec, "env.normalize_reward") else 0.1
            if seen.size and (wild := [x for x in ends if abs(x) > 10 * max(seen.max(), floor)]):
                yield (
                    "values_diverge",
                    (
                        f"Its values reach {rough(max(wild, key=abs))} in {counted(len(wild), 'session')}, and the "
                        f"discounted returns that it has seen stay within ±{rough(seen.max())}. Lower "
                        f"agent.algorithm.gamma or {self.lr}."
                    ),
                )
                return

    def early_certainty(self) -> Remarks:
        if "entropy" not in self.trial.train or (entropy := _known(_mean(self.column("entropy")))).size < FEWEST_ROWS:
            return
        firsts = [x for session in self.sessions for x in _known(session.train["entropy"])[:1]]
        continuous = "action_std" in self.trial.train
        if continuous:  # a Gaussian's entropy has no floor, and counts each number of the action
            entropy, floor, name = _known(_mean(self.column("action_std"))), 0.03, "action_std"
        else:
            floor, name = 0.1 * max(math.log(2), *firsts), "entropy"
        if entropy.size and (low := entropy < floor)[entropy.size // 4 :].all():
            yield (
                "entropy_collapse",
                (
                    f"Its {name} was down to {rough(entropy[low.argmax()])} by frame "
                    f"{self.frames[-entropy.size :][low.argmax()]:,.0f}, so it stopped trying other actions early. "
                    f"Raise {self.exploring}, or lower {self.lr}."
                ),
            )

    def useless_values(self) -> Remarks:
        explained = _known(_mean(self.column("explained_variance")))
        varied = explained.size >= FEWEST_ROWS and self.noise[1] > self.noise[0] / 4  # else there is nothing to explain
        if varied and (late := float(np.median(explained[explained.size // 2 :]))) < 0.05:
            yield (
                "values_explain_nothing",
                (
                    f"Its critic explains {max(late, 0):.0%} of the variance of the returns. The observation may lack "
                    "what they depend on: add that, or earlier frames with env.frame_op. Or try "
                    f"{self.pace_advice}, or a lower agent.algorithm.gamma."
                ),
            )

    def stuck_actions(self) -> Remarks:
        if (shares := _known(_mean(self.column("actions_at_bounds")))).size and shares[-1] > 0.9:
            yield (
                "actions_at_bounds",
                (
                    f"{shares[-1]:.0%} of its last actions lie at their bounds, where it can hardly learn. If the "
                    f"task needs larger ones, widen the action space. If not, lower {self.lr}, and leave "
                    "env.normalize_obs on."
                ),
            )

    def dormancy(self) -> Remarks:
        if (shares := _known(_mean(self.column("dormant_units")))).size and shares[-1] > 0.9:
            yield (
                "dormant_units",
                (
                    f"{shares[-1]:.0%} of the units in its last hidden layer are silent. Lower {self.lr}, or turn on "
                    "agent.net.layer_norm."
                ),
            )


def summarised(findings: Sequence[Finding], names: Mapping[int, str], most: int) -> list[str]:
    """A line for each kind and each advice: the first trial's message, and which others have it too."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        advice = re.sub(r"\d\S*", "", finding.message.rpartition(". ")[2])
        alike.setdefault((finding.kind, advice), []).append(finding)
    lines = []
    for first, *others in alike.values():
        also = f" Likewise: {listed([f'({names[other.trial]})' for other in others], most)}." if others else ""
        whose = f" ({names[first.trial]})" * (len(names) > 1)
        lines.append(f"{first.kind.replace('_', ' ').capitalize()}{whose}: {first.message}{also}")
    return lines


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _mean(table: np.ndarray) -> np.ndarray:
    """Over the sessions that have a value."""
    with np.errstate(invalid="ignore"):
        return np.nansum(table, 0) / (~np.isnan(table)).sum(0)
