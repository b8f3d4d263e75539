"""Writes measured tables into docs/benchmarks.md."""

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
    before, _, after = page.read_text("utf-8").split(marker)
    page.write_text(f"{before}{marker}\n{text}\n{marker}{after}", "utf-8")
