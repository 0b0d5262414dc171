import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cli, read_text_table, tissue
from sklearn import metrics as sk

from pleo_stage import commands
from pleo_stage.core.metrics import METRICS, all_metrics, stratified_counts
from pleo_stage.files import InputError, read_json, write_json
from pleo_stage.nets.encoder_lookup import find_encoder
from pleo_stage.settings import FinetuneSettings, StudySettings, load_settings
from pleo_stage.stage import bracs_ft
from pleo_stage.study.demo_tissue import write_slide


def quick(recipe="default", **mil):
    return load_settings(study={"resamples": 200, "recipe": recipe}, mil={"epochs": 2} | mil)


@pytest.fixture
def bags(tmp_path):
    """Sixty patients with two slides each, from six sites."""
    rng, folder = np.random.default_rng(0), tmp_path / "bags"
    folder.mkdir()
    rows = [(f"{i}.{s}", f"{i:03d}", ["I", "2a", "Stage III"][i % 3], i // 10, 30 + i) for i in range(60) for s in "12"]
    for i, row in enumerate(rows):
        np.save(folder / f"{row[0]}.npy", rng.normal(size=(rng.integers(1, 20), 8)) + 0.6 * (i // 2 % 3))
    pd.DataFrame(rows, columns=["slide_id", "patient_id", "stage", "site", "age"]).to_csv(
        tmp_path / "labels.csv", index=False
    )
    return folder, tmp_path / "labels.csv"


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learn_on_the_same_resamples(seed):
    rng = np.random.default_rng(seed)
    n, k = rng.integers(12, 80), rng.integers(2, 6)
    truth, p, called = np.arange(n) % k, rng.random((n, k)).round(1), rng.integers(k - 1, size=n)
    counts = next(stratified_counts(truth, 5, seed))
    for column, ours in zip(counts.T, all_metrics(truth, p, called, counts).to_numpy(), strict=True):
        y, q, c = (np.repeat(values, column, axis=0) for values in (truth, p, called))
        precision, recall, f1, _ = sk.precision_recall_fscore_support(y, c, average="macro", zero_division=0)
        areas = [score(np.eye(k)[y], q) for score in (sk.roc_auc_score, sk.average_precision_score)]
        assert np.allclose(ours, [*areas, sk.accuracy_score(y, c), f1, precision, recall], atol=1e-12, rtol=0)
        assert np.array_equal(np.bincount(y), np.bincount(truth))


def test_evaluate_gives_the_papers_figures(data, tmp_path):
    cli("evaluate", data / "published/tcga_predictions.csv", "-o", tmp_path, "--thresholds", "0.387,0.290,0.374")
    expected = read_json(data / "published/expected.json")["recomputed_from_cases"]["tcga"]
    found = pd.read_csv(tmp_path / "metrics.csv").set_index("metric")
    assert tuple(found.index[:6]) == METRICS and list(found.columns) == ["value", "low", "high"]
    for name in [*METRICS, "quadratic_kappa"]:
        assert found.value[name] == pytest.approx(expected[name], abs=1e-12)
    for name, limits in expected["ci_stratified_bootstrap_default_rng42"].items():
        assert np.allclose(found.loc[name, ["low", "high"]], limits, atol=0.005, rtol=0)
    assert "30 of 152 stage III and 95 of 404 stage II" in (tmp_path / "report.html").read_text()


def test_cohort_and_evaluate_never_import_torch(tmp_path):
    (tmp_path / "p.csv").write_text("patient_id,stage,p_I,p_II,p_III\na,I,.6,.3,.1\nb,II,.2,.5,.3\nc,III,.2,.2,.6")
    script = """import sys; from pleo_stage.cli import app
app(["cohort", "p.csv", "-o", "c.csv"], standalone_mode=False)
app(["evaluate", "p.csv", "-o", "e"], standalone_mode=False)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "e/metrics.csv").exists()


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_each_patient_is_tested_once_and_predict_agrees(bags, tmp_path, recipe):
    commands.train(*bags, model := tmp_path / "model", quick(recipe))
    validation = read_text_table(model / "validation.csv").set_index("patient_id")
    held = validation[validation.part == "hold-out"]
    assert (
        sorted(validation.index) == [f"{i:03d}" for i in range(60)]
        and validation.part.nunique() == 6
        and len(held) == 15
    )
    commands.predict(model, [bags[0]], tmp_path / "out", labels=bags[1])
    found = read_text_table(tmp_path / "out/predictions.csv").set_index("patient_id")
    assert list(found.columns[:5]) == ["p_I", "p_II", "p_III", "predicted", "stage"]
    assert set(found.index[found.seen_in_training == "False"]) == set(held.index)
    assert np.allclose(found.loc[held.index].iloc[:, :3].astype(float), held.iloc[:, :3].astype(float), atol=1e-6)
    assert ("flatter" in (model / "report.html").read_text()) == (recipe == "paper")


def test_hold_out_patients_shape_nothing(bags, tmp_path):
    commands.train(*bags, tmp_path / "a", quick())
    for patient in read_text_table(tmp_path / "a/validation.csv").query("part == 'hold-out'").patient_id:
        np.save(bags[0] / f"{int(patient)}.1.npy", np.full((3, 8), 50.0))
    commands.train(*bags, tmp_path / "b", quick())
    assert read_json(tmp_path / "a/model.json") == read_json(tmp_path / "b/model.json")
    assert (tmp_path / "a/metrics.csv").read_text() != (tmp_path / "b/metrics.csv").read_text()


def test_the_same_seed_gives_the_same_tables(bags, tmp_path):
    for name in "ab":
        commands.train(*bags, tmp_path / name, quick(holdout=0), group="site")
    tables = sorted(path.relative_to(tmp_path / "a") for path in (tmp_path / "a").rglob("*.csv"))
    assert len(tables) > 8 and all(
        (tmp_path / "a" / t).read_bytes() == (tmp_path / "b" / t).read_bytes() for t in tables
    )


def test_unusable_cohorts_are_explained(bags, tmp_path):
    labels = read_text_table(bags[1])
    for table, message in [
        (labels[:16], "4 or more of each"),
        (labels.assign(slide_id="x" + labels.slide_id), "slide_id column"),
    ]:
        table.to_csv(bags[1], index=False)
        with pytest.raises(InputError, match=message):
            commands.train(bags[0], bags[1], tmp_path / "model", quick())
    labels.assign(site=labels.site.astype(int) % 2).to_csv(bags[1], index=False)
    with pytest.raises(InputError, match="in 2 groups, are too few"):
        commands.train(*bags, tmp_path / "model", quick(), group="site")
    assert not (tmp_path / "model").exists()


def test_a_model_predicts_from_slides_as_from_their_features(tmp_path):
    for i in range(24):
        write_slide(tmp_path / f"slides/P{i}_1.svs", tissue(224, seed=i, tumour=0.1 + 0.3 * (i % 3)), 4.0)
    pd.DataFrame({"patient_id": [f"P{i}" for i in range(24)], "stage": [1, 2, 3] * 8}).to_csv(
        tmp_path / "l.csv", index=False
    )
    settings = load_settings(features={"encoder": "resnet18", "stain": "patch", "min_tissue": 0.4})
    commands.features([tmp_path / "slides"], tmp_path / "features", settings)
    commands.train(tmp_path / "features", tmp_path / "l.csv", tmp_path / "model", quick())
    model = shutil.move(tmp_path / "model", tmp_path / "moved")
    direct, stored = (
        commands.predict(model, [tmp_path / name], tmp_path / "out")[0] for name in ("slides", "features")
    )
    pd.testing.assert_frame_equal(direct, stored)
    assert direct.seen_in_training.sum() == 18  # known by their slides, with no table to name the patients
    commands.features(
        [tmp_path / "slides/P0_1.svs"], tmp_path / "other", load_settings(features={"encoder": "resnet18"})
    )
    with pytest.raises(InputError, match="stain is slide, not patch"):
        commands.predict(model, [tmp_path / "other"], tmp_path / "out")
    with pytest.raises(InputError, match="encoder is resnet50, not resnet18"):
        commands.predict(model, [tmp_path / "slides"], tmp_path / "out", encoder="resnet50")
    write_json(model / "model.json", read_json(model / "model.json") | {"format_version": 2})
    with pytest.raises(InputError, match="Upgrade"):
        commands.predict(model, [tmp_path / "features"], tmp_path / "out")


def test_real_bags_through_the_commands(data, tmp_path):
    bags, labels = data / "tcga_bags/bags", data / "tcga_bags/slides.csv"
    cli("train", bags, "--labels", labels, "-o", tmp_path / "model", "--group", "site")
    cli("predict", tmp_path / "model", bags, "-o", tmp_path, "--labels", labels)
    validation, predictions = (
        read_text_table(tmp_path / "model/validation.csv"),
        read_text_table(tmp_path / "predictions.csv"),
    )
    assert len(predictions) == 711 and validation.groupby(validation.patient_id.str[5:7]).part.nunique().max() == 1
    folds = (
        pd.read_csv(tmp_path / "model/report/cross_validation.csv").query("metric == 'roc_auc'").set_index("predictor")
    )
    assert 0.58 < folds.value["model"] < 0.72


def test_finetuning_resumes_to_the_same_result(tmp_path, monkeypatch):
    patches = np.stack([tissue(48, seed=i, nest_um=40, tumour=0.1 + 0.7 * (i % 2)) for i in range(16)])
    table = pd.DataFrame({"label": ["a", "b"] * 8, "split": np.repeat(["train", "validation", "test"], [8, 4, 4])})
    arguments = (
        find_encoder("resnet18"),
        "full",
        patches,
        table,
        FinetuneSettings(epochs=3, batch_size=4),
        StudySettings(),
    )
    encoder, p, _ = bracs_ft.finetune(*arguments, tmp_path / "whole")
    epochs, train_epoch = [], bracs_ft._train_epoch

    def interrupted(*args):
        epochs.append(1)
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return train_epoch(*args)

    monkeypatch.setattr(bracs_ft, "_train_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bracs_ft.finetune(*arguments, tmp_path / "cut")
    resumed, q, _ = bracs_ft.finetune(*arguments, tmp_path / "cut")
    assert len(epochs) == 4 and p.equals(q) and torch.equal(encoder.network.conv1.weight, resumed.network.conv1.weight)
