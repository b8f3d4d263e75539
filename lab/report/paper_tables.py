"""The table of variants by envs, as CSV, Markdown and LaTeX. The LaTeX needs no package."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from lab.report.grid import Figure, Grid
from lab.results.contrasts import METHOD, Contrast
from lab.results.labels import wrapped
from lab.results.summary import write_csv
from lab.results.wording import listed
from lab.store.files import write_atomic

LINE_CHARACTERS, HEADING_CHARACTERS, LABEL_CHARACTERS, PAGE_LINES = 78, 12, 20, 42
"""What fits on a page of an article, in small type."""
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"\\ensuremath{{{character}}}" for character in "<>|"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''", "`": r"\`{}"},
    **{"-": "-{}", "[": "{[}", "*": "{*}", "…": r"\ldots{}", "–": "--", "—": "---", "ο": "o"},
    **{
        sign: f"\\ensuremath{{\\{name}}}"
        for sign, name in zip(
            "±×≤≥→∞·µ†", ("pm", "times", "leq", "geq", "to", "infty", "cdot", "mu", "dagger"), strict=True
        )
    },
    **{character: character for character in "ßæÆøØłŁ"},
}
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


class Printed(NamedTuple):
    value: str
    margin: str
    mark: str
    flagged: bool

    @property
    def text(self) -> str:
        return self.value + f" ± {self.margin}" * bool(self.margin) + "†" * self.flagged


def columns(grid: Grid) -> list[tuple[str, list[Printed]]]:
    """Each heading, with an entry for each variant."""
    figures = [(task, [grid.figures[method, task] for method in grid.methods]) for task in grid.tasks]
    if len(grid.tasks) > 1:
        iqms = [grid.aggregates[method]["iqm"] for method in grid.methods]
        figures.append(("IQM (normalised)", [Figure(iqm, Contrast("")) for iqm in iqms]))
    return [(heading, _entries(column)) for heading, column in figures]


def caption(grid: Grid, best: str, tied: str) -> str:
    counts = sorted({figure.seeds for figure in grid.figures.values() if figure.seeds}) or [0]
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else f"{counts[0]} seed{'s' * (counts[0] != 1)}"
    greedy = {trial.evaluated for method in grid.methods for trial in method.trials.values() if trial.scores}
    measure = "Final evaluation return" if all(greedy) else "Final return" if any(greedy) else "Final training return"
    trials = [trial for method in grid.methods for trial in method.trials.values()]
    measure = measure.replace(
        "return", listed(sorted({trial.scored_by.replace("env_", "") for trial in trials}), 3) or "return"
    )
    top = "best" if any(trial.sign < 0 for trial in trials) else "highest"
    text = f"{measure}: mean ± 95% interval over {seeds}."
    if len(grid.methods) > 1:
        text += f" {best}: the {top} mean. {tied}: not distinguishable from it on that env ({METHOD})."
    remarks = [
        f"{m.label} on {task}, {one.remark}" for (m, task), one in grid.figures.items() if one.seeds and one.remark
    ]
    return text + f" †: {listed(remarks, 6, '; ')}." * bool(remarks)


def write_tables(grid: Grid, folder: Path) -> None:
    rows: list[dict[str, object]] = [{"variant": method.label} for method in grid.methods]
    for (method, task), figure in grid.figures.items():
        values = (*figure.score, figure.seeds, *figure.contrast, figure.remark)
        ends = ("", " low", " high", " seeds", " mark", " p", " more seeds", " remark")
        rows[grid.methods.index(method)] |= {task + end: value for end, value in zip(ends, values, strict=True)}
    write_csv(folder / "table.csv", list(rows[0]), rows)
    write_csv(folder / "aggregate.csv", list((aggregates := grid.aggregate_rows())[0]), aggregates)
    write_atomic(folder / "table.md", "\n".join(_markdown(grid)) + "\n")
    write_atomic(folder / "table.tex", "\n".join(_latex(grid)) + "\n")


def _entries(figures: Sequence[Figure]) -> list[Printed]:
    """With as many decimals as give a typical margin two digits."""
    margins = [figure.score.high - figure.score.value for figure in figures]
    largest = max((abs(figure.score.value) for figure in figures if math.isfinite(figure.score.value)), default=0)
    unit = median([margin for margin in margins if margin > largest * 1e-6] or [largest / 10 or 1])
    decimals = min(max(1 - math.floor(math.log10(unit)), 0), 8)

    def shown(value: float) -> str:
        return f"{round(value, decimals) + 0.0:.{decimals}f}" if math.isfinite(value) else ""

    return [
        Printed(
            shown(figure.score.value) or figure.remark or "n/a",
            shown(margin),
            figure.contrast.mark,
            bool(figure.seeds and figure.remark),
        )
        for figure, margin in zip(figures, margins, strict=True)
    ]


def _markdown(grid: Grid) -> Iterator[str]:
    def literal(text: str) -> str:
        return re.sub(r"[\\`*_\[\]|~$#!]", r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;")

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    headings, entries = zip(*columns(grid), strict=True)
    yield line(["Variant", *map(literal, headings)])
    yield line(["---", *["--:"] * len(headings)])
    for method, *row in zip(grid.methods, *entries, strict=True):
        marks = ({"best": "**", "tied": "*"}.get(entry.mark, "") for entry in row)
        yield line([literal(method.label), *(mark + entry.text + mark for entry, mark in zip(row, marks, strict=True))])
    yield from ("", literal(caption(grid, "Bold", "Italic")))


def _latex(grid: Grid) -> Iterator[str]:
    """With the envs across, unless that is too wide and the other way round is shorter. Wide ones come in blocks."""
    headings, entries = zip(*columns(grid), strict=True)
    names = [method.label for method in grid.methods]
    blocks, turned = _blocks(names, headings, [*zip(*entries, strict=True)]), _blocks(headings, names, entries)
    if len(blocks) > 1 and sum(lines for lines, _ in turned) < sum(lines for lines, _ in blocks):
        blocks = turned
    opening = (r"\begin{table*}", r"\centering")
    style = r"\footnotesize\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.1}"
    yield from (
        *opening,
        rf"\caption{{{latex_text(caption(grid, 'Bold', 'Underlined'))}}}",
        r"\label{tab:results}",
        style,
    )
    used = 0
    for lines, block in blocks:
        if used and used + lines > PAGE_LINES:
            yield from (r"\end{table*}", *opening, r"\caption{Table~\ref{tab:results}, continued.}", style)
            used = 0
        used += lines
        yield from (r"\par\smallskip", *block)
    yield r"\end{table*}"


def _blocks(
    names: Sequence[str], headings: Sequence[str], rows: Sequence[Sequence[Printed]]
) -> list[tuple[int, list[str]]]:
    """As few as fit across a page. For each, its height in lines, and its LaTeX."""
    sides = [wrapped(name, LABEL_CHARACTERS).splitlines() for name in names]
    tops = [wrapped(heading, HEADING_CHARACTERS).splitlines() for heading in headings]
    room = LINE_CHARACTERS - 2 - max(len(line) for side in sides for line in side)
    widths = [2 + max([*map(len, top), *(0.9 * len(row[at].text) for row in rows)]) for at, top in enumerate(tops)]
    for count in range(1, len(tops) + 1):
        spans = [slice(math.ceil(len(tops) * i / count), math.ceil(len(tops) * (i + 1) / count)) for i in range(count)]
        if all(sum(widths[span]) <= room for span in spans):
            break

    def block(span: slice) -> Iterator[str]:
        yield from (rf"\begin{{tabular}}{{l{'r' * len(tops[span])}}}", r"\hline")
        yield from (" & ".join(["", *(_stacked(top, "b", "r") for top in tops[span])]) + r" \\", r"\hline")
        for side, row in zip(sides, rows, strict=True):
            yield " & ".join([_stacked(side, "t", "l"), *map(_latex_entry, row[span])]) + r" \\"
        yield from (r"\hline", r"\end{tabular}")

    return [(1 + max(map(len, tops[span])) + sum(map(len, sides)), list(block(span))) for span in spans]


def _stacked(lines: Sequence[str], level: str, side: str) -> str:
    text = r"\\".join(map(latex_text, lines))
    return text if len(lines) < 2 else rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"


def _latex_entry(entry: Printed) -> str:
    if not entry.value[-1].isdigit():
        return entry.value
    value = {"best": r"\mathbf{%s}", "tied": r"\underline{%s}"}.get(entry.mark, "%s") % entry.value
    return "$" + value + rf" \pm {entry.margin}" * bool(entry.margin) + r"^\dagger" * entry.flagged + "$"


def latex_text(text: str) -> str:
    """What pdfLaTeX has no glyph for is written as its code point."""

    def escaped(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
        if greek and (character in "ΓΔΘΛΞΠΣΦΨΩ" or "α" <= character <= "ω"):
            name = greek[2].replace("LAMDA", "LAMBDA")
            return f"\\ensuremath{{\\{name.lower() if greek[1] == 'SMALL' else name.title()}}}"
        if " " <= character <= "~" or (
            character < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character))
        ):
            return character
        return f"{{[}}U+{ord(character):04X}]"

    return re.sub(r"-\{\}(?!-)", "-", "".join(map(escaped, unicodedata.normalize("NFC", text))))
