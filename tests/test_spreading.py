"""From marks as pathologists make them to labels, attributes and the score."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import write_qupath

from pleo_stage.commands import grade, nuclei
from pleo_stage.files import InputError
from pleo_stage.nuclei.labeller import label_nuclei, teach
from pleo_stage.nuclei.mark_matching import match_slides
from pleo_stage.nuclei.segmentation import segment_slides
from pleo_stage.nuclei.segmentation_scores import paired_dots
from pleo_stage.nuclei.spreading import mark_folds, owners_of
from pleo_stage.nuclei.typed import shipped_types
from pleo_stage.reports.review import review
from pleo_stage.settings import load_settings
from pleo_stage.slides.mark_formats import ellipse
from pleo_stage.slides.reading import find_slides
from pleo_stage.study.demo_cohorts import LYMPHOCYTE, RED_CELL, write_lfuk
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide

ROOT = Path(__file__).parents[1]
RNG = np.random.default_rng(3)
SCENE = make_scene(RNG, Plan((360, 360), tumour=0.5, nest_um=80, fat=0.01, lymphocytes=0.15, atypia=0.7))
SHUFFLED = SCENE.nuclei.sample(frac=1, random_state=0)
EVEN = SHUFFLED.groupby("kind").head(30)
LARGE = SHUFFLED[SHUFFLED.large].head(30)
LYMPHOCYTES = SHUFFLED[SHUFFLED.kind == "lymphocyte"].head(12)
GLASS_FROM_PX = 720


def dots(rows, names):
    names = [names] * len(rows) if isinstance(names, str) else names
    return list(zip(names, shapely.points(rows[["x_um", "y_um"]].to_numpy() * 2), strict=True))


ATYPICAL = dots(LARGE, "large nucleus") + dots(LYMPHOCYTES, "Lymphocyte")


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Tissue at 0.5 um/px, with glass below it."""
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    write_slide(path, np.pad(paint(RNG, SCENE, 0.5)[0], ((0, 200), (0, 0), (0, 0)), constant_values=243), 0.5)
    return path


@pytest.fixture(scope="module")
def segmented(slide):
    settings = load_settings()
    return lambda: segment_slides(find_slides([slide]), {}, slide.parent / ".work", settings.nuclei, settings.study)


@pytest.fixture
def match(segmented, tmp_path):
    def run(drawn, **classes):
        found = segmented()
        found.marks = {"a": [write_qupath(tmp_path / "a.geojson", drawn)]}
        return found, match_slides(found, load_settings(classes=classes))

    return run


@pytest.fixture
def label(match):
    def run(drawn, folder=None, classifier=None, **overrides):
        settings = load_settings(**{"spread": {"folds": 2}} | overrides)
        found, marks = match(drawn, **overrides.get("classes", {}))
        labeller = teach(found, marks, folder, settings, classifier)
        table = label_nuclei(labeller, found.nuclei("a"), marks, settings)
        true_rows, rows = paired_dots(SCENE.nuclei[["x_um", "y_um"]], found.nuclei("a").tree.data)
        table = table.join(SCENE.nuclei.iloc[true_rows].set_axis(rows).add_prefix("true_"))
        table.attrs = labeller.summary
        return table

    return run


# Matching


def test_a_stray_mark_or_landmarks_do_not_fail_a_slide(match):
    on_glass = [shapely.Point(x, GLASS_FROM_PX + 120) for x in range(20, 700, 20)]
    found, marks = match([("Tumor", on_glass[0])])
    assert found.ok == ["a"]
    assert marks.status.tolist() == ["touches no nucleus"]
    found, marks = match([("Tumor", shapely.box(0, 0, 700, 700)), *(("", point) for point in on_glass)])
    assert found.ok == ["a"]
    assert set(marks.status) == {"region", "no class"}


