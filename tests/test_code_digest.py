"""An edit recomputes exactly the steps that reach it."""

import pytest

from pleo_stage.core import cache
from pleo_stage.files import SOURCES

STEPS = {
    "tiling": ("study.tiling_steps", "tiling_step"),
    "features": ("stage.extract", "_bag"),
    "nuclei": ("nuclei.segmentation", "segment_slide"),
    "bags": ("stage.bags", "gather_bags"),
    "networks": ("stage.mil", "cross_validate"),
}


def reached():
    cache.reached_code.cache_clear()
    return {step: cache.reached_code(*where) for step, where in STEPS.items()}


@pytest.fixture
def recomputed(monkeypatch):
    """The steps whose code differs once `addition` is appended to a module, or `old` is replaced by it."""

    def after(module, addition, old=None):
        before = reached()
        assert all(len(code) > 10 for code in before.values())
        assert old is None or old in SOURCES[module]
        edited = SOURCES[module].replace(old, addition) if old else f"{SOURCES[module]}\n{addition}"
        monkeypatch.setitem(SOURCES, module, edited)
        return {step for step, code in reached().items() if code != before[step]}

    yield after
    cache.reached_code.cache_clear()


@pytest.mark.parametrize(
    ("module", "function", "steps"),
    [
        ("core.threads", "share_cores", set()),
        ("nets.cpu_resnets", "quickest_encoder", {"features"}),
        ("slides.tiling", "read_patches", {"features"}),
        ("slides.tiling", "grid_patches", {"tiling"}),
        ("clinical.cohorts", "pair_slides", {"bags"}),
        ("nuclei.morphometry", "measure_shapes", {"nuclei"}),
        ("stage.mil", "class_weights", {"networks"}),
        ("core.plots", "panels", set()),
        ("reports.privacy", "without_folders", set()),
        ("study.demo_tissue", "paint", set()),
    ],
)
def test_a_function_in_any_subpackage(recomputed, module, function, steps):
    assert f"def {function}(" in SOURCES[module]
    assert recomputed(module, f"def {function}(): return 42") == steps


def test_a_constant_that_is_changed_after_it_is_set(recomputed):
    assert recomputed("slides.tiling", "MAX_ARTEFACT *= 2") == {"tiling"}


def test_the_wording_of_a_message(recomputed):
    assert recomputed("slides.reading", 'InputError("Sorry. " + ', old="InputError(") == set()
