import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
from helpers import BIN, ROOT, cli, read_text_table

from pleo_stage.files import InputError
from pleo_stage.settings import Settings, load_settings
from pleo_stage.study.folder import CHAPTERS


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mil]\nlearning_rat = 1", "Did you mean 'learning_rate'"),
        ("[feature]\nencoder = uni", "Did you mean 'features'"),
        ("[cohort:a]\nslide = x", "Did you mean 'slides'"),
        ("[cohort:../a]\nslides = x", "not a section"),
        ("[study]\nrecipe = papers", "recipe = papers is not valid"),
        ("[mil]\nepochs = 0", "epochs = 0 is not valid"),
        ("[mil]\nepochs = 1\nepochs = 2", "already exists"),
        ("[study]\nformat_version = 2", "Upgrade"),
    ],
)
def test_bad_settings_are_explained(tmp_path, text, message):
    (tmp_path / "settings.ini").write_text(text)
    with pytest.raises(InputError, match=f"settings.ini.*{message}"):
        load_settings(tmp_path / "settings.ini")


def test_every_setting_is_documented():
    page, sections = (
        (ROOT / "docs/settings.md").read_text(),
        [*dict(Settings()).values(), *load_settings(ROOT / "assets/demo.ini").cohorts.values()],
    )
    assert [key for section in sections for key in dict(section) if f"`{key}`" not in page] == []


def test_a_new_study_says_what_it_lacks_and_is_never_overwritten(tmp_path):
    cli("init", tmp_path)
    assert "data/README.md says" in cli("run", cwd=tmp_path / "data", status=1)
    assert "Failed" in (tmp_path / "reports/index.html").read_text() and (tmp_path / "data/README.md").exists()
    assert "already there" in cli("init", tmp_path, status=2) and "a real study" in cli("demo", tmp_path, status=2)


def test_the_demo_links_every_chapter_and_learns_its_signal(demo):
    links = re.findall(r'href="(\w+/(\w+)\.html)"', (demo / "reports/index.html").read_text())
    assert {chapter for _, chapter in links} == set(CHAPTERS)
    for link, _ in links:
        page, folder = (demo / "reports" / link).read_text(), demo / "reports" / link.removesuffix(".html")
        assert "generated data" in page and str(demo) not in page and str(ROOT) not in page
        assert {".png", ".svg", ".csv"} <= {path.suffix for path in folder.iterdir()}
    for report in ("semmelweis/05_mil", "ng/06_external", "tcga/06_external"):
        assert 0.65 < pd.read_csv(demo / f"reports/{report}/metrics.csv").value[0] < 0.95
    assert pd.read_csv(demo / "reports/lfuk/03_siamese/backbones.csv")["held-out accuracy"][0] > 0.6
    assert pd.read_csv(demo / "reports/lfuk/08_pleomorphism/pleomorphism.csv").score.is_monotonic_increasing


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_whole_chapter_runs_under_papermill_and_computes_nothing_again(demo, chapter):
    command = [BIN / "papermill", ROOT / f"nbs/{chapter}.ipynb", demo / "_out.ipynb"]
    done = subprocess.run(command, cwd=demo, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outputs = [
        json.dumps(cell["outputs"]) for cell in cells(demo / "_out.ipynb") if "#| cohort" in "".join(cell["source"])
    ]
    assert "image/" in "".join(outputs) and "Computing" not in "".join(outputs)


def test_dropping_clusters_and_recalibrating(demo, tmp_path):
    study = shutil.copytree(demo, tmp_path / "moved", ignore=shutil.ignore_patterns("lfuk", "tcga"))
    text = (study / "settings.ini").read_text().replace("[cohort:ng]", "[cohort:ng]\ndrop_clusters = 1")
    (study / "settings.ini").write_text(text.replace("[external]", "[external]\nrecalibrate_on = 15"))
    printed = cli("run", "06_external", "--cohort", "ng", cwd=study)
    assert re.findall(r"Computing (\S+) \((.*)\)", printed) == [
        ("ng/external-semmelweis", "changed: slides"),
        ("ng/map-semmelweis", "changed: slides"),
    ]
    slides = read_text_table(study / "reports/ng/06_external/slides.csv")
    assert (
        set(slides.cluster[slides.dropped == "True"]) == {"1"}
        and (study / "reports/ng/06_external/recalibration.csv").exists()
    )
    assert "another cohort" in cli("run", "06_external", "--cohort", "semmelweis", cwd=study, status=1)


def test_editing_a_method_changes_the_report(slides, tmp_path):
    for name in ("nbs", "pleo_stage", "assets"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "settings.ini").write_text("[cohort:007]\nslides = slides")
    notebook, environment = tmp_path / "nbs/00_tiling.ipynb", os.environ | {"PYTHONPATH": str(tmp_path)}

    def run(*command):
        done = subprocess.run(
            [BIN / command[0], *command[1:]], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.stderr + (tmp_path / "reports/index.html").read_text()

    assert "fills 12 patches" in run("pleo-stage", "run")
    notebook.write_text(notebook.read_text().replace("MAX_ARTEFACT = 0.1", "MAX_ARTEFACT = 0.1  # a comment"))
    run("nbdev-export")
    assert "Computing" not in run("pleo-stage", "run")
    notebook.write_text(notebook.read_text().replace("MAX_ARTEFACT = 0.1", "MAX_ARTEFACT = -1"))
    assert "00_tiling.ipynb differs from its exported module" in run("pleo-stage", "run")
    run("nbdev-export")
    printed = run("pleo-stage", "run")
    assert "(changed: code)" in printed
    assert "0 of 3 slides can be used" in printed


def test_a_wheel_renders_a_report(slides, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert {p.stem for p in (site / "pleo_stage/nbs").iterdir()} == set(CHAPTERS)
    assert (site / "pleo_stage/assets/compact.safetensors").stat().st_size <= 15e6
    (tmp_path / "settings.ini").write_text("[cohort:mine]\nslides = slides")
    script = f"from pleo_stage import runner; assert {str(site)!r} in runner.__file__ and runner.run_study()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "reports/mine/00_tiling.html").exists()
