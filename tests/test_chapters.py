"""Chapters as people use them in JupyterLab: cells rerun in any order, and parameters changed between them."""

import contextlib
import json
import re

import pytest
from helpers import ROOT, tissue
from jupyter_client.manager import start_new_kernel

from pleo_stage.study.chapter import COHORT_CELL
from pleo_stage.study.demo_tissue import write_slide


class Notebook:
    """The cohort part of chapter 00 in a live kernel, which is told each cell's id as JupyterLab tells it."""

    def __init__(self, client, folder):
        cells = json.loads((ROOT / "nbs/00_tiling.ipynb").read_text())["cells"]
        self.cells = [(cell["id"], "".join(cell["source"])) for cell in cells]
        self.cells = [(name, source) for name, source in self.cells if COHORT_CELL.match(source)]
        self.opening = next(place for place, (_, source) in enumerate(self.cells) if "open_chapter(" in source)
        self.client = client
        self.folder = folder

    def run(self, source, cell_id="scratch"):
        """The cell's error, or an empty string."""
        content = {"code": source, "silent": False, "store_history": True, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(request)
        while (reply := self.client.get_shell_msg(timeout=300))["parent_header"]["msg_id"] != request["msg_id"]:
            pass
        return f"{reply['content']['ename']}: {reply['content']['evalue']}" if "ename" in reply["content"] else ""

    def run_cells(self, start=0, stop=None):
        return [error for name, source in self.cells[start:stop] if (error := self.run(source, name))]

    def page(self, cohort):
        """A report, less its links to the others."""
        page = (self.folder / f"reports/{cohort}/00_tiling.html").read_text()
        return re.sub(r"<!-- links -->.*?<!-- end of links -->", "", page, flags=re.DOTALL)


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel()
    yield client
    with contextlib.closing(client.shell_channel):
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel, tmp_path):
    for seed, name in enumerate(["north", "south"]):
        write_slide(tmp_path / f"{name}/{name}_slide.svs", tissue(448, seed=seed), 4.0)
    (tmp_path / "settings.ini").write_text("[cohort:north]\nslides = north\n[cohort:south]\nslides = south\n")
    notebook = Notebook(kernel, tmp_path)
    notebook.run(f"cohort = 'north'; study = {str(tmp_path)!r}; overrides = {{}}")
    assert notebook.run_cells() == []
    return notebook


def test_rerunning_cells_doubles_nothing(notebook):
    figures = notebook.page("north").count("<figure")
    for name, source in reversed(notebook.cells[:-1]):
        assert notebook.run(f"{source}\n# edited", name) == ""
    assert notebook.run_cells(-1) == []
    assert notebook.page("north").count("<figure") == figures > 0


def test_one_cohorts_results_are_never_saved_under_anothers_name(notebook):
    before = notebook.page("north")
    notebook.run("cohort = 'south'")
    assert "`cohort` changed" in notebook.run_cells(notebook.opening + 1)[-1]
    notebook.run_cells(notebook.opening, notebook.opening + 1)
    notebook.run_cells(notebook.opening + 2)  # the cell that finds the slides is skipped
    for path in (notebook.folder / "reports").glob("south/*.html"):
        assert "north_slide" not in path.read_text()
    assert notebook.run_cells() == []
    assert "south_slide" in notebook.page("south")
    assert notebook.page("north") == before


def test_an_edit_of_the_settings_is_never_passed_over(notebook):
    with (notebook.folder / "settings.ini").open("a") as file:
        file.write("[features]\npatch_px = 111\n")
    assert "settings.ini changed" in notebook.run_cells(notebook.opening + 1)[0]
    assert notebook.run_cells() == []
    assert "111" in notebook.page("north")


def test_any_setting_can_be_overridden_and_a_bad_override_is_blamed(notebook):
    notebook.run("overrides = {'features': {'patch_px': 113}, 'seed': 7}")
    assert notebook.run_cells() == []
    assert "patch_px = 113" in notebook.page("north")
    notebook.run("overrides = {'features': {'patch': 113}}")
    assert "The override of [features] has an unknown key 'patch'" in notebook.run_cells()[0]


def test_opening_or_failing_loses_neither_the_report_nor_the_users_files(notebook):
    before = notebook.page("north")
    (notes := notebook.folder / "reports/north/00_tiling/notes.txt").write_text("mine")
    notebook.run("overrides = {'seed': 1}")
    notebook.run_cells(0, notebook.opening + 1)
    assert "no result yet" in notebook.run_cells(-1)[0]
    assert notebook.page("north") == before
    assert notebook.run_cells() == []
    assert notes.read_text() == "mine"
