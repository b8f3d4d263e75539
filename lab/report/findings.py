"""A report's findings, each linked to what the manual says of its kind. The page carries that text with it."""

import re
from collections.abc import Mapping, Sequence

from lab.core.shipped import shipped_folder
from lab.report.page import Page
from lab.report.table import TableCell
from lab.results.findings import Finding


def add_findings(page: Page, findings: Sequence[Finding], names: Mapping[int, str], noun: str) -> None:
    rows = [
        ({noun: TableCell(names[trial], tone="prose")} if len(names) > 1 else {})
        | {
            "Finding": TableCell(kind.replace("_", " "), tone="bad", anchor=f"finding-{kind}"),
            "Evidence, and what to try": TableCell(message, tone="prose"),
        }
        for trial, kind, message in findings
    ]
    if rows:
        page.section("Findings", rows)
        for heading, text in explanations().items():
            if (kind := heading.lower().replace(" ", "_")) in {finding.kind for finding in findings}:
                page.folded_text(f"{heading}: what it means", text.replace("`", ""), f"finding-{kind}")


def explanations() -> dict[str, str]:
    """The sections of docs/troubleshooting.md, by heading. setup.py installs that page inside the package."""
    folder = shipped_folder("manual", "docs")
    _, *parts = re.split(r"^## (.*)\n", (folder / "troubleshooting.md").read_text("utf-8"), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
