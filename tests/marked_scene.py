"""One generated field at 0.25 um/px, with twelve marks of each kind."""

import numpy as np

from pleo_stage.slides.mark_formats import ellipse
from pleo_stage.study.demo_tissue import Plan, make_scene, paint

RNG = np.random.default_rng(0)
SCENE = make_scene(RNG, Plan((240, 240), nest_um=70, lymphocytes=0.15))
RGB = paint(RNG, SCENE, 0.25)[0]
MARKED = SCENE.nuclei.sample(frac=1, random_state=0).groupby("kind").head(12)


def marks_of(rows, move=lambda x, y: (x, y)):
    return [(n.kind, ellipse(*move(n.x_um * 4, n.y_um * 4), 16, 13)) for n in rows.itertuples()]
