import io
import json
import re
import shutil
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import tissue
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import sync_playwright

import pleo_stage as ps
from pleo_stage.core.palette import UNMATCHED, as_rgb, class_colours
from pleo_stage.core.plots import Evidence, curves, panels, state
from pleo_stage.files import InputError, is_our_page
from pleo_stage.reports.front_page import record_failure, write_front_page
from pleo_stage.reports.page import Report
from pleo_stage.reports.privacy import without_folders
from pleo_stage.reports.viewers import Layer, SlideView, map_viewer, slide_viewer
from pleo_stage.slides.reading import Slide
from pleo_stage.slides.thumbnails import small_jpeg
from pleo_stage.study.demo_tissue import write_slide

ODD_NAME = "</script><img src=x onerror=alert(1)> $x^$"
LONG_NAME = "TCGA-A1-A0SB-01Z-00-DX1.B34C267B-CAAA-4AB6-AD5C-276C26F997A1" * 2
CLASSES = ["tumour", "lymphocyte", "stromal", *(f"Class {letter}" for letter in "ABCDEFGHI"), ODD_NAME]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page from file://. The test fails on any console error, dialog, or request for more than a page."""
    faults = []
    pages = []

    def check(request):
        if not request.is_navigation_request() and not request.url.startswith(("data:", "blob:")):
            faults.append(request.url)

    def visit(path, width=1100, touch=False):
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, has_touch=touch)
        pages.append(page)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", check)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield visit
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    """A slide of four fields, with a nucleus every 64 px. A nucleus's area tells its number."""
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    write_slide(path, tissue(1024, mpp=0.5, tumour=0.9), 0.5)
    y, x = np.mgrid[32:1024:64, 32:1024:64].reshape(2, -1)
    nuclei = pd.DataFrame({"nucleus_id": range(256), "x": x, "y": y, "label": np.resize(CLASSES, 256)})
    nuclei = nuclei.assign(label_source="spread", area_um2=nuclei.nucleus_id + 0.25)
    layers = [
        Layer("tumour found", [shapely.box(100, 100, 900, 900) - shapely.box(300, 300, 400, 400)]),
        Layer("unmatched marks", [shapely.Point(832, 832)], UNMATCHED, ["no nucleus within reach"], dashed=True),
    ]
    evidence = Evidence([(0, 0), (512, 0), (0, 512)], 512, [2.0, -0.5, 0.01], 1.0, "towards III", "away from III")
    return SlideView(
        Slide(path), nuclei.assign(geometry=shapely.buffer(shapely.points(x, y), 12)), None, layers, evidence
    )


@pytest.fixture(scope="module")
def sent(view, tmp_path_factory):
    """A report with every kind of block, on three slides and 1,000 patients, that was sent without its folder."""
    rng = np.random.default_rng(0)
    report = Report(tmp_path_factory.mktemp("made") / "report.html", f"Report on {LONG_NAME}")
    report.viewer(slide_viewer(["first", ODD_NAME, LONG_NAME], lambda _: view), "Three slides.")
    truth = rng.integers(3, size=1000)
    p = rng.dirichlet([2, 2, 2], 1000) * 0.7 + 0.3 * np.eye(3)[truth]
    report.figure(curves(truth, p, ["I", "II", ODD_NAME]), "curves", "Curves, with their ROC AUC.")
    patients = pd.DataFrame({"patient_id": [f"P{n}" for n in range(1000)], "stage": truth, "predicted": p.argmax(1)})
    patients = patients.assign(gain=3.0 * np.arange(1000) - 1500, note="=1+1")
    report.table(patients, "patients", "Every patient.", mistakes=patients.stage != patients.predicted)
    wide = pd.DataFrame(np.arange(120).reshape(3, 40) / 500 + 7.001, columns=[f"measure_{n}" for n in range(40)])
    report.table(wide.assign(slide=LONG_NAME, reason="A long reason. " * 20), "wide", "A wide table.")
    jpeg = small_jpeg(view.slide.overview(4.0), 128)
    report.gallery([(jpeg, LONG_NAME)] * 6, "Pictures.", {"kept": "#FF00FF"})
    points = np.array([(0, 0), (1, 1), (0.5, 0.5)])
    report.viewer(map_viewer(points, "aab", {}, ["one", "two", ODD_NAME], [jpeg] * 3, "UMAP"), "A map.")
    report.methods("Slides were read at 2.5x.")
    report.finding("Right stage for most hold-out patients.")
    return Path(shutil.copy(report.save(), tmp_path_factory.mktemp("sent")))