@pytest.mark.parametrize("move", [lambda xy: xy + (0, 2000), lambda xy: xy / 2, lambda xy: xy + (13, 11)])
def test_misplaced_marks_fail_their_slide(match, move):
    found, _ = match([(name, shapely.transform(dot, move)) for name, dot in dots(EVEN, EVEN.kind)])
    assert found.ok == []
    assert "shifted or scaled" in found.status.reason["a"]


@pytest.mark.parametrize("radius_px", [0, 9])
def test_red_cells_take_no_neighbour_whatever_they_are_called(match, radius_px):
    beside = LYMPHOCYTES.assign(x_um=LYMPHOCYTES.x_um + LYMPHOCYTES.radius_um + (3 if radius_px else 1.5))
    red_cells = [("赤血球", dot.buffer(radius_px) if radius_px else dot) for _, dot in dots(beside, "")]
    found, marks = match(dots(LYMPHOCYTES[:6], "Lymphocyte") + red_cells)
    assert found.ok == ["a"]
    assert set(marks.status[:6]) == {"matched"}
    assert set(marks.status[6:]) == {"class without nuclei"}
    assert set(marks.nucleus_id[6:]) == {""}


def test_an_outline_around_many_nuclei_is_no_mark(match):
    centre = SCENE.nuclei[SCENE.nuclei.kind == "tumour"].iloc[200]
    _, marks = match([*ATYPICAL, ("large nucleus", ellipse(centre.x_um * 2, centre.y_um * 2, 42, 42))])
    assert marks.status.iloc[-1] == "too large for a mark"


def test_classes_are_merged_and_ignored(match):
    names = ["Veľké", "big", "unsure", "Doubt*", "Other"]
    _, marks = match(dots(LYMPHOCYTES[:5], names), merged={"BIG": "Veľké"}, ignored="Unsure")
    assert marks.label.tolist() == ["Veľké", "Veľké", "unsure", "Doubt*", "other"]
    assert marks.status.tolist() == ["matched", "matched", "ignored class", "ignored class", "matched"]


# Learning


def test_unmarked_kinds_are_other_and_marked_ones_are_found(label):
    table = label(ATYPICAL).query("label_source == 'classifier'").dropna(subset="true_kind")
    is_large = table.true_radius_um > 5.5
    ordinary = (table.true_kind == "stromal") | ((table.true_kind == "tumour") & (table.true_radius_um < 4.4))
    assert (table.label[ordinary] == "other").mean() > 0.9
    assert (table.label[is_large] == "large nucleus").mean() > 0.85
    assert (table.label[table.true_kind == "lymphocyte"] == "Lymphocyte").mean() > 0.85
    assert (table.cell_type == table.true_kind).mean() > 0.9
    assert table.large.equals(table.label == "large nucleus")


def test_a_rare_class_that_cannot_be_learnt_does_not_take_the_ordinary_nuclei(label):
    ordinary = SHUFFLED[(SHUFFLED.kind == "tumour") & ~SHUFFLED.large]
    table = label(ATYPICAL + dots(ordinary[:8], "vague"))
    assert (table.label[(table.true_kind == "tumour") & (table.true_radius_um < 4.4)] == "other").mean() > 0.85


def test_marks_on_every_kind_leave_other_empty(label):
    table = label(dots(EVEN, EVEN.kind))
    assert (table.label == "other").mean() < 0.02
    assert (table.label == table.true_kind)[table.true_kind.notna()].mean() > 0.93


def test_one_class_is_learnt_against_the_rest_and_two_marks_are_only_kept(label):
    table = label(dots(LARGE, "big") + dots(LYMPHOCYTES[:2], "rare"))
    assert table.label.value_counts()["rare"] == 2
    assert table.label.value_counts(normalize=True)["other"] > 0.7
    assert (table.label == "big").sum() > 40
    few = label(dots(LARGE[:2], "big"))
    assert few.attrs["classifier"] == "shipped"
    assert set(few.label) == {"big", "tumour", "lymphocyte", "stromal"}


