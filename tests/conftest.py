import os
from pathlib import Path

import pytest
from helpers import cli, tissue

from pleo_stage.core.threads import share_cores
from pleo_stage.study.demo_tissue import write_slide

share_cores()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that need the demo go to one worker, so that it is run once."""
    for item in items:
        if "demo" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("demo"))


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if not os.environ.get("PLEO_STAGE_DATA"):
        pytest.skip("needs the public data sets: set PLEO_STAGE_DATA to their folder (see docs/results.md)")
    return Path(os.environ["PLEO_STAGE_DATA"]).resolve()


@pytest.fixture
def slides(tmp_path):
    """A folder of three small low-power slides."""
    for seed, name in enumerate(["a.1", "a.2", "007"]):
        write_slide(tmp_path / "slides" / f"{name}.svs", tissue(448, seed=seed), 4.0)
    return tmp_path / "slides"


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A study folder in which `pleo-stage demo` has run."""
    folder = tmp_path_factory.mktemp("demo")
    cli("demo", folder)
    return folder
