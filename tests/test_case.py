import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import read_text_table, tissue, write_qupath, write_tiff

import pleo_stage as ps
from pleo_stage import commands
from pleo_stage.commands import case, grade, nuclei
from pleo_stage.files import InputError
from pleo_stage.study.case_steps import added_value_step, cases_step, grading_step
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide

SETTINGS = ps.load_settings(
    study={"resamples": 100},
    features={"encoder": "resnet18", "patch_px": 32},
    mil={"epochs": 2, "folds": 2, "holdout": 0},
)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Features of 24 patients with a stage, a receptor status and a survival, and the slides of one more."""
    folder = tmp_path_factory.mktemp("cohort")
    numbers = np.arange(24)
    for number in numbers:
        write_slide(folder / f"slides/P{number}.svs", tissue(64, seed=number, tumour=0.15 + 0.3 * (number % 3)), 4.0)
    commands.features([folder / "slides"], folder / "features", SETTINGS)
    table = {"patient_id": [f"P{number}" for number in numbers], "stage": numbers % 3 + 1, "er": numbers % 2}
    table |= {"months": 60 - 15 * (numbers % 3) + numbers / 4, "died": (numbers % 5 > 0).astype(int)}
    pd.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    commands.train(folder / "features", folder / "labels.csv", folder / "model", SETTINGS)
    write_slide(folder / "x/x_fine.svs", tissue(768, mpp=0.5, tumour=0.6, nest_um=70, atypia=0.6), 0.5)
    write_slide(folder / "x/x_coarse.svs", tissue(96, seed=99), 4.0)
    return folder


def test_a_case_agrees_with_predict_and_with_grade(cohort, tmp_path):
    slides = shutil.copytree(cohort / "x", tmp_path / "slides")
    (slides / "x_broken.svs").touch()
    (labels := tmp_path / "l.csv").write_text("patient_id,stage\nx,II")
    found = case(str(cohort / "model"), str(slides), str(out := tmp_path / "out"), labels=str(labels))
    assert found == json.loads((out / "case.json").read_text())
    assert (found["patient_id"], found["stage"]) == ("x", "II")
    assert {row["slide_id"]: row["status"] for row in found["slides"]} == {
        "x_broken": "failed",
        "x_coarse": "ok",
        "x_fine": "ok",
    }
    commands.predict(cohort / "model", [slides], tmp_path / "predicted", labels=labels)
    predicted = pd.read_csv(tmp_path / "predicted/predictions.csv").iloc[0]
    assert [found[f"p_{stage}"] for stage in ("I", "II", "III")] == pytest.approx(predicted[1:4].tolist(), abs=1e-4)

    graded = grade(slides / "x_fine.svs", tmp_path / "grade").scores().iloc[0]
    assert found["pleomorphism"]["score"] == pytest.approx(graded.score)
    assert found["nuclei"] == ps.read_nuclei(out / "nuclei/x_fine.nuclei.parquet").table.label.value_counts().to_dict()
    patches = pd.DataFrame(found["patches"])
    assert set(patches.slide_id[patches.zoomed]) == {"x_fine"}
    mapped = json.loads((out / "attention/x_coarse.geojson").read_text())["features"]
    contributions = [feature["properties"]["measurements"]["contribution"] for feature in mapped]
    assert contributions == pytest.approx(patches.contribution[patches.slide_id == "x_coarse"].tolist(), abs=0.006)
    assert (out / "report.html").read_text().count("not for diagnosis") == 1


def test_nuclei_are_measured_in_the_tumour_wherever_the_model_looked(cohort, tmp_path):
    corner = shapely.box(400, 400, 768, 768)
    marks = write_qupath(tmp_path / "m.geojson", [("Tumor", corner)])
    found = case(cohort / "model", cohort / "x/x_fine.svs", tmp_path / "out", marks=marks)
    table = ps.read_nuclei(tmp_path / "out/nuclei/x_fine.nuclei.parquet").table
    assert len(table) > 50
    assert shapely.contains_xy(corner, table.x, table.y).all()
    assert found["pleomorphism"]["basis"] == "drawn"


@pytest.mark.parametrize(("mil", "column"), [({"target": "er"}, "p_1"), ({"survival": "months, died"}, "risk")])
def test_a_case_works_for_any_target(cohort, tmp_path, mil, column):
    settings = SETTINGS.model_copy(update={"mil": ps.settings.changed(SETTINGS.mil, mil, "the test")})
    commands.train(cohort / "features", cohort / "labels.csv", tmp_path / "model", settings)
    found = case(tmp_path / "model", cohort / "x", tmp_path / "out")
    assert np.isfinite(found[column])
    assert "stage" not in found["positive_contribution"]


def test_a_folder_holds_one_patient_and_only_their_present_slides(cohort, tmp_path):
    case(cohort / "model", cohort / "x", out := tmp_path / "out")
    before = (out / "case.json").read_bytes()
    with pytest.raises(InputError, match="another patient"):
        case(cohort / "model", cohort / "slides/P1.svs", out)
    with pytest.raises(InputError, match="results of case"):
        nuclei(cohort / "x/x_fine.svs", out / "nuclei")
    assert (out / "case.json").read_bytes() == before
    assert not (out / "features/P1.h5").exists()

    fewer = case(cohort / "model", cohort / "x/x_coarse.svs", out)
    assert "20x" in fewer["pleomorphism"]["reason"]
    assert not [*out.glob("nuclei/x_fine*"), *out.glob("attention/x_fine*")]
    assert case(cohort / "model", cohort / "slides/P1.svs", out, replace=True)["seen_in_training"]


@pytest.mark.parametrize("name", ["x_fine", "somebody_else"])
def test_a_case_does_not_touch_the_results_of_nuclei(cohort, tmp_path, name):
    nuclei(shutil.copy(cohort / "x/x_fine.svs", tmp_path / f"{name}.svs"), tmp_path / "nuclei")
    with pytest.raises(InputError, match="holds the results of nuclei"):
        case(cohort / "model", cohort / "x", tmp_path)
    assert read_text_table(tmp_path / "nuclei/slides.csv").slide_id.tolist() == [name]
    assert not (tmp_path / "features").exists()


@pytest.mark.parametrize("planted", [True, False])
def test_pleomorphism_adds_only_where_it_was_planted(tmp_path, planted):
    """Atypia goes with stage, or with nothing. The low-power level shows other nuclei, so only a zoom can see it."""
    rng = np.random.default_rng(1)
    stages = np.arange(45) % 3
    for number, stage in enumerate(stages):
        atypia = 0.1 + 0.4 * (stage if planted else rng.integers(3))
        fine, coarse = (
            paint(rng, make_scene(rng, Plan((128, 128), tumour=0.8, nest_um=60, fat=0.01, atypia=a)), 0.5)[0]
            for a in (atypia, 0.5)
        )
        low_power = cv2.resize(coarse, (32, 32), interpolation=cv2.INTER_AREA)
        write_tiff(tmp_path / f"P{number}.tif", fine, low_power, mpp=0.5)
    labels = pd.DataFrame({"patient_id": [f"P{n}" for n in range(45)], "stage": stages + 1})
    labels.to_csv(tmp_path / "l.csv", index=False)
    settings = "[study]\nresamples = 500\n[features]\nencoder = resnet18\npatch_px = 32\n[mil]\nepochs = 2\n"
    (tmp_path / "settings.ini").write_text(settings + "[cohort:c]\nslides = .\nclinical = l.csv")
    study = ps.Study(tmp_path)
    cases = cases_step(study, "c")
    joined = added_value_step(study, cases, grading_step(study, cases)).table.iloc[1]
    assert (joined.gain > 0.15 and joined.p_value < 0.01) == planted
    assert planted or joined.p_value > 0.05 or joined.gain < 0