def test_without_unmarked_nuclei_there_is_no_other_and_types_stay_as_shipped(label, segmented):
    table = label(ATYPICAL, spread={"backbones": "descriptors", "unmarked": 0, "folds": 2, "epochs": 5})
    assert "other" not in set(table.label)
    spread = table.label_source == "classifier"
    assert (table.cell_type == shipped_types(segmented().nuclei("a")).table.label)[spread].all()


def test_an_embedding_learns_other_too(label):
    table = label(ATYPICAL, spread={"backbones": "descriptors", "folds": 2})
    assert (table.label[table.true_kind == "stromal"] == "other").mean() > 0.8


# Names and the score


def test_no_name_changes_a_cell_type(label):
    irregular = SHUFFLED[SHUFFLED.irregular & ~SHUFFLED.large].head(20)
    rows = pd.concat([LARGE, irregular, LYMPHOCYTES])
    english = label(dots(rows, np.repeat(["large nucleus", "irregular nucleus", "Lymphocyte"], [30, 20, 12])))
    nonsense = label(dots(rows, np.repeat(["z", "ä", "m"], [30, 20, 12])))
    assert english.cell_type.equals(nonsense.cell_type)


@pytest.mark.parametrize("halves", [("Tumor", "Large nucleus"), ("Tumor: Positive", "Tumor: Negative"), ("x", "y")])
def test_splitting_the_tumour_class_keeps_its_nuclei(label, halves):
    whole = label(dots(EVEN, EVEN.kind.replace("tumour", "Tumor")))
    names = [halves[number % 2] if kind == "tumour" else kind for number, kind in enumerate(EVEN.kind)]
    split = label(dots(EVEN, names))
    assert (whole.cell_type == split.cell_type).mean() > 0.98
    assert {row["class"] for row in split.attrs["roles"] if row["cell_type"] == "tumour"} == set(halves)


def test_the_settings_correct_the_shipped_types(label):
    table = label(dots(EVEN, EVEN.kind), classes={"tumour": "lymphocyte, Missing", "unscored": "tumour"})
    assert set(table.cell_type[table.label == "lymphocyte"]) == {"tumour"}
    assert set(table.cell_type[table.label == "tumour"]) == {""}
    assert table.attrs["unused_names"] == ["Missing"]


# Holding out


def test_a_patients_slides_and_a_sites_patients_share_a_fold():
    slides = [f"s{number}x{part}" for number in range(12) for part in "12"]
    stated = pd.DataFrame({"slide_id": slides, "patient_id": np.repeat(list("abcdefghijkl"), 2), "site": ""})
    stated["site"] = np.repeat(["north", "south", "east"], 8)
    table = owners_of(slides, stated).reset_index().assign(x=0, label="a")
    folds = mark_folds(table, 5)
    assert table.assign(fold=folds["patient"]).groupby("patient_id").fold.nunique().max() == 1
    assert table.assign(fold=folds["site"]).groupby("site").fold.nunique().max() == 1
    assert len(set(folds["site"])) == 3


# Saved classifiers


@pytest.mark.parametrize("method", ["measurements", "head", "adapters"])
def test_a_saved_classifier_gives_the_same_labels_and_attributes(label, tmp_path, method):
    attributes = {"method": method, "backbone": "dinov2-small", "blocks": 1, "input_px": 28, "steps": 3}
    drawn = ATYPICAL + dots(SHUFFLED[SHUFFLED.hyperchromatic & ~SHUFFLED.large].head(10), "hyperchromatic nucleus")
    in_memory = label(drawn, attributes=attributes)
    label(drawn, tmp_path / "classifier", attributes=attributes)
    loaded = label(drawn, classifier=tmp_path / "classifier")
    assert loaded.attrs["attribute_method"] == method
    assert loaded[["large", "hyperchromatic"]].dtypes.tolist() == [bool, bool]
    pd.testing.assert_frame_equal(loaded, in_memory, atol=1e-5)


def test_a_classifier_of_format_1_still_labels(label):
    table = label([], classifier=ROOT / "tests/stored/1/classifier")
    assert set(table.label) == {"lymphocyte", "tumour", "stromal"}
    assert table.cell_type.equals(table.label)


