"""The commands `nuclei` and `grade`, and the Python calls, from slides to files."""

import json
import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from helpers import read_text_table, write_bounded, write_qupath, write_tiff
from marked_scene import MARKED, RGB, SCENE, marks_of

import pleo_stage as ps
from pleo_stage.commands import grade, nuclei
from pleo_stage.files import InputError
from pleo_stage.nuclei import exports, labelling, sampling, scored_area
from pleo_stage.nuclei.segmentation_scores import paired_dots
from pleo_stage.reports.page import Report
from pleo_stage.slides.mark_formats import ellipse
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide
from pleo_stage.study.nuclei_steps import labelling_step

STORED = Path(__file__).parent / "stored/1"


def tumour(atypia, side_um=250, seed=0):
    """Tissue at 0.5 um/px that is mostly tumour."""
    rng = np.random.default_rng(seed)
    plan = Plan((side_um, side_um), tumour=0.8, nest_um=70, fat=0.01, atypia=atypia)
    return paint(rng, make_scene(rng, plan), 0.5)[0]


def features_of(path):
    return json.loads(path.read_text())["features"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".pleo_stage" not in path.parts}


@pytest.fixture
def slide(tmp_path):
    write_slide(tmp_path / "slides/a.svs", RGB, 0.25)
    return tmp_path / "slides/a.svs"


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """Bland tumour in the left 500 pixels, and a very pleomorphic one in the right."""
    path = tmp_path_factory.mktemp("halves") / "h.svs"
    write_slide(path, np.hstack([tumour(0.0), tumour(1.0)]), 0.5)
    return path


LEFT = shapely.box(0, 0, 500, 500)
RIGHT = shapely.box(500, 0, 1000, 500)


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    """Rendering the figures would take most of these tests' time. The tests of the reports look at them."""
    monkeypatch.setattr(Report, "figure", lambda *args, **options: None)


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pleo_stage"), "propagate", True)
    return caplog


# Classes and files


def test_marks_train_a_classifier_that_can_be_reused(slide, tmp_path):
    write_bounded(tmp_path / "slides/b.scn", RGB, 0.25, (1000, 2000))
    rare = [("<b>=rare</b>", ellipse(*SCENE.nuclei.drop(MARKED.index).iloc[40][["x_um", "y_um"]] * 4, 9, 9))]
    write_qupath(tmp_path / "marks/b.geojson", marks_of(MARKED) + rare)
    out = tmp_path / "out"
    nuclei(str(slide.parent), str(out), marks=str(tmp_path / "marks"), masks=True)
    a, b = (ps.read_nuclei(out / f"{name}.nuclei.parquet").table for name in "ab")
    assert set(a.label_source) == {"classifier"}
    assert (b.label_source == "mark").sum() >= 34
    rows, found = paired_dots(SCENE.nuclei[["x_um", "y_um"]], a[["x", "y"]] / 4)
    assert (a.label.to_numpy()[found] == SCENE.nuclei.kind.to_numpy()[rows]).mean() > 0.8

    labels = tifffile.imread(out / "b.labels.tif")
    assert (labels[b.y.astype(int), b.x.astype(int)].astype(str) == b.nucleus_id).mean() > 0.99
    shapes = np.array([shapely.geometry.shape(feature["geometry"]) for feature in features_of(out / "b.geojson")])
    assert shapely.is_valid(shapes).all()
    assert np.allclose(shapely.get_coordinates(shapely.centroid(shapes)) + (1000, 2000), b[["x", "y"]], atol=0.7)
    assert np.median(shapely.area(shapes) / 16 / b.area_um2) == pytest.approx(1, abs=0.03)
    assert len(read_text_table(out / "marks.csv")) == len(MARKED) + 1
    assert "<b>=rare" not in (out / "report.html").read_text()
    assert features_of(out / "review/a.geojson")
    assert nuclei(slide, tmp_path / "again", classifier=out / "classifier").table("a").label.equals(a.label)


