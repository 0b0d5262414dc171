import json

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cli, read_text_table, write_qupath, write_tiff
from marked_scene import MARKED, RGB, marks_of
from PIL import Image
from scipy.spatial import KDTree

from pleo_stage.commands import nuclei
from pleo_stage.files import InputError
from pleo_stage.nets.weights import save_weights
from pleo_stage.nuclei import segmentation
from pleo_stage.nuclei.compact import CompactNet
from pleo_stage.nuclei.labelled import read_nuclei
from pleo_stage.nuclei.segmentation import segment_slides
from pleo_stage.nuclei.segmentation_scores import paired_dots, panoptic_quality
from pleo_stage.nuclei.segmenters import find_segmenter, load_segmenter
from pleo_stage.nuclei.stitch import stitch_image
from pleo_stage.nuclei.training_sets import read_m2c, read_masks
from pleo_stage.settings import NucleiSettings, StudySettings, load_settings
from pleo_stage.slides.mark_formats import ellipse
from pleo_stage.slides.reading import find_slides
from pleo_stage.study.demo_tissue import write_slide


def segmented(path, mpp=None, **settings):
    found = segment_slides(
        find_slides([path], mpp), {}, path.parent / ".work", NucleiSettings(**settings), StudySettings()
    )
    return found.nuclei(path.stem)


@pytest.fixture
def slide(tmp_path):
    write_slide(tmp_path / "slides/a.svs", RGB, 0.25)
    return tmp_path / "slides/a.svs"


@pytest.mark.parametrize(("mpp", "patch_px"), [(0.092, 512), (0.25, 256), (0.25, 2048), (0.2527, 300), (0.499, 512)])
def test_a_disc_in_the_far_corner_is_in_place_at_any_scale(tmp_path, mpp, patch_px):
    y, x = (np.mgrid[: round(150 / mpp), : round(150 / mpp)] + 0.5) * mpp
    cover = (0.5 + (4.5 - np.hypot(x - 138.3, y - 133.6)) / mpp).clip(0, 1)[..., None]
    rgb = cover * [80, 50, 130] + (1 - cover) * [230, 180, 210]
    (found,) = segmented(write_tiff(tmp_path / "a.tif", rgb, mpp=mpp), patch_px=patch_px).table.itertuples()
    assert np.hypot(found.x * mpp - 138.3, found.y * mpp - 133.6) < 0.15
    assert found.area_um2 == pytest.approx(np.pi * 4.5**2, rel=0.15)


def test_an_interrupted_slide_resumes_to_the_same_nuclei(slide, tmp_path, monkeypatch):
    whole = segmented(slide, patch_px=200, stride_px=168)
    expected, descriptors, write_row, rows = whole.table, whole.descriptors, segmentation._write_row, []

    def interrupted(folder, row, *args):
        rows.append(row)
        if rows.count(3) == 1 and row == 3:
            raise KeyboardInterrupt
        write_row(folder, row, *args)

    monkeypatch.setattr(segmentation, "_write_row", interrupted)
    slide.touch()
    with pytest.raises(KeyboardInterrupt):
        segmented(slide, patch_px=200, stride_px=168)
    resumed = segmented(slide, patch_px=200, stride_px=168)
    assert (
        rows == [0, 1, 2, 3, 3, 4, 5]
        and resumed.table.equals(expected)
        and np.array_equal(resumed.descriptors, descriptors)
    )


@pytest.mark.parametrize("backbone", ["resnet18", "compact"])
def test_the_papers_spreading_runs_on_crops(slide, tmp_path, backbone):
    chosen = {"study": {"recipe": "paper"}, "nuclei": {"segmenter": "compact"}}
    settings = load_settings(**chosen, spread={"backbones": backbone, "epochs": 2, "folds": 2})
    result = nuclei([slide], tmp_path / "out", settings, marks=write_qupath(tmp_path / "m.geojson", marks_of(MARKED)))
    table, card = result.table("a"), json.loads((tmp_path / "out/classifier/classifier.json").read_text())
    assert card["unknown_below"] == 0.6 and card["crop_px"] / 4 > table.major_axis_um.max()
    assert ((table.label == "unknown") == (table.confidence < 0.6)).all()


def test_own_compact_weights_are_used(slide, tmp_path):
    network = CompactNet()
    torch.nn.init.constant_(network.head[0].bias, -50)
    save_weights(network.state_dict(), tmp_path / "blind.safetensors")
    assert segmented(slide, segmenter=str(tmp_path / "blind.safetensors")).table.empty


