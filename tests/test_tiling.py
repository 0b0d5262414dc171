import cv2
import numpy as np
import pytest
import skimage.data
import torch
import torchstain
from helpers import tissue, write_tiff
from PIL import Image
from skimage.color import hed2rgb, rgb2hed

import pleo_stage as ps
from pleo_stage.files import InputError, read_json
from pleo_stage.settings import FeatureSettings
from pleo_stage.slides.reading import Slide, SlideFile
from pleo_stage.slides.stain import BRACS, apply_stain, fit_stain, load_reference, normalise
from pleo_stage.slides.tiling import Kind, grid_patches, sort_pixels, tile_slide
from pleo_stage.study.tiling_steps import tiling_step

SIDE = 1344
Y, X = np.mgrid[:SIDE, :SIDE]
DISC = (np.hypot(Y - SIDE / 2, X - SIDE / 2) < 420)[..., None]
FRAME = (np.maximum(abs(Y - SIDE / 2), abs(X - SIDE / 2)) > SIDE / 2 - 230)[..., None]
TISSUE = tissue(SIDE)
GLASS = np.random.default_rng(0).normal(243, 1.2, (SIDE, SIDE, 1)).repeat(3, 2)
CONTROL = np.where(DISC, TISSUE, GLASS)
PENS = {
    "green": (30, 130, 90), "blue": (35, 60, 170), "red": (205, 40, 60), "black": (35, 35, 42),
    "violet": (120, 40, 160), "magenta": (225, 50, 160), "orange": (245, 150, 40), "yellow": (240, 230, 70),
}  # fmt: skip


@pytest.fixture
def kept(tmp_path):
    return lambda image, mpp=4.0: {
        tuple((xy * mpp / 896).round())
        for xy in tile_slide(Slide(write_tiff(tmp_path / "a.tif", image, mpp=mpp))).kept_px
    }


@pytest.mark.parametrize(
    "image",
    [
        np.where(DISC, 243 - (243.0 - TISSUE) * 0.25, GLASS),
        np.where(DISC, TISSUE, GLASS - [8, 14, 2]),
        np.where(DISC, (235, 200, 220), GLASS),
        np.where(FRAME, 0, CONTROL),
        np.where(FRAME, 0, np.dstack([CONTROL, np.full((SIDE, SIDE), 255)])),
    ],
    ids=["faint", "tinted", "flat pale pink", "black border", "transparent border"],
)
def test_nuisances_do_not_change_the_patches(kept, image):
    assert kept(image) == kept(CONTROL) and len(kept(CONTROL)) == 12


@pytest.mark.parametrize("colour", PENS)
def test_pen_is_dropped_beside_tissue_and_alone(kept, colour):
    margin = GLASS[:, :896].copy()
    margin[200:1100, 250:650] = PENS[colour]
    assert kept(np.hstack([CONTROL, margin])) == kept(CONTROL) and not kept(margin)


def test_glass_dust_bubbles_and_edges_give_nothing(kept):
    dirty = GLASS.astype(np.uint8)
    cv2.circle(dirty, (500, 500), 300, (110, 110, 115), 14)
    cv2.line(dirty, (0, 1200), (SIDE, 1210), (90, 90, 90), 12)
    for x in range(100, 1300, 170):
        cv2.circle(dirty, (x, 1000), 7, (140, 90, 150), -1)
    assert not kept(dirty) and not kept(GLASS) and not kept(GLASS - (X / SIDE * 12)[..., None] - [8, 14, 2])


def test_small_thin_and_full_slides_are_kept(kept):
    assert len(kept(TISSUE)) == 36 and len(kept(TISSUE[:150, :180])) == 1
    assert len(kept(np.where((abs(X - Y) < 50)[..., None] & DISC, TISSUE, GLASS))) >= 3


def test_the_grid_is_in_micrometres(kept):
    assert kept(cv2.resize(CONTROL, None, fx=4 / 2.3, fy=4 / 2.3), 2.3) == kept(CONTROL)


@pytest.mark.parametrize("colour", ["green", "red"])
def test_real_pen_is_not_tissue(data, colour):
    folder = data / "thumbnails/histoqc"
    kinds, _ = sort_pixels(np.asarray(Image.open(folder / f"pen_{colour}.png").convert("RGB")))
    pen = np.asarray(Image.open(folder / f"pen_{colour}_mask.png").convert("L")) > 127
    kept, inked = grid_patches(kinds, 896, 0.25).dropped == "", grid_patches(pen * np.uint8(Kind.tissue), 896, 0).tissue
    assert kept.sum() > 30 and (inked > 0.2).sum() >= 3 and inked[kept].max() < 0.2


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("no-tissue", 0, 0), ("no-tissue-green-pen", 0, 0), ("almost-white-2", 0.01, 0.08), ("tcga-green-pen", 0.7, 0.87)],
)
def test_real_thumbnails(data, name, low, high):
    rgb = np.asarray(Image.open(data / f"thumbnails/histolab/{name}.png").convert("RGB").reduce(4))
    assert low <= (sort_pixels(rgb)[0] == Kind.tissue).mean() <= high


def torchstain_of(patch):
    theirs = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    theirs.HERef, theirs.maxCRef = torch.tensor(BRACS.vectors.T).float(), torch.tensor(BRACS.max_concentrations)
    return theirs.normalize(torch.tensor(patch).permute(2, 0, 1), Io=255, stains=False)[0].numpy()


def test_macenko_agrees_with_torchstain():
    patches = np.stack([tissue(224, seed=seed) for seed in range(4)])
    assert np.abs(normalise(patches) - np.stack([torchstain_of(p) for p in patches])).mean() < 3