def point_in(pane, x, y):
    """Where a point of a pane's drawing is in the window."""
    pane.scroll_into_view_if_needed()
    script = """(world, [x, y]) => {
        const point = new DOMPoint(x, y).matrixTransform(world.getScreenCTM())
        return [point.x, point.y]
    }"""
    return pane.locator(".canvas > svg > g").first.evaluate(script, [x, y])


def download(page, control):
    with page.expect_download() as started:
        control.click()
    return started.value.path().read_bytes()


def printed(page, folder):
    """The text of each page on A4."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext, from Poppler")
    page.pdf(path=folder / "page.pdf", prefer_css_page_size=True)
    done = subprocess.run(["pdftotext", "-layout", folder / "page.pdf", "-"], capture_output=True, text=True)
    return done.stdout.split("\f")


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_finding_comes_first_and_the_methods_last(sent, visit):
    page = visit(sent)
    assert page.inner_text("h1 + p") == "Right stage for most hold-out patients."
    assert "Kept aside" in page.inner_text(".lead + .terms") and "coin toss" in page.inner_text(".plot + .terms")
    assert re.match(r"Slides were read at 2\.5x\. .* pleo_stage \d.* PyTorch \d", page.inner_text(".methods"))
    assert is_our_page(sent)


def test_a_nucleus_tells_its_class_source_and_measurements(sent, visit):
    page = visit(sent)
    field = page.locator(".field")
    tip = page.locator(".of-slides .tip")
    page.mouse.move(*point_in(field, 32 + 64 * 11, 32 + 64 * 10))
    number = 16 * 10 + 11
    assert tip.inner_text().splitlines()[:4] == [
        CLASSES[number % 13],
        f"nucleus {number}",
        "class from: spread",
        "area (µm²): 171.2",
    ]
    page.mouse.move(*point_in(field, 832, 832))
    assert "unmatched marks\nno nucleus within reach" in tip.inner_text()
    page.get_by_label("stromal").uncheck()
    page.mouse.move(*point_in(field, 32 + 64 * 11, 32 + 64 * 10))
    assert "nucleus 171" not in tip.inner_text()


def test_choosing_a_field_opens_it_sharp_and_marks_its_place(sent, visit):
    page = visit(sent)
    overview = page.locator(".overview")
    assert "x = 512 and y = 512" in page.inner_text(".field .about")  # the unmatched mark is there
    x, y = point_in(overview, 800, 200)
    page.mouse.click(x, y)
    assert "x = 512 and y = 0" in page.inner_text(".field .about")
    frame = page.locator(".frame.chosen").bounding_box()
    assert frame["x"] < x < frame["x"] + frame["width"] and frame["y"] < y < frame["y"] + frame["height"]
    pixels = """async image => {
        const picture = Object.assign(new Image(), { src: image.href.baseVal })
        await picture.decode()
        return picture.naturalWidth
    }"""
    assert page.locator(".field image").evaluate(pixels) == 512 and page.locator(".field .nucleus").count() == 64
    page.select_option("select.slide", index=1)
    assert page.inner_text(".overview .about") == f"Slide {ODD_NAME}"


def test_the_evidence_has_a_sign_and_weak_evidence_no_colour(sent, visit):
    patches = visit(sent).locator(".patch").all()
    assert [float(patch.get_attribute("fill-opacity")) for patch in patches] == pytest.approx([0.6, 0.3, 0.006])
    assert patches[0].get_attribute("fill") != patches[1].get_attribute("fill")


def test_a_field_zooms_and_pans_and_its_scale_bar_follows(sent, visit):
    page = visit(sent)
    field = page.locator(".field")

    def hundred_um():
        return point_in(field, 800, 700)[0] - point_in(field, 600, 700)[0]

    whole = hundred_um()
    field.get_by_label("Zoom in").click()
    assert hundred_um() == pytest.approx(2 * whole, 0.01) and field.locator(".scale-bar").text_content() == "20 µm"
    assert field.locator(".scale-bar rect").last.bounding_box()["width"] == pytest.approx(hundred_um() / 5, 0.02)
    x, y = point_in(field, 768, 768)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 100, y, steps=3)
    page.mouse.up()
    assert point_in(field, 768, 768)[0] == pytest.approx(x - 100, abs=2)
    field.get_by_text("Fit").click()
    assert hundred_um() == pytest.approx(whole, 0.01)


def test_a_point_of_a_map_shows_its_class_and_picture(sent, visit):
    page = visit(sent)
    page.mouse.move(*point_in(page.locator(".map"), 5000, 5000))
    tip = page.locator(".of-points .tip")
    assert tip.inner_text() == f"b\n{ODD_NAME}"
    assert tip.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 128


def test_every_download_works_without_the_folder(sent, visit):
    page = visit(sent)
    table = pd.read_csv(io.BytesIO(download(page, page.locator(".table .download").first)))
    assert len(table) == 1000 and table.gain[0] == -1500 and table.note[0] == "'=1+1"
    for kind, words in [
        (".plot", "n = 1,000"),
        (".of-slides", "tumour found"),
        (".plate", "kept"),
        (".of-points", "n = 3"),
    ]:
        svg = ElementTree.fromstring(download(page, page.locator(f"{kind} [data-kind=svg]")))
        assert words in "".join(svg.itertext())
        png = Image.open(io.BytesIO(download(page, page.locator(f"{kind} [data-kind=png]"))))
        assert round(png.info["dpi"][0]) == 300 and png.width > 1000 and np.asarray(png.convert("L")).std() > 5


def test_a_table_sorts_filters_and_marks_mistakes(sent, visit):
    table = visit(sent).locator(".table").first
    rows = table.locator("tbody tr:visible")
    assert rows.count() == 20
    table.get_by_text("gain").click()
    assert rows.first.inner_text().startswith("P0\t")
    table.get_by_text("gain").click()
    assert rows.first.inner_text().startswith("P999\t")
    table.get_by_label("Filter the rows").fill("p77")
    assert rows.count() == 11 and table.locator("output").inner_text() == "11 of 1,000 rows"
    table.get_by_label("Filter the rows").fill("patient_id=P77")
    assert rows.count() == 1
    table.get_by_label("Filter the rows").fill("")
    table.get_by_label("only mistakes").check()
    table.locator(".more").click()
    cells = [text.split("\t") for text in rows.all_inner_texts()]
    assert all(stage != called for _, stage, called, *_ in cells)
    assert f"({len(cells)} of 1,000)" in table.locator("figcaption").inner_text() and len(cells) > 40


def test_ten_thousand_rows_open_quickly(tmp_path, visit):
    report = Report(tmp_path / "report.html", "Slides")
    slides = pd.DataFrame(np.random.default_rng(0).random((10_000, 7))).add_prefix("c").reset_index()
    report.table(slides, "slides", "Every slide.")
    page = visit(report.save())
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})  # the time of a busy machine does not count
    page.reload()
    page.get_by_text("index").click()
    page.get_by_text("index").click()
    assert page.locator("tbody tr").first.inner_text().startswith("9999\t")
    metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    assert metrics["TaskDuration"] < 5


def test_printing_loses_no_row_column_or_key_and_splits_no_picture(sent, visit, tmp_path):
    page = visit(sent)
    sheets = printed(page, tmp_path)
    words = set(" ".join(sheets).split())
    assert {f"P{n}" for n in range(1000)} <= words and {f"{7.001 + n / 500:.3f}" for n in range(120)} <= words
    assert any("Field 1" in sheet and "100 µm" in sheet and "lymphocyte (20)" in sheet for sheet in sheets)
    assert any("macro ROC AUC" in sheet and "False positive rate" in sheet for sheet in sheets)
    assert page.locator("table.part").count() == 0  # the page is as it was
    for words, colour in [("lymphocyte", class_colours(CLASSES)["lymphocyte"]), ("kept", "#FF00FF")]:
        number = str(1 + next(n for n, sheet in enumerate(sheets) if words in sheet))
        command = ["pdftoppm", "-f", number, "-l", number, "-r", "70", tmp_path / "page.pdf"]
        pixels = np.asarray(Image.open(io.BytesIO(subprocess.run(command, capture_output=True).stdout)))
        assert (pixels == as_rgb(colour)).all(axis=2).sum() > 20


@pytest.mark.parametrize("width", [768, 390])
def test_on_a_tablet_nothing_overflows_a_tap_tells_and_a_swipe_scrolls(sent, visit, width):
    page = visit(sent, width, touch=True)
    assert not overflows(page)
    x, y = point_in(page.locator(".field"), 32 + 64 * 15, 32 + 64 * 12)
    time.sleep(0.1)  # a scroll that is still under way would close the tip
    page.touchscreen.tap(x, y)
    assert "nucleus 207" in page.inner_text(".of-slides .tip") and not overflows(page)
    before = page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for kind, step in [("touchStart", 0), *(("touchMove", step) for step in range(20, 200, 20))]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - step}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before + 100}")


def test_a_cohort_stays_within_the_budget_and_says_what_it_left_out(view):
    def view_of(name):
        if name == "3":
            raise InputError("It has a damaged tile.")
        return view

    viewer = slide_viewer(map(str, range(10_000)), view_of, budget_bytes=1_000_000)
    assert len(json.dumps(viewer["slides"], separators=(",", ":"))) < 1_001_000
    assert f"holds {len(viewer['slides'])} of the 10,000 slides" in viewer["limits"]
    assert "1 slide could not be read for the viewer: 3." in viewer["limits"]


@pytest.mark.parametrize("on_disk", [True, False])
def test_no_file_of_a_report_names_a_folder(tmp_path, on_disk):
    slide = tmp_path / "St. Mary" / "Smith, Jane 1961" / "bad.svs"
    if on_disk:
        slide.parent.mkdir(parents=True)
        slide.touch()
    message = f"{slide} does not state its scale in um/px."
    report = Report(tmp_path / "out/report.html", f"Report on {slide}")
    report.finding(message)
    report.made_with("Model", {"weights": slide, "inputs": [str(slide)]})
    figure, (ax,) = panels()
    ax.set_title(message)
    report.figure(figure, "figure", message)
    report.table(pd.DataFrame({"reason": [message], "path": slide, "found": "Smith, Jane 1961/bad.svs"}), "t", message)
    assert "bad.svs does not state its scale in um/px." in report.save().read_text()
    for path in (tmp_path / "out").rglob("*.*"):
        assert path.is_dir() or not re.search(rb"St\. Mary|Smith|Jane 1961", path.read_bytes()), path


def test_a_relative_path_loses_its_folders_too(tmp_path, monkeypatch):
    (tmp_path / "St. Mary/Smith, J").mkdir(parents=True)
    (tmp_path / "St. Mary/Smith, J/a.geojson").touch()
    monkeypatch.chdir(tmp_path)
    assert without_folders("In St. Mary/Smith, J/a.geojson, 3/4 are dots.") == "In a.geojson, 3/4 are dots."


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.from_regex(r"Q[A-Z0-9 .,;'()&é-]{0,12}Q", fullmatch=True), min_size=1, max_size=4), st.booleans())
def test_any_folder_name_is_cut(folders, windows):
    path = "\\".join(["D:", *folders, "a.svs"]) if windows else "/".join(["", *folders, "a.svs"])
    assert without_folders(f"Cannot read {path}: 4 um/px is too coarse.") == "Cannot read a.svs: 4 um/px is too coarse."


def test_nothing_is_cut_off_a_figure(tmp_path):
    figure, axes = panels(3, size=(2.6, 3.0))
    for ax in axes:
        ax.imshow(np.eye(6))
        ax.set_title("A title")
        state(ax, "n = 78 nuclei")
        ax.set_xticks(range(6), ["multiple nucleoli"] * 6, rotation=90)
    report = Report(tmp_path / "report.html", "Report")
    report.figure(figure, "figure", "Three matrices.")
    report.save()
    png = Image.open(tmp_path / "report/figure.png")
    pixels = np.asarray(png.convert("L"))
    assert round(png.info["dpi"][0]) == 300 and pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255


def test_a_file_that_the_user_edited_is_never_replaced(tmp_path):
    report = Report(tmp_path / "report.html", "Report")
    report.table(pd.DataFrame({"a": [1]}), "table", "A table.")
    report.save()
    (tmp_path / "report/table.csv").write_text("a,remark\n1,mine\n")
    with pytest.raises(InputError, match="table.csv has been changed"):
        report.save()
    assert "mine" in (tmp_path / "report/table.csv").read_text()


def test_reports_link_home_and_onward_and_a_failed_chapter_keeps_its_report(tmp_path, visit):
    titles = {"00_tiling": "Tissue", "05_mil": "Stage model", "08_pleomorphism": "Pleomorphism"}
    for chapter in ("00_tiling", "05_mil"):
        report = Report(tmp_path / "my cohort" / f"{chapter}.html", titles[chapter])
        report.finding(f"The finding of {chapter}.")
        report.save()
    record_failure(report.path, "The table is empty.")
    record_failure(tmp_path / "my cohort/08_pleomorphism.html", "No slide is fine enough.")
    page = visit(write_front_page(tmp_path, titles, ["my cohort"], {}))
    text = page.inner_text("body")
    assert "2 chapters failed" in text and "No slide is fine enough." in text and "The finding of 05_mil." in text
    page.get_by_role("link", name="00 Tissue").click()
    page.get_by_role("link", name="Next: 05 Stage model").click()
    assert "its earlier report. The table is empty." in page.inner_text(".note")
    page.get_by_role("link", name="Front page").click()
    assert page.url.endswith("index.html")
    report.save()  # the links that were put in are no edit of the user's


def test_in_jupyter_blocks_show_and_a_cell_replaces_its_own(sent, view, tmp_path, visit):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def run(cell_id, code, deleted=()):
        """Runs a cell as JupyterLab does, and returns the HTML that it shows."""
        metadata = {"cellId": cell_id, "deletedCells": list(deleted)}
        client.shell_channel.send(
            client.session.msg("execute_request", {"code": code, "silent": False}, metadata=metadata)
        )
        assert (reply := client.get_shell_msg(timeout=120)["content"])["status"] == "ok", reply
        shown = ""
        while True:
            message = client.get_iopub_msg(timeout=60)
            shown += message["content"].get("data", {}).get("text/html", "")
            is_ours = message["parent_header"].get("msg_type") == "execute_request"
            if is_ours and message["content"].get("execution_state") == "idle":
                return shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        run("a", "import pandas as pd\nfrom pleo_stage.reports.page import Report\nreport = Report('r.html', 'R')")
        assert "<h3>Old heading" in run("b", "report.heading('Old heading'); report.text('Old text')")
        assert "A caption" in run("c", "report.table(pd.DataFrame({'a': [1]}), 't', 'A caption')")
        run("d", "report.text('Of a deleted cell')")
        run("e", "report.text('Of an emptied cell')")
        run("e", "pass")
        run("b", "report.heading('New heading')", deleted=["d"])
        run("c", "report.table(pd.DataFrame({'a': [1]}), 't', 'A caption')")
        run("f", "report.save()")
        imports = "from pleo_stage.reports.viewers import SlideView, slide_viewer, Slide\n"
        viewer = f"slide_viewer(['a'], lambda _: SlideView(Slide({str(view.slide.file.path)!r})))"
        output = run("g", f"{imports}report.viewer({viewer}, 'The slide')")
        assert run("h", "from pleo_stage.reports.notebook import stop_showing\nstop_showing()\nreport.text('a')") == ""
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    saved = (tmp_path / "r.html").read_text()
    assert re.findall("Old heading|Old text|New heading|A caption|Of an? \\w+ cell", saved) == [
        "New heading",
        "A caption",
    ]
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{output}", encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    assert frame.locator(".field .about").inner_text().startswith("Field 1") and "The slide" in output


def test_the_evaluation_of_a_thousand_patients(tmp_path, visit):
    rng = np.random.default_rng(0)
    stages = np.array(["I", "II", "III"])
    truth = rng.integers(3, size=1000)
    p = rng.dirichlet([2, 2, 2], 1000) * 0.8 + 0.2 * np.eye(3)[truth]
    patients = pd.DataFrame(p, columns=[f"p_{stage}" for stage in stages])
    patients.insert(0, "patient_id", [f"P{number}" for number in range(1000)])
    patients.assign(predicted=stages[p.argmax(1)], stage=stages[truth]).to_csv(tmp_path / "p.csv", index=False)
    ps.commands.evaluate(tmp_path / "p.csv", tmp_path / "out")
    page = visit(tmp_path / "out/report.html", 768)
    wrong = (p.argmax(1) != truth).sum()
    assert f"{1000 - wrong} of 1,000" in page.inner_text("h1 + .lead") and not overflows(page)
    assert page.locator("tr.mistake").count() == wrong
    assert set(patients.patient_id) <= set(" ".join(printed(page, tmp_path)).split())


def test_a_case_of_several_slides_leads_from_the_map_to_the_nuclei(tmp_path, visit):
    quick = ps.load_settings(
        study={"resamples": 100},
        features={"encoder": "resnet18", "patch_px": 32},
        mil={"epochs": 2, "folds": 2, "holdout": 0},
    )
    for number in range(18):
        write_slide(tmp_path / f"slides/P{number}.svs", tissue(64, seed=number, tumour=0.15 + 0.3 * (number % 3)), 4.0)
    labels = pd.DataFrame({"patient_id": [f"P{number}" for number in range(18)], "stage": [1, 2, 3] * 6})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    ps.commands.features(tmp_path / "slides", tmp_path / "features", quick)
    ps.commands.train(tmp_path / "features", tmp_path / "labels.csv", tmp_path / "model", quick)
    slides = tmp_path / "St. Mary" / "Smith, Jane 1961"
    for seed in (1, 2):
        write_slide(slides / f"x_{seed}.svs", tissue(640, mpp=0.5, seed=seed, tumour=0.6, nest_um=70), 0.5)
    (slides / "x_bad.svs").write_text("not a slide")
    ps.commands.case(tmp_path / "model", slides, tmp_path / "out")

    page = visit(tmp_path / "out/report.html", 768)
    assert "x_bad" in page.inner_text("body") and not overflows(page)
    for path in [tmp_path / "out/report.html", *(tmp_path / "out/report").glob("*.csv")]:
        assert "Smith, Jane" not in path.read_text()
    for name in ("x_1", "x_2"):
        page.select_option("select.slide", label=name)
        assert page.locator(".overview .patch").count() > 0
        nuclei = ps.read_nuclei(tmp_path / f"out/nuclei/{name}.nuclei.parquet").table
        nearest = nuclei.loc[np.hypot(nuclei.x - 320, nuclei.y - 320).idxmin()]
        page.mouse.click(*point_in(page.locator(".overview"), nearest.x, nearest.y))
        page.mouse.move(*point_in(page.locator(".field"), nearest.x, nearest.y))
        told = page.inner_text(".tip")
        assert told.startswith(f"{nearest.label}\n") and f"class from: {nearest.label_source}" in told
        assert float(re.search(r"area \(µm²\): ([\d.]+)", told)[1]) == pytest.approx(nearest.area_um2, abs=0.5)


def test_every_report_of_the_demo_is_whole(demo, visit):
    paths = sorted((demo / "reports").glob("*/*.html"))
    assert len(paths) >= 11
    front = visit(demo / "reports/index.html", 768)
    assert front.locator(".listed a").count() == len(paths) and not overflows(front)
    for path in paths:
        page = visit(path, 768)
        assert "Warning" not in page.inner_text("body") and not overflows(page), path
        assert page.locator("h1 + .lead").count() == 1 and page.inner_text("h1 + .lead") in front.inner_text("body")
        assert page.get_by_role("link", name="Front page").count() == 1
        for link in page.locator("a.download").all():
            assert (path.parent / link.get_attribute("href")).is_file()
        page.close()
