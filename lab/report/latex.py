"""A table as LaTeX that needs no package."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

from lab.report.labels import RAISED, SIGNS
from lab.report.table import ResultTable, TableCell
from lab.results.wording import wrapped

LINE_CHARACTERS, HEADING_CHARACTERS, LABEL_CHARACTERS, PAGE_LINES = 78, 12, 20, 42
"""What fits on a page of an article, in small type."""
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"\\ensuremath{{{character}}}" for character in "<>|"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''", "`": r"\`{}"},
    **{"-": "-{}", "[": "{[}", "*": "{*}", "…": r"\ldots{}", "–": "--", "—": "---", "ο": "o"},
    **{sign: f"\\ensuremath{{\\{name}}}" for name, sign in (SIGNS | {"mu": "µ"}).items()},
    **{shown: f"\\ensuremath{{{{}}{script}}}" for shown, script in RAISED.items()},
    **{character: character for character in "ßæÆøØłŁ"},
}
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def latex(table: ResultTable) -> str:
    """A wide table is turned round if that is shorter, and comes in blocks. A long one takes several pages."""
    blocks = _blocks(table)
    if len(blocks) > 1:
        blocks = min(blocks, _blocks(table.turned("")), key=lambda own: sum(height for height, _ in own))
    opening = (r"\begin{table*}", r"\centering")
    style = r"\footnotesize\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.1}"
    lines = [*opening, rf"\caption{{{latex_text(table.notes('Bold', 'Underlined'))}}}", r"\label{tab:results}", style]
    used = 0
    for height, block in blocks:
        if used and used + height > PAGE_LINES:
            lines += [r"\end{table*}", *opening, r"\caption{Table~\ref{tab:results}, continued.}", style]
            used = 0
        used += height
        lines += [r"\par\smallskip", *block]
    return "\n".join([*lines, r"\end{table*}", ""])


def _blocks(table: ResultTable) -> list[tuple[int, list[str]]]:
    """As few as fit across a page. For each, its height in lines, and its LaTeX."""
    sides, rows = [wrapped(row[0].text, LABEL_CHARACTERS) for row in table.cells], [row[1:] for row in table.cells]
    tops = [wrapped(heading, HEADING_CHARACTERS) for heading in table.headings[1:]]
    room = LINE_CHARACTERS - 2 - max(len(line) for side in sides for line in side)
    widths = [2 + max([*map(len, top), *(0.9 * len(row[at].marked) for row in rows)]) for at, top in enumerate(tops)]
    for count in range(1, len(tops) + 1):
        spans = [slice(math.ceil(len(tops) * i / count), math.ceil(len(tops) * (i + 1) / count)) for i in range(count)]
        if all(sum(widths[span]) <= room for span in spans):
            break

    def block(span: slice) -> Iterator[str]:
        yield from (rf"\begin{{tabular}}{{l{'r' * len(tops[span])}}}", r"\hline")
        yield from (" & ".join(["", *(_stacked(top, "b", "r") for top in tops[span])]) + r" \\", r"\hline")
        for side, row in zip(sides, rows, strict=True):
            yield " & ".join([_stacked(side, "t", "l"), *map(_latex_cell, row[span])]) + r" \\"
        yield from (r"\hline", r"\end{tabular}")

    return [(1 + max(map(len, tops[span])) + sum(map(len, sides)), list(block(span))) for span in spans]


def _stacked(lines: Sequence[str], level: str, side: str) -> str:
    text = r"\\".join(map(latex_text, lines))
    return text if len(lines) < 2 else rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"


def _latex_cell(cell: TableCell) -> str:
    if cell.value is None or math.isnan(cell.value):
        return latex_text(cell.marked)
    value, _, margin = cell.text.partition(" ± ")
    value = {"best": r"\mathbf{%s}", "tied": r"\underline{%s}"}.get(cell.tone, "%s") % value
    return "$" + value + rf" \pm {margin}" * bool(margin) + r"^\dagger" * bool(cell.remark) + "$"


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
