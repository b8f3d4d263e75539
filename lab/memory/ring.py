"""The storage under every memory."""

from functools import cached_property

import numpy as np
from torch import Tensor

from lab.compile.arrays import take
from lab.core.state import ARRAY, State, Stateful, capture
from lab.memory.base import Memory, MemorySetup, Transition
from lab.ops.streams import to_device
from lab.spaces.spaces import Columns


class Ring(Stateful):
    """The last `capacity` vector steps, in named columns that are laid out as `[S, places, E]` and kept flat.

    A step is addressed by its time (how many came before it) and its env. Each frame is stored once: stacks are put
    together on reading, and a step's next frame is the following step's own. Only the last frame of an episode has no
    such place, so it moves to `finals` when the reset frame arrives.
    """

    stored = ""
    not_by_row = ("columns", "by_step", "finals", "cursor")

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
        self.add_column("final", np.int32)  # the row of `finals` with this step's next frame; 0 for none
        self.noted: list[str] = []
        """The columns that came unannounced. Batches carry them."""
        self.finals: np.ndarray = np.zeros((1, observations.frame_size), observations.dtype)
        self.free_finals: list[int] = []
        self.cursor = np.zeros(1, np.int64)
        """The number of steps so far, where a compiled program can read it."""

    def _lay_out(self, capacity: int) -> None:
        self.capacity, self.places = capacity, capacity + self.spare
        self.span = self.places * self.setup.envs  # a session's rows
        self.starts = np.arange(self.setup.sessions)[:, None] * self.span

    @classmethod
    def holding(cls, steps: Transition[np.ndarray], setup: MemorySetup, earlier: int) -> "Ring":
        """One lane, filled at once with steps `[N, ...]`, the last of which ends an episode."""
        ring, ends = cls(len(steps.obs), setup, earlier), np.flatnonzero(steps.terminated | steps.truncated)
        ring.cursor[0], ring.finals = len(steps.obs), np.concatenate([ring.finals, steps.next_obs[ends]])
        for name in ("action", "reward", "terminated", "truncated", "first"):
            ring.columns[name][: ring.time] = getattr(steps, name)
        ring.columns["frame"][: ring.time], ring.columns["final"][ends] = steps.obs, 1 + np.arange(len(ends))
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
        return self.cursor.item()

    @property
    def oldest(self) -> int:
        return max(0, self.time - self.capacity)

    @property
    def nbytes(self) -> int:
        # The system commits zeroed pages only once they are written to.
        written = self.setup.sessions * min(self.span, self.setup.max_frame * self.setup.spaces.agents)
        return written * sum(dtype.itemsize for dtype in self.layout.values())

    def at(self, name: str, time: int) -> np.ndarray:
        """A view `[S, E, ...]`."""
        return self.by_step[name][time % self.places]

    def note(self, columns: Columns) -> None:
        """Writes values of the step that `add` receives next. A new name starts a column."""
        for name, values in columns.items():
            if name not in self.layout:
                self._start_column(name, values)
            place = self.at(name, self.time)
            place[...] = values.reshape(place.shape)

    def _start_column(self, name: str, like: np.ndarray) -> None:
        self.add_column(name, like.dtype.name, *like.shape[2:])
        self.noted.append(name)
        self.columns[name] = np.zeros(self.setup.sessions * self.span, self.layout[name])
        vars(self).pop("by_step", None)
        if like.dtype.kind == "f":
            self.by_step[name][: self.time] = np.nan

    def add(self, transition: Transition[np.ndarray]) -> None:
        columns, time = self.by_step, self.time
        now, frames = time % self.places, columns["frame"]
        if np.count_nonzero(final := columns["final"][now]):
            self.free_finals += final[final > 0].tolist()
            final[:] = 0
        if time and np.count_nonzero(transition.first):
            self._close_episodes(transition.first, now)
        frames[now], frames[now + 1 - self.places] = transition.obs, transition.next_obs
        columns["action"][now], columns["reward"][now] = transition.action, transition.reward
        columns["terminated"][now], columns["truncated"][now] = transition.terminated, transition.truncated
        columns["first"][now], self.cursor[0] = transition.first, time + 1

    def _close_episodes(self, first: np.ndarray, now: int) -> None:
        columns = self.by_step
        for session, env in zip(*map(np.ndarray.tolist, first.nonzero()), strict=True):
            if not self.free_finals:
                count = len(self.finals)
                self.finals = np.pad(self.finals, ((0, count // 4 + 8), (0, 0)))
                self.free_finals = list(range(count, len(self.finals)))
            last = now - 1, session, env
            place = columns["final"][last] = self.free_finals.pop()
            self.finals[place] = columns["frame"][now, session, env]
            if not columns["terminated"][last]:  # as when a resumed env could not be put back
                columns["truncated"][last] = True

    def locate(self, time: np.ndarray, env: np.ndarray | int) -> np.ndarray:
        """The rows of some steps. Both arguments broadcast to `[S, B]`."""
        return time % self.places * self.setup.envs + (self.starts + env)

    def rows_of(self, steps: np.ndarray) -> np.ndarray:
        """A step's number counts a session's transitions: time * envs + env."""
        return self.locate(*np.divmod(steps, self.setup.envs))

    def following(self, rows: np.ndarray, steps: np.ndarray | int = 1) -> np.ndarray:
        return rows - rows % self.span + (rows + steps * self.setup.envs) % self.span

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        return take(self.columns[name], rows)

    def noted_at(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {name: self.tensor(self.read(name, rows)) for name in self.noted}

    def scaled_rewards(self, rows: np.ndarray) -> np.ndarray:
        """For a replay, which stores raw ones."""
        rewards, scale = self.read("reward", rows), self.setup.reward_scale
        return scale(rewards).astype(np.float32) if scale else rewards

    def tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.setup.device)

    def obs(self, rows: np.ndarray) -> np.ndarray:
        if self.setup.history == 1:
            return self.read("frame", rows)
        return self.read("frame", np.stack(self._history(rows, self.setup.history), -1)).reshape(*rows.shape, -1)

    def next_obs(self, rows: np.ndarray) -> np.ndarray:
        if self.setup.history == 1:
            frames = newest = self.read("frame", self.following(rows))
        else:
            earlier = self._history(rows, self.setup.history - 1)
            frames = self.read("frame", np.stack([*earlier, self.following(rows)], -1))
            newest = frames[..., -1, :]
        final = self.read("final", rows)
        if self.setup.spaces.observations.pixel_count:
            newest[final > 0] = self.finals[final[final > 0]]
        else:  # more copying, in a form that can be compiled
            newest[...] = np.where((final > 0)[..., None], take(self.finals, final.astype(np.int64)), newest)
        return frames.reshape(*rows.shape, -1)

    def sequence(self, rows: np.ndarray, length: int, *, next_obs: bool) -> np.ndarray:
        """`length` observations that end with those of `rows`, or with their next ones; then which start afresh."""
        steps = self._history(rows, length)[next_obs:]
        seen = [*map(self.obs, steps), *([self.next_obs(rows)] if next_obs else [])]
        first = np.stack([*(self.read("first", step) for step in steps), *[rows < 0] * next_obs], -1)
        return np.concatenate([*seen, first.astype(seen[0].dtype)], -1)

    def transitions(self, rows: np.ndarray) -> Transition[Tensor]:
        stored = {name: self.read(name, rows) for name in ("action", "reward", "terminated", "truncated", "first")}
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
        sessions = []
        for row in range(self.setup.sessions):
            columns, finals = {}, self.finals[:0]
            if self.time:  # or else none is allocated
                columns = {name: values[: self.time + 1, row] for name, values in self.by_step.items()}
                final = columns["final"]
                columns["final"], finals = final > 0, self.finals[final[final > 0]]
            sessions.append({"columns": columns, "finals": finals, "capacity": self.capacity})
        return {"time": self.time, "sessions": capture(sessions)}

    def load_state_dict(self, state: State, capacity: int = 0) -> None:
        """The sessions may come from rings of different lengths."""
        self._lay_out(max(capacity, self.capacity, *(session["capacity"] for session in state["sessions"])))
        for name in ("columns", "by_step"):
            vars(self).pop(name, None)
        time, finals = state["time"], [self.finals[:1]]
        self.cursor[0] = time
        for row, session in enumerate(state["sessions"]):
            for name, saved in session["columns"].items():
                values = saved[ARRAY].numpy(force=True)
                if name not in self.layout:
                    self._start_column(name, values)
                if name == "final":  # they are numbered anew, in the order in which they were saved
                    order = (values > 0).cumsum().reshape(values.shape) + sum(map(len, finals)) - 1
                    values = np.where(values > 0, order, 0)
                if len(values) in (self.places, time + 1):
                    self.by_step[name][: len(values), row] = values
                else:
                    times = np.arange(time + 1 - len(values), time + 1)
                    self.by_step[name][times % self.places, row] = values[times % len(values)]
            finals.append(session["finals"][ARRAY].numpy(force=True))
        self.finals, self.free_finals = np.concatenate(finals), []


class RingMemory(Memory):
    gamma_by_row = True

    ring: Ring

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.ring.add(transition)

    def note(self, columns: Columns) -> None:
        self.ring.note(columns)

    @property
    def own_columns(self) -> set[str]:  # type: ignore[override]
        return self.ring.layout.keys() - self.ring.noted

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes
