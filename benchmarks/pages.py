"""Writes measured tables into docs/benchmarks.md."""

import re
from collections.abc import Sequence
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def fill_section(name: str, text: str) -> None:
    """Replaces what lies between the page's two markers of that name."""
    page, marker = DOCS / "benchmarks.md", f"<!-- {name} -->"
    page.write_text(
        re.sub(f"{marker}.*{marker}", lambda _: f"{marker}\n{text}\n{marker}", page.read_text(), flags=re.DOTALL)
    )
