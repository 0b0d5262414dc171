import gzip
import json
import pickle
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import write_bounded, write_qupath, write_tiff

from pleo_stage.files import InputError
from pleo_stage.nuclei.exports import write_annotations
from pleo_stage.nuclei.label_maps import blobs_of, outlines
from pleo_stage.nuclei.match import rule_accuracy
from pleo_stage.nuclei.training_sets import read_masks
from pleo_stage.slides.annotations import read_annotations, read_marks
from pleo_stage.slides.mark_formats import ellipse
from pleo_stage.slides.pairing import pair_marks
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
    write_annotations(marks.assign(name="1", size=1), tmp_path / "out.geojson", slide, {"a": "#000000"})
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


def classed(shape, label, object_type="annotation", **properties):
    return feature(shape, objectType=object_type, classification={"name": label}, **properties)


@pytest.fixture
def annotate(tmp_path, read):
    """Write features as an export, and read them at 0.25 um/px."""

    def annotate(*features, **region_classes):
        (tmp_path / "s.geojson").write_text(json.dumps({"features": features}))
        return read_annotations(str(tmp_path / "s.geojson"), read.slide, region_classes)

    return annotate


LEFT = shapely.box(0, 0, 1000, 1000)
RIGHT = shapely.box(1000, 0, 2000, 1000)
BOTH = shapely.box(0, 0, 2000, 1000)
INNER = shapely.box(300, 300, 700, 700)
PLACES = np.array([(100, 100), (500, 500), (1500, 500), (5000, 5000)])  # left, inner, right, elsewhere


@pytest.mark.parametrize(
    ("drawn", "analysed", "scored", "reference"),
    [
        ([], "LIRE", "LIRE", ""),
        ([(LEFT, "Ignore*")], "RE", "RE", ""),
        ([(BOTH, "Tumor"), (INNER, "Necrosis")], "LR", "LR", ""),
        ([(INNER, "Tumor"), (LEFT, "Fold*")], "", "", ""),
        ([(BOTH, "tumour: Positive"), (INNER, "Normal")], "LIR", "LR", "I"),
        ([(LEFT, "Tumor"), (RIGHT, "Region*")], "LIR", "LI", ""),
        ([(LEFT, "Immune cells"), (RIGHT, "Region*")], "LIR", "R", ""),
        ([(BOTH, "Stroma"), (INNER, "Tumor")], "LIR", "I", ""),
        ([(BOTH, "Tumor"), (INNER, "Other")], "LIR", "LR", ""),
        ([(LEFT, "Tumor"), (LEFT, "Normal")], "LI", "", "LI"),
        ([(LEFT, "Normal")], "LI", "RE", "LI"),
        ([(LEFT, "Nádor"), (INNER, "zdravé"), (RIGHT, "mitózy")], "LIR", "L", "I"),
    ],
)
def test_classes_say_what_regions_are_for(annotate, drawn, analysed, scored, reference):
    regions = annotate(*(classed(*pair) for pair in drawn), nádor="Tumor", zdravé="Normal").regions
    regions = pickle.loads(pickle.dumps(regions))
    tests = (regions.analyses, regions.scores, regions.in_reference)
    assert ["".join(np.array(list("LIRE"))[test(PLACES)]) for test in tests] == [analysed, scored, reference]


def test_unrecognised_regions_are_listed_and_stray_marks_are_analysed(annotate):
    regions = annotate(classed(LEFT, "ROI 3"), feature(RIGHT), classed(shapely.Point(5010, 5000), "a")).regions
    assert regions.unrecognised == ["ROI 3", "no class"]
    assert regions.analyses(PLACES).all()
    assert regions.scores(PLACES).tolist() == [True, True, True, False]
    assert regions.key != annotate(classed(LEFT, "ROI 3"), classed(RIGHT, "Stroma")).regions.key


def test_no_files_are_no_marks(read):
    annotations = read_annotations([], read.slide)
    assert annotations.marks.empty and annotations.regions.analysed is None and annotations.regions.scored is None


def test_a_missing_core_is_left_out(annotate):
    cores = [feature(s, objectType="tmaCore", name=n, isMissing=n == "A-2") for s, n in [(LEFT, "A-1"), (RIGHT, "A-2")]]
    regions = annotate(*cores).regions
    assert regions.scored.equals(LEFT) and regions.left_out.equals(RIGHT)
    assert regions.table.name.tolist() == ["A-1", "A-2"]


@pytest.mark.parametrize("older", [{"object_type": "cell"}, {"objectType": "detection"}])
def test_detections_count_only_without_marked_annotations(annotate, older):
    detection = feature(SQUARE, classification={"name": "Stroma"}, **older)
    region = classed(LEFT, "Tumor")
    assert annotate(detection, region).marks.label.tolist() == ["Stroma", "Tumor"]
    corrected = annotate(detection, region, classed(shapely.Point(20, 30), "Immune cells"))
    assert corrected.marks.label.tolist() == ["Tumor", "Immune cells"]
    assert "1 object not used" in corrected.notes[0]


@pytest.mark.parametrize("measurements", [{"pleo_stage_id": 17}, [{"name": "area_um2", "value": 25}]])
def test_our_own_objects_are_never_marks(annotate, measurements):
    ours = classed(SQUARE, "tumour", "detection", name="17", measurements=measurements)
    unanswered = feature(SQUARE, objectType="annotation", name="tumour?")
    to_review = feature(SQUARE, objectType="annotation", name="review: tumour")
    annotations = annotate(ours, unanswered, to_review, classed(LEFT, "Tumor", "tile"))
    assert annotations.marks.label.tolist() == ["", ""]
    assert len(annotations.notes) == 2


