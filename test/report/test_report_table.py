"""One table, in each of its forms."""

import math

import pytest
from rich.console import Console

from lab.report.latex import latex
from lab.report.table import ResultTable, TableCell

TABLE = ResultTable(
    [
        {"Variant": "a<b", "X": TableCell("9 ± 1", 9, "best", "a<b (unfinished)")},
        {"Variant": "c_d", "X": TableCell("8 ± 2", 8, "tied")},
    ],
    caption="Scores {x}.",
    key="{best} leads, {tied} ties.",
)


@pytest.mark.parametrize(
    ("form", "parts"),
    [
        (ResultTable.html, ["a&lt;b", 'data-value="9"', "9 ± 1†", "Shaded ties. †: a&lt;b (unfinished)."]),
        (ResultTable.markdown, ["| a&lt;b | **9 ± 1†** |", r"| c\_d | *8 ± 2* |", "Scores {x}. Bold leads, Italic"]),
        (latex, [r"$\mathbf{9} \pm 1^\dagger$", r"c\_d & $\underline{8} \pm 2$", r"Scores \{x\}. Bold leads, Underl"]),
    ],
)
def test_every_form_has_the_marks_and_says_what_they_mean(form, parts):
    assert [part for part in parts if part not in form(TABLE)] == []


def test_as_text_and_turned_round():
    assert list(TABLE.lines()) == ["Variant         X", "a<b      * 9 ± 1†", "c_d       ~ 8 ± 2"]
    assert list(TABLE.turned("task").lines()) == ["task       a<b      c_d", "X     * 9 ± 1†  ~ 8 ± 2"]


def test_a_narrow_console_folds_text_and_keeps_numbers_whole():
    table = ResultTable([{"score": 1234.0, "searched": "lr=0.001 gamma=0.99 [red]lam=0.95"}])
    with (console := Console(width=28, color_system=None)).capture() as capture:
        console.print(table)
    assert capture.get().splitlines()[2:] == ["1,234  lr=0.001 gamma=0.99", "       [red]lam=0.95"]


def test_csv_and_the_dataframe_have_the_same_columns():
    table = ResultTable([{"b": math.nan, "c": [1, 2]}, {"b": -1.5, "d": "=1"}], leading=["a", "b"])
    assert table.csv().splitlines() == ["a,b,c,d", ',n/a,"[1, 2]",', ",-1.5,,'=1"]
    assert list(table.frame()) == ["a", "b", "c", "d"] and table.frame().b[1] == -1.5