def test_misplaced_marks_fail_their_slide(slide, tmp_path):
    marks = write_qupath(tmp_path / "m.geojson", marks_of(MARKED, lambda x, y: (x + 5000, y)))
    assert nuclei(slide, tmp_path / "out", marks=marks).failed == ["a"]
    assert not (tmp_path / "out/a.nuclei.parquet").exists()
    with pytest.raises(InputError, match="m.geojson"):
        ps.find_nuclei(slide, marks=marks)


@pytest.mark.parametrize("command", [nuclei, grade])
def test_blank_coarse_and_sparse_slides_are_explained(tmp_path, command):
    (folder := tmp_path / "slides").mkdir()
    write_tiff(folder / "glass.tif", np.full((300, 300, 3), 243), mpp=0.25)
    write_tiff(folder / "black.tif", np.zeros((300, 300, 3)), mpp=0.25)
    write_tiff(folder / "coarse.tif", RGB, mpp=2.0)
    write_tiff(folder / "few.tif", RGB[:150, :150], mpp=0.25)
    options = {"masks": True} if command is nuclei else {}
    result = command(folder, out := tmp_path / "out", **options)
    assert not options or not tifffile.imread(out / "glass.labels.tif").any()
    status, scores = (read_text_table(out / f"{name}.csv").set_index("slide_id") for name in ("slides", "pleomorphism"))
    assert status.status.to_dict() == {"black": "empty", "coarse": "failed", "few": "ok", "glass": "empty"}
    assert list(scores.columns[:2]) == ["score", "grade"]
    assert set(scores.score) == set(scores.grade) == {""}
    assert all(scores.reason)
    assert read_text_table(out / "patients.csv").reason.tolist() == scores.reason.tolist()
    assert result.table("glass").empty
    assert result.table("glass").dtypes.equals(result.table("few").dtypes)


def test_a_large_slide_is_split_for_qupath_and_no_old_part_stays(slide, tmp_path, monkeypatch):
    out = tmp_path / "out"
    ids = nuclei(slide, out).table("a").nucleus_id.tolist()
    assert (out / "a.geojson").stat().st_size / len(ids) < 500
    monkeypatch.setattr(exports, "NUCLEI_A_FILE", len(ids) // 3 + 1)
    nuclei(slide, out)
    parts = sorted(out.glob("a.part*.geojson"))
    assert len(parts) == 3
    assert not (out / "a.geojson").exists()
    assert [feature["properties"]["name"] for part in parts for feature in features_of(part)] == ids
    monkeypatch.undo()
    nuclei(slide, out)
    assert sorted(path.name for path in out.glob("a.*geojson")) == ["a.geojson", "a.tumour.geojson"]


def test_our_own_nuclei_are_never_marks(slide, tmp_path):
    first = nuclei(slide, tmp_path / "out")
    exported = [*features_of(tmp_path / "out/a.geojson"), *features_of(tmp_path / "out/a.tumour.geojson")]
    (tmp_path / "all.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": exported}))
    again = nuclei(slide, tmp_path / "again", marks=tmp_path / "all.geojson")
    assert set(again.table("a").label_source) == {"shipped"}
    assert again.scores().basis.item() == "drawn"
    assert again.scores().score.item() == pytest.approx(first.scores().score.item(), abs=0.02)


# The Python calls


def test_find_nuclei_gives_what_the_command_writes(halves, tmp_path):
    marks = write_qupath(tmp_path / "m.geojson", [("Tumor", RIGHT)])
    result = nuclei(halves, tmp_path / "out", marks=marks)
    written = ps.read_nuclei(str(tmp_path / "out/h.nuclei.parquet"))
    for found in (ps.find_nuclei(str(halves), marks=str(marks)), ps.find_nuclei(halves, region=(500, 0, 500, 500))):
        pd.testing.assert_frame_equal(found.table, written.table)
        assert found.pleomorphism().score == written.pleomorphism().score == result.scores().score.item()
    assert [path.name for path in halves.parent.iterdir()] == ["h.svs"]
    shapes = geopandas.read_parquet(tmp_path / "out/h.nuclei.parquet")
    assert list(shapes)[:7] == ["nucleus_id", "x", "y", "area_um2", "label", "label_source", "confidence"]
    assert shapes.crs is None
    assert shapes.geometry.equals(written.to_geopandas().geometry)
    assert np.allclose(shapes.centroid.x, shapes.x)