def test_children_and_classes_as_text(annotate):
    texts = [str({"name": "Tumor", "color": [1, 2, 3]}), json.dumps({"names": ["Tumor", "Positive"]})]
    children = [feature(SQUARE, classification=text) for text in texts]
    assert annotate(feature(LEFT, childObjects=children)).marks.label.tolist() == ["", "Tumor", "Tumor: Positive"]


def test_an_outline_of_many_cells_is_never_a_mark(annotate):
    nest = ellipse(500, 500, 120, 120)  # 2,800 um2
    assert annotate(classed(nest, "Tumor")).marks.kind.tolist() == ["region"]
    assert annotate(classed(nest, "Large nucleus")).marks.kind.tolist() == ["too large"]
    assert annotate(classed(nest, "Tumor"), classed(SQUARE, "Tumor")).marks.kind.tolist() == ["too large", "outline"]


def test_a_corrected_tumour_outline_keeps_its_crumbs(annotate):
    outline = shapely.MultiPolygon([RIGHT.difference(ellipse(1500, 500, 50, 50)), SQUARE])
    annotations = annotate(classed(outline, "Tumor", measurements={"area_um2": 1}))
    assert annotations.marks.kind.tolist() == ["region"]
    assert annotations.regions.scored.equals(outline)


def test_compressed_exports(tmp_path, read, monkeypatch):
    text = json.dumps([classed(SQUARE, "a")] * 50)
    (tmp_path / "s.geojson.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile(tmp_path / "s.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("s.geojson", text)
        archive.writestr("__MACOSX/._s.geojson", "")
    paths = pair_marks(tmp_path, [read.slide.file])["s"]
    assert len(read_marks(paths, read.slide)) == 100
    monkeypatch.setattr("pleo_stage.slides.annotations.MAX_MARK_BYTES", 2000)
    for path in paths:
        with pytest.raises(InputError, match="holds over"):
            read_marks(path, read.slide)


def test_qupath_measurements_in_microns(tmp_path):
    path = write_bounded(tmp_path / "s.scn", BLANK, 0.25, (1000, 2000))
    rows = [
        "Image\tObject type\tClassification\tCentroid X µm\tCentroid Y µm\tArea µm^2",
        "s.scn - Series 1\tAnnotation\tTumor\t5\t10\t40",
        "s.scn - Series 1\tAnnotation\tTumor\t50\t10\t90000",
        "s.scn - Series 1\tCell\tStroma\t7\t7\t",
    ]
    (table := tmp_path / "measurements.tsv").write_text("\n".join(rows), encoding="utf-8")
    marks = read_marks(table, Slide(path))
    assert marks.kind.tolist() == ["dot", "too large"] and marks.geometry[0] == shapely.Point(1020, 2040)
    with pytest.raises(InputError, match="microns"):
        read_marks(table, Slide(SlideFile("s", path, 0.5)))


def star(vertices):
    turn = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    return np.column_stack([np.cos(turn), np.sin(turn)]) * np.where(np.arange(vertices) % 2, 100, 9000)[:, None]


@pytest.mark.parametrize(
    ("ring", "limit"),
    [(star(200_002), "200,000"), (star(50_000), "jagged"), (np.random.default_rng(0).random((3000, 2)), "20,000")],
)
def test_scribbles_are_refused_quickly(read, ring, limit):
    started = time.process_time()
    with pytest.raises(InputError, match=limit):
        read("a.geojson", {"type": "Polygon", "coordinates": [ring.tolist()]})
    assert time.process_time() - started < 10


def test_a_long_freehand_outline_that_crosses_itself_is_repaired(read):
    turn = np.linspace(0, 2 * np.pi, 20_000)
    eight = np.column_stack([np.sin(turn), np.sin(2 * turn)]) * 1000
    marks = read("a.geojson", {"type": "Polygon", "coordinates": [eight.tolist()]})
    assert marks.geometry[0].area == pytest.approx(8e6 / 3, rel=0.001)


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting_blames_the_marks(read, depth):
    with pytest.raises(InputError, match=r"deep.geojson.*nested over 32"):
        read("deep.geojson", '{"type": "GeometryCollection", "geometries": [' * depth + "]}" * depth)


def test_every_file_and_slide_is_accounted_for(tmp_path):
    files = [SlideFile(Path(name).stem, tmp_path / name) for name in ("a.ome.tif", "b.svs", "c.svs", "d .svs", "e.svs")]
    for name in ("a.geojson", "a.ome.tumour.geojson", "b (1).geojson", "b.qpdata", "c_annotations.json.gz", "d.xml"):
        (tmp_path / name).touch()
    (tmp_path / "all.csv").write_text("image,x,y\nc.svs,1,1\nz.svs,1,1\n")
    pairing = pair_marks(str(tmp_path), files)
    assert {name: [path.name for path in paths] for name, paths in pairing.items()} == {
        "a.ome": ["a.geojson", "a.ome.tumour.geojson"], "c": ["all.csv", "c_annotations.json.gz"], "d ": ["d.xml"],
    }  # fmt: skip
    assert [path.name for path in pairing.unused] == ["all.csv", "b (1).geojson", "b.qpdata"]
    assert pickle.loads(pickle.dumps(pairing)).unmarked == ["b", "e"]
