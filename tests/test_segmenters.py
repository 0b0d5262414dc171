import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import torch
from PIL import Image
from skimage.measure import label

from pleo_stage.files import InputError, shipped
from pleo_stage.nuclei import compact_training
from pleo_stage.nuclei.compact import read_compact, run_network
from pleo_stage.nuclei.compact_lessons import from_outlines, with_calcification, with_red_cells
from pleo_stage.nuclei.compact_training import train_compact, train_segmenter
from pleo_stage.nuclei.instances import instances
from pleo_stage.nuclei.label_maps import overlaps
from pleo_stage.nuclei.morphometry import STAIN
from pleo_stage.nuclei.mosaic import Mosaic
from pleo_stage.nuclei.segmentation import segment_fields, segment_slide
from pleo_stage.nuclei.segmentation_scores import panoptic_quality
from pleo_stage.nuclei.segmenters import find_segmenter, halved, load_segmenter
from pleo_stage.nuclei.store import Nuclei
from pleo_stage.nuclei.training_sets import Example
from pleo_stage.settings import NucleiSettings
from pleo_stage.slides.reading import Slide
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide

RGB, TRUTH = paint(rng := np.random.default_rng(0), make_scene(rng, Plan((100, 100), nest_um=50, atypia=0.6)), 0.25)
WEIGHTS = shipped("assets/compact.safetensors")


@pytest.fixture(scope="module")
def segmenter():
    return load_segmenter(find_segmenter(NucleiSettings()), "cpu")


def test_eight_bits_outline_as_the_shipped_weights_do(segmenter):
    maps, _ = run_network(read_compact(WEIGHTS), halved(RGB))
    assert panoptic_quality(instances(maps), segmenter(RGB).labels) > 0.9


def test_descriptors_keep_the_meaning_that_stored_classifiers_learnt(segmenter):
    stored = np.load(Path(__file__).parent / "stored/1/descriptors.npz")
    labels, notes = segmenter.of_half(stored["rgb"])
    then, now, iou = overlaps(stored["labels"], labels)
    expected = stored["descriptors"][then[iou > 0.7]].astype("f4")
    errors = notes[now[iou > 0.7], len(STAIN) :] - expected
    assert len(expected) > 30 and (errors**2).mean() < 0.2 * expected.var(0).mean()


def test_the_scout_passes_over_no_nucleus_however_large(segmenter):
    rng = np.random.default_rng(0)
    half = (rng.normal(0, 4, (600, 600, 1)) + (228, 170, 205)).astype(np.uint8)
    for place, radius_px in enumerate([5, 7, 9, 12, 16, 20, 24, 6, 8]):
        centre = (3 + 240 * (place % 3), 100 + 200 * (place // 3))  # the first column is cut by the edge
        cv2.ellipse(half, centre, (radius_px, round(0.75 * radius_px)), 40 * place, 0, 360, (95, 55, 140), -1)
    half = cv2.GaussianBlur(half, (0, 0), 0.8)
    whole = segmenter.unscouted(half).labels
    assert whole.max() >= 8 and panoptic_quality(whole, segmenter.of_half(half).labels) > 0.88


@pytest.mark.parametrize("seed", range(20))
def test_a_mosaic_gives_back_what_touches_its_flagged_cells(seed):
    rng = np.random.default_rng(seed)
    flagged = rng.random(rng.integers(1, 40, 2)) < rng.uniform(0, 0.08)
    flagged[0, -1] = True
    patch = np.kron(flagged, np.pad(np.ones((6, 6), np.uint8), 1))[..., None].repeat(3, 2)
    mosaic = Mosaic(flagged)

    def spots(rgb):
        return label(rgb[..., 0] == 1).repeat(2, 0).repeat(2, 1)

    assert panoptic_quality(spots(patch), mosaic.unpack(spots(mosaic.pack(patch)))) == 1


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (101, 99)])
def test_any_size_of_image_and_bare_glass(segmenter, shape):
    assert segmenter(RGB[: shape[0], : shape[1]]).labels.shape == shape
    assert not segmenter(np.full((*shape, 3), 243, np.uint8)).labels.any()


