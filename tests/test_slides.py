import io
import pickle

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from helpers import tissue, write_bounded, write_tiff
from PIL import Image, ImageCms
from scipy.ndimage import center_of_mass

import pleo_stage as ps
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
    assert ps.open_slide(aperio(tmp_path / "a.svs", "AppMag = 20|MPP = 0.21")).mpp == pytest.approx(0.21)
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
    with pytest.raises(InputError, match="not H&E.*fluorescence"):
        tile_slide(Slide(files["test3-TRITC 2 (560)"]))


RGB = tissue(512)
TILED = {"tile": (128, 128), "compression": "zlib"}
OME = {"PhysicalSizeX": 4.0, "PhysicalSizeY": 4.0}
PER_CM = {"resolution": (2500, 2500), "resolutionunit": "CENTIMETER"}
PLANES = np.moveaxis(RGB, 2, 0)
GREY_PLANES = {"photometric": "minisblack", **TILED}
BGR = {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}
IN_MM = {"PhysicalSizeX": 0.004, "PhysicalSizeXUnit": "mm"}


@pytest.mark.parametrize(
    ("name", "pixels", "options", "note"),
    [
        ("a.ome.tif", RGB, {"metadata": OME, **TILED}, ""),
        ("a.ome.tiff", RGB, {"metadata": IN_MM, "rowsperstrip": 7, "compression": "lzw"}, ""),
        ("a.ome.tif", RGB, {"metadata": OME, "tile": (128, 128), "compression": 33003}, ""),
        ("a.ome.tif", PLANES, {"metadata": OME, "photometric": "rgb", "planarconfig": "separate", **TILED}, ""),
        ("a.ome.tif", PLANES, {"metadata": OME | {"axes": "CYX"}, **GREY_PLANES}, "three grey channels"),
        ("a.ome.tif", PLANES[::-1], {"metadata": OME | BGR, **GREY_PLANES}, ""),
        ("a.ome.tif", RGB.astype("u2") * 257, {"metadata": OME, **TILED}, "16 bits deep"),
        ("a.tif", RGB.astype("u2") * 16, PER_CM, "12 bits deep"),
        ("a.tif", RGB, {"imagej": True, "resolution": (0.25, 0.25), "metadata": {"unit": "micron"}}, ""),
        ("a.btf", RGB, {"bigtiff": True, **PER_CM, **TILED}, ""),
        ("a.qptiff", RGB, PER_CM | TILED, ""),
        ("a.scanner", RGB, PER_CM | TILED, ""),
    ],
)
def test_every_tiff_gives_the_same_pixels_and_scale(tmp_path, name, pixels, options, note):
    tifffile.imwrite(tmp_path / name, pixels, **options)
    (file,) = find_slides(str(tmp_path))
    slide = Slide(file)
    assert slide.mpp == pytest.approx(4.0)
    assert np.array_equal(slide.read((100, 50), (300, 400), 4.0), RGB[50:450, 100:400])
    assert note in slide.notes[0] if note else not slide.notes


def test_a_pyramid_in_subdirectories_is_read_without_its_base(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        tiff.write(RGB, subifds=1, metadata=OME, **TILED)
        tiff.write(RGB[::4, ::4], subfiletype=1, **TILED)
        tiff.write(PINK, metadata={"Name": "label"})
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        for offset in tiff.pages[0].dataoffsets:
            file.seek(offset)
            file.write(bytes(50))
    assert np.array_equal(Slide(path).overview(16.0), RGB[::4, ::4])


@pytest.mark.parametrize(
    ("pictures", "axes", "cause"),
    [
        ([np.stack([RGB] * 3)], "ZYXS", "3 focal planes"),
        ([PLANES], "ZYX", "3 focal planes"),
        ([np.concatenate([PLANES, PLANES])], "CYX", "6 channels"),
        ([RGB, RGB[:400]], "YXS", "2 pictures"),
        ([PLANES[0]], "YX", "grey image"),
        ([RGB / np.float32(255)], "YXS", "float32"),
    ],
)
def test_no_file_is_read_in_part(tmp_path, pictures, axes, cause):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for picture in pictures:
            tiff.write(picture, photometric="rgb" if "S" in axes else "minisblack", metadata=OME | {"axes": axes})
    with pytest.raises(InputError, match=cause):
        Slide(tmp_path / "a.ome.tif")


def test_pictures_of_other_depths(tmp_path):
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(RGB.astype("u2") * 4))
    assert np.array_equal(ps.open_slide(tmp_path / "deep.png", mpp=4).overview(4.0), RGB)
    few_colours = Image.fromarray(RGB).quantize()
    few_colours.save(tmp_path / "palette.tif")
    assert np.array_equal(ps.open_slide(tmp_path / "palette.tif", mpp=4).overview(4.0), few_colours.convert("RGB"))
    Image.fromarray(PLANES[0].astype("u2") * 257).save(tmp_path / "grey.png")
    with pytest.raises(InputError, match="grey.png is a grey image"):
        ps.open_slide(tmp_path / "grey.png", mpp=4)


