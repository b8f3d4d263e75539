"""The loop that steps a group of sessions together, and lets them learn."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from pydash import pick

from lab.agent import Agent
from lab.compile.arrays import CPU
from lab.core.row_values import RowsDiffer
from lab.core.state import State, Stateful
from lab.env.batch import EnvBatch
from lab.env.options import EnvOptions
from lab.env.parallel import Helpers
from lab.env.pool import Fault
from lab.env.shared import RunGlobals
from lab.ops.streams import Purpose, env_seed
from lab.policy.scoring import Pulse
from lab.spaces.spaces import Spaces
from lab.spec.packing import at_frame
from lab.spec.spec import Spec
from lab.store.trial_record import Failure, SessionState
from lab.train.opponents import Opponents
from lab.train.overlap import Overlap
from lab.train.rounds import LONGEST, RoundRunner
from lab.train.session_record import Session


class Lockstep(Stateful):
    """The same sessions of each of some trials. One that ends keeps its row, but its envs stand still."""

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
            # Looked up at each call, since they are built anew with the agent.
            opponent=self.opponents and (lambda *position: self.opponents(*position)),
        )
        self.envs.listener = None if self.spec.meta.stop_at_return is None else self._count_episodes
        self.reused: dict[tuple[bool, int, int], EnvBatch] = {}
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
        if self.opponents:
            self.opponents.keep_up(self.frame)
        if self.offline:
            agent.learn_offline()
        elif self.overlap or (until > before and agent.can_loop):
            steps = envs.prepare(max(1, math.ceil((min(until, self.due, self.next_change) - before) / each)))
            pool, longest = envs.pool, 0 if envs.listener else LONGEST  # a goal may be reached at any step
            self.rounds = self.rounds or self.overlap or RoundRunner(agent, self._collect, envs.most_steps, longest)
            self.rounds.run(steps, lambda: interrupted(pool.clock.item() * each) or pool.faults or self.changed)
            envs.collect()
        else:
            agent.observe(envs.step(agent.act(envs.obs, envs.first)), envs.columns)
        if envs.has_faults:
            self._fail(envs.take_faults())
        self._count_episodes()
        return self.frame >= self.due or bool(self.changed)

    def _count_episodes(self) -> None:
        goal, envs = self.spec.meta.stop_at_return, self.envs
        for episode in envs.ended:
            (session := self.sessions[row := episode.session]).count(episode)
            if goal is not None and row not in self.changed and session.may_have_reached(goal, envs.steps * envs.width):
                self.changed.append(row)
        envs.ended.clear()

    def _collect(self) -> None:
        self.agent.store(self.envs.step(self.agent.act(self.envs.obs, self.envs.first)), self.envs.columns)

    def verify(self) -> None:
        """Raises Stale if a compiled program has come to differ from its code, and RunError if a resume lost state."""
        if self.overlap:
            self.overlap.wait()
        self.agent.require_nothing_missing()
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

    def _share_evaluations(self) -> None:
        self.envs.evaluations = [one.evaluation for one in self.sessions for _ in range(self.envs.width)]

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
