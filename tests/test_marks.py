import json

import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import write_bounded, write_qupath, write_tiff

from pleo_stage.files import InputError
from pleo_stage.nuclei.label_maps import blobs_of, outlines
from pleo_stage.nuclei.match import rule_accuracy
from pleo_stage.nuclei.nuclei_files import write_geojson
from pleo_stage.nuclei.training_sets import read_masks
from pleo_stage.slides.annotations import ellipse, pair_marks, read_marks
from pleo_stage.slides.reading import Slide, SlideFile

BLANK = np.full((200, 400, 3), 240, np.uint8)
SQUARE = shapely.box(10, 20, 30, 40)


@pytest.fixture
def read(tmp_path):
    slide = Slide(write_tiff(tmp_path / "s.tif", BLANK, mpp=0.25))

    def read(name, text):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
        return read_marks(tmp_path / name, slide)

    read.slide = slide
    return read


def feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


CORNERS = [(10, 20), (30, 20), (30, 40), (10, 40)]
ASAP = '<ASAP_Annotations><Annotations><Annotation Type="Rectangle" PartOfGroup="Mitóza"><Coordinates>{}</Coordinates>'
ASAP = (
    ASAP.format("".join(f'<Coordinate X="{x},0" Y="{y}"/>' for x, y in CORNERS))
    + "</Annotation></Annotations></ASAP_Annotations>"
)
APERIO = '<Annotations><Annotation Name="Mitóza"><Regions><Region Type="{}"><Vertices><Vertex X="10" Y="20"/>'
APERIO += '<Vertex X="30" Y="40"/></Vertices></Region></Regions></Annotation></Annotations>'
NDPA = "".join(f"<point><x>{(x - 200) * 250}</x><y>{(y - 100) * 250}</y></point>" for x, y in CORNERS)
NDPA = f"<annotations><ndpviewstate><title>Mitóza</title><annotation>{NDPA}</annotation></ndpviewstate></annotations>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.geojson", feature(SQUARE, classification={"name": "Mitóza"})),
        ("a.json", [feature(SQUARE, classification={"names": ["Mitóza"]})]),
        ("a.geojson", {"features": [feature(SQUARE, name="Mito\u0301za ")]}),
        ("a.GEOJSON", "\ufeff" + json.dumps(feature(shapely.MultiPolygon([SQUARE]), classification="Mitóza"))),
        ("a.xml", ASAP),
        ("a.xml", APERIO.format(1)),
        ("a.ndpa", NDPA),
        ("a.csv", "Marks\n\nClass;XMin;YMin;XMax;YMax\nMitóza;10,0;20;30;40\n"),
        ("a.tsv", "image\tlabel\txmin\tymin\txmax\tymax\ns.tif\tMitóza\t10\t20\t30\t40\nother\tx\t1\t1\t2\t2"),
    ],
)
def test_every_format_gives_the_same_mark(read, name, content):
    marks = read(name, content)
    assert marks[["label", "kind"]].to_numpy().tolist() == [["Mitóza", "outline"]]
    assert marks.geometry[0].symmetric_difference(SQUARE).area < 1e-6


def test_ellipses_points_and_unclassified_shapes(read):
    turned = feature(ellipse(50, 60, 20, 10, 30), classification={"names": ["Tumor", "Large"]})
    turned["geometry"]["isEllipse"] = True
    others = [
        feature(shapely.MultiPoint([(1, 1), (2, 2)]), classification={"name": "核"}),
        feature(SQUARE, name="a note"),
    ]
    marks = read("a.geojson", [turned, *others, feature(shapely.LineString(CORNERS)), {"geometry": None}])
    assert marks.label.tolist() == ["Tumor: Large", "核", "核", "", ""]
    assert marks.kind.tolist() == ["outline", "dot", "dot", "outline", "line"]
    assert read("a.xml", APERIO.format(2)).geometry[0].area == pytest.approx(100 * np.pi, rel=0.01)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.geojson", '{"features": [{"geometry": '),
        ("a.geojson", {"features": [{"geometry": {"type": "Polygon", "coordinates": "x"}}]}),
        ("a.geojson", '{"type": "Point", "coordinates": [NaN, 1]}'),
        ("a.geojson", "3"),
        ("a.xml", "<Annotations><Annotation>"),
        ("a.xml", "<html/>"),
        ("a.csv", "x,y\n1,\n"),
        ("a.qpdata", ""),
    ],
)
def test_bad_files_are_named(read, name, content):
    with pytest.raises(InputError, match=name):
        read(name, content)


def test_qupath_counts_from_the_bounds(tmp_path):
    slide = Slide(write_bounded(tmp_path / "s.scn", BLANK, 0.25, (1000, 2000)))
    marks = read_marks(write_qupath(tmp_path / "s.geojson", [("a", shapely.Point(10, 10))]), slide)
    assert marks.geometry[0] == shapely.Point(1010, 2010)
    write_geojson([marks.geometry], marks.assign(name="1", size=1), tmp_path / "out.geojson", slide, {"a": "#000000"})
    assert json.loads((tmp_path / "out.geojson").read_text())["features"][0]["geometry"]["coordinates"] == [10, 10]


def test_pairing_by_name(tmp_path):
    files = [SlideFile(name, tmp_path / f"{name}.svs") for name in ("a.1", "a.2", "b")]
    for name in ("A.1.geojson", "a.2.svs.xml", "a.geojson"):
        (tmp_path / name).touch()
    assert {key: [p.name for p in paths] for key, paths in pair_marks(tmp_path, files).items()} == {
        "a.1": ["A.1.geojson"], "a.2": ["a.2.svs.xml"],
    }  # fmt: skip
    with pytest.raises(InputError, match="Name each file after its slide"):
        pair_marks(tmp_path / "a.geojson", files)


def test_real_exports(data, read):
    kinds = {p.name: read_marks(p, read.slide) for p in (data / "annotation_files").glob("*/*")}
    assert len(kinds) == 11 and all(len(m) and shapely.is_valid(m.geometry.to_numpy()).all() for m in kinds.values())
    assert kinds["v05_names_no_class.geojson"].label.tolist() == ["UT", "I", "I"]
    assert kinds["handwritten_fixture.ndpa"].kind.tolist() == ["region", "line", "dot"]
    assert set(kinds["splines_polygon_dot.xml"].label) == {"benign", "malignant"}
    assert len(kinds["holed.geojson"].geometry[0].interiors) == 1
    assert sum(shapely.get_num_interior_rings(kinds["negative_regions_rulers.xml"].geometry.to_numpy())) > 0


def test_rough_ellipses_find_real_nuclei(data):
    examples = read_masks(data / "monuseg")[::3]
    right = pd.concat([rule_accuracy(outlines(blobs_of(e.labels)), e.mpp) for e in examples]).loc[0.5].mean()
    assert right.centroid >= 0.97
