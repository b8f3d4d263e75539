"""The storage under every memory."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lab.compile.arrays import take
from lab.core.regrouping import Part
from lab.core.state import State, Stateful, capture
from lab.memory.base import Memory, MemorySetup, Transition
from lab.ops.streams import to_device
from lab.spaces.spaces import Columns


class Ring(Stateful):
    """The last `capacity` vector steps, in preallocated arrays with a row for each step of each env.

    A step is addressed by its time (how many came before it) and its lane (which env of which session). Each frame is
    stored once: stacks are put together on reading, and a step's next frame is the following step's own. Only the last
    frame of an episode has no such place, so it moves to `finals` when the reset frame arrives.
    """

    stored = "finals free_finals time"
    by_row = "session_lanes"

    def __init__(self, capacity: int, setup: MemorySetup, earlier: int = 0) -> None:
        """This many `earlier` steps are read along with one."""
        self.setup, self.capacity, self.lanes = setup, capacity, setup.sessions * setup.envs
        self.rows = (
            capacity + earlier + setup.history
        ) * self.lanes  # room for the oldest stack and the newest next frame
        self.session_lanes = np.arange(setup.sessions)[:, None] * setup.envs
        observations, actions = setup.spaces.observations, setup.spaces.actions
        self.layout: dict[str, np.dtype] = {}
        self.add_column("frame", observations.dtype, observations.frame_size)
        self.add_column("action", actions.dtype, *actions.shape)
        self.add_column("reward", np.float32)
        for flag in ("terminated", "truncated", "first", *["idle"] * setup.spaces.idles):
            self.add_column(flag, np.bool_)
        self.add_column("final", np.int32)  # the row of `finals` with this step's next frame; 0 for none
        self.finals: np.ndarray = np.zeros((1, observations.frame_size), observations.dtype)
        self.free_finals: list[int] = []
        self.time = 0

    @classmethod
    def holding(cls, steps: Transition[np.ndarray], setup: MemorySetup, earlier: int) -> "Ring":
        """One lane, filled at once with steps `[N, ...]`, the last of which ends an episode."""
        ring, ends = cls(len(steps.obs), setup, earlier), np.flatnonzero(steps.terminated | steps.truncated)
        ring.time, ring.finals = len(steps.obs), np.concatenate([ring.finals, steps.next_obs[ends]])
        for name in ("action", "reward", "terminated", "truncated", "first"):
            ring.columns[name][: ring.time] = getattr(steps, name)
        ring.columns["frame"][: ring.time], ring.columns["final"][ends] = steps.obs, 1 + np.arange(len(ends))
        return ring

    def add_column(self, name: str, dtype: type | str, *shape: int) -> None:
        self.layout[name] = np.dtype((dtype, shape))

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """Allocated at first use, so that checking a spec or playing a policy needs none of it."""
        return {name: np.zeros(self.rows, dtype) for name, dtype in self.layout.items()}

    @property
    def oldest(self) -> int:
        return max(0, self.time - self.capacity)

    @property
    def nbytes(self) -> int:
        # The system commits zeroed pages only once they are written to.
        written = min(self.rows, self.setup.max_frame * self.setup.sessions * self.setup.spaces.agents)
        return written * sum(dtype.itemsize for dtype in self.layout.values())

    def grow(self, capacity: int) -> None:
        """It keeps all that it holds."""
        self.rows, self.capacity = self.rows + (capacity - self.capacity) * self.lanes, capacity
        for name, values in self.columns.items():
            steps = values.reshape(-1, self.lanes, *values.shape[1:])
            self.columns[name] = _relaid(steps, self.time, self.rows // self.lanes).reshape(-1, *values.shape[1:])
        vars(self).pop("by_step", None)

    def step_rows(self, time: int) -> slice:
        start = time * self.lanes % self.rows
        return slice(start, start + self.lanes)

    @cached_property
    def by_step(self) -> list[np.ndarray]:
        """Views `[steps, S, E, ...]` of the columns that `add` writes."""
        columns = (
            self.columns[name] for name in ("frame", "action", "reward", "terminated", "truncated", "first", "final")
        )
        return [values.reshape(-1, self.setup.sessions, self.setup.envs, *values.shape[1:]) for values in columns]

    def add(self, transition: Transition[np.ndarray]) -> None:
        frame, action, reward, terminated, truncated, first, finals = self.by_step
        now = self.time % len(frame)
        if np.count_nonzero(final := finals[now]):
            self.free_finals += final[final > 0].tolist()
            final[:] = 0
        if self.time and np.count_nonzero(transition.first):
            self._close_episodes(transition.first.ravel().nonzero()[0])
        (
            frame[now],
            action[now],
            reward[now],
            terminated[now],
            truncated[now],
            frame[now + 1 - len(frame)],
            first[now],
        ) = transition
        self.time += 1

    def _close_episodes(self, lanes: np.ndarray) -> None:
        columns, before, now = self.columns, self.step_rows(self.time - 1).start, self.step_rows(self.time).start
        for lane in lanes.tolist():
            if not self.free_finals:
                count = len(self.finals)
                self.finals = np.concatenate(
                    [self.finals, np.zeros((count // 4 + 8, self.finals.shape[1]), self.finals.dtype)]
                )
                self.free_finals = list(range(count, len(self.finals)))
            place = columns["final"][before + lane] = self.free_finals.pop()
            self.finals[place] = columns["frame"][now + lane]
            if not columns["terminated"][before + lane]:  # as when a resumed env could not be put back
                columns["truncated"][before + lane] = True

    def locate(self, time: np.ndarray, env: np.ndarray | int) -> np.ndarray:
        """The rows of some steps. Both arguments broadcast to `[S, B]`."""
        return (time * self.lanes + (self.session_lanes + env)) % self.rows

    def following(self, rows: np.ndarray) -> np.ndarray:
        return (rows + self.lanes) % self.rows

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        return take(self.columns[name], rows)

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
            frames = self.read(
                "frame", np.stack([*self._history(rows, self.setup.history - 1), self.following(rows)], -1)
            )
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
            history.insert(0, np.where(self.read("first", history[0]), history[0], history[0] - self.lanes) % self.rows)
        return history

    def state_dict(self) -> State:
        filled = (self.time + 1) * self.lanes
        columns = {name: capture(values[:filled]) for name, values in self.columns.items()}
        return super().state_dict() | {"columns": columns, "capacity": self.capacity}

    def load_state_dict(self, state: State) -> None:
        if state.get("capacity", 0) > self.capacity:
            self.grow(state["capacity"])
        super().load_state_dict({name: value for name, value in state.items() if name not in ("columns", "capacity")})
        for name, saved in state["columns"].items():
            values = saved["__array__"].numpy()
            self.columns[name][: len(values)] = values

    def regroup(self, parts: Sequence[Part]) -> State:
        capacity = max(part.state.get("capacity", self.capacity) for part in parts)

        def steps(part: Part, name: str) -> Tensor:
            values: Tensor = part.state["columns"][name]["__array__"]
            values, time = values.unflatten(0, (-1, part.sessions, self.setup.envs))[:, part.rows], part.state["time"]
            if part.state.get("capacity", self.capacity) == capacity:
                return values
            places = self.rows // self.lanes + capacity - self.capacity
            return torch.from_numpy(_relaid(values.numpy(), time, places)[: time + 1])

        finals, places = [parts[0].state["finals"]["__array__"][:1]], []
        for part in parts:
            final, taken = steps(part, "final").clone(), sum(map(len, finals))
            finals.append(part.state["finals"]["__array__"][final[final > 0]])
            final[final > 0] = torch.arange(taken, taken + len(finals[-1]), dtype=final.dtype)
            places.append(final)
        columns = {name: places if name == "final" else [steps(part, name) for part in parts] for name in self.layout}
        return {
            "columns": {name: {"__array__": torch.cat(values, 1).flatten(0, 2)} for name, values in columns.items()},
            "finals": {"__array__": torch.cat(finals)},
            "free_finals": [],
            "capacity": capacity,
        }


def _relaid(steps: np.ndarray, time: int, places: int) -> np.ndarray:
    """A ring's steps up to `time`, at their places in a longer one."""
    times, longer = (
        np.arange(max(0, time + 1 - len(steps)), time + 1),
        np.zeros((places, *steps.shape[1:]), steps.dtype),
    )
    longer[times % places] = steps[times % len(steps)]
    return longer


class RingMemory(Memory):
    stored = "ring"
    ring: Ring

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.ring.add(transition)

    def note(self, columns: Columns) -> None:
        ring = self.ring
        for name in columns.keys() & ring.layout.keys():
            ring.columns[name][ring.step_rows(ring.time)] = columns[name].reshape(-1, *ring.layout[name].shape)

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes
