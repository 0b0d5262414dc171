"""The manual's Python examples and the starter notebook are run as they are written."""

import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import BIN, ROOT, cli, tissue

from pleo_stage import commands
from pleo_stage.settings import load_settings
from pleo_stage.study.demo_tissue import write_slide

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the manual takes its reader to have."""
    folder = tmp_path_factory.mktemp("manual")
    write_slide(folder / "a.svs", tissue(1000, mpp=0.25, nest_um=70), 0.25)
    for patient in range(1, 31):
        write_slide(folder / f"slides/{patient}.svs", tissue(224, seed=patient), 4.0)
    pd.DataFrame({"patient_id": range(1, 31), "stage": ["I", "II", "III"] * 10}).to_excel(
        folder / "clinical.xlsx", index=False
    )
    settings = load_settings(features={"encoder": "resnet18"}, study={"resamples": 100})
    commands.features(folder / "slides", folder / "features", settings)
    commands.train(folder / "features", folder / "clinical.xlsx", folder / "model", settings)
    commands.nuclei(folder / "a.svs", folder / "nuclei", settings)
    cli("init", folder / "my_study")
    return folder


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_the_examples_of_a_page_run(files, page, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy"))
    variables = {}
    exec("\n".join(EXAMPLES[page]), variables)
    assert "ps" in variables


def test_the_readme_finds_nuclei_in_five_lines(files, monkeypatch):
    monkeypatch.chdir(files)
    example = EXAMPLES["README.md"][0]
    variables = {}
    exec(example, variables)
    assert len(example.strip().splitlines()) == 5
    assert len(variables["nuclei"].table) > 50


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *(ROOT / "assets").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_starter_notebook_goes_from_a_slide_to_nuclei_and_from_a_table_to_a_model(files, tmp_path):
    study = shutil.copytree(files / "my_study", tmp_path / "study")
    shutil.copytree(files / "slides", study / "data/mine/slides")
    write_slide(study / "data/mine/slides/0.svs", tissue(1000, mpp=0.5, nest_um=70), 0.5)
    pd.read_excel(files / "clinical.xlsx").to_csv(study / "data/mine/clinical.csv", index=False)
    settings = study / "settings.ini"
    settings.write_text(settings.read_text().replace("# encoder = resnet50", "encoder = resnet18"))
    done = subprocess.run([BIN / "papermill", "start.ipynb", "_out.ipynb"], cwd=study, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    shown = json.dumps([cell.get("outputs") for cell in json.loads((study / "_out.ipynb").read_text())["cells"]])
    assert "area_um2" in shown
    assert shown.count('"image/png"') >= 3
    assert np.isfinite(pd.read_csv(study / "my_models/mine/metrics.csv").value[0])


def test_a_new_study_needs_no_clinical_table_for_its_slides(files, tmp_path):
    study = shutil.copytree(files / "my_study", tmp_path / "study")
    write_slide(study / "data/mine/slides/1.svs", tissue(448), 4.0)
    assert "05_mil needs a clinical table" in cli("run", cwd=study)
    assert (study / "reports/mine/00_tiling.html").exists()
