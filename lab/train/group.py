"""The session loop: the only place where training envs are stepped. It reports, and writes no files."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from pydash import get, pick

from lab.agent import CPU, Agent
from lab.core import snapshot
from lab.core.row_values import RowsDiffer
from lab.core.rows import Part, regrouped
from lab.core.state import State, Stateful, capture, copied
from lab.env.batch import EnvBatch
from lab.env.parallel import Helpers
from lab.env.pool import Fault
from lab.env.shared import RunGlobals
from lab.ops.schedules import crossed
from lab.ops.streams import Purpose, derive_seed, env_seed
from lab.policy.scoring import Pulse, means
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions
from lab.spec.packing import at_frame
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.store.trial_record import Failure, SessionState, Status
from lab.store.user_code import for_policy
from lab.train.evaluation import CUT, GOAL_EPISODES, USUAL_EPISODES, evaluate, training_misleads
from lab.train.events import Event, Note, Standing
from lab.train.opponents import Opponents
from lab.train.overlap import Overlap
from lab.train.rounds import RoundRunner
from lab.train.session_record import Session

GOAL_STEPS = 32
"""The vector steps between two looks at `meta.stop_at_return`."""
UNSCORED = "Trial {trial}, session {session} has no score, since none of its last evaluation's episodes had {name}."


class SessionGroup(Stateful):
    """The same sessions of each of some trials, in lockstep. One that ends keeps its row, but its envs stand still."""

    stored = "sessions agent envs elapsed overlap opponents stale"

    def __init__(
        self,
        specs: Spec | Mapping[int, Spec],
        spaces: Spaces,
        numbers: Sequence[int],
        *,
        device: torch.device = CPU,
        mark: Callable[[int], None] = lambda row: None,
        pulse: Pulse = lambda: None,
        helpers: Helpers | None = None,
        compiled: bool = False,
        frame: int = 0,
        ends: Collection[int] = (),
    ) -> None:
        """`specs` is by trial, if there are several. `frame` is that of the state which it will start from.

        `ends` has the frames at which the run ended before it was made longer. Their last evaluations stay.
        """
        self.specs = {0: specs} if isinstance(specs, Spec) else specs
        self.spec, self.spaces, self.numbers = next(iter(self.specs.values())), spaces, numbers
        self.sessions = [Session(trial, number) for trial in self.specs for number in numbers]
        if spaces.one_in_a_process and len(self.specs) > 1:
            raise RowsDiffer("their env allows only one of its kind in a process")
        self.seeds = [self.specs[session.trial].session_seed(session.number) for session in self.sessions]
        self.device, self.compiled, self.offline = device, compiled, self.spec.offline
        self._build_agent(frame - self.spec.step_frames)
        self.mark, self.pulse, self.helpers, self.ends = mark, pulse, helpers, ends
        self.envs = self._make_envs(
            self.spec.env.model_copy(update={"max_frame": self.spec.session_frames}),
            self.spec.env.num_envs,
            compiled=self.agent.compiles_arrays,
            device=device,
            vectorised=not spaces.has_absences or self.agent.algorithm.skips_absent,
            on_policy=bool(self.spec.memory and self.spec.memory.cls.kind in ("rollout", "episodes")),
            opponent=self.opponents
            and (lambda *position: self.opponents(*position)),  # they are built anew with the agent
        )
        self.reused: dict[tuple[int, int], EnvBatch] = {}
        self.rounds: RoundRunner | Overlap | None = None
        self.changed: list[int] = []  # rows that have failed or may have reached the goal, and are yet to be reported
        self.stale = False  # whether a compiled program has been found wrong, so that the run stays eager
        self.elapsed, self.began, self.due = 0.0, time.perf_counter(), 0
        self.shared = RunGlobals()

    def _build_agent(self, frame: int) -> None:
        """With the values that each trial has at `frame`."""
        now = {trial: at_frame(spec, frame) for trial, spec in self.specs.items()}
        rows = [now[session.trial] for session in self.sessions]
        # Workers of one model start from the same weights.
        weight_seeds = [self.spec.session_seed(0)] * len(rows) if self.spec.meta.distributed else None
        agents = [
            Agent(rows[0], self.spaces, self.seeds, self.device, weight_seeds, rows=rows)
            for _ in range(1 + self.spec.meta.overlap)
        ]
        for agent in agents if self.compiled else ():
            agent.compile()
        self.agent, self.clock = agents[0], agents[-1].algorithm
        self.overlap = Overlap(agents[0], agents[1], lambda: self.envs) if self.spec.meta.overlap else None
        self.opponents: Any = Opponents(agents[-1], self.seeds) if self.spaces.form == "turn_based" else None
        changes = (change.frame for spec in self.specs.values() for change in spec.meta.value_schedule)
        self.next_change = min((at for at in changes if at > frame), default=math.inf)

    @property
    def frame(self) -> int:
        return self.clock.frame

    @property
    def finished(self) -> bool:
        return self.frame >= self.spec.session_frames or not any(session.running for session in self.sessions)

    def start(
        self, saved: State | None = None, failed: Sequence[SessionState] = (), statistics: Sequence[State] = ()
    ) -> None:
        """From `state_dict`, or afresh with these `statistics` for the wrappers. `failed` sessions stay so."""
        if saved:
            shapes = [x.shape for net in self.agent.nets.built for x in (net.stack.params, *net.stack.buffers)]
            self.load_state_dict({name: value for name, value in saved.items() if name not in ("envs", "shared")})
            self.changed = [row for row, session in enumerate(self.sessions) if session.changed]
            if shapes != [x.shape for net in self.agent.nets.built for x in (net.stack.params, *net.stack.buffers)]:
                raise ValueError("the nets have other sizes than the checkpoint's. Put their code back as it was.")
        ends = {(state.trial, state.session): state for state in failed}
        for row, session in enumerate(self.sessions):
            if end := ends.get((session.trial, session.number)):
                session.status, session.frame, session.failure = "failed", end.frame, tuple(end.failure or ())
                session.reported = dict.fromkeys(session.reported, end.frame)
            self.envs.live[row] = session.running
        self._share_evaluations()
        with self.shared.starting((saved or {}).get("shared", [])):
            if saved:
                self.envs.load_state_dict(saved["envs"])
            else:
                if self.overlap:
                    self.overlap.hand_over()
                if self.opponents:
                    self.opponents.keep_up(0)
                envs = range(self.spec.env.num_envs)
                self.envs.reset(
                    [env_seed(seed, Purpose.TRAINING_ENV, env) for seed in self.seeds for env in envs], statistics
                )
        self._fail(self.envs.take_faults())
        self.began = time.perf_counter() - self.elapsed

    def step(self, until: float = 0, interrupted: Callable[[int], object] = lambda frame: False) -> bool:
        """One vector step of every session, and any learning that is due. Says whether a `report` is due.

        It may make more steps in one go, for a moment, up to the first that reaches the frame `until`. Where Python
        has a part in those, `interrupted` is told the frame, and may end them.
        """
        if self.frame >= self.next_change:
            self.verify()
            state = pick(self.state_dict(), "agent", "overlap", "opponents")
            self._build_agent(self.frame)
            self.load_state_dict(state)
        agent, envs, before, each = self.agent, self.envs, self.frame, self.spec.step_frames
        goal, look = self.spec.meta.stop_at_return, GOAL_STEPS * each
        if self.opponents:
            self.opponents.keep_up(self.frame)
        if self.offline:
            agent.learn_offline()
        elif self.overlap or (until > before and agent.can_loop):
            until = min(until, self.due, self.next_change, math.inf if goal is None else (before // look + 1) * look)
            steps, pool = envs.prepare(max(1, math.ceil((until - before) / each))), envs.pool
            self.rounds = self.rounds or self.overlap or RoundRunner(agent, self._collect, envs.most_steps)
            self.rounds.run(steps, lambda: interrupted(pool.clock.item() * each) or pool.faults)
            envs.collect()
        else:
            agent.observe(envs.step(agent.act(envs.obs, envs.first)), envs.columns)
        if envs.has_faults:
            self._fail(envs.take_faults())
        for episode in envs.ended:
            self.sessions[episode.session].count(episode)
        envs.ended.clear()
        if goal is not None and crossed(look, before, self.frame):
            hopeful = (row for row, one in enumerate(self.sessions) if one.may_have_reached(goal, self.frame))
            self.changed += [row for row in hopeful if self.sessions[row].running and row not in self.changed]
        return self.frame >= self.due or bool(self.changed)

    def _collect(self) -> None:
        self.agent.store(self.envs.step(self.agent.act(self.envs.obs, self.envs.first)), self.envs.columns)

    def report(self, closing: Status | None = None) -> Iterator[Event]:
        """The rows that are due. With `closing`, every session's final ones, and it ends with that status."""
        meta, frame = self.spec.meta, self.frame
        if self.overlap:
            self.overlap.finish() if closing else self.overlap.wait()
        self._confirm_goals()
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

        yield from self._log(rows_due("train", meta.log_frequency, final))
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
                    yield Note(UNSCORED.format(trial=session.trial, session=session.number, name=meta.score.name))
            yield session.state()
        self.changed = []
        intervals = [meta.log_frequency, *([meta.eval.frequency] if meta.eval.episodes else [])]
        coming = [(frame // interval + 1) * interval for interval in intervals]
        self.due = min(self.spec.session_frames, *coming, *(end for end in self.ends if end > frame))

    def standings(self, rung: float) -> Iterator[Standing]:
        """The scores of the sessions that have ended, and of those at `rung` that have learned for half of the way."""
        algorithm, name = self.agent.algorithm, self.spec.meta.score.name
        arrived = max(rung, 2 * algorithm.first_update_frame) <= self.frame < rung + self.spec.step_frames
        learned = algorithm.opt_steps > 0 if self.agent.steppers else [True] * len(self.sessions)
        rows = [row for row, session in enumerate(self.sessions) if session.running and arrived and learned[row]]
        scores = self._play(rows, self.spec.meta.eval.episodes or USUAL_EPISODES, Purpose.RUNG)
        for row, session in enumerate(self.sessions):
            if name in (values := session.evaluation or {} if session.status == "stopped" else scores.get(row, {})):
                yield Standing(session.trial, session.number, values[name])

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

    def verify(self) -> None:
        """Raises Stale if a compiled program has come to differ from its code."""
        if self.overlap:
            self.overlap.wait()
        agents = [self.agent, *([self.overlap.collector] if self.overlap else [])]
        programs = [program for envs in (self.envs, *self.reused.values()) for program in envs.programs]
        for compiled in (*(agent.updater.compiler for agent in agents), *programs):
            if compiled:
                compiled.verify()

    def state_dict(self) -> State:
        if self.overlap:
            self.overlap.wait()
        self.elapsed = time.perf_counter() - self.began
        for row, session in enumerate(self.sessions):
            session.changed = row in self.changed
        return super().state_dict()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.rounds = None  # its loops hold the addresses of arrays that may have moved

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
            if values["return"] < cast(float, meta.stop_at_return):
                wait = min(round(4 * GOAL_EPISODES * values["length"]), meta.eval.frequency)
                self.sessions[row].next_goal_check = self.frame + wait
                self.changed.remove(row)

    def _log(self, rows: list[int]) -> Iterator[Report]:
        if not rows:
            return
        algorithm = self.agent.algorithm
        metrics, curriculum = self.agent.report(rows), self.spec.env.curriculum.items()
        courses = {f"curriculum.{name}": course.at(self.frame, self.spec.session_frames) for name, course in curriculum}
        wall_t = round(time.perf_counter() - self.began, 3)
        for row, learned in zip(rows, metrics, strict=True):
            session = self.sessions[row]
            if broken := [name for name, value in learned.items() if not math.isfinite(value)]:
                self._end_in_failure(
                    row, Failure(f"training diverged: {broken[0]} is {learned[broken[0]]}", field=broken[0])
                )
                continue
            values = {"opt_step": int(algorithm.opt_steps[row]), "wall_t": wall_t, "episodes": session.episodes}
            played, session.unlogged = means(session.unlogged), {}
            yield self._row(session, "train", values | played | learned | courses)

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
            if name in scores[row] and (only_one or sign * scores[row][name] >= sign * best["return"]):  # type: ignore[index]
                self.keep(row, "best", scores[row][name])
            yield self._row(session, "eval", session.evaluation)
        self._share_evaluations()

    def _play(self, rows: list[int], episodes: int, *purpose: int, opponent: Any = None) -> dict[int, dict[str, float]]:
        """The mean of each column, for those of the rows that are running, and do not fail here."""
        if not (sessions := {row: self.sessions[row] for row in rows if self.sessions[row].running}):
            return {}
        seeds = [derive_seed(seed, self.frame, *purpose) for seed in self.seeds]
        statistics = [self.envs.statistics(row) if row in sessions else {} for row in range(len(seeds))]
        make = partial(self._evaluation_envs, opponent)
        scores = evaluate(self.agent, make, sessions, seeds, statistics, episodes, self.pulse)
        self._fail(scores.faults, "evaluation env")
        return scores.means

    def _evaluation_envs(self, opponent: Any, width: int, cut_at: int) -> EnvBatch:
        how = {"opponent": opponent, "compiled": self.compiled and self.device == CPU}
        envs = self.reused.get((width, cut_at)) or self._make_envs(self.spec.eval_env, width, cut_at, **how)
        return self.reused.setdefault((width, cut_at), envs) if envs.reusable else envs

    def _share_evaluations(self) -> None:
        self.envs.evaluations = [one.evaluation for one in self.sessions for _ in range(self.envs.width)]

    def _row(self, session: Session, kind: Any, values: dict[str, float]) -> Report:
        session.reported[kind] = self.frame
        return Report(session.trial, session.number, self.frame, kind, values)

    def _fail(self, faults: dict[int, Fault], where: str = "env") -> None:
        for row, fault in faults.items():
            failure = Failure(f"{self.spec.env.name}, {where} {fault.env}: {fault.message}", fault.env, fault.field)
            self._end_in_failure(row, failure, fault.step * self.envs.width if where == "env" else None)

    def _end_in_failure(self, row: int, failure: Failure, frame: int | None = None) -> None:
        if (session := self.sessions[row]).running:
            session.status, session.frame, session.failure = "failed", frame or self.frame, tuple(failure)
            self.envs.live[row] = False
            self.changed.append(row)

    def _make_envs(self, options: EnvOptions, width: int, cut_at: int | None = None, **how: Any) -> EnvBatch:
        how |= {"mark": self.mark, "helpers": self.helpers}
        return EnvBatch(options, self.spaces, len(self.sessions), width, cut_at=cut_at, **how)


def fresh_state(spec: Spec, spaces: Spaces, rows: int) -> Part:
    """That of a group which has not started. It shows `regrouped` what has a session axis."""
    group = SessionGroup(spec, spaces, range(rows))
    envs = Stateful.state_dict(group.envs) | {"copies": [None] * rows * spec.env.num_envs}  # none is made yet
    return Part(capture(group.saved_attributes() | {"envs": envs}), slice(0, rows), rows)


def frame_of(state: State) -> int:
    """That of a group's `state_dict`. With `meta.overlap`, the learner is behind it."""
    return int(get(state, "overlap.collector", state["agent"])["algorithm"].get("frame", 0))
