"""The storage under every memory."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.compile.arrays import ArrayFunction
from lab.compile.disguise import possibly, resident
from lab.compile.mirrors import fetch, mirrors
from lab.compile.tape import as_tensor, repeatable
from lab.core.state import ARRAY, State, Stateful, capture
from lab.memory.base import Memory, MemorySetup, Transition
from lab.spaces.spaces import Columns

_MOST_DOUBLED = 2**28
"""A ring is `doubled` only if a session's frames take at most this many bytes."""
_KEPT_AS_GIVEN = ("action", "reward", "terminated", "truncated", "first")
"""The fields of a transition that are columns as they come. Its two observations are kept as frames."""


class Ring(Stateful):
    """The last `capacity` vector steps, in named columns that are laid out as `[S, places, E]` and kept flat.

    A step is addressed by its time (how many came before it) and its env. Stacks of frames are put together on reading.
    A step's next frame is the following step's own. Only the last frame of an episode has no such place, so it moves
    to `finals` when the reset frame arrives. Where there is room, a ring is `doubled` instead: it has a column for the
    next frame. Its arrays then never grow, so it can be compiled.
    """

    stored = ""
    not_by_row = ("columns", "by_step", "finals", "cursor")
    bulk = ("columns", "by_step", "finals")

    def __init__(self, capacity: int, setup: MemorySetup, earlier: int = 0) -> None:
        """This many `earlier` steps are read along with one."""
        self.setup, self.spare = setup, earlier + setup.history  # room for the oldest stack and the newest next frame
        self._lay_out(capacity)
        observations, actions = setup.spaces.observations, setup.spaces.actions
        self.layout: dict[str, np.dtype] = {}
        self.add_column("frame", observations.dtype, observations.frame_size)
        self.add_column("action", actions.dtype, *actions.shape)
        self.add_column("reward", np.float32)
        for flag in ("terminated", "truncated", "first", *["absent"] * setup.spaces.has_absences):
            self.add_column(flag, np.bool_)
        small = self.span * self.layout["frame"].itemsize <= _MOST_DOUBLED
        self.doubled = small and (not observations.pixel_count or capacity <= setup.horizon)
        if self.doubled:
            self.layout["next_frame"] = self.layout["frame"]
        else:
            self.add_column("final", np.int32)  # the row of `finals` with this step's next frame; 0 for none
        self.noted: list[str] = []
        """The columns that came unannounced. Batches carry them."""
        self.finals: np.ndarray = np.zeros((1, observations.frame_size), observations.dtype)
        self.free_finals: list[int] = []
        self.cursor = np.zeros(1, np.int64)
        """The number of steps so far, where a compiled program can read it."""
        self.functions: list[ArrayFunction] = []
        self.device: torch.device | None = None
        self.store, self.writers = self.function(self._store), dict[str, ArrayFunction]()

    def function(self, function: Any, *owners: Any, subject: Any = None) -> ArrayFunction:
        """Wraps NumPy code that works on the ring's arrays, so that it is compiled whenever the ring is."""
        self.functions.append(made := ArrayFunction(function, self, *owners, subject=subject))
        made.compile(self.device)
        return made

    def compile(self, device: torch.device | None) -> None:
        """Call it again whenever the arrays have moved, since programs hold their addresses."""
        self.device = device if self.doubled else None
        for function in self.functions:
            function.compile(self.device)

    def _lay_out(self, capacity: int) -> None:
        self.capacity, self.places = capacity, capacity + self.spare
        self.span = self.places * self.setup.envs  # a session's rows
        self.starts = np.arange(self.setup.sessions)[:, None] * self.span

    @classmethod
    def holding(
        cls, steps: Transition[np.ndarray], setup: MemorySetup, earlier: int, costs: np.ndarray | None
    ) -> "Ring":
        """One lane, filled at once with steps `[N, ...]`, the last of which ends an episode."""
        ring, ends = cls(len(steps.obs), setup, earlier), np.flatnonzero(steps.terminated | steps.truncated)
        ring.cursor[0] = len(steps.obs)
        if costs is not None:
            ring.add_column("costs", np.float64, costs.shape[1])
            ring.columns["costs"][: ring.time] = costs
        for name in _KEPT_AS_GIVEN:
            ring.columns[name][: ring.time] = getattr(steps, name)
        ring.columns["frame"][: ring.time] = steps.obs
        ring._take_finals(0, ring.time + 1, (ends, 0), steps.next_obs[ends])
        return ring

    def add_column(self, name: str, dtype: type | str, *shape: int) -> None:
        self.layout[name] = np.dtype((dtype, shape))

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """Allocated at first use, so that checking a spec or playing a policy needs none of it."""
        return {name: np.zeros(self.setup.sessions * self.span, dtype) for name, dtype in self.layout.items()}

    @cached_property
    def by_step(self) -> dict[str, np.ndarray]:
        """Views `[places, S, E, ...]` of the columns."""
        shape = self.setup.sessions, self.places, self.setup.envs
        return {name: x.reshape(*shape, *x.shape[1:]).swapaxes(0, 1) for name, x in self.columns.items()}

    @property
    def time(self) -> int:
        return fetch(self.cursor).item()

    @property
    def oldest(self) -> int:
        return max(0, self.time - self.capacity)

    @property
    def nbytes(self) -> int:
        # The system commits zeroed pages only once they are written to.
        written = self.setup.sessions * min(self.span, self.setup.max_frame * self.setup.spaces.agents)
        return written * self.step_bytes

    @property
    def step_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.layout.values())

    def at(self, name: str, time: int) -> np.ndarray:
        """A view `[S, E, ...]`."""
        return self.by_step[name][time % self.places]

    def note(self, columns: Columns) -> None:
        """Writes values of the step that `add` receives next. A new name starts a column."""
        for name, values in columns.items():
            if name not in self.layout:
                self._start_column(name, values)
            (self.writers.get(name) or self.writers.setdefault(name, self.function(partial(self._write, name))))(values)

    def _write(self, name: str, values: np.ndarray) -> None:
        column = resident(self.by_step[name])
        column[self.cursor[0] % self.places] = values.reshape(column.shape[1:])

    def _start_column(self, name: str, like: np.ndarray) -> None:
        self.add_column(name, like.dtype.name, *like.shape[2:])
        self.noted.append(name)
        self.columns[name] = np.zeros(self.setup.sessions * self.span, self.layout[name])
        vars(self).pop("by_step", None)
        self.compile(self.device)
        if like.dtype.kind == "f":
            resident(self.by_step[name])[: self.time] = np.nan

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.by_step  # noqa: B018 - so that a program finds the arrays
        self.store(*transition)

    def _store(self, *fields: np.ndarray) -> None:
        step, time = Transition(*fields), self.cursor[0]
        columns = {name: resident(values) for name, values in self.by_step.items()} if mirrors else self.by_step
        now, frames = time % self.places, columns["frame"]
        if self.doubled:
            columns["next_frame"][now] = step.next_obs
        else:
            self._close_episodes(step.first, time)
            frames[now + 1 - self.places] = step.next_obs
        if possibly(step.first):  # as when a resumed env could not be put back
            last = np.maximum(time - 1, 0) % self.places
            columns["truncated"][last] |= step.first > columns["terminated"][last]
        frames[now] = step.obs
        for name in _KEPT_AS_GIVEN:
            columns[name][now] = getattr(step, name)
        self.cursor += 1

    def _close_episodes(self, first: np.ndarray, time: int) -> None:
        columns, now = self.by_step, time % self.places
        if np.count_nonzero(final := columns["final"][now]):
            self.free_finals += final[final > 0].tolist()
            final[:] = 0
        for session, env in np.argwhere(first).tolist() if time and np.count_nonzero(first) else ():
            if not self.free_finals:
                count = len(self.finals)
                self.finals = np.pad(self.finals, ((0, count // 4 + 8), (0, 0)))
                self.free_finals = list(range(count, len(self.finals)))
            place = columns["final"][now - 1, session, env] = self.free_finals.pop()
            self.finals[place] = columns["frame"][now, session, env]

    def locate(self, time: np.ndarray, env: np.ndarray | int) -> np.ndarray:
        """The rows of some steps. Both arguments broadcast to `[S, B]`."""
        return time % self.places * self.setup.envs + (self.starts + env)

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        """A step's number counts a session's transitions: time * envs + env."""
        return self.locate(steps // self.setup.envs, steps % self.setup.envs)

    def following(self, rows: np.ndarray, steps: np.ndarray | int = 1) -> np.ndarray:
        return rows - rows % self.span + (rows + steps * self.setup.envs) % self.span

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        return resident(self.columns[name]).take(rows, 0)

    def noted_at(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {name: self.tensor(self.read(name, rows)) for name in self.noted}

    def scaled_rewards(self, rows: np.ndarray) -> np.ndarray:
        """For a replay, which stores raw ones."""
        rewards, scale = self.charged(self.read("reward", rows), rows), self.setup.reward_scale
        return scale(rewards).astype(np.float32) if scale else rewards

    def charged(self, rewards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if not (self.setup.prices and "costs" in self.layout):
            return rewards
        return (rewards - self.setup.prices.charge(self.read("costs", rows))).astype(np.float32)

    def tensor(self, values: np.ndarray) -> Tensor:
        return as_tensor(values, self.setup.device)

    def obs(self, rows: np.ndarray) -> np.ndarray:
        if self.setup.history == 1:
            return self.read("frame", rows)
        return self.read("frame", np.stack(self._history(rows, self.setup.history), -1)).reshape(*rows.shape, -1)

    def next_obs(self, rows: np.ndarray) -> np.ndarray:
        newest = self.read("next_frame", rows) if self.doubled else self.read("frame", self.following(rows))
        if not self.doubled:
            final = self.read("final", rows)
            newest[final > 0] = self.finals[final[final > 0]]
        if self.setup.history == 1:
            return newest
        earlier = self.read("frame", np.stack(self._history(rows, self.setup.history - 1), -1))
        return np.concatenate([earlier.reshape(*rows.shape, -1), newest], -1)

    def sequence(self, rows: np.ndarray, length: int, *, next_obs: bool) -> np.ndarray:
        """`length` observations that end with those of `rows`, or with their next ones; then which start afresh."""
        steps = self._history(rows, length)[next_obs:]
        seen = [*map(self.obs, steps), *([self.next_obs(rows)] if next_obs else [])]
        first = np.stack([*(self.read("first", step) for step in steps), *[rows < 0] * next_obs], -1)
        return np.concatenate([*seen, first.astype(seen[0].dtype)], -1)

    def transitions(self, rows: np.ndarray) -> Transition[Tensor]:
        stored = {name: self.read(name, rows) for name in _KEPT_AS_GIVEN}
        stored |= {"obs": self.obs(rows), "next_obs": self.next_obs(rows)}
        return Transition(**{name: self.tensor(values) for name, values in stored.items()})

    def latest_rows(self, steps: int) -> np.ndarray:
        """`[S, E * steps]`: each env's last steps in order, one env after another."""
        times, envs = np.arange(self.time - steps, self.time), np.arange(self.setup.envs)
        return self.locate(np.tile(times, len(envs)), envs.repeat(steps))

    def _history(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """The rows of the `count` frames up to `rows`. An episode's first frame stands in for those before it."""
        history = [rows]
        for _ in range(count - 1):
            history.insert(0, np.where(self.read("first", history[0]), history[0], self.following(history[0], -1)))
        return history

    def grow(self, capacity: int) -> None:
        """It keeps all that it holds."""
        self.load_state_dict(self.state_dict(), capacity)

    def state_dict(self) -> State:
        """With an entry for each session, which holds views, so that no replay is copied."""
        sessions, time = [], self.time
        whole = {name: fetch(values[: time + 1]) for name, values in self.by_step.items()} if time else {}
        for row in range(self.setup.sessions):
            columns, finals = {name: values[:, row] for name, values in whole.items()}, self.finals[:0]
            if time and self.doubled:  # it is saved as the others are, in half the room
                following, newest = columns.pop("next_frame"), (time - 1) % self.places
                columns["frame"][time % self.places] = following[newest]
                columns["final"] = np.roll(columns["first"], -1, 0)
                columns["final"][[newest, time % self.places]] = False
                finals = following[columns["final"]]
            elif time:
                final = columns["final"]
                columns["final"], finals = final > 0, self.finals[final[final > 0]]
            sessions.append({"columns": columns, "finals": finals, "capacity": self.capacity})
        return {"time": time, "sessions": capture(sessions)}

    def load_state_dict(self, state: State, capacity: int = 0) -> None:
        """The sessions may come from rings of different lengths."""
        self._lay_out(max(capacity, self.capacity, *(session["capacity"] for session in state["sessions"])))
        for name in ("columns", "by_step"):
            vars(self).pop(name, None)
        self.cursor, self.finals, self.free_finals = np.array([time := state["time"]]), self.finals[:1], []
        self.compile(self.device)
        for row, session in enumerate(state["sessions"] if time else ()):
            columns = {name: saved[ARRAY].numpy(force=True) for name, saved in session["columns"].items()}
            ends, envs = columns.pop("final").nonzero()
            length = len(columns["frame"])
            places = (time - (time - np.arange(length)) % length) % self.places  # of the steps that it saved
            for name, values in columns.items():
                if name not in self.layout:
                    self._start_column(name, values)
                self.by_step[name][slice(length) if length in (self.places, time + 1) else places, row] = values
            self._take_finals(row, time + 1, (places[ends], envs), session["finals"][ARRAY].numpy(force=True))

    def _take_finals(self, row: int, filled: int, ends: tuple[np.ndarray, Any], finals: np.ndarray) -> None:
        """Once a session's first `filled` places have their frames. `ends` has the place and the env of each final."""
        columns, last = self.by_step, (ends[0], row, ends[1])
        if self.doubled:
            columns["next_frame"][:filled, row] = np.roll(columns["frame"][:filled, row], -1, 0)
            columns["next_frame"][last] = finals
        else:
            columns["final"][last] = len(self.finals) + np.arange(len(finals))
            self.finals = np.concatenate([self.finals, finals])


class RingMemory(Memory):
    gamma_by_row = True

    ring: Ring

    @repeatable
    def add(self, transition: Transition[np.ndarray]) -> None:
        self.ring.add(transition)

    @repeatable
    def note(self, columns: Columns) -> None:
        self.ring.note(columns)

    def compile(self, device: torch.device) -> None:
        self.ring.compile(device)

    @property
    def own_columns(self) -> set[str]:  # type: ignore[override]
        return {"final", *self.ring.layout}.difference(self.ring.noted)

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes
