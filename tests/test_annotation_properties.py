"""Whatever a file of marks holds, reading it gives sound marks or an InputError, and soon."""

import gzip
import io
import json
import os
import time
import zipfile
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
import shapely
from helpers import write_tiff
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pleo_stage.files import InputError
from pleo_stage.slides.annotations import read_annotations
from pleo_stage.slides.pairing import pair_marks
from pleo_stage.slides.reading import Slide

FUZZ_EXAMPLES = int(os.environ.get("PLEO_STAGE_FUZZ", 0))  # for a long run on new inputs
thorough = settings(
    max_examples=FUZZ_EXAMPLES or 40,
    derandomize=not FUZZ_EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

pixels = st.integers(-50, 3000) | st.floats(0, 3000)
number = st.one_of(pixels, pixels, pixels, st.floats(), st.integers())
anything = st.recursive(
    st.none() | st.booleans() | number | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "names", "type"]), inner),
    max_leaves=6,
)
labels = st.sampled_from(["Tumor", "Normal", "Ignore*", "Stroma", "Tumor: x", "", "{'name': 'a'}", "{", "\ud800"])
labels |= st.text(max_size=5)


def mostly(usual, rare):
    return st.integers(0, 11).flatmap(lambda draw: rare if draw == 11 else usual)


point = mostly(st.tuples(pixels, pixels), st.lists(number, max_size=4))
ring = mostly(st.lists(point, min_size=4, max_size=7), st.lists(point, max_size=3))
rings = st.lists(ring, max_size=2)
COORDINATES = {"Point": point, "MultiPoint": ring, "LineString": ring, "Polygon": rings, "MultiLineString": rings}
COORDINATES["MultiPolygon"] = st.lists(rings, max_size=2)
simple = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "coordinates": mostly(values, anything)})
    for kind, values in COORDINATES.items()
)
collection = st.fixed_dictionaries({"type": st.just("GeometryCollection"), "geometries": st.lists(simple, max_size=2)})
properties = st.fixed_dictionaries(
    {"classification": mostly(labels | st.fixed_dictionaries({"name": labels}), anything)},
    optional={
        "objectType": mostly(st.sampled_from(["annotation", "detection", "tmaCore", "tile", "root"]), anything),
        "name": mostly(labels, anything),
        "isMissing": anything,
        "childObjects": mostly(st.just([]), anything),
    },
)
feature = st.fixed_dictionaries({"geometry": mostly(simple, collection | anything), "properties": properties})
geojson = mostly(st.lists(feature, max_size=5), anything).map(json.dumps)


@st.composite
def xml(draw):
    shapes = []
    style = draw(st.sampled_from(["asap", "aperio", "ndpa"]))
    for points in draw(st.lists(st.lists(mostly(st.tuples(pixels, pixels), st.tuples(number, number))), max_size=4)):
        name = quoteattr(draw(labels))
        if style == "asap":
            kind = draw(st.sampled_from(["Dot", "Polygon", "Measurement"]))
            inside = "".join(f'<Coordinate X="{x}" Y="{y}"/>' for x, y in points)
            shapes.append(
                f'<Annotation Type="{kind}" PartOfGroup={name}><Coordinates>{inside}</Coordinates></Annotation>'
            )
        elif style == "aperio":
            about = f'Type="{draw(st.integers(0, 5))}" NegativeROA="{draw(st.integers(0, 1))}" Text={name}'
            inside = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
            shapes.append(f"<Region {about}><Vertices>{inside}</Vertices></Region>")
        else:
            inside = "".join(f"<point><x>{x * 250}</x><y>{y * 250}</y></point>" for x, y in points)
            shapes.append(
                f"<ndpviewstate><annotation><radius>{draw(number)}</radius>{inside}</annotation></ndpviewstate>"
            )
    frames = {
        "asap": "<ASAP_Annotations>{}</ASAP_Annotations>",
        "aperio": "<Annotations><Annotation><Regions>{}</Regions></Annotation></Annotations>",
        "ndpa": "<annotations>{}</annotations>",
    }
    return frames[style].format("".join(shapes))


@st.composite
def table(draw):
    places = draw(st.sampled_from([["x", "y"], ["xmin", "ymin", "xmax", "ymax"], ["Centroid X µm", "Centroid Y µm"]]))
    cells = dict.fromkeys(places, mostly(st.integers(0, 3000), number | labels))
    optional = {"class": labels, "image": st.sampled_from(["s", "s.tif", "t", ""]), "Area µm^2": number}
    optional["Object type"] = st.sampled_from(["Annotation", "Cell", "TMA core"])
    cells |= {name: values for name, values in optional.items() if draw(st.booleans())}
    rows = [list(cells), *draw(st.lists(st.tuples(*cells.values()), max_size=4))]
    separator = draw(st.sampled_from(",;\t"))
    return "\n".join(separator.join(map(str, row)) for row in rows)


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(zipfile.ZipInfo("s.geojson"), content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


FORMATS = {
    "s.geojson": (geojson, bytes),
    "s.geojson.gz": (geojson, lambda content: gzip.compress(content, mtime=0)),
    "s.zip": (geojson, zipped),
    "s.xml": (xml(), bytes),
    "s.csv": (table(), bytes),
}
damage = st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=4))


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return Slide(write_tiff(tmp_path_factory.mktemp("marks") / "s.tif", np.zeros((64, 64, 3)), mpp=0.25))


@pytest.mark.parametrize("name", FORMATS)
@thorough
@given(draws=st.data())
def test_any_file_gives_marks_or_a_message(slide, name, draws):
    texts, pack = FORMATS[name]
    content = pack(draws.draw(texts).encode(errors="replace"))
    for share, cut, inserted in draws.draw(st.just([]) | st.lists(damage, max_size=1)):
        at = int(share * len(content))
        content = content[:at] + inserted + content[at + cut :]
    path = slide.file.path.with_name(name)
    path.write_bytes(content)
    started = time.process_time()
    try:
        annotations = read_annotations(pair_marks(path, [slide.file])["s"], slide)
    except InputError as error:
        assert name in str(error)
    else:
        marks = annotations.marks
        assert shapely.is_valid(marks.geometry.to_numpy()).all()
        assert ((marks.kind == "region") == (marks.role != "")).all()
        places = np.random.default_rng(0).random((50, 2)) * 3000
        regions = annotations.regions
        assert not (regions.scores(places) & regions.in_reference(places)).any()
        assert regions.scored is None or not (regions.scores(places) & ~regions.analyses(places)).any()
    assert time.process_time() - started < 5
