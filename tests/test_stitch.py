import cv2
import numpy as np
import pytest
import shapely
from skimage.measure import label

from pleo_stage.nuclei.label_maps import Blob, outlines, paint_blobs, rasterise
from pleo_stage.nuclei.segmentation_scores import panoptic_quality
from pleo_stage.nuclei.stitch import Stitcher, stitch_image


def random_map(rng, width, height):
    """Touching blobs and horseshoes, some wider than a patch."""
    labels = np.zeros((height, width), np.int32)
    for number in range(1, 50):
        centre, axes = rng.integers((width, height)).tolist(), rng.integers(2, 40 if number < 8 else 14, 2).tolist()
        cv2.ellipse(
            labels, centre, axes, rng.uniform(0, 180), 0, *((360, number, -1) if number % 4 else (280, number, 4))
        )
    return label(labels, connectivity=1)


@pytest.mark.parametrize("seed", range(60))
def test_a_perfect_segmenter_gives_the_true_map(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(20, 200, 2).tolist()
    patch_px = int(rng.integers(16, 100))
    truth, stitcher = (
        random_map(rng, width, height),
        Stitcher((width, height), patch_px, int(rng.integers(patch_px // 3, patch_px))),
    )
    for row, column in rng.permutation(list(np.ndindex(len(stitcher.rows), len(stitcher.columns)))).tolist():
        seen = truth[slice(*stitcher.rows[row, :2]), slice(*stitcher.columns[column, :2])]
        stitcher.add(
            row, column, label(seen, connectivity=1) if seed % 2 else seen
        )  # it may not know that parts are one
    assert panoptic_quality(truth, paint_blobs([n.blob for n in stitcher.finish()], truth.shape)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_finishing_row_by_row_changes_nothing_and_holds_little(seed):
    truth, stitcher, nuclei = random_map(np.random.default_rng(seed), 150, 400), Stitcher((150, 400), 48, 40), []
    for row, down in enumerate(stitcher.rows):
        for column, across in enumerate(stitcher.columns):
            stitcher.add(row, column, truth[slice(*down[:2]), slice(*across[:2])])
        nuclei += stitcher.finish(row + 1)
        assert stitcher.first_open_row(row + 1) >= row - 3 and len(stitcher._strips) <= len(stitcher.columns)
    assert panoptic_quality(truth, paint_blobs([n.blob for n in nuclei], truth.shape)) == 1


def test_ids_do_not_wrap_at_65535():
    specks = np.zeros((520, 520), np.uint8)
    specks[::2, ::2] = 1
    stitched = stitch_image(specks, lambda patch: label(patch).astype(np.uint16), 400, 396)
    assert len(np.unique(stitched)) == 260 * 260 + 1


def test_a_sliver_that_only_one_patch_sees_is_dropped():
    stitcher, (left, right) = Stitcher((56, 32), 32, 24), np.zeros((2, 32, 32), np.int32)
    left[5:15, 27:], left[20:30, 10:26] = 1, 2
    stitcher.add(0, 0, left)
    stitcher.add(0, 1, right)
    assert [nucleus.blob.mask.sum() for nucleus in stitcher.finish()] == [160]


@pytest.mark.parametrize("seed", range(20))
def test_every_outline_is_valid_and_covers_its_pixels(seed):
    parts = label(np.random.default_rng(seed).random((12, 12)) < 0.42, connectivity=2)
    for number in range(1, parts.max() + 1):
        (polygon,) = outlines([Blob(0, 0, parts == number)])
        assert shapely.is_valid(polygon) and rasterise(np.array([polygon]), [1], parts.shape)[parts == number].all()
