"""What a group of sessions gives as it trains: reports, evaluations, policies and checkpoints. It writes no files."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from pydash import get

from lab.compile.arrays import CPU
from lab.core import snapshot
from lab.core.limits import excess
from lab.core.rows import Part, regrouped
from lab.core.state import State, Stateful, capture, copied
from lab.env.batch import EnvBatch
from lab.env.generators import Reseeded
from lab.env.make import make_env
from lab.env.options import EnvOptions
from lab.ops.schedules import crossed
from lab.ops.streams import Purpose, derive_seed
from lab.policy.scoring import Totals, add_to, means
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.store.trial_record import Failure, SessionState, Status
from lab.store.user_code import for_policy
from lab.train.evaluation import CUT, GOAL_EPISODES, USUAL_EPISODES, evaluate, training_misleads
from lab.train.events import Event, Note, Standing
from lab.train.lockstep import Lockstep
from lab.train.session_record import Session
from lab.train.vitals import vitals

_PRICINGS, _PRICING_EPISODES, _MOST_PRICING_ROUNDS = 50, 4, 16
"""Prices are adjusted so many times in a run, by rounds of episodes that come to about half of the frames between."""
_UNSCORED = "Trial {trial}, session {session} has no score, since none of its last evaluation's episodes had {name}."


class SessionGroup(Lockstep):
    def report(self, closing: Status | None = None) -> Iterator[Event]:
        """The rows that are due. With `closing`, every session's final ones, and it ends with that status."""
        meta, frame = self.spec.meta, self.frame
        if self.overlap:
            self.overlap.finish() if closing else self.overlap.wait()
        self._confirm_goals()
        if not (closing or self.finished):
            self._adjust_prices()
        final = {
            row for row, session in enumerate(self.sessions) if session.running and (closing or row in self.changed)
        }
        ending = set(range(len(self.sessions))) if frame in self.ends else final

        def rows_due(kind: str, interval: int, last: set[int]) -> list[int]:
            return [
                row
                for row, session in enumerate(self.sessions)
                if session.running and crossed(1 if row in last else interval, session.reported[kind], frame)
            ]

        def misleads(row: int) -> bool:
            return training_misleads(self.spec, self.spaces, self.envs.ages[row], self.sessions[row].episodes, frame)

        early = self.spec.early_rows
        passed = max((at for at in early if at <= frame), default=0)
        behind = {row for row, session in enumerate(self.sessions) if session.reported["train"] < passed}
        yield from self._log(rows_due("train", meta.log_frequency, final | behind), final)
        rows = rows_due("eval", meta.eval.frequency, ending)
        if meta.eval.episodes:
            yield from self._evaluate([row for row in rows if row not in ending], meta.eval.episodes)
            last = meta.eval.final_episodes or meta.eval.episodes
            yield from self._evaluate([row for row in rows if row in ending], last)
        else:
            yield from self._evaluate([row for row in rows if row in ending and misleads(row)], USUAL_EPISODES)
        for row in sorted(final.union(self.changed)):
            if (session := self.sessions[row]).running:
                self.keep(row, "last")
                session.status = "stopped" if row in self.changed else closing or "done"
                session.frame, self.envs.live[row] = frame, False
                if session.evaluation and meta.score.name not in session.evaluation:
                    yield Note(_UNSCORED.format(trial=session.trial, session=session.number, name=meta.score.name))
            yield session.state()
        self.changed = []
        intervals = [meta.log_frequency, *([meta.eval.frequency] if meta.eval.episodes else [])]
        intervals += [self._pricing_interval] * bool(self.agent.rewards.prices)
        coming = [(frame // interval + 1) * interval for interval in intervals]
        self.due = min(self.spec.session_frames, *coming, *(end for end in (*self.ends, *early) if end > frame))

    def standings(self, rung: float) -> Iterator[Standing]:
        """The scores of the sessions that have ended, and of those at `rung` that have learned for half of the way."""
        algorithm, name = self.agent.algorithm, self.spec.meta.score.name
        arrived = max(rung, 2 * algorithm.first_update_frame) <= self.frame < rung + self.spec.step_frames
        learned = algorithm.opt_steps > 0 if self.agent.steppers else [True] * len(self.sessions)
        rows = [row for row, session in enumerate(self.sessions) if session.running and arrived and learned[row]]
        scores = self._play(rows, self.spec.meta.eval.episodes or USUAL_EPISODES, Purpose.RUNG)
        for row, session in enumerate(self.sessions):
            if name in (values := session.evaluation or {} if session.status == "stopped" else scores.get(row, {})):
                yield Standing(session.trial, session.number, values[name] - self._fine(row, values))

    def _fine(self, row: int, values: dict[str, float]) -> float:
        """Half-way, few trials are within their limits. So a standing is the Lagrangian's, not all or nothing."""
        if not (prices := self.agent.rewards.prices) or self.spec.meta.score.name != "return":
            return 0.0
        over = [max(0.0, values[f"info.{key}"] - limit) for key, limit in self.spec.env.constraints.items()]
        return self.spec.meta.score.sign * float(prices.price[row, 0] @ over)

    def states(self, running_as: Status = "running") -> list[SessionState]:
        return [
            session.state()._replace(status=running_as, frame=self.frame) if session.running else session.state()
            for session in self.sessions
        ]

    def keep(self, row: int, which: str, score: float | None = None) -> None:
        """Sets a session's best or last policy to its present one."""
        session = self.sessions[row]
        session.policies[which] = policy = self.policy(row) | {"return": score}
        if not self.spec.meta.eval.episodes and session.reported["eval"] < self.frame and which == "last":
            # Nothing sound could pick an earlier one.
            session.policies["best"] = policy | {"return": session.recent_return}

    def policy(self, row: int) -> dict[str, Any]:
        """A session's present one, as a policy file has it."""
        acting = {"wrappers": self.envs.statistics(row), "endless": self.sessions[row].endless}
        acting["reward_unit"] = float(scale.unit[row, 0]) if (scale := self.agent.rewards.scale) else 1.0
        learned = self.agent.learned()
        if len(self.sessions) > 1:
            part = Part(learned, slice(row, row + 1), len(self.sessions))
            learned = regrouped([part], self._fresh.at("agent"), strict=False)
        acting["attributes"] = copied(learned) | {"shared": self.shared.changes(large=False)}
        return {"frame": self.frame, "return": None, "code": self._code, **self.agent.weights(row), **acting}

    @cached_property
    def _code(self) -> State:
        """A policy keeps the code that it was scored with, even if the run goes on with edited code."""
        return for_policy(snapshot.current())

    def trial_states(self) -> Iterator[tuple[int, State]]:
        """Each trial's `state_dict`, as if it had been alone. Raises RowsDiffer if that cannot be told."""
        whole, each = self.state_dict(), len(self.numbers)
        for index, trial in enumerate(self.specs):
            yield trial, self._regrouped([Part(whole, slice(index * each, (index + 1) * each), len(self.sessions))])

    def joined(self, states: Sequence[State]) -> State:
        """The reverse of `trial_states`."""
        return self._regrouped([Part(state, slice(0, len(self.numbers)), len(self.numbers)) for state in states])

    def _regrouped(self, parts: Sequence[Part]) -> State:
        return dict(parts[0].state if len(self.specs) == 1 else regrouped(parts, self._fresh))

    @cached_property
    def _fresh(self) -> Part:
        rows = next(count for count in (1, 2, 3) if count not in (len(self.numbers), len(self.sessions)))
        return fresh_state(self.spec, self.spaces, rows)

    def _confirm_goals(self) -> None:
        """A session that falls short trains on for several times as long as that took, before it is tried again."""
        hopeful, meta = [row for row in self.changed if self.sessions[row].running], self.spec.meta
        for row, values in self._play(hopeful, GOAL_EPISODES, Purpose.GOAL).items():
            if values["return"] < cast(float, meta.stop_at_return) or excess(self.spec.env.constraints, values):
                wait = min(round(4 * GOAL_EPISODES * values["length"]), meta.eval.frequency)
                self.sessions[row].next_goal_check = self.frame + wait
                self.changed.remove(row)

    @property
    def _pricing_interval(self) -> int:
        return max(1, self.spec.session_frames // _PRICINGS)

    def _adjust_prices(self) -> None:
        """By greedy play on the training env. Training's own episodes would count what exploring costs."""
        if not (prices := self.agent.rewards.prices):
            return
        learned, interval = self.agent.algorithm.opt_steps > 0, self._pricing_interval
        rows = [
            row for row, at in enumerate(prices.frame.tolist()) if learned[row] and crossed(interval, at, self.frame)
        ]
        totals: dict[int, Totals] = defaultdict(dict)
        for turn in range(_MOST_PRICING_ROUNDS):
            played = self._play(rows, _PRICING_EPISODES, Purpose.PRICES, turn)
            for row, values in played.items():
                add_to(totals[row], values)
            rows = [row for row in played if totals[row]["length"][0] * _PRICING_EPISODES < interval / 2]
        for row, own in totals.items():
            values, factor = means(own), self.specs[self.sessions[row].trial].env.reward_scale
            costs = np.array([values[f"info.{key}"] for key in self.spec.env.constraints])
            prices.adjust(row, self.frame, values["return"] * (factor if isinstance(factor, float) else 1), costs)

    def _log(self, rows: list[int], final: set[int]) -> Iterator[Report]:
        if not rows:
            return
        algorithm = self.agent.algorithm
        metrics, curriculum = self.agent.report(rows), self.spec.env.curriculum.items()
        courses = {f"curriculum.{name}": course.at(self.frame, self.spec.session_frames) for name, course in curriculum}
        wall_t = round(time.perf_counter() - self.began, 3)
        often = self.spec.meta.eval.frequency
        examined = {
            row for row in rows if row in final or crossed(often, self.sessions[row].reported["train"], self.frame)
        }
        columns = vitals(self.agent) if examined else {}
        for row, learned in zip(rows, metrics, strict=True):
            session = self.sessions[row]
            if broken := [name for name, value in learned.items() if not math.isfinite(value)]:
                self._end_in_failure(
                    row, Failure(f"training diverged: {broken[0]} is {learned[broken[0]]}", field=broken[0])
                )
                continue
            values = {"opt_step": int(algorithm.opt_steps[row]), "wall_t": wall_t, "episodes": session.episodes}
            played, session.unlogged = means(session.unlogged), {}
            # They are rough, and further digits would depend on how many sessions share the batch.
            signs = {name: float(f"{x[row]:.3g}") for name, x in columns.items() if row in examined}
            signs = {name: x for name, x in signs.items() if math.isfinite(x) and name not in learned}
            yield self._row(session, "train", values | played | learned | signs | courses)

    def _evaluate(self, rows: list[int], episodes: int) -> Iterator[Event]:
        knew = any(session.endless for session in self.sessions)
        scores, name = self._play(rows, episodes), self.spec.meta.score.name
        against = self._play(list(scores), episodes, opponent=self.opponents) if self.opponents else scores
        if not knew and any(session.endless for session in self.sessions):
            yield Note(CUT.format(env=self.spec.eval_env.name))
        for row in sorted(against):
            session = self.sessions[row]
            session.evaluation = scores[row] | ({"return_vs_earlier": against[row]["return"]} if self.opponents else {})
            best, sign = session.policies.get("best"), self.spec.meta.score.sign
            only_one = best is None or not self.spec.meta.eval.episodes
            over, before = excess(self.spec.env.constraints, scores[row]), best or {}
            if name in scores[row] and (
                only_one or (-over, sign * scores[row][name]) >= (-before.get("excess", 0), sign * before["return"])
            ):
                self.keep(row, "best", scores[row][name])
                session.policies["best"] |= {"excess": over} if over else {}
            yield self._row(session, "eval", session.evaluation)
        self._share_evaluations()

    def _play(self, rows: list[int], episodes: int, *purpose: int, opponent: Any = None) -> dict[int, dict[str, float]]:
        """The mean of each column, for those of the rows that are running, and do not fail here."""
        if not (sessions := {row: self.sessions[row] for row in rows if self.sessions[row].running}):
            return {}
        seeds = [derive_seed(seed, self.frame, *purpose) for seed in self.seeds]
        statistics = [self.envs.statistics(row) if row in sessions else {} for row in range(len(seeds))]
        make = partial(self._evaluation_envs, Purpose.PRICES in purpose[:1], opponent)
        scores = evaluate(self.agent, make, sessions, seeds, statistics, episodes, self.pulse)
        self._fail(scores.faults, "evaluation env")
        return scores.means

    def _evaluation_envs(self, pricing: bool, opponent: Any, width: int, cut_at: int) -> EnvBatch:
        options, key = self.spec.final_training_env if pricing else self.spec.eval_env, (pricing, width, cut_at)
        how = {"opponent": opponent, "compiled": self.compiled and self.device == CPU}
        if self.spec.meta.baselines and not pricing:  # a rule will play these episodes, and on no array version
            how = {"make": partial(_reseeded, options, self.spaces.global_generators)}
        envs = self.reused.get(key) or self._make_envs(options, width, cut_at, **how)
        return self.reused.setdefault(key, envs) if envs.pool.setup.compiled else envs

    def _row(self, session: Session, kind: Any, values: dict[str, float]) -> Report:
        session.reported[kind] = self.frame
        return Report(session.trial, session.number, self.frame, kind, values)


def fresh_state(spec: Spec, spaces: Spaces, rows: int) -> Part:
    """That of a group which has not started. It shows `regrouped` what has a session axis."""
    group = SessionGroup(spec, spaces, range(rows))
    envs = Stateful.state_dict(group.envs) | {"copies": [None] * rows * spec.env.num_envs}  # none is made yet
    return Part(capture(group.saved_attributes() | {"envs": envs}), slice(0, rows), rows)


def frame_of(state: State) -> int:
    """That of a group's `state_dict`. With `meta.overlap`, the learner is behind it."""
    return int(get(state, "overlap.collector", state["agent"])["algorithm"].get("frame", 0))


def _reseeded(options: EnvOptions, generators: Sequence[str]) -> Reseeded:
    return Reseeded(make_env(options, told=False), generators)
