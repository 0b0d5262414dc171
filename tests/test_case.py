import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import cli, write_tiff

from pleo_stage import commands
from pleo_stage.case_command import case
from pleo_stage.nuclei.labelled import read_nuclei
from pleo_stage.study.case_steps import added_value_step
from pleo_stage.study.demo_tissue import Plan, make_scene, paint
from pleo_stage.study.folder import Study


def test_a_case_agrees_with_predict_and_stays_in_its_patches(demo, tmp_path):
    model, slides = demo / "models/semmelweis", tmp_path / "slides"
    slides.mkdir()
    for source, name in [("15", "x_fine"), ("1", "x_coarse")]:
        shutil.copy(demo / f"data/semmelweis/slides/{source}.tif", slides / f"{name}.tif")
    (slides / "x_broken.svs").touch()
    cli("case", model, slides, "-o", out := tmp_path / "out", "--zoom-mm2", 0.8, status=1)
    found = json.loads((out / "case.json").read_text())
    (tmp_path / "l.csv").write_text("patient_id,stage\nx,II")
    predicted, all_read = commands.predict(model, [slides], tmp_path, labels=tmp_path / "l.csv")
    assert not all_read and [found[c] for c in ("p_I", "p_II", "p_III", "predicted")] == predicted.iloc[0, 1:5].tolist()
    patches = pd.DataFrame(found["patches"])
    (zoomed,) = patches[patches.zoomed].itertuples()
    assert zoomed.attention == patches.attention[
        patches.slide_id == "x_fine"
    ].max() and patches.attention.mean() == pytest.approx(1)
    nuclei, box = (
        read_nuclei(out / "nuclei/x_fine.nuclei.parquet"),
        shapely.box(zoomed.x, zoomed.y, zoomed.x + 1867, zoomed.y + 1867),
    )
    assert (
        len(nuclei) > 500
        and shapely.contains_xy(box, nuclei.x, nuclei.y).all()
        and 1 < found["pleomorphism"]["score"] < 3
    )
    assert (
        len(json.loads((out / "attention/x_coarse.geojson").read_text())["features"])
        == (patches.slide_id == "x_coarse").sum()
    )
    assert (out / "report.html").read_text().count("not for diagnosis") == 1
    assert "20x" in case(model, [slides / "x_coarse.tif"], tmp_path / "coarse")["pleomorphism"]["reason"]


@pytest.mark.parametrize("planted", [True, False])
def test_pleomorphism_adds_only_where_it_was_planted(tmp_path, planted):
    """Atypia goes with stage, or with nothing. The low-power level shows other nuclei, so only a zoom can see it."""
    rng, stages = np.random.default_rng(1), np.arange(45) % 3
    for number, stage in enumerate(stages):
        atypia = 0.1 + 0.4 * (stage if planted else rng.integers(3))
        fine, coarse = (
            paint(rng, make_scene(rng, Plan((128, 128), tumour=0.8, nest_um=60, fat=0.01, atypia=a)), 0.5)[0]
            for a in (atypia, 0.5)
        )
        write_tiff(
            tmp_path / f"P{number}.tif", fine, cv2.resize(coarse, (32, 32), interpolation=cv2.INTER_AREA), mpp=0.5
        )
    pd.DataFrame({"patient_id": [f"P{n}" for n in range(45)], "stage": stages + 1}).to_csv(
        tmp_path / "l.csv", index=False
    )
    settings = "[study]\nresamples = 500\n[features]\nencoder = resnet18\npatch_px = 32\n"
    settings += "[mil]\nepochs = 2\n[case]\nzoom_mm2 = 0.02"
    (tmp_path / "settings.ini").write_text(settings + "\n[cohort:c]\nslides = .\nclinical = l.csv")
    attended = added_value_step(Study(tmp_path), "c").iloc[2]
    assert (attended["gain over stage model"] > 0.15 and attended["p against stage model"] < 0.01) == planted
    assert planted or attended["p against stage model"] > 0.05
