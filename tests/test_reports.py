import shutil

import pytest
from helpers import tissue, write_qupath
from playwright.sync_api import sync_playwright

from pleo_stage.nuclei_command import nuclei
from pleo_stage.slides.annotations import ellipse
from pleo_stage.study.demo_tissue import write_slide

PLOT = "Bokeh.index.roots.find(view => view.model.type === 'Figure')"


@pytest.fixture(scope="module")
def visit():
    """Opens a page, and fails the test on any console error, dialog or request for anything but the page."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def visit(path):
            page, faults = browser.new_page(viewport={"width": 1100, "height": 900}, offline=True), []
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("request", lambda r: r.url == path.as_uri() or r.url.startswith("data:") or faults.append(r.url))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: faults.append(dialog))
            page.goto(path.as_uri())
            page.wait_for_function("!window.Bokeh || (Bokeh.documents.length && Bokeh.documents.every(d => d.is_idle))")
            assert not faults and page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield visit
        browser.close()


def test_every_report_opens_offline_without_error(demo, visit):
    pages = [demo / "reports/index.html", *(demo / "reports").glob("*/*.html")]
    assert len(pages) == 12
    for path in pages:
        page = visit(path)
        assert "Warning" not in (text := page.inner_text("body")) and "What produced this" in text
        assert page.evaluate("document.documentElement.scrollWidth") <= 1100
        page.close()


def test_an_overlay_zooms_pans_and_hides_a_class(demo, visit):
    page = visit(demo / "reports/lfuk/02_match.html")
    viewer = page.locator(".viewer").first
    viewer.scroll_into_view_if_needed()
    box, span = viewer.bounding_box(), f"[{PLOT}.model.x_range.start, {PLOT}.model.x_range.end]"
    start, end = page.evaluate(span)
    page.mouse.move(box["x"] + 300, box["y"] + 300)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    page.wait_for_function(f"{span}[1] - {span}[0] < {0.9 * (end - start)}")
    zoomed = page.evaluate(span)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 300, steps=5)
    page.mouse.up()
    page.wait_for_function(f"{span}[0] > {zoomed[0] + 1}")
    viewer.get_by_text("all nuclei").click()
    page.wait_for_function(f"{PLOT}.model.renderers.filter(layer => !layer.visible).length === 1")


def test_a_map_shows_the_slide_under_the_pointer(demo, visit):
    page = visit(demo / "reports/ng/06_external.html")
    page.locator(".viewer").scroll_into_view_if_needed()
    x, y, name = page.evaluate(f"""() => {{
        const view = {PLOT}, data = view.model.renderers[0].data_source.data
        const box = view.canvas_view.el.getBoundingClientRect(), {{x_scale, y_scale}} = view.frame
        return [box.x + x_scale.compute(data.x[0]), box.y + y_scale.compute(data.y[0]), data.title[0]]
    }}""")
    page.mouse.move(x, y, steps=3)
    tip = page.locator(".bk-tooltip-content")
    assert (
        name in tip.inner_text()
        and tip.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 50
    )


def test_names_stay_text(tmp_path, visit):
    name = "</script><img src=x onerror=alert(1)> $$x^$$"
    write_slide(tmp_path / "=a&<b>.svs", tissue(600, mpp=0.25, tumour=0.95), 0.25)
    found = nuclei([tmp_path], tmp_path / "first").table("=a&<b>")[:10]
    drawn = [(name if n.Index % 2 else "@plain", ellipse(n.x, n.y, 9, 9)) for n in found.itertuples()]
    nuclei([tmp_path / "=a&<b>.svs"], tmp_path / "out", marks=write_qupath(tmp_path / "m.geojson", drawn))
    assert name in visit(tmp_path / "out/report.html").inner_text("body")
    assert "\n'=a&<b>," in (text := (tmp_path / "out/marks.csv").read_text()) and ",'@plain," in text