def test_cellpose_sam_on_its_real_architecture(tmp_path, monkeypatch):
    from cellpose import core, vit

    with torch.device("meta"):
        shapes = vit.CPSAM().state_dict()
    weights = {key: torch.tensor(0.001).expand(value.shape) for key, value in shapes.items()}
    torch.save(weights, path := tmp_path / "cpsam")
    spec, seen, run_net = find_segmenter(NucleiSettings(segmenter=str(path))), [], core.run_net
    monkeypatch.setattr(core, "run_net", lambda net, x, **options: seen.append(x.copy()) or run_net(net, x, **options))
    segment, bare = load_segmenter(spec, "cpu", lambda: RGB), np.full((240, 240, 3), 244, np.uint8)
    bare[:40, :40] = RGB[:40, :40]
    found = [segment(patch).labels for patch in (RGB[:240, :240], bare)]
    assert spec.kind == "cellpose-sam" and found[0].shape == (240, 240) and np.issubdtype(found[0].dtype, np.integer)
    assert np.array_equal(seen[0][0, :40, :40], seen[1][0, :40, :40])  # a nucleus looks the same in either patch
    with pytest.raises(InputError, match="neither a segmenter nor a file"):
        find_segmenter(NucleiSettings(segmenter=f"cellpose-sam={path}x"))
    torch.save({key: value for key, value in weights.items() if "blocks.23." not in key}, path)
    with pytest.raises(InputError, match="would stay random"):
        load_segmenter(find_segmenter(NucleiSettings(segmenter=str(path))), "cpu", lambda: RGB)


def test_real_images_with_ellipses_from_their_dots(data, tmp_path):
    rng, examples = (
        np.random.default_rng(0),
        [e for e in read_m2c(data / "brca_m2c") if len(set(e.dot_classes)) == 3][::9],
    )
    for example in examples[:-1]:
        chosen = (
            pd.Series(example.dot_classes)
            .sample(frac=1, random_state=0)
            .groupby(lambda i, e=example: e.dot_classes[i])
            .head(12)
        )
        drawn = [
            (name, ellipse(*example.dots_px[i] + rng.normal(0, 1.5, 2), *rng.uniform(6, 12, 2)))
            for i, name in chosen.items()
        ]
        write_qupath(tmp_path / f"marks/{example.name}.geojson", drawn)
    images = [next((data / "brca_m2c/images").glob(f"{example.name}.*")) for example in examples]
    cli("nuclei", *images, "-o", tmp_path / "out", "--mpp", 0.5, "--marks", tmp_path / "marks")
    table, unmarked = read_nuclei(tmp_path / f"out/{examples[-1].name}.nuclei.parquet").table, examples[-1]
    dots, rows = paired_dots(unmarked.dots_px / 2, table[["x", "y"]] / 2)
    assert (
        len(dots) > 0.7 * len(unmarked.dots_px)
        and (table.label.to_numpy()[rows] == unmarked.dot_classes[dots]).mean() > 0.6
    )
    assert (read_text_table(tmp_path / "out/marks.csv").status == "matched").mean() > 0.8


def test_tiling_costs_the_real_segmenter_almost_nothing(data):
    segment = load_segmenter(find_segmenter(NucleiSettings()), "cpu", lambda: RGB)
    scores = np.array(
        [
            [
                panoptic_quality(e.labels, stitch_image(e.rgb, lambda p: segment(p).labels, *grid))
                for grid in [(1024, 896), (512, 384)]
            ]
            for e in read_masks(data / "monuseg")
        ]
    ).mean(0)
    assert scores[0] > 0.55 and abs(scores[0] - scores[1]) < 0.005


def test_real_nuclei_measure_alike_at_40x_and_20x(data, tmp_path):
    rgb = read_masks(data / "monuseg")[4].rgb
    Image.fromarray(rgb).save(tmp_path / "fine.png")
    Image.fromarray(cv2.resize(rgb, (500, 500), interpolation=cv2.INTER_AREA)).save(tmp_path / "coarse.png")
    fine, coarse = segmented(tmp_path / "fine.png", 0.25), segmented(tmp_path / "coarse.png", 0.5)
    away_um, rows = KDTree(coarse.tree.data).query(fine.tree.data)
    a, b = fine.table[away_um < 0.5].iloc[:, 2:], coarse.table.iloc[rows[away_um < 0.5], 2:]
    assert len(a) > 0.85 * len(fine.table) and (abs(a.mean() - b.mean()) < 0.2 * a.std()).all()
