"""Reports, opened in a real browser that can reach no host."""

import os
import re
import shutil
import subprocess

import pytest
from synthetic_runs import HOSTILE, hostile_search, search_run, train_run

from lab.report.comparison import write_comparison
from lab.report.report import write_report
from lab.results.comparison import ComparisonResult

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")]

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--enable-logging=stderr",
    "--virtual-time-budget=10000",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


def browse(report, tmp_path, then=""):
    """The page once drawn, without its scripts, and its console messages. `then` is a script to run after loading."""
    page = tmp_path / "page.html"
    page.write_bytes(report.read_bytes().replace(b"</body></html>", f"<script>{then}</script></body></html>".encode()))
    command = [BROWSER, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=300, check=True)
    logged = re.findall(r':CONSOLE[^\]]*\] "(.*?)", source: (\S*)', result.stderr, flags=re.DOTALL)
    messages = [text for text, source in logged if not source.startswith("chrome:")]  # not the browser's own pages
    return re.sub(r"<script.*?</script>", "", result.stdout, flags=re.DOTALL), messages


def comparison(folder):
    runs = [train_run(folder / "a"), train_run(folder / "b", algorithm="DQN"), hostile_search(folder / "c")]
    runs += [train_run(folder / name, algorithm=name, env=HOSTILE) for name in ("PPO", "DQN")]  # for an aggregate
    return write_comparison(ComparisonResult(runs), folder, graphs=False).path / "report.html"


@pytest.mark.parametrize(
    ("write", "panels"),
    [
        (lambda folder: write_report(train_run(folder)), 7),
        (lambda folder: write_report(search_run(folder, 8)), 15),
        (lambda folder: write_report(hostile_search(folder)), 14),
        (comparison, 15),
    ],
    ids=["train", "search", "hostile names", "compare"],
)
def test_every_chart_is_drawn_without_console_errors(tmp_path, write, panels):
    # The last message proves that console messages are being heard.
    dom, messages = browse(write(tmp_path / "run"), tmp_path, then="console.error('end')")
    assert messages == ["end"]
    plots = dom.split('class="plot js-plotly-plot"')[1:]
    assert len(plots) == panels
    assert all(re.search(r'class="(js-line|point)"[^>]*(><path)? d="M', plot) for plot in plots)
    assert not re.search(r"<img\b|<a\b[^>]*href", re.sub(r'(title|value|data-unformatted)="[^"]*"', "", dom))


def test_headings_sort_and_legends_hide(tmp_path):
    script = """
        document.querySelector("#returns .legend button[value=Sessions]").click();
        console.log(document.querySelector(".plot").data.filter(trace => trace.visible === false).length);
        const heading = [...document.querySelectorAll("th")].find(th => th.textContent === "Last evaluation");
        heading.click();
        console.log([...heading.closest("table").tBodies[0].rows].map(row => row.cells[0].textContent).join());
    """
    _, messages = browse(write_report(train_run(tmp_path / "run", [1000, 90, 200])), tmp_path, then=script)
    assert messages == ["3", "1,2,0"]
