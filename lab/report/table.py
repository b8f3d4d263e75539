"""The one model of a table, and its forms as text, HTML, Markdown, CSV and a DataFrame. For LaTeX, see latex.py."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any, Literal, NamedTuple

import pandas as pd
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from lab.results.statistics import Estimate
from lab.results.wording import listed, number, wrapped

NARROWEST_COLUMN, MOST_REMARKS = 12, 10
Tone = Literal["", "best", "tied", "good", "bad", "muted", "prose"]


class TableCell(NamedTuple):
    text: str
    value: float | None = None
    """What it sorts by, if it is a number."""
    tone: Tone = ""
    remark: str = ""
    """Gives it a dagger, and goes beneath the table."""
    tooltip: str = ""
    line: int | None = None
    """The number of the explorer's line that its row stands for."""
    anchor: str = ""
    """The id of what it links to, on the same page."""

    @property
    def marked(self) -> str:
        return self.text + "†" * bool(self.remark)


Row = dict[str, Any]
"""By heading: a cell, an estimate, a number or text. For CSV and DataFrames, any JSON value."""


@dataclass(frozen=True)
class ResultTable:
    rows: Sequence[Mapping[str, Any]]
    leading: Sequence[str] = ()
    """The first headings, whether or not a row has them. The other keys of the rows follow."""
    caption: str = ""
    key: str = ""
    """What the tones mean, with `{best}` and `{tied}` for the way in which a form shows them."""

    @cached_property
    def headings(self) -> list[str]:
        return list(dict.fromkeys([*self.leading, *(heading for row in self.rows for heading in row)]))

    @cached_property
    def cells(self) -> list[list[TableCell]]:
        return [[_as_cell(row.get(heading, "")) for heading in self.headings] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [any(row[at].value is not None for row in self.cells) for at in range(len(self.headings))]

    def notes(self, best: str, tied: str) -> str:
        remarks = list(dict.fromkeys(cell.remark for row in self.cells for cell in row if cell.remark))
        footnote = f"†: {listed(remarks, MOST_REMARKS, '; ')}." * bool(remarks)
        return " ".join(filter(None, [self.caption, self.key.format(best=best, tied=tied), footnote]))

    def turned(self, corner: str) -> "ResultTable":
        """With its columns as rows. Its first column gives the new headings."""
        rows = [
            {corner: heading} | {f"{row[0].text} ": row[at] for row in self.cells}
            for at, heading in enumerate(self.headings[1:], start=1)
        ]
        return ResultTable(rows, caption=self.caption, key=self.key)

    def lines(self, width: float = math.inf) -> Iterator[str]:
        """The headings, then the rows. To fit `width`, the widest columns of text are folded."""
        signs, numeric = {"best": "* ", "tied": "~ "}, self.numeric
        headings = [heading.strip() for heading in self.headings]
        rows = [[signs.get(cell.tone, "") + cell.marked for cell in row] for row in self.cells]
        widths = [max(map(cell_len, column)) for column in zip(headings, *rows, strict=True)]
        while sum(widths) + 2 * len(widths) - 2 > width:
            if not (wide := [at for at, own in enumerate(widths) if own > NARROWEST_COLUMN and not numeric[at]]):
                break
            widths[max(wide, key=widths.__getitem__)] -= 1
        for row in (headings, *rows):
            folded = [
                wrapped(text, own - 2) if cell_len(text) > own else [text]
                for text, own in zip(row, widths, strict=True)
            ]
            for line in itertools.zip_longest(*folded, fillvalue=""):
                gaps = [" " * (own - cell_len(text)) for text, own in zip(line, widths, strict=True)]
                parts = zip(line, gaps, numeric, strict=True)
                yield "  ".join(gap + text if right else text + gap for text, gap, right in parts).rstrip()

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[Text]:
        if lines := list(self.lines(options.max_width)) * bool(self.rows):
            rule = ("-" if options.ascii_only else "─") * min(max(map(cell_len, lines)), options.max_width)
            yield from (Text(lines[0], style="bold"), Text("\n".join([rule, *lines[1:]])))
        if notes := self.notes("*", "~"):
            yield Text(notes, style="dim")

    def html(self) -> str:
        aligns = ["number" * right for right in self.numeric]
        head = "".join(f'<th class="{a}">{escape(text)}</th>' for text, a in zip(self.headings, aligns, strict=True))
        body = "\n".join(f"<tr>{''.join(map(_cell_html, row, aligns))}</tr>" for row in self.cells)
        notes = f"<p>{escape(text)}</p>" if (text := self.notes("Bold", "Shaded")) else ""
        return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>{notes}'

    def markdown(self) -> str:
        def literal(text: str) -> str:
            return re.sub(r"[\\`*_\[\]|~$#!]", r"\\\g<0>", text.strip()).replace("&", "&amp;").replace("<", "&lt;")

        forms = {"best": "**{}**", "tied": "*{}*"}
        rows = [list(map(literal, self.headings)), ["--:" if right else "---" for right in self.numeric]]
        rows += [[forms.get(cell.tone, "{}").format(literal(cell.marked)) for cell in row] for row in self.cells]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{literal(self.notes('Bold', 'Italic'))}\n"

    def csv(self) -> str:
        """Safe to open in a spreadsheet. A key that a row lacks leaves its cell empty, and NaN reads n/a."""
        rows = [self.headings, *([row.get(name, "") for name in self.headings] for row in self.rows)]
        csv.writer(text := io.StringIO()).writerows(map(_csv_text, row) for row in rows)
        return text.getvalue()

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.rows), columns=self.headings)


def _as_cell(content: TableCell | Estimate | str | float) -> TableCell:
    if isinstance(content, TableCell):
        return content
    if isinstance(content, Estimate):
        return TableCell(str(content), content.value)
    return TableCell(content) if isinstance(content, str) else TableCell(number(content), content)


def _cell_html(cell: TableCell, align: str) -> str:
    attributes = f'class="{align} {cell.tone}"'
    if cell.value is not None and math.isfinite(cell.value):
        attributes += f' data-value="{cell.value}"'
    if (tooltip := cell.remark or cell.tooltip) not in ("", cell.text):
        attributes += f' title="{escape(tooltip)}"'
    box = (
        "" if cell.line is None else f'<input type="checkbox" data-line="{cell.line}" aria-label="Show in the charts">'
    )
    text = f'<a href="#{cell.anchor}">{escape(cell.marked)}</a>' if cell.anchor else escape(cell.marked)
    return f"<td {attributes}>{box}{text}</td>"


def _csv_text(value: Any) -> str:
    if isinstance(value, str):
        is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value
    return "n/a" if isinstance(value, float) and math.isnan(value) else json.dumps(value, ensure_ascii=False)