def test_macenko_agrees_with_torchstain_on_real_patches(data):
    patches = np.stack([Image.open(p).resize((224, 224)) for p in sorted((data / "brca_m2c/images").iterdir())[::3]])
    differences = np.abs(normalise(patches) - np.stack([torchstain_of(p) for p in patches])).mean((1, 2, 3))
    assert np.median(differences) < 4  # the two pick their stained pixels differently


@pytest.mark.parametrize("colour", [*PENS.values()][:2] + [(0, 0, 0)])
def test_ink_changes_neither_the_rest_of_a_patch_nor_its_own_colour(colour):
    clean = tissue(224)
    inked = clean.copy()
    inked[:70] = colour
    after, expected = normalise(np.stack([inked, clean])).astype(int)
    assert np.abs(after[70:] - expected[70:]).mean() < 2 and (after[:70] == colour).all()


def test_glass_stays_glass():
    noisy = np.random.default_rng(0).normal(243, 2, (1, 224, 224, 3)).astype(np.uint8)
    assert np.array_equal(normalise(noisy), noisy)
    white = (235, 229, 241)
    assert apply_stain(np.full((4, 4, 3), white, np.uint8), fit_stain(tissue(224)), BRACS, white).min() == 255


def test_the_reference_is_the_papers(data):
    path = data / "published/stain_reference.json"
    assert "tiatoolbox_convention" in read_json(path)
    assert np.allclose(np.concatenate(load_reference(str(path))), np.concatenate(BRACS), atol=1e-6)


@pytest.mark.parametrize("colour", [(150, 90, 150), (200, 150, 190), (120, 110, 125)])
@pytest.mark.parametrize("width_px", [3, 25])
def test_a_thin_line_is_not_tissue(kept, colour, width_px):
    lined = GLASS.astype(np.uint8)
    cv2.polylines(lined, [np.array([(0, 100), (1250, 60), (1300, SIDE)])], False, colour, width_px)
    assert not kept(lined)
    assert kept(np.where(DISC, TISSUE, lined)) == kept(CONTROL)


NUCLEI = rgb2hed(TISSUE)[..., :1]
LEFT = (X < SIDE / 2)[..., None]
NOT_HE = {
    "DAB": (lambda: hed2rgb(NUCLEI * [0.4, 0, 1.5]) * 243, "no eosin"),
    "haematoxylin": (lambda: hed2rgb(NUCLEI * [0.9, 0, 0]) * 243, "no eosin"),
    "half positive": (lambda: hed2rgb(NUCLEI * np.where(LEFT, [0.4, 0, 1.5], [0.9, 0, 0])) * 243, "no eosin"),
    "grey": (lambda: TISSUE[..., [1, 1, 1]], "grey"),
}


@pytest.mark.parametrize("name", NOT_HE)
def test_other_stains_are_refused(kept, name):
    make, cause = NOT_HE[name]
    with pytest.raises(InputError, match=f"a.tif is not H&E.*{cause}"):
        kept(np.where(DISC, make(), GLASS))


def test_fluorescence_and_a_real_immunostain_are_refused(kept):
    with pytest.raises(InputError, match="fluorescence"):
        kept(np.where(DISC, NUCLEI / NUCLEI.max() * [255, 40, 200], 4))
    with pytest.raises(InputError, match="no eosin"):
        kept(skimage.data.immunohistochemistry(), mpp=0.5)


@pytest.mark.parametrize("image", [CONTROL * 0.5, np.where(DISC, TISSUE, 0)], ids=["underexposed", "on black"])
def test_dark_he_is_not_fluorescence(tmp_path, image):
    Slide(write_tiff(tmp_path / "a.tif", image, mpp=4.0)).require_he()


REAL_HE = {
    "tnbc/Slide*/*.png": 0.25, "consep/*.jpg": 0.25, "brca_m2c/images/*.jpg": 0.5, "nuinsseg/*.jpg": 0.25,
    "brecahad/*.jpg": 0.25, "benign_malignant/*.jpg": 0.35, "monuseg/*.jpg": 0.25, "nucls/*/*.jpg": 0.2,
    "thumbnails/*/*[!k].png": 16, "slides/*.svs": 0.5, "whole_slide/*.svs": None,
}  # fmt: skip


@pytest.mark.parametrize("pattern", REAL_HE)
def test_no_real_he_is_refused(data, pattern):
    paths = sorted(data.glob(pattern))
    assert paths
    for path in paths:
        Slide(SlideFile(path.stem, path, REAL_HE[pattern])).require_he()


@pytest.mark.parametrize("method", ["slide", "patch"])
def test_a_failed_stain_fit_is_noted(tmp_path, method):
    slide = ps.open_slide(write_tiff(tmp_path / "a.tif", np.full((448, 448, 3), (235, 200, 220)), mpp=4.0))
    assert (slide.patches(FeatureSettings(stain=method)).read() == (235, 200, 220)).all()
    assert slide.notes == ["No stain could be fitted for 4 of its 4 patches, which are not normalised."]


def test_a_passing_failure_is_not_kept(slides, monkeypatch):
    def away(path):
        raise OSError("Stale file handle")

    (slides.parent / "settings.ini").write_text("[cohort:mine]\nslides = slides")
    (slides / "007.svs").rename(slides / "007 .svs")
    with monkeypatch.context() as patch:
        patch.setattr("pleo_stage.slides.reading.open_pyramid", away)
        assert set(tiling_step(ps.Study(slides.parent), "mine").table.status) == {"failed"}
    table = tiling_step(ps.Study(slides.parent), "mine").table
    assert table.status.tolist() == ["ok"] * 3 and table.slide_id[0] == "007 "