def test_marks_outside_the_region_teach_but_are_not_returned(slide, tmp_path):
    renamed = [(f"my {name}", shape) for name, shape in marks_of(MARKED[MARKED.x_um > 80])]
    found = ps.find_nuclei(slide, region=(0, 0, 300, 960), marks=write_qupath(tmp_path / "m.geojson", renamed))
    assert found.table.x.max() < 300
    assert "my tumour" in set(found.table.label)
    assert found.table.nucleus_id.tolist() == [str(number + 1) for number in range(len(found))]
    assert np.allclose(found.to_geopandas().centroid.y, found.table.y)


@pytest.mark.parametrize("region", [(0, 0, 0, 10), (5000, 0, 10, 10), (1, 2, 3), "all", (0, 0, np.nan, 5)])
def test_a_bad_region_is_refused(slide, region):
    with pytest.raises(InputError, match="x, y, width, height"):
        ps.find_nuclei(slide, region=region)


def test_nuclei_draw_themselves_at_any_zoom_and_without_their_slide(slide, tmp_path):
    saved = ps.find_nuclei(slide).save(tmp_path / "a.nuclei.parquet")
    for region in [None, (400, 400, 40, 40), (0, 0, 20_000, 20_000)]:
        (ax,) = ps.read_nuclei(saved).plot(region).axes
        assert ax.images and ax.collections
    moved = slide.rename(tmp_path / "moved.svs")
    write_slide(slide, RGB[::-1], 0.25)
    assert not ps.read_nuclei(saved).plot().axes[0].images
    assert ps.read_nuclei(saved, slide=moved).plot().axes[0].images


def test_a_table_of_format_1_opens_whole(tmp_path):
    old = ps.read_nuclei(STORED / "a.nuclei.parquet")
    pd.testing.assert_frame_equal(old.table, pd.read_parquet(STORED / "a.nuclei.parquet"))
    assert np.array_equal(old.to_geopandas().geometry.x, old.table.x)
    old.to_anndata().write_h5ad(tmp_path / "a.h5ad")
    assert old.plot().axes[0].collections
    assert old.pleomorphism().row["n_tumour"] == (old.table.label.str.lower() == "tumour").sum()


# Regions


@pytest.mark.parametrize("command", [nuclei, grade])
@pytest.mark.parametrize("other", ["Stroma", "Immune cells", "Other", "Necrosis", "Fold*", "my region"])
def test_only_the_tumour_region_is_scored(halves, tmp_path, command, other):
    marks = write_qupath(tmp_path / "m.geojson", [("Tumor", LEFT), (other, RIGHT)])
    result = command(halves, tmp_path / "out", marks=marks)
    assert result.pleomorphism("h").counted.x.max() < 500
    assert result.scores().grade.item() == 1
    is_analysed = command is nuclei and other not in ("Necrosis", "Fold*")
    assert (result.table("h").x > 500).any() == is_analysed
    assert ("my region" in read_report_remarks(result)) == (other == "my region")


def read_report_remarks(result):
    path = result.out / "report/remarks.csv"
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize("command", [nuclei, grade])
def test_what_is_ignored_is_cut_out_of_the_rest(halves, tmp_path, command):
    result = command(halves, tmp_path / "out", marks=write_qupath(tmp_path / "m.geojson", [("Ignore*", LEFT)]))
    assert result.table("h").x.min() > 500
    assert result.scores().grade.item() == 3
    assert shapely.geometry.shape(features_of(tmp_path / "out/h.tumour.geojson")[0]["geometry"]).equals(RIGHT)


@pytest.mark.parametrize("command", [nuclei, grade])
def test_a_normal_region_is_the_reference_and_never_tumour(halves, tmp_path, command):
    result = command(halves, tmp_path / "out", marks=write_qupath(tmp_path / "m.geojson", [("Normal", LEFT)]))
    normal = result.table("h").query("x < 500")
    assert "tumour" not in set(normal.label)
    row = result.scores().iloc[0]
    assert (row.reference, row.basis, row.grade) == ("normal", "whole field", 3)
    assert row.reference_um2 == pytest.approx(normal.area_um2[normal.label == "epithelial"].mean(), rel=0.1)


