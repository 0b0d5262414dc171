import numpy as np
import pytest
import tifffile
from helpers import tissue, write_bounded, write_tiff
from PIL import Image

from pleo_stage.files import InputError
from pleo_stage.slides.reading import Slide, SlideFile, find_slides
from pleo_stage.slides.tiling import tile_slide
from pleo_stage.study.demo_tissue import write_slide

PINK = np.full((512, 512, 3), (220, 150, 200), np.uint8)


def aperio(path, description):
    tifffile.imwrite(path, PINK, tile=(256, 256), description=f"Aperio Image Library|{description}", metadata=None)
    return path


@pytest.mark.parametrize(
    ("mpp", "cause"), [(None, "does not state"), (25400 / 72, "implausible"), (0.027, "implausible")]
)
def test_a_bad_scale_names_the_slide_and_the_override(tmp_path, mpp, cause):
    path = write_tiff(tmp_path / "bad.tif", PINK, mpp=mpp)
    with pytest.raises(InputError, match=f"bad.tif.*{cause}.*--mpp"):
        Slide(path)
    assert Slide(SlideFile("bad", path, 0.5)).mpp == 0.5


def test_magnification_alone_is_no_scale(tmp_path):
    with pytest.raises(InputError, match="does not state"):
        Slide(aperio(tmp_path / "a.svs", "AppMag = 40"))


def test_scale_wins_over_magnification_with_a_warning(tmp_path, caplog):
    assert Slide(aperio(tmp_path / "a.svs", "AppMag = 20|MPP = 0.21")).mpp == pytest.approx(0.21)
    assert "says 20x" in caplog.text


def test_one_slides_override_beats_the_cohorts(slides):
    assert [file.mpp for file in find_slides([slides], 2.0, {"a.1": 0.5})] == [2.0, 0.5, 2.0]
    with pytest.raises(InputError, match="Did you mean 'a.1'"):
        find_slides([slides], slide_mpp={"a.11": 0.5})


@pytest.mark.parametrize(("mpp", "level"), [(0.25, 2), (0.2527, 2), (0.23, 2), (0.27, 1), (0.5, 1)])
def test_the_coarsest_level_within_two_percent_is_read(tmp_path, mpp, level):
    write_slide(tmp_path / "a.svs", np.zeros((1031, 1039, 3), np.uint8), mpp)
    assert Slide(tmp_path / "a.svs").level_for(4.0)[0] == level


def test_reading_in_chunks_leaves_no_seam(tmp_path):
    ramp = np.broadcast_to((np.arange(5000) / 20)[None, :, None], (40, 5000, 3))
    row = Slide(write_tiff(tmp_path / "a.tif", ramp, mpp=1.0)).overview(2.3)[8, :, 0]
    assert np.abs(row - (np.arange(len(row)) + 0.5) * 2.3 / 20).max() < 1.2


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_transparent_and_outside_are_white(tmp_path, suffix):
    rgba, path = np.dstack([PINK, np.full((512, 512), 255, np.uint8)]), tmp_path / f"a{suffix}"
    rgba[:, 256:] = 0
    write_tiff(path, rgba) if suffix == ".tif" else Image.fromarray(rgba).save(path)
    rgb = Slide(SlideFile("a", path, 4.0)).read((-10, 0), (600, 100), 4.0)
    assert (rgb[:, 266:] == 255).all() and (rgb[:, :10] == 255).all() and (rgb[:, 10:266] == PINK[0, 0]).all()


def test_bounds_are_honoured(tmp_path):
    rgb = tissue(448)
    slide = Slide(write_bounded(tmp_path / "a.scn", rgb, 4.0, (1000, 2000)))
    tiling = tile_slide(slide)
    assert slide.canvas_px == (1948, 5448) and tiling.kinds.shape == (112, 112)
    assert tiling.kept_px.tolist() == [[1000, 2000], [1224, 2000], [1000, 2224], [1224, 2224]]
    assert np.array_equal(slide.read(tiling.kept_px[3], (224, 224), 4.0), rgb[224:, 224:])


def test_broken_files_name_their_cause(tmp_path):
    whole = write_tiff(tmp_path / "whole.tif", tissue(512), mpp=4.0).read_bytes()
    for name, content in {"half.tif": whole[: len(whole) // 2], "empty.svs": b"", "text.png": b"hello"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name} cannot be opened"):
            Slide(tmp_path / name)


def test_a_damaged_tile_is_never_made_white(tmp_path):
    path = write_tiff(tmp_path / "a.tif", tissue(512), mpp=4.0)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[3])
        file.write(bytes(200))
    with pytest.raises(InputError, match="a.tif has a damaged tile"):
        tile_slide(Slide(path))


def test_an_absurd_size_is_refused(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.zeros((16, 50_000, 3)), mpp=4.0)
    with pytest.raises(InputError, match="over the limit of 1,000,000 px or 160 mm"):
        Slide(path)


def test_two_slides_with_one_id_are_refused(slides):
    write_tiff(slides / "007.tif", PINK)
    with pytest.raises(InputError, match="same id"):
        find_slides([slides])


def test_real_slides(data):
    files = {file.slide_id: file for file in find_slides([data / "slides"])}
    svs, dicom = (Slide(files[name]).overview(8.0) for name in ("CMU-1-Small-Region", "dicom_cmu-1-small-region"))
    assert len(files) == 4 and np.abs(svs.mean((0, 1)) - dicom.mean((0, 1))).max() < 2
    with pytest.raises(InputError, match="does not state its scale"):
        Slide(files["TCGA-CR-7395-01A-01-TS1"])
    fluorescence = tile_slide(Slide(files["test3-TRITC 2 (560)"]))
    assert not len(fluorescence.kept_px) and "black" in fluorescence.why_empty()
