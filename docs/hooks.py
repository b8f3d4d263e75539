"""For MkDocs: each file outside docs/ that the manual links to becomes a page under source/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).parent
OUTWARD = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in {name for page in DOCS.glob("*.md") for name in OUTWARD.findall(page.read_text("utf-8"))}:
        text, kind = (DOCS.parent / name).read_text("utf-8"), Path(name).suffix[1:]
        page = text.replace("](docs/", "](../") if kind == "md" else f"# `{name}`\n\n````{kind}\n{text}````\n"
        files.append(File.generated(config, _page_of(name), content=page, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown
    return OUTWARD.sub(lambda link: f"]({_page_of(link[1])}", markdown)


def _page_of(name: str) -> str:
    return f"source/{name.removesuffix('.md')}.md"
