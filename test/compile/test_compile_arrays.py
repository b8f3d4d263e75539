"""NumPy as people write it means the same when it is compiled, and what does not is found."""

import numpy as np
import pytest

from lab.compile import disguise
from lab.compile.arrays import compiled_on
from lab.compile.checking import Stale

PRICES = np.arange(9.0) ** 2


class Idioms:
    """Each changes `x`, of floats, and may read `i`, of whole numbers from -3 to 3. Both are `[5, 4]`."""

    MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def a_number_is_a_copy(self, x, i):
        for row in range(len(x)):
            before = x[row, 0]
            x[row, 0] = i[row, 0]
            x[row, 1] = x[row, 0] - before

    def a_number_never_changes(self, x, i):
        for row in x:
            place, speed, *_ = row
            old = place
            place += speed
            row[2:] = old, place

    def numbers_are_joined_as_they_were(self, x, i):
        numbers = [x[0, column] for column in range(4)]
        x[i[0, 0]] = 7
        x[1] = np.array(numbers)

    def a_copy_is_in_c_order(self, x, i):
        new = x.copy()
        new.reshape(-1)[np.arange(5) * 4 + i[:, 0] % 4] += 1
        x[:] = new

    def places_count_from_the_end(self, x, i):
        x[:, 0][i[:, 1]] = 1
        x[:, 1] = PRICES[i[:, 2]] + np.take(PRICES, i[:, 3])

    def tables_are_looked_up(self, x, i):
        x[:, :2] += self.MOVES[i[:, 0]] * np.array([-1, 0, 1, 5])[i[:, 1:3]] + np.eye(4)[i[:, 3]][:, :2]

    def flagged_entries_change(self, x, i):
        hit = i[:, 0] > 0
        x[hit, 1] *= -1
        x[:, 2][hit] += 10 + x[:, 3][hit]

    def arrays_are_made_and_filled(self, x, i):
        made, same = np.empty((5, 2)), +x
        made[:, 0], made[:, 1] = np.select([i[:, 0] > 1, i[:, 0] < 0], [x[:, 0], 3.0], -1), x.argmax(1)
        same += 1
        np.clip(np.round(made, 1), -2, 2, out=x[:, :2])


@pytest.mark.parametrize("function", [one for one in vars(Idioms).values() if callable(one)], ids=lambda f: f.__name__)
def test_it_is_compiled_and_means_what_it_does_in_numpy(function):
    x, i, notes, random = np.zeros((5, 4), order="F"), np.zeros((5, 4), int), [], np.random.default_rng(0)
    program = compiled_on(Idioms(), function, [x, i], notes)
    assert not notes
    for _ in range(10):
        x[:], i[:] = random.normal(size=x.shape), random.integers(-3, 4, i.shape)
        function(Idioms(), expected := x.copy("F"), i)
        assert program()
        np.testing.assert_allclose(x, expected, atol=1e-12)
    program.verify()


def test_flagged_entries_are_not_mixed_with_others():
    def mixed(_, x):
        x[x[:, 0] > 0, 1] = x[x[:, 1] > 0, 1]

    assert not compiled_on(None, mixed, [np.zeros((3, 2))], notes := [])
    assert "needs an array's values in Python" in notes[0] and "test_compile_arrays.py, line" in notes[0]


def test_a_program_that_is_right_only_at_first_is_found_by_numpy(monkeypatch):
    def fold(_, x):
        x[:] = np.abs(x)

    monkeypatch.setitem(disguise._UFUNCS, "absolute", lambda x: x + 0)
    program = compiled_on(None, fold, [x := np.ones(3)])
    program.verify()
    x[1] = -2
    with pytest.raises(Stale, match="other results than NumPy"):
        program.verify()
    assert x.tolist() == [1, -2, 1]