def test_a_sparse_tiff_counts_from_its_own_corner(tmp_path):
    tiles = iter([b"", b"", b"", RGB[:256, :256].tobytes()])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=RGB.shape, dtype="u1", tile=(256, 256), **PER_CM)
    slide = Slide(tmp_path / "a.tif")
    assert openslide.OpenSlide(tmp_path / "a.tif").properties["openslide.bounds-x"] == "256"
    assert slide.origin_px.tolist() == [0, 0]
    assert (slide.overview(4.0)[:256] == 255).all() and np.array_equal(slide.overview(4.0)[256:, 256:], RGB[:256, :256])


def test_every_file_that_could_be_a_slide_is_listed_once(tmp_path):
    write_tiff(tmp_path / "a.tiff", PINK, mpp=4.0)
    files = ["a.isyntax", "b.vsi", "c.svs.gz", "d.ome.zarr/0/0.0", "e/Slidedat.ini", "f.mrxs", "f/Slidedat.ini"]
    for name in [*files, "g.jpg", "g(1,0).jpg", "g_map.jpg", "notes.txt", "a.labels.tif", "a.h5", "h.svs.partial"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("content")
    (tmp_path / "g.vms").write_text("ImageFile=g.jpg\r\nImageFile(1,0)=g(1,0).jpg\r\nMapFile=g_map.jpg\r\n")
    found = {file.slide_id: file for file in find_slides([tmp_path, tmp_path / "a.h5"])}
    assert list(found) == ["a", "a.h5", "a.isyntax", "b", "c.svs", "d.ome", "e", "f", "g", "h.svs"]
    assert len(found["g"].parts()) == 4
    causes = {"a.h5": "results", "a.isyntax": "not supported", "b": "not supported", "c.svs": "Unpack", "e": "mrxs"}
    for name, cause in (causes | {"d.ome": "not supported", "h.svs": "unfinished"}).items():
        with pytest.raises(InputError, match=cause):
            Slide(found[name])


@pytest.mark.parametrize("message", ["JPEG XR compression is not supported", 'Bad direction attribute "LEFT"'])
def test_unsupported_is_not_damaged(tmp_path, monkeypatch, message):
    def refuse(self, path):
        raise openslide.OpenSlideError(message)

    monkeypatch.setattr(openslide.OpenSlide, "__init__", refuse)
    (tmp_path / "a.czi").write_text("ZISRAWFILE")
    with pytest.raises(InputError, match="not supported.*Convert it"):
        Slide(tmp_path / "a.czi")


def test_a_colour_profile_is_named_and_not_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    tifffile.imwrite(tmp_path / "a.tif", RGB, iccprofile=profile, **PER_CM)
    slide = Slide(tmp_path / "a.tif")
    assert slide.notes == [f"Its ICC colour profile ({slide.colour_profile}) is not applied."]
    assert "Lab" in slide.colour_profile and np.array_equal(slide.overview(4.0), RGB)


def write_dicom_level(path, rgb, is_base, true_rgb):
    """One level of one tile, labelled RGB whatever its JPEG holds."""
    level = pydicom.Dataset()
    level.file_meta = pydicom.dataset.FileMetaDataset()
    level.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    level.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    level.SOPInstanceUID = f"1.2.3.{len(rgb)}"
    level.SeriesInstanceUID = "1.2.3"
    level.ImageType = (
        ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"] if is_base else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]
    )
    level.DimensionOrganizationType = "TILED_FULL"
    level.Rows = level.Columns = level.TotalPixelMatrixRows = level.TotalPixelMatrixColumns = len(rgb)
    level.update({"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "NumberOfFrames": 1})
    level.update(
        {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0, "PlanarConfiguration": 0}
    )
    jpeg = io.BytesIO()
    Image.fromarray(rgb).save(jpeg, "JPEG", quality=95, keep_rgb=true_rgb, subsampling=0)
    level.PixelData = pydicom.encaps.encapsulate([jpeg.getvalue()])
    level.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("base_is_rgb", [True, False])
@pytest.mark.parametrize("ending", [".dcm", ""])
def test_dicom_colours_are_mended_file_by_file(tmp_path, base_is_rgb, ending):
    write_dicom_level(tmp_path / f"a{ending}", PINK[:128, :128], is_base=False, true_rgb=not base_is_rgb)
    write_dicom_level(tmp_path / f"b{ending}", PINK, is_base=True, true_rgb=base_is_rgb)
    slide = ps.open_slide(tmp_path, mpp=1.0)
    assert slide.downsamples == [1, 4]
    for mpp in (1.0, 4.0):
        assert np.abs(slide.overview(mpp).astype(int) - PINK[0, 0]).max() <= 3


def test_a_damaged_jpeg_tile_is_never_filled_in(tmp_path):
    write_slide(path := tmp_path / "a.svs", RGB, 4.0)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[0] + tiff.pages[0].databytecounts[0] // 2)
        file.write(b"\xff\xd9")
    with pytest.raises(InputError, match="a.svs has a damaged tile"):
        Slide(path).overview(4.0)


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("mpp", [0.13, 0.2528, 0.25, 0.34, 0.499])
def test_quick_reading_puts_a_disc_in_the_same_place(tmp_path, mpp, lossless):
    y, x = np.mgrid[:701, :703] + 0.5
    rgb = np.where(np.hypot(x - 400, y - 300) < 80, 55, 255).astype("u1")[..., None].repeat(3, 2)
    write_tiff(tmp_path / "a.svs", rgb, mpp=mpp) if lossless else write_slide(tmp_path / "a.svs", rgb, mpp, (1,))
    ink = Slide(tmp_path / "a.svs").read((101, 33.3), (400, 400), 0.5, quick=True)[..., 1] < 155
    centre = (np.array(center_of_mass(ink)) + 0.5) * 0.5 / mpp + (33.3, 101)
    assert centre == pytest.approx((300, 400), abs=0.1 / mpp)
    assert ink.sum() * (0.5 / mpp) ** 2 == pytest.approx(np.pi * 80**2, rel=0.01)


def test_an_opened_slide_draws_and_travels(slides):
    slide = pickle.loads(pickle.dumps(ps.open_slide(str(slides / "a.1.svs"), mpp=2.0)))
    assert repr(slide).startswith("a.1: 448 x 448 px at 2 µm/px") and "<img" in slide._repr_html_()
    for thing in (slide, slide.tissue(), slide.patches()):
        assert thing.plot(region=(10, 20, 100, 50)).axes[0].get_ylim() == (70, 20)
    with pytest.raises(InputError, match="x, y, width, height"):
        slide.plot(region=(1, 2, 3))
    with pytest.raises(InputError, match="holds 3 slides"):
        ps.open_slide(slides)


def test_real_slides_have_openslides_pixels(data):
    for name, corner in [
        ("slides/CMU-1-Small-Region.svs", (900, 900)),
        ("whole_slide/lobular_core.svs", (27000, 8000)),
    ]:
        slide = Slide(data / name)
        theirs = openslide.OpenSlide(data / name).read_region(corner, 0, (700, 600)).convert("RGB")
        assert np.array_equal(slide.read(corner, (700, 600), slide.mpp), theirs)
