import numpy as np
import pytest
import shapely
from helpers import tissue, write_bounded

from pleo_stage.nuclei.cell_types import type_nuclei
from pleo_stage.public.cell_types import nucls_calls, type_scores
from pleo_stage.settings import TumourSettings
from pleo_stage.slides.annotations import read_marks
from pleo_stage.slides.reading import Slide
from pleo_stage.slides.tumour import find_tumour
from pleo_stage.study.demo_tissue import write_slide


def written(path, rgb, mpp):
    write_slide(path, rgb, mpp)
    return Slide(path)


def test_a_small_image_is_taken_whole(tmp_path):
    slide = written(tmp_path / "field.svs", tissue(400, 0.5), 0.5)
    tumour = find_tumour(slide)
    assert tumour.basis == "whole field"
    assert tumour.area_mm2 == pytest.approx(0.04)


def test_bare_glass_has_no_tumour(tmp_path):
    tumour = find_tumour(written(tmp_path / "glass.svs", np.full((403, 517, 3), 243, np.uint8), 4.0))
    assert tumour.outline.is_empty
    assert "tissue" in tumour.reason


@pytest.mark.parametrize("shape", [(301, 333), (777, 129), (256, 1031)])
def test_the_outline_is_valid_and_on_the_slide_whatever_its_size(tmp_path, shape):
    slide = written(tmp_path / "a.svs", tissue(1031, tumour=0.6)[: shape[0], : shape[1]], 4.0)
    outline = find_tumour(slide).outline
    assert outline.is_valid
    assert shapely.box(0, 0, *slide.size_px).contains(outline)
    assert outline.area > 0.5 * slide.size_px.prod()
    assert find_tumour(slide, TumourSettings(min_area_mm2=50)).outline.is_empty


def test_a_scanned_area_within_a_larger_canvas_moves_everything_with_it(tmp_path):
    rgb = tissue(1104, 1.0, tumour=0.6)
    origin_px = np.array([3000, 700])
    write_bounded(tmp_path / "bounded.scn", rgb, 1.0, origin_px)
    bounded = Slide(tmp_path / "bounded.scn")
    plain = written(tmp_path / "plain.svs", rgb, 1.0)
    moved_back = shapely.transform(find_tumour(bounded).outline, lambda xy: xy - origin_px)
    assert moved_back.intersection(find_tumour(plain).outline).area > 0.9 * moved_back.area > 0
    xy_px = np.array([[0, 0], [1104, 1104], [500, 2], [400, 600]])
    assert type_nuclei(bounded, xy_px + origin_px).table.edge_um.tolist() == pytest.approx([0, 0, 2, 400], abs=0.1)


def test_the_biopsy_has_an_outline_on_its_carcinoma_alone(data):
    tumour = find_tumour(Slide(data / "whole_slide/lobular_core.svs"))
    for box in read_marks(data / "whole_slide/model_labelled_regions.geojson", tumour.slide).itertuples():
        share = tumour.outline.intersection(box.geometry).area / box.geometry.area
        assert share > 0.85 if box.label == "Tumor" else share < 0.05


def test_skin_has_no_tumour(data):
    assert find_tumour(Slide(data / "slides/CMU-1-Small-Region.svs")).reason == "no invasive tumour found"


def test_cell_types_hold_in_other_laboratories(data):
    scores = type_scores(nucls_calls(data / "nucls"))
    assert scores["macro F1"] > 0.78
    assert scores["tumour called lymphocyte"] < 0.05
