"""Works out which entries of a dataset are steps, which observation each one led to, and where episodes end."""

import math
from collections.abc import Callable

import numpy as np

from lab.core.errors import SpecError
from lab.memory.demo_fields import Fields
from lab.spaces.spaces import Spaces

NONE = -1
TimeLimit = Callable[[], int | None]
"""Gives the env's time limit. It has to make an env, so it is called only if the data leaves that open."""


class Episodes:
    """Indices into a dataset's arrays, with an entry for each step, in the order in which the steps were taken.

    `rows` index the actions, rewards and flags, and `seen` the observations, which may be more. `last` marks each
    episode's last step, and `final` has the index there of the observation that it led to, or NONE. Arrays
    `[episode, step, ...]` are indexed as if those two axes were one.
    """

    def __init__(self, fields: Fields, spaces: Spaces, time_limit: TimeLimit) -> None:
        self.fields, self.leaves, self.time_limit = fields, spaces.observations.leaves, time_limit
        path, part = spaces.actions.all_parts[0]
        actions, sizes = fields.need("actions", path, len(part.low)), [math.prod(x.env_shape) for x in self.leaves]
        self.parts = [(leaf.path, size) for leaf, size in zip(self.leaves, sizes, strict=True)]
        observations = fields.need("observations", *self.parts[0])
        if not (actions.ndim and actions.size and observations.ndim):
            raise SpecError("it has no steps. Give the observations and the actions a row for each.")
        by_episode = actions[0].size != len(part.low) and actions.ndim > 1
        by_episode = by_episode and observations.shape[1:2] in ((actions.shape[1],), (actions.shape[1] + 1,))
        by_episode = by_episode and self.leaves[0].fits(observations.shape[2:]) and len(observations) == len(actions)
        self.shape, self.seen_shape = actions.shape[: 1 + by_episode], observations.shape[: 1 + by_episode]
        self.observations = self._observed("observations")
        has_next = any(fields.get("next_observations", *part) is not None for part in self.parts)
        self.next_observations = self._observed("next_observations") if has_next else None
        self.rows = self.seen = np.arange(count := math.prod(self.shape))
        self.final, self.last = np.full(count, NONE), self.rows == count - 1
        self.flags = {name: fields.get(name) for name in ("terminations", "truncations", "dones")}
        self.marks_cuts = by_episode or any(self.flags[name] is not None for name in ("truncations", "dones"))
        """Whether the data has a way to mark the end of an episode that did not terminate."""
        if by_episode:
            self._remove_padding(self.flat("actions", actions))
        else:
            self._sort()
            self._find_final_observations(self.flat("actions", actions))
        self.last |= self._flagged()
        self.scattered = False
        """Whether the rows are single steps in no order."""
        if has_next and not self.last.all():
            going = np.flatnonzero(~self.last)
            self.last[going] = ~self._follows(self.rows[going], self.seen[going], self.seen[going + 1])
            self.scattered = bool(self.last[going].mean() > 0.5)

    def flat(self, name: str, values: np.ndarray, seen: bool = False) -> np.ndarray:
        """`[entries, ...]`, for `rows` to index, or else `seen`."""
        shape = self.seen_shape if seen else self.shape
        if values.dtype.kind not in "biuf":
            raise SpecError(f"{name} should hold finite numbers, and holds {values.dtype.name}.")
        if values.shape[: len(shape)] != shape:
            count = f"{' by '.join(map(str, shape))} {'observations' if seen else 'actions'}"
            raise SpecError(f"{name} has shape {values.shape}, and should have a row for each of {count}.")
        return values.reshape(math.prod(shape), *values.shape[len(shape) :])

    def single(self, name: str, values: np.ndarray) -> np.ndarray:
        if self.flat(name, values).size != math.prod(self.shape):
            raise SpecError(f"{name} has shape {values.shape}, and should have one number for each step.")
        return values.ravel()

    def place(self, index: int, seen: bool = False) -> str:
        """Names an entry, for a message."""
        shape, lines = self.seen_shape if seen else self.shape, self.fields.lines
        if lines is None:
            return f"row {index}" if len(shape) == 1 else f"entry {list(divmod(int(index), shape[1]))}"
        return f"row {lines[index // math.prod(shape[1:])]}"

    def action(self, step: np.integer) -> str:
        plain = self.fields.lines is None and len(self.shape) == 1
        return f"action {self.rows[step]}" if plain else f"the action in {self.place(self.rows[step])}"

    def flag(self, name: str) -> np.ndarray:
        """Its value at each step. The data may give one for each episode, which is then that of the last step."""
        values, flag = self.flags[name], np.zeros(len(self.rows))
        if values is None:
            return flag
        if values.shape == (self.last.sum(),) != self.shape and values.dtype.kind in "biuf":
            flag[self.last] = values
            return flag
        values = self.single(name, values)[self.rows]
        # In a table, people leave the cell empty for false, and then write no false at all.
        return np.nan_to_num(values) if self.fields.lines is not None and values.all() else values

    def terminated(self) -> np.ndarray:
        if self.flags["terminations"] is not None or self.flags["dones"] is None:
            return self.flag("terminations") != 0
        cut = self._ages() == self.time_limit() if self.flags["truncations"] is None else self.flag("truncations") != 0
        return (self.flag("dones") != 0) & ~cut

    def require_ends(self) -> None:
        """Refuses data in which one episode may run into the next."""
        if self.next_observations or self.marks_cuts:
            return
        if not self._flagged().any():
            problem = "it marks no episode's end"
        elif (longest := self._ages().max()) > (limit := self.time_limit() or math.inf):
            problem = f"it marks no end in {longest} steps, though the env's episodes stop at {limit}"
        else:
            return
        raise SpecError(
            f"{problem}, so one episode could run into the next. Add truncations, which is 1 at the last step of "
            "each episode that was cut short, or give each step its episode's number under the name episode."
        )

    def _observed(self, field: str) -> list[np.ndarray]:
        found = []
        for leaf, part in zip(self.leaves, self.parts, strict=True):
            found.append(values := self.flat(field, self.fields.need(field, *part), seen=field == "observations"))
            if not leaf.fits(values.shape[1:]):
                leaf.conform(values, values.shape[:1])  # for its message
        return found

    def _flagged(self) -> np.ndarray:
        return np.any([np.nan_to_num(self.flag(name)) != 0 for name in self.flags], 0)

    def _ages(self) -> np.ndarray:
        """For each step, how many its episode has had by then."""
        index = np.arange(len(self.rows))
        return index + 1 - np.maximum.accumulate(np.where(np.roll(self.last, 1), index, 0))

    def _marks(self, name: str) -> np.ndarray | None:
        """An array of that name that has no entry for each step means something else."""
        values = self.fields.get(name)
        if values is None or values.shape not in (self.shape, (*self.shape, 1)):
            return None
        if values.dtype.kind == "f" and (empty := np.isnan(values.ravel())).any():
            raise SpecError(f"{name} is empty in {self.place(empty.argmax())}. Fill it in.")
        return values.ravel()

    def _sort(self) -> None:
        """By the numbers of envs, episodes and steps, where the data has them. They also mark ends."""
        env, step = (None if self.fields.lines is None else self._marks(name) for name in ("env", "step"))
        episode, starts = self._marks("episode"), self._marks("episode_starts")
        keys = [_in_order_of_appearance(labels) for labels in (episode, env) if labels is not None]
        order = self.rows if env is None else np.argsort(keys[-1], kind="stable")
        if episode is not None and self.seen_shape == self.shape:
            # Files that were joined repeat their numbers, and are in order already.
            numbered = np.stack(keys if step is None else [step, *keys])
            unique = np.diff(numbered[:, np.lexsort(numbered)]).any(0).all()
            if np.count_nonzero(np.diff(keys[0][order])) > len(order) / 2 if step is None else unique:
                order = np.lexsort(numbered)
        self.rows = self.seen = order
        for key in keys:
            self.last[:-1] |= np.diff(key[order]) != 0
        if step is not None and len(gaps := np.diff(step[order].astype(float))) and (usual := np.median(gaps)) > 0:
            self.last[:-1] |= (gaps <= 0) | ((gaps > 1) & (usual == 1))  # a restart, or rows that are missing
        if starts is not None:
            self.last[:-1] |= starts[order][1:] != 0
        self.marks_cuts |= episode is not None or starts is not None or bool(self.last[:-1].any())

    def _find_final_observations(self, actions: np.ndarray) -> None:
        """They come as rows with no action, or as more observations than there are actions."""
        if extra := self.seen_shape[0] - self.shape[0]:
            splits = self.fields.get("indices")  # imitation's, which calls the time limit terminal too
            if splits is not None and splits.shape == (extra - 1,) and splits.dtype.kind in "iu":
                self.last |= np.isin(self.rows + 1, splits)
                if "terminal" in self.fields.names:
                    self.flags |= {"dones": self.flags["terminations"], "terminations": None}
            ends, self.seen = self.last | (flagged := self._flagged()), self.rows.copy()
            if extra == ends.sum():
                self.seen += np.cumsum(ends) - ends
                self.final[ends], self.marks_cuts = self.seen[ends] + 1, True
            elif extra != 1:
                raise SpecError(
                    f"it has {self.seen_shape[0]} observations for {self.shape[0]} actions in {ends.sum()} episode(s). "
                    "Give one for each action, or one more in each episode."
                )
            elif not flagged[-1]:  # or else it may be a new episode's
                self.final[-1] = self.shape[0]
        elif (blank := _all(np.isnan(actions))[self.rows]).any():
            if (rewards := self.fields.get("rewards")) is not None:
                blank &= np.isnan(self.single("rewards", rewards))[self.rows]
            ends = self.last | self._flagged()
            before = np.flatnonzero(blank[1:] & ~blank[:-1] & ~self.last[:-1] & (ends[1:] | ends[:-1]))
            self.last[before], self.final[before] = True, self.rows[before + 1]
            for name in (name for name, values in self.flags.items() if values is not None):
                self.flags[name] = moved = np.empty(self.shape)  # a flag may stand on either row
                moved[self.rows] = self.single(name, self.fields.need(name))[self.rows]
                moved[self.rows[before]] = np.fmax(moved[self.rows[before]], moved[self.final[before]])
            self.rows, self.seen, self.last, self.final = (
                np.delete(values, before + 1) for values in (self.rows, self.seen, self.last, self.final)
            )

    def _remove_padding(self, actions: np.ndarray) -> None:
        rows: np.ndarray = self.rows.reshape(self.shape)
        seen: np.ndarray = np.arange(math.prod(self.seen_shape)).reshape(self.seen_shape)
        self.last = (self.rows + 1) % rows.shape[-1] == 0
        flagged = self._flagged() & all(x is None or x.ndim > 1 for x in self.flags.values())

        def share_following(grid: np.ndarray) -> float:
            return self._follows(grid[:, :-1].ravel(), grid[:, :-1].ravel(), grid[:, 1:].ravel()).mean()

        chained = bool(self.next_observations) and self.shape == self.seen_shape and min(self.shape) > 1
        if chained and share_following(rows.T) > share_following(rows):  # [step, env], as a vector env's buffer has it
            rows = seen = rows.T
        lengths, steps = self._given_lengths(rows), np.arange(rows.shape[1])
        if lengths is None:
            ends, later = flagged[rows], seen[:, -len(steps) :]
            zero = _all(actions == 0)[rows] & np.all([_all(x == 0)[later] for x in self.observations], 0)
            zero &= ~ends.any(1, keepdims=True)
            if zero[:, -1].any() and sum(x[0].size for x in self.observations if x.dtype.kind == "f") < 2:
                raise SpecError(f"episode {zero[:, -1].argmax()} ends in zeros, which may be padding. {_ADD_LENGTHS}")
            filled = np.where(zero | _all(np.isnan(actions))[rows], 0, steps + 1).max(1)
            lengths = np.minimum(filled, np.where(ends.any(1), ends.argmax(1) + 1, len(steps)))
            rest = (steps >= lengths[:, None]) & (steps < filled[:, None])
            beyond = rest & (steps > lengths[:, None])  # the first entry of padding may hold the final observation
            still = _is_filler(actions, rows, rest) and _is_filler(self.observations[0], seen[:, : len(steps)], beyond)
            if not (still or (ends[rest].all() and lengths.min() > 1)):
                if not (chained and share_following(rows) > 0.5):
                    raise SpecError(
                        f"episode {rest.any(1).argmax()} goes on after its end, with what does not look like padding. "
                        f"{_ADD_LENGTHS} If the arrays are [step, env, ...], add next_observations."
                    )
                lengths = filled
        kept, last = steps < lengths[:, None], steps == lengths[:, None] - 1
        final = np.where(last & (self.shape != self.seen_shape), seen[:, -len(steps) :], NONE)
        self.rows, self.seen, self.last, self.final = (x[:, : len(steps)][kept] for x in (rows, seen, last, final))

    def _given_lengths(self, rows: np.ndarray) -> np.ndarray | None:
        if (lengths := self.fields.get("lengths")) is None:
            return None if (valid := self._marks("valid")) is None else (valid[rows] != 0).cumprod(1).sum(1)
        if lengths.shape != rows.shape[:1] or not np.isin(lengths, np.arange(rows.shape[1] + 1)).all():
            raise SpecError(f"lengths should hold {len(rows)} whole numbers, none of them above {rows.shape[1]}.")
        return lengths.astype(np.int64)

    def _follows(self, rows: np.ndarray, seen: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Whether the next observations of these rows are the `later` observations, give or take rounding."""
        same, floats = np.ones(len(rows), bool), []
        for observations, stated in zip(self.observations, self.next_observations or (), strict=True):
            trio = [x.reshape(len(rows), -1) for x in (observations[seen], stated[rows], observations[later])]
            if "f" in (observations.dtype.kind, stated.dtype.kind):
                floats.append(trio)
            else:
                same &= _all(trio[1] == trio[2])
        with np.errstate(all="ignore"):  # numbers that are not finite are refused later, by row
            joined = (np.hstack(side, dtype=np.float32) for side in zip(*floats, strict=True))
            return same & _within_rounding(*(np.nan_to_num(x, posinf=0, neginf=0) for x in joined)) if floats else same


_ADD_LENGTHS = "Add an array lengths, with each episode's number of steps."


def _within_rounding(before: np.ndarray, stated: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Rounding leaves gaps in most rows that are small beside a step's own change. An episode's end leaves a jump."""
    gaps, change = np.abs(stated - after).max(1), np.abs(stated - before).max(1).mean(dtype=float)
    usual = np.median(gaps)
    tolerance = np.clip(100 * usual, change / 1000, change / 2) if usual < change / 4 else 0
    for values in (stated, after):  # few decimal places can round off more than a slow env moves
        sample = values[:: len(values) // 1000 + 1]
        for places in (n for n in range(7) if np.allclose(sample, sample.round(n), rtol=2e-7, atol=0)):
            tolerance = max(tolerance, 0.51 * 10.0**-places) if usual else tolerance
    return gaps <= tolerance


def _is_filler(values: np.ndarray, index: np.ndarray, where: np.ndarray) -> bool:
    """Whether the entries there hold one number throughout, or each repeat the step before."""
    found = values[index[where]]
    others = (np.resize(found.ravel()[:1], found.shape), values[np.roll(index, 1, 1)[where]])
    return any(np.array_equal(found, other, equal_nan=True) for other in others)


def _in_order_of_appearance(labels: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first[inverse]


def _all(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.reshape(len(values), -1).all(1))