def test_on_a_real_slide_only_the_tumour_box_is_scored(data, tmp_path):
    folder = data / "whole_slide"
    result = nuclei(folder / "lobular_core.svs", tmp_path, marks=folder / "model_labelled_regions.geojson")
    box = shapely.geometry.shape(features_of(folder / "model_labelled_regions.geojson")[0]["geometry"])
    table = result.table("lobular_core")
    inside = shapely.contains_xy(box, table.x, table.y)
    assert ((table.compartment == "tumour") == inside).all()
    assert "tumour" not in set(table.label[~inside])
    assert 0 < (~inside).sum() < inside.sum()
    regions = result.scores("pleomorphism_regions").dropna(subset="score")
    assert regions.label.tolist() == ["Tumor"]
    assert regions.score.item() == result.scores().score.item()


# Grading


def test_grade_writes_its_files_and_agrees_with_nuclei(tmp_path):
    write_slide(path := tmp_path / "wide.svs", np.tile(tumour(0.5, side_um=330), (3, 3, 1)), 0.5)
    settings = ps.load_settings(pleomorphism={"sample_mm2": 0.4})
    sampled = grade(path, tmp_path / "grade", settings).scores().iloc[0]
    whole = nuclei(path, tmp_path / "nuclei", settings).scores().iloc[0]
    visible = {path.name for path in (tmp_path / "grade").glob("[!.]*")}
    assert visible == {"wide.tumour.geojson", "pleomorphism.csv", "patients.csv", "slides.csv", "report.html", "report"}
    assert visible <= {path.name for path in (tmp_path / "nuclei").iterdir()}
    assert sampled.low <= whole.score <= sampled.high
    assert sampled.analysed_mm2 < 0.5 < whole.analysed_mm2 == whole.tumour_mm2 == sampled.tumour_mm2
    assert sampled.tumour_cells_per_mm2 == pytest.approx(whole.tumour_cells_per_mm2, rel=0.1)


def test_the_work_of_grading_is_flat_in_the_tumours_area():
    for side_px in (8_000, 80_000):
        shape = shapely.box(0, 0, side_px, side_px)
        squares = sampling._up_to(sampling.fields_over(shape, mpp=0.5), shape, area_px=16 * 500**2)
        assert len(squares) == 16
        quarters = shapely.get_coordinates(shapely.centroid(squares)) // (side_px / 2)
        assert len(np.unique(quarters, axis=0)) == 4


def test_drawn_regions_win_and_tissue_without_tumour_gets_no_grade(halves, tmp_path, monkeypatch):
    find_tumour = scored_area.find_tumour

    def find_none(slide, settings):
        found = find_tumour(slide, settings)
        return type(found)(**vars(found) | {"outline": shapely.MultiPolygon(), "basis": "found", "reason": "no tumour"})

    monkeypatch.setattr(scored_area, "find_tumour", find_none)
    for command in (grade, nuclei):
        result = command(halves, out := tmp_path / command.__name__)
        assert result.status.status.item() == "ok"
        assert read_text_table(out / "pleomorphism.csv")[["score", "reason"]].iloc[0].tolist() == ["", "no tumour"]
        assert features_of(out / "h.tumour.geojson") == []
        assert "tumour" not in set(result.table("h").label)
    drawn = grade(halves, tmp_path / "drawn", marks=write_qupath(tmp_path / "m.geojson", [("Tumor", RIGHT)])).scores()
    assert (drawn.basis.item(), drawn.grade.item()) == ("drawn", 3)


