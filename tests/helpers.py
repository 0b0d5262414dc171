import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from pleo_stage.study.demo_tissue import Plan, make_scene, paint

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def cli(*args, status=0, cwd=None):
    """Run the command line, check its exit status, and return all that it printed."""
    done = subprocess.run([BIN / "pleo-stage", *map(str, args)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def tissue(side_px, mpp=4.0, seed=0, **plan):
    rng = np.random.default_rng(seed)
    return paint(rng, make_scene(rng, Plan((side_px * mpp,) * 2, **{"fat": 0.01} | plan)), mpp)[0]


def write_tiff(path, *levels, mpp=None):
    """A lossless tiled TIFF; RGBA keeps its alpha."""
    with tifffile.TiffWriter(path) as tiff:
        for number, image in enumerate(levels):
            options = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
            options |= {"extrasamples": ["unassalpha"]} if image.shape[2] == 4 else {}
            options |= {"tile": (256, 256), "photometric": "rgb", "compression": "zlib", "metadata": None}
            tiff.write(image.astype(np.uint8), subfiletype=int(number > 0), **options)
    return path


def write_bounded(path, rgb, mpp, origin_px):
    """A Leica slide, whose scanned area lies at `origin_px` on a larger canvas."""
    nm, size, macro = round(mpp * 1000), np.array(rgb.shape[1::-1]), np.zeros((64, 64, 3), np.uint8)
    canvas = (origin_px + size + (500, 3000)) * nm

    def image(ifd, pixels, view, offset):
        sides = f'sizeX="{pixels[0]}" sizeY="{pixels[1]}"'
        return f"""<image><pixels {sides}><dimension {sides} r="0" ifd="{ifd}"/></pixels>
        <view sizeX="{view[0]}" sizeY="{view[1]}" offsetX="{offset[0]}" offsetY="{offset[1]}"/>
        <scanSettings><objectiveSettings><objective>{10 / mpp:.0f}</objective></objectiveSettings><illuminationSettings>
        <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"""

    images = image(0, (64, 64), canvas, (0, 0)) + image(1, size, size * nm, np.multiply(origin_px, nm))
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{canvas[0]}" sizeY="{canvas[1]}">{images}</collection></scn>"""
    options = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER", "metadata": None, "tile": (256, 256)}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(macro, description=description, **options)
        tiff.write(rgb, **options)
    return path


def write_qupath(path, drawn):
    """A QuPath export of (class, shape) pairs."""
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, shape in drawn
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