def test_a_classifier_from_another_network_is_refused(label, tmp_path):
    label(ATYPICAL, tmp_path / "classifier")
    card = tmp_path / "classifier/classifier.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"cell_types": "0"}))
    with pytest.raises(InputError, match="Train it again"):
        label([], classifier=card.parent)


# The whole path


def test_grade_and_nuclei_agree_with_marks(slide, tmp_path):
    marks = write_qupath(tmp_path / "a.geojson", ATYPICAL)
    whole, sampled = (run(slide, tmp_path / run.__name__, marks=marks).scores().score[0] for run in (nuclei, grade))
    assert whole == pytest.approx(sampled, abs=0.1)


@pytest.fixture(scope="module")
def lfuk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfuk")
    write_lfuk(folder)
    settings = load_settings(ROOT / "assets/demo.ini")
    return folder, nuclei(folder / "slides", folder / "out", settings, marks=folder / "marks")


def with_truth(lfuk):
    folder, result = lfuk
    tables = []
    for name in result.found.ok:
        truth = pd.read_csv(folder / f"truth/{name.removesuffix('.ome')}.csv")
        table = result.table(name)
        true_rows, rows = paired_dots(truth[["x", "y"]] / 4, table[["x", "y"]] / 4)
        tables.append(
            table.iloc[rows].join(truth.iloc[true_rows].set_axis(rows).add_prefix("true_")).assign(slide=name)
        )
    return pd.concat(tables, ignore_index=True)


def test_the_demo_is_right_about_its_unmarked_nuclei(lfuk):
    table = with_truth(lfuk)
    unmarked = table[table.label_source != "mark"]
    wanted = unmarked.true_label.mask(unmarked.true_kind == "epithelial", "epithelial")
    recall = (unmarked.label == wanted).groupby(wanted).mean()
    assert recall[["other", "epithelial", LYMPHOCYTE]].min() > 0.95
    assert recall[["veľké jadro", "nepravidelné jadro", "veľké nepravidelné jadro"]].min() > 0.85
    assert recall[["hyperchrómne jadro", "mitóza"]].min() > 0.7
    assert RED_CELL not in set(table.label)
    assert (unmarked.large == unmarked.true_large).mean() > 0.97
    tumour = table[table.true_kind == "tumour"]
    assert (tumour.cell_type == "tumour").groupby(tumour.slide).mean().min() > 0.9
    scores = lfuk[1].scores()
    assert scores.score.is_monotonic_increasing
    assert set(scores.grade) == {1, 2, 3}
    assert "These classes count as tumour: hyperchrómne jadro" in (lfuk[0] / "out/report.html").read_text()


def test_a_review_in_qupath_gives_the_true_precision(lfuk, tmp_path):
    folder, _ = lfuk
    exported = json.loads((folder / "out/review/case_3.ome.geojson").read_text())["features"]
    truth = pd.read_csv(folder / "truth/case_3.csv")
    centres = [shapely.geometry.shape(feature["geometry"]).centroid.coords[0] for feature in exported]
    right = 0
    for at, row in zip(*paired_dots(np.array(centres) / 4, truth[["x", "y"]] / 4), strict=True):
        exported[at]["properties"]["classification"] = {"name": truth.label[row]}
        right += exported[at]["properties"]["name"] == f"review: {truth.label[row]}?"
    (tmp_path / "reviewed").mkdir()
    (tmp_path / "reviewed/case_3.geojson").write_text(json.dumps(exported))
    shutil.copy(folder / "out/review/case_3.ome.geojson", tmp_path / "reviewed")
    precision = review(tmp_path / "reviewed", tmp_path / "out").set_index("class")
    assert precision.right.sum() == right
    assert precision.sampled.sum() == len(exported)
    assert precision.low["other"] < precision.precision["other"] <= precision.high["other"]
    assert (tmp_path / "out/precision.csv").exists()