def test_marks_correct_the_types_in_grade_as_in_nuclei(slide, tmp_path):
    """These marks say that the small, dark cells are the tumour, and that the large ones are not to be scored."""
    renamed = MARKED.assign(kind=MARKED.kind.replace({"tumour": "large", "lymphocyte": "tumour"}))
    marks = write_qupath(tmp_path / "m.geojson", marks_of(renamed))
    settings = ps.load_settings(classes={"unscored": "large"})
    plain_um2 = grade(slide, tmp_path / "plain").scores().size_um2.item()
    graded_um2 = grade(slide, tmp_path / "grade", settings, marks=marks).scores().size_um2.item()
    whole_um2 = nuclei(slide, tmp_path / "nuclei", settings, marks=marks).scores().size_um2.item()
    assert graded_um2 < 0.7 * plain_um2
    assert graded_um2 == pytest.approx(whole_um2, rel=0.05)


def test_patients_are_pooled_across_runs_and_get_the_panels_grade(tmp_path):
    for name, atypia in {"007_a": 0.0, "007_b": 1.0, "8": 1.0, "stranger": 0.0}.items():
        write_slide(tmp_path / f"{name}.svs", tumour(atypia, side_um=200), 0.5)
    (table := tmp_path / "panel.csv").write_text("Fall;Kerngrad\n007;2\n8;G3\n")
    options = {"labels": table, "columns": {"patient_id": "Fall", "grade": "Kerngrad"}}
    grade(tmp_path / "007_a.svs", out := tmp_path / "out", **options)
    result = grade([tmp_path / f"{name}.svs" for name in ("007_b", "8", "stranger")], out, **options)
    patients = read_text_table(out / "patients.csv").set_index("patient_id")
    assert patients.panel_grade.to_dict() == {"007": "2", "8": "3", "stranger": ""}
    assert patients.slide_ids["007"] == "007_a; 007_b"
    slides = pd.read_csv(out / "pleomorphism.csv")
    assert int(patients.n_tumour["007"]) == slides.n_tumour[:2].sum()
    assert float(patients.tumour_mm2["007"]) == pytest.approx(0.08)
    assert slides.score[0] < float(patients.score["007"]) < slides.score[1]
    assert result.status.reason.tolist() == ["", "", "not in the table of patients"]


def test_grade_does_not_import_torch(slide, tmp_path):
    script = "import sys; from pleo_stage.commands import grade; grade(*sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, slide, tmp_path / "out"], capture_output=True, text=True)
    assert "onnxruntime" in done.stdout.split(), done.stderr
    assert "torch" not in done.stdout.split()


# Nothing is passed over


@pytest.mark.parametrize("command", [nuclei, grade])
def test_marks_and_slides_that_do_not_pair_are_named(slide, tmp_path, command, messages):
    shutil.copy(slide, slide.with_name("lonely.svs"))
    for name in ("a", "lonely (1)"):
        write_qupath(tmp_path / f"marks/{name}.geojson", [("Tumor", shapely.box(0, 0, 900, 900))])
    command(slide.parent, out := tmp_path / "out", marks=tmp_path / "marks")
    status = read_text_table(out / "slides.csv").set_index("slide_id")
    assert status.status.to_dict() == {"a": "ok", "lonely": "ok", "lonely (1).geojson": "empty"}
    assert "no file of marks" in status.reason["lonely"]
    for text in (messages.text, json.loads((out / "report/summary.json").read_text())["lead"]):
        assert "lonely (1).geojson" in text
        assert ": lonely." in text

    (tmp_path / "marks/lonely (1).geojson").rename(tmp_path / "marks/lonely.geojson")
    command(slide.parent, out, marks=tmp_path / "marks")
    assert read_text_table(out / "slides.csv").reason.tolist() == ["", ""]


# Nothing is lost


@pytest.mark.parametrize("command", [nuclei, grade])
def test_another_slide_of_the_same_id_is_refused_and_a_moved_one_is_not(slide, tmp_path, command):
    command(slide, out := tmp_path / "out")
    before = contents(out)
    write_slide(other := tmp_path / "other/a.svs", RGB[::-1], 0.25)
    with pytest.raises(InputError, match="another slide called 'a'"):
        command(other, out)
    assert contents(out) == before
    assert not command(slide.rename(tmp_path / "a.svs"), out).failed
    assert not command(other, out, replace=True).failed


