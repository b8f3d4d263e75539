"""Reports, driven with the mouse in a real browser that can reach no host."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from synthetic_runs import HOSTILE, edit, hostile_search, search_run, study_run, train_run

from lab.report.comparison import write_comparison
from lab.report.report import write_report
from lab.report.run import load_run
from lab.results.comparison import ComparisonResult
from lab.results.curves import trial_curve
from lab.store.housekeeping import Pace

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=BROWSER, args=flags)


@pytest.fixture
def browse(browser):
    """Opens a report. Any message on the console, error or request fails the test."""
    page, heard = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: heard.append(message.text))
    page.on("pageerror", lambda error: heard.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or heard.append(request.url))

    def opened(report):
        page.goto(report.as_uri())
        page.evaluate("drawn")
        return page

    yield opened
    page.evaluate("console.error('end')")  # which proves that messages are being heard
    page.close()
    assert heard == ["end"]


def panel(page, column="eval/return"):
    page.evaluate("explorer.drawn")
    return page.locator(f'[data-column="{column}"]').first.evaluate("plot => ({data: plot.data, layout: plot.layout})")


def traces(page, kind, column="eval/return"):
    return [trace for trace in panel(page, column)["data"] if trace["meta"] == kind]


def shown(page, column="eval/return"):
    return {number for trace in traces(page, "mean", column) for number in trace["customdata"]}


def comparison(folder):
    runs = [train_run(folder / "a"), train_run(folder / "b", algorithm="DQN"), hostile_search(folder / "c")]
    runs += [train_run(folder / name, algorithm=name, env=HOSTILE) for name in ("PPO", "DQN")]  # for an aggregate
    return write_comparison(ComparisonResult(runs), folder, graphs=False).path / "report.html"


def hostile_study(folder):
    return write_report(study_run(folder, [HOSTILE, "$x$"], {HOSTILE: "CartPole-v1", "b": "b"}), graphs=False)


@pytest.mark.parametrize(
    ("write", "least"),
    [(lambda folder: write_report(hostile_search(folder), graphs=False), 14), (comparison, 15), (hostile_study, 20)],
    ids=["search", "compare", "study"],
)
def test_every_chart_is_drawn_and_hostile_names_stay_text(tmp_path, browse, write, least):
    page = browse(write(tmp_path / "run"))
    drawn = page.locator(".js-plotly-plot").evaluate_all("all => all.map(x => !!x.querySelector('.js-line, .point'))")
    assert len(drawn) >= least and all(drawn)
    box = page.locator("[data-column] .nsewdrag").first
    box.scroll_into_view_if_needed()
    box.hover(force=True)
    assert page.locator("img, a[href]:not([href^='#finding-'])").count() == 0
    assert "=1+1</scri" in page.locator("#explorer").inner_text()  # a legend shortens it


def test_a_run_shows_the_statistics_that_python_has_and_obeys_each_control(tmp_path, browse):
    page = browse(write_report(run := train_run(tmp_path / "run", [1000, 90, 200]), graphs=False))
    curve = trial_curve(load_run(run).trials[0], "eval")
    (mean,), (band,), (sessions,) = (traces(page, kind) for kind in ("mean", "band", "sessions"))
    assert mean["y"][:-1] == pytest.approx(curve.mean, rel=1e-3)
    assert band["y"] == pytest.approx([*curve.low, *curve.high[::-1]], abs=0.2)
    assert {1000, 90, 200} <= set(sessions["y"])

    page.select_option("[name=spread]", "neither")
    page.select_option("[name=clock]", "updates")
    assert [(trace["meta"], trace["x"][-2]) for trace in panel(page)["data"]] == [("mean", 10_000)]
    page.select_option("[name=clock]", "time")
    assert traces(page, "mean")[0]["x"][-2] == 25
    page.check("[name=log]")
    assert panel(page)["layout"]["yaxis"]["type"] == "log"

    def roughness():
        y = traces(page, "mean", "train/policy_loss")[0]["y"][1:-1]
        return sum(abs(y[at + 1] - y[at]) for at in range(len(y) - 1))

    before = roughness()
    page.fill("[name=smoothing]", "0.8")
    assert 0 < roughness() < before / 2
    page.click("#columns [value='train/entropy']")
    assert page.locator('[data-column="train/entropy"]').count() == 0
    page.click("text=First view")
    assert len(traces(page, "band", "train/entropy")) == 1

    page.click("th:text('Last evaluation')")
    assert page.locator("table:has-text('Last evaluation') td:first-child").all_inner_texts() == ["1", "2", "0"]
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 380")


def test_the_table_the_legend_and_the_parallel_coordinates_choose_trials(tmp_path, browse):
    page = browse(write_report(run := search_run(tmp_path / "run", 40), graphs=False))
    ranked = load_run(run).ranked
    leaders, last = {trial.number for trial in ranked[:5]}, ranked[-1].number
    assert shown(page) == shown(page, "train/value_loss") == leaders
    assert len(set(traces(page, "others")[0]["customdata"])) == 35
    page.click(f"[data-line='{last}']")
    page.click(f"#explorer .legend [value='{ranked[0].number}']")
    assert shown(page) == leaders - {ranked[0].number} | {last}
    assert not page.is_checked(f"[data-line='{ranked[0].number}']")

    area = page.locator("#coordinates .nsewdrag")
    area.scroll_into_view_if_needed()
    box, (left, right) = area.bounding_box(), page.evaluate("coordinates.layout.xaxis.range")
    x = box["x"] + box["width"] * (2 - left) / (right - left)  # the axis of hid_layers, whose top choice is the widest
    page.mouse.move(x - 30, box["y"] + 0.08 * box["height"])
    page.mouse.down()
    page.mouse.move(x + 30, box["y"] + 0.3 * box["height"], steps=4)
    page.mouse.up()
    wide = {trial.number for trial in ranked if trial.searched["agent.net.hid_layers"] == [256, 256]}
    page.wait_for_function(f"() => document.querySelectorAll('[data-line]:checked').length === {len(wide)}")
    assert shown(page) == wide

    page.click("text=All trials")
    page.select_option("[name=colour]", label="hid_layers")
    assert sorted(sorted({number % 3 for number in trace["customdata"]}) for trace in traces(page, "mean")) == [
        [0],
        [1],
        [2],
    ]


def test_a_live_page_refreshes_itself_and_keeps_the_choices(tmp_path, browse):
    run = train_run(tmp_path / "run", trial={"status": "running"}, status="running")
    Pace(0.25, 600).write(run)
    page = browse(write_report(run, graphs=False))
    assert "25% done, about 10 min left. Written at" in page.inner_text("#live")
    page.evaluate("{ const box = document.querySelector('[name=log]'); box.checked = true; box.oninput(); }")
    edit(run / "run.json", {"status": "done"})
    write_report(run, graphs=False)
    page.wait_for_selector("#live", state="detached")
    page.wait_for_selector("[name=log]:checked")