@pytest.mark.parametrize("painted_with", [with_calcification, with_red_cells])
def test_painted_calcifications_and_red_cells_are_not_outlined(segmenter, painted_with):
    bare = np.full((256, 256, 3), (230, 180, 210), np.uint8)
    images = [painted_with(bare, np.zeros((256, 256), int), np.random.default_rng(seed)) for seed in range(10)]
    assert sum(len(np.unique(segmenter(image).labels)) - 1 for image in images) <= 3


def test_left_out_regions_give_no_nuclei(tmp_path):
    write_slide(tmp_path / "a.svs", RGB, 0.2528)
    slide = Slide(tmp_path / "a.svs")
    spec = find_segmenter(NucleiSettings(patch_px=256))
    segment_slide(slide, None, tmp_path / "right", spec, "cpu", left_out=shapely.box(-1, -1, 200, 400))
    right = Nuclei(tmp_path / "right", slide.file).table
    (field,) = segment_fields(slide, [(200, 0, 200, 400)], NucleiSettings())
    assert right.x.min() >= 200 and len(right) > 8 and abs(len(right) - len(field.table)) <= 2
    assert field.table.area_um2.to_numpy() == pytest.approx(shapely.area(field.outlines) * 0.2528**2)
    assert segment_slide(slide, shapely.Polygon(), tmp_path / "none", spec, "cpu") == 0


def test_segmenting_needs_no_torch_and_leaves_no_trace_of_telemetry(tmp_path):
    code = """
import os, sys, numpy
from pleo_stage.nuclei.segmentation import NucleiSettings, find_segmenter, load_segmenter
load_segmenter(find_segmenter(NucleiSettings()), "cpu")(numpy.zeros((64, 64, 3), "u1"))
assert "torch" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, env={"HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    )
    assert not [path for path in tmp_path.rglob("*") if "onnx" in str(path.relative_to(tmp_path)).lower()]


@pytest.fixture
def masks(tmp_path):
    (tmp_path / "masks").mkdir()
    Image.fromarray(RGB).save(tmp_path / "masks/a.png")
    Image.fromarray(TRUTH.astype(np.uint16)).save(tmp_path / "masks/a_inst.png")
    return tmp_path / "masks"


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda masks: (masks / "a_inst.png").unlink(), {}, "needs a_inst.png"),
        (lambda masks: (masks / "a.png").unlink(), {}, "holds no images"),
        (lambda masks: (masks / "a.png").write_text("damaged"), {}, "cannot be read"),
        (lambda masks: Image.new("RGB", TRUTH.shape).save(masks / "a_inst.png"), {}, "one channel"),
        (lambda masks: Image.new("L", TRUTH.shape).save(masks / "a_inst.png"), {}, "outline no nuclei"),
        (lambda masks: (masks.parent / "mine.safetensors").write_text("precious"), {}, "not a compact segmenter"),
        (lambda masks: None, {"mpp": 40}, "must lie between"),
    ],
)
def test_bad_masks_are_refused_before_training(masks, spoil, options, message):
    spoil(masks)
    with pytest.raises(InputError, match=message):
        train_segmenter(str(masks), str(masks.parent / "mine.safetensors"), **options)


def test_an_interrupted_training_ends_with_the_same_weights(tmp_path, monkeypatch):
    sets = [[from_outlines(Example("a", "a", RGB, 0.25, TRUTH))]] * 2
    monkeypatch.setattr(compact_training, "_CHECKPOINT_STEPS", 2)

    def train(name):
        train_compact(read_compact(WEIGHTS), sets, tmp_path / name, 4, 1e-3, crop_px=32, device="cpu")
        return read_compact(tmp_path / name).layer3[0].conv1.weight

    def stop_at_the_fourth(steps, title):
        yield from steps[:3]
        raise KeyboardInterrupt

    expected = train("whole.safetensors")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compact_training, "progress", stop_at_the_fourth)
        train("resumed.safetensors")
    assert torch.equal(train("resumed.safetensors"), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed.safetensors", "whole.safetensors"]