@pytest.mark.parametrize("name", ["a.labels.tif", "a.geojson", "a.tumour.geojson", "patients.csv", "report.html"])
def test_a_file_of_the_users_is_refused_before_any_work(slide, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} was not written by pleo_stage"):
        nuclei(slide, out)
    assert contents(out) == {out / name: b"mine"}


def test_a_corrected_outline_is_not_overwritten(slide, tmp_path):
    grade(slide, out := tmp_path / "out")
    corrected = write_qupath(out / "a.tumour.geojson", [("Tumor", shapely.box(0, 0, 600, 900))])
    for marks in (None, corrected):
        with pytest.raises(InputError, match="would be overwritten"):
            grade(slide, out, marks=marks)
    assert grade(slide, tmp_path / "again", marks=out).outline("a").area == 600 * 900


def test_a_slide_that_goes_bad_leaves_no_result(slide, tmp_path):
    nuclei(slide, out := tmp_path / "out", masks=True)
    slide.write_bytes(slide.read_bytes()[:200])
    assert nuclei(slide, out).failed == ["a"]
    assert {path.suffix for path in out.glob("a.*")} == {".stale"}
    assert read_text_table(out / "pleomorphism.csv").score.tolist() == [""]
    assert read_text_table(out / "patients.csv")[["score", "n_failed"]].iloc[0].tolist() == ["", "1"]


def test_a_run_into_the_slides_own_folder_can_be_repeated(slide):
    slide = slide.rename(slide.with_name("a .svs"))
    for _ in range(2):
        nuclei(slide.parent, slide.parent, masks=True)
    for name in ("slides", "pleomorphism", "patients"):
        assert len(read_text_table(slide.parent / f"{name}.csv")) == 1


def test_two_runs_at_once_both_finish(slide, tmp_path):
    slides = [slide, shutil.copy(slide, slide.with_name("b.svs"))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: nuclei(path, tmp_path / "out"), slides))
    assert read_text_table(tmp_path / "out/slides.csv").status.tolist() == ["ok", "ok"]
    assert len(read_text_table(tmp_path / "out/patients.csv")) == 2


def test_a_folder_of_the_first_release_is_added_to(slide, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("a", "old"):
        shutil.copy(STORED / "a.nuclei.parquet", out / f"{name}.nuclei.parquet")
        (out / f"{name}.geojson").write_text(exports.GEOJSON_START + "\n]}\n")
    (out / ".run.json").write_text("{}")
    (out / "slides.csv").write_text("slide_id,status,n_patches,mpp,reason,n_nuclei\na,ok,1,0.25,,9\nold,ok,1,0.25,,9\n")
    (out / "pleomorphism.csv").write_text("slide_id,score,grade,low,high,reason\na,1.1,1,1,1.2,\nold,2.9,3,2.8,3,\n")
    nuclei(slide, out)
    assert ps.read_nuclei(out / "a.nuclei.parquet").version == 2
    assert read_text_table(out / "patients.csv").set_index("patient_id").score["old"] == "2.9"


# The chapters' step


def test_a_passing_failure_is_not_cached_and_the_cache_may_be_deleted(slide, tmp_path, monkeypatch):
    shutil.copy(slide, slide.with_name("b.svs"))
    (tmp_path / "panel.csv").write_text("who,NP\na,1\nb,3\n")
    cohort = "[cohort:c]\nslides = slides\ngrades = panel.csv\ncolumns =\n patient_id: who\n grade: NP\n"
    (tmp_path / "settings.ini").write_text(cohort)
    write_detections = labelling.write_detections

    def fail_once(nuclei, *others):
        monkeypatch.setattr(labelling, "write_detections", write_detections)
        raise OSError("the network drive went away")

    monkeypatch.setattr(labelling, "write_detections", fail_once)
    assert labelling_step(ps.Study(tmp_path), "c").failed == ["a"]
    assert labelling_step(ps.Study(tmp_path), "c").failed == []
    shutil.rmtree(tmp_path / ".cache")
    result = labelling_step(ps.Study(tmp_path), "c")
    assert result.pleomorphism("a").score == result.patients.score[0]
    assert result.patients.panel_grade.tolist() == [1, 3]
