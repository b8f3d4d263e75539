"""Results as a notebook shows them."""

import base64
from html import escape

import pandas as pd

from lab.report import comparison_charts
from lab.report.chart import Chart
from lab.report.draw_png import png
from lab.report.grid import Grid
from lab.report.run import Run
from lab.report.search_charts import curves_chart
from lab.report.trial_charts import returns_chart
from lab.results.lineup import Lineup
from lab.results.ranking import standings
from lab.results.trial import read_trials

_DETAILS = ("iqm_low", "iqm_high", "path", "task", "scored_by", "run")
MOST_ROWS = 20


def run_html(run: Run) -> str:
    title, trials = f"{run.spec['name']} ({run.status})", standings(read_trials(run.path))
    if any("variant" in trial.record for trial in trials):
        return lineup_html(title, run.summary.query("stage == 'final'"), Lineup([run.path]))
    charts = [curves_chart(trials) if len(trials) > 1 else returns_chart(trial) for trial in trials[:1]]
    return _html(title, run.summary, charts)


def lineup_html(title: str, summary: pd.DataFrame, lineup: Lineup) -> str:
    return _html(title, summary, [comparison_charts.curves_chart(Grid(lineup), "train", "returns")])


def _html(title: str, summary: pd.DataFrame, charts: list[Chart]) -> str:
    leading = [*summary.loc[:, :"frames"], *summary.columns.intersection(["variant", "env", "stage"])]
    columns = sorted(
        dict.fromkeys(name for name in leading if name not in _DETAILS), key=lambda name: name not in ("variant", "env")
    )
    table = summary[columns].to_html(index=False, max_rows=MOST_ROWS, float_format="{:.4g}".format, na_rep="")
    images = (base64.b64encode(png(chart)).decode() for chart in charts if chart.panels)
    pictures = (f'<img alt="Learning curves" width="800" src="data:image/png;base64,{image}">' for image in images)
    return f"<p><b>{escape(title)}</b></p>{table}{''.join(pictures)}"
