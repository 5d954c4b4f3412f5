import json

import pytest

from quantkit.report import plots
from support.browser import chromium, find_chromium
from support.reports import HOSTILE

PLOTS = {"weights": 2, "rows": 4, "tokens": 4, "images": 4, "batch": 8, "comparison": 3, "answers": 3}
UNFOLD = "document.querySelectorAll('details').forEach(part => part.open = true)"
DRAWN = """[...document.querySelectorAll('svg.plot')].filter(plot => [...plot.querySelectorAll('rect, circle')].some(
    mark => mark.getBoundingClientRect().width > 0 && mark.getBoundingClientRect().height > 5)).length"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if find_chromium() is None:
        pytest.skip("needs Chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as running:
        yield running


def test_the_browser_notices_errors_and_requests(browser, tmp_path):
    (tmp_path / "bad.html").write_text("<img src=absent.png><script>undefined.name</script>")
    browser.open(tmp_path / "bad.html")
    assert browser.complaints()
    assert (tmp_path / "absent.png").as_uri() in browser.requests()


@pytest.mark.parametrize("name", PLOTS)
def test_a_page_draws_its_plots_and_fits_a_phone_with_no_request_or_error(browser, rendered, name):
    page = rendered / f"{name}.html"
    browser.open(page, width=360)
    browser.evaluate(UNFOLD)
    assert browser.evaluate(DRAWN) == PLOTS[name]
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert browser.evaluate("document.scripts.length") == 0
    assert (browser.complaints(), browser.requests()) == ([], [page.as_uri()])


@pytest.mark.parametrize("name", ["weights", "rows", "batch"])
def test_layers_samples_and_jobs_are_shown_as_they_are_named(browser, rendered, name):
    browser.open(rendered / f"{name}.html")
    shown = browser.evaluate("document.body.innerText")
    assert shown.startswith("Failed")
    assert all(text in shown for text in HOSTILE)
    assert browser.evaluate("document.images.length") == 0


def test_changed_inputs_are_highlighted_tokens_or_thumbnails(browser, rendered):
    browser.open(rendered / "tokens.html")
    worst = max(json.loads((rendered / "tokens.json").read_text())["changed"][0]["tokens"], key=lambda token: token[1])
    assert browser.evaluate("document.querySelector('.worst').textContent") == worst[0].replace("\n", "\u21b5")
    browser.open(rendered / "images.html")
    assert browser.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == 4


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_the_page_follows_the_colour_scheme(browser, rendered, scheme, dark):
    browser.open(rendered / "tokens.html", scheme=scheme)
    page, ink = (
        browser.evaluate(f"+getComputedStyle(document.body).{part}.match(/\\d+/)[0]")
        for part in ("backgroundColor", "color")
    )
    assert (ink - page if dark else page - ink) > 180


def test_marks_lie_where_their_figures_say(rendered):
    report = json.loads((rendered / "tokens.json").read_text())
    spread = plots.spread(report)
    assert sum(bar.height for bar in spread.bars) * spread.y.high / 100 == pytest.approx(100, abs=0.01)
    sizes = plots.sizes([("plain", report)])
    assert sizes.points[0].x / sizes.vertical_lines[0][0] == pytest.approx(
        report["metrics"]["size_ratio"]["value"], abs=1e-3
    )
    assert plots.log_axis(2e-5, 0.03).at(1e-3) == 50
    assert plots.percent_error(40) == pytest.approx(1)
