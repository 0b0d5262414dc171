"""The score on real tissue that no network was trained on."""

import numpy as np
import pandas as pd
import pytest
from helpers import write_tiff

from pleo_stage import commands
from pleo_stage.public.changes import CHANGES
from pleo_stage.slides.reading import Slide
from pleo_stage.slides.tumour import find_tumour

MARGIN_UM = 500


@pytest.fixture(scope="module")
def biopsy(data):
    return Slide(data / "whole_slide/lobular_core.svs")


def test_the_biopsys_score_holds_when_it_is_restained_mirrored_or_halved(biopsy, tmp_path):
    bounds_px = np.array(find_tumour(biopsy).outline.buffer(MARGIN_UM / biopsy.mpp).bounds).round()
    corner_px, size_px = bounds_px[:2], bounds_px[2:] - bounds_px[:2]
    half = biopsy.read(corner_px, size_px // 2, 2 * biopsy.mpp)
    (tmp_path / "slides").mkdir()
    write_tiff(tmp_path / "slides/halved.tif", half, mpp=2 * biopsy.mpp)
    for name in ("mirrored", "stain x0.6", "stain x1.4"):
        write_tiff(tmp_path / f"slides/{name}.tif", CHANGES[name](half), mpp=2 * biopsy.mpp)
    scores = commands.grade([biopsy.file.path, tmp_path / "slides"], tmp_path / "out").scores().set_index("slide_id")
    print(scores[["score", "tumour_mm2"]])
    assert list(scores.basis) == ["found"] * 5
    assert (abs(scores.score - scores.score["lobular_core"]) < 0.15).all()


def test_benign_fields_get_no_score_or_grade_1(data, tmp_path):
    fields = [path for path in (data / "benign_malignant").iterdir() if "benign" in path.name.lower()]
    commands.grade(fields, tmp_path, mpp=0.35)
    grades = pd.read_csv(tmp_path / "pleomorphism.csv").grade
    assert len(grades) == 14
    assert set(grades.dropna()) <= {1}
