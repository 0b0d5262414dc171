import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import cli, read_text_table, tissue
from lifelines.utils import concordance_index
from sklearn import metrics as sk

import pleo_stage as ps
from pleo_stage import commands
from pleo_stage.clinical.targets import read_for_training
from pleo_stage.core.metrics import METRICS
from pleo_stage.files import InputError, read_json, write_json
from pleo_stage.public.stage import SPOILT, deletion_effects
from pleo_stage.reports import external
from pleo_stage.reports.page import Report
from pleo_stage.settings import load_settings
from pleo_stage.stage import training
from pleo_stage.stage.bags import gather_bags, split_patients
from pleo_stage.stage.decisions import fit_decision
from pleo_stage.stage.external import SlideClusters
from pleo_stage.stage.features import find_features
from pleo_stage.stage.model import save_model
from pleo_stage.stage.outcomes import Outcome
from pleo_stage.stage.predictions import patient_digest
from pleo_stage.stage.scoring import Scored, by_predictor, read_predictions
from pleo_stage.study import external_steps
from pleo_stage.study.demo_tissue import write_slide

STORED = Path(__file__).parent / "stored/1"
PATIENTS = 120
TARGETS = {
    "stage": {},
    "binary": {"target": "ER"},
    "ordered": {"target": "grade"},
    "unordered": {"target": "type"},
    "merged": {"merge": {"I,II": "early", "III": "late"}},
    "survival": {"survival": "OS_MONTHS,OS_STATUS"},
    "covariates": {"survival": "OS_MONTHS,OS_STATUS", "covariates": "age,side"},
}


def quick(recipe="default", **mil):
    return load_settings(study={"resamples": 100, "recipe": recipe}, mil={"epochs": 2, "folds": 3} | mil)


def write_cohort(folder):
    """Patients with two slides each. The first patch of a slide tells the stage, and `size` tells it as well."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 16))
    (folder / "bags").mkdir()
    rows = []
    for patient in range(PATIENTS):
        level = patient % 3
        time = rng.exponential(60 * np.exp(-1.2 * level))
        last_visit = rng.uniform(5, 80)
        for slide in "12":
            causes = rng.normal(size=(rng.integers(6, 14), 4))
            causes[:3, 0] += 2 * (level - 1)
            causes[:, 1] += level == 1
            np.save(folder / f"bags/{patient}.{slide}.npy", 2 + causes @ mixing + rng.normal(0, 0.3, (len(causes), 16)))
            rows.append(
                {
                    "slide_id": f"{patient}.{slide}",
                    "patient_id": f"{patient:03d}",
                    "stage": ["I", "2a", "Stage III"][level],
                    "pT": ["T1", "T2", "T4"][level],
                    "site": f"H{patient // 15}",
                    "age": "" if patient % 7 == 0 else 30 + patient * 37 % 50,
                    "side": ["left", "Right"][patient // 3 % 2],
                    "ER": "Indeterminate" if patient == 5 else ["Negative", "Positive"][level > 0],
                    "grade": level + 1,
                    "type": ["mucinous", "ductal", "lobular"][level],
                    "OS_MONTHS": round(min(time, last_visit), 2),
                    "OS_STATUS": "1:DECEASED" if time < last_visit else "0:LIVING",
                }
            )
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder / "bags", folder / "labels.csv"


@pytest.fixture
def bags(tmp_path):
    return write_cohort(tmp_path)


def fit(folder, labels, group="", covariate_table=None, **mil):
    """A model, without the cost of its report."""
    settings = quick(**mil)
    files = find_features(folder)
    gathered = gather_bags(files, *read_for_training(labels, settings.mil, files), settings.mil, covariate_table)
    split = split_patients(gathered, settings.mil, 0, group)
    return training.train_model(gathered, split, settings.mil, settings.study)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The bags, their table and the folder of a stage model. Tests must not change them."""
    folder = tmp_path_factory.mktemp("trained")
    features, labels = write_cohort(folder)
    commands.train(str(features), labels=str(labels), out=str(folder / "model"), settings=quick(), group="site")
    return features, labels, folder / "model"


# Any endpoint


@pytest.mark.parametrize("name", list(TARGETS)[1:])
def test_any_target_goes_from_bags_to_a_report(bags, tmp_path, name):
    held_out = commands.train(*bags, tmp_path / "model", quick(**TARGETS[name]))
    table, complete = commands.predict(tmp_path / "model", bags[0], tmp_path / "out", labels=bags[1])
    metrics = commands.evaluate(tmp_path / "out/predictions.csv", tmp_path / "out", quick())
    assert complete and len(table) == PATIENTS and np.allclose(metrics.value, held_out.value)

    target = ps.load_model(tmp_path / "model").target
    assert f"{target.title} model</title>" in (tmp_path / "model/report.html").read_text()
    value = metrics.set_index("metric").value
    new = table[~table.seen_in_training]
    if target.kind == "survival":
        assert metrics.metric[0] == "c_index" and value.c_index > 0.6
        assert value.c_index == pytest.approx(concordance_index(new.time, -new.risk, new.event))
        assert f"{new.event.sum():.0f} of whom had the event" in (tmp_path / "out/report.html").read_text()
        return
    new = new[new[target.name] != ""]
    truth = pd.get_dummies(new[target.name])[list(target.classes)]
    assert value.roc_auc == pytest.approx(sk.roc_auc_score(truth, new[[f"p_{c}" for c in target.classes]]))
    assert value.roc_auc > 0.8 and set(table.predicted) == set(target.classes)
    if target.kind == "binary":
        recalls = sk.recall_score(new[target.name], new.predicted, labels=target.classes, average=None)
        assert [value.specificity, value.sensitivity] == pytest.approx(recalls)


@pytest.mark.parametrize("kind", ["binary", "ordered", "unordered"])
def test_a_weak_model_still_calls_each_class_about_as_often_as_it_occurs(kind):
    rng = np.random.default_rng(0)
    shares = [0.25, 0.75] if kind == "binary" else [0.15, 0.7, 0.15]
    truth = rng.choice(len(shares), 600, p=shares)
    odds = shares * np.exp(0.2 * rng.normal(size=(600, len(shares))) + 0.05 * np.eye(len(shares))[truth])
    raw = (odds / odds.sum(1, keepdims=True))[:, None]
    calls = fit_decision(kind, Outcome(truth), raw, [0], np.arange(600) % 5, quick().mil)(raw)
    assert set(calls.p.argmax(1)) == {1}
    assert np.allclose(np.bincount(calls.called), np.bincount(truth), atol=12)


def test_what_is_no_set_of_classes_is_refused_before_any_work(bags, tmp_path):
    labels = read_text_table(bags[1])
    labels.assign(code="c" + labels.patient_id).to_csv(bags[1], index=False)
    for target, message in [("code", "the limit is"), ("OS_MONTHS", "is a number"), ("OS_STATUS", "--survival")]:
        with pytest.raises(InputError, match=message):
            commands.train(*bags, tmp_path / "model", quick(target=target))
    assert not (tmp_path / "model").exists()


def test_few_events_are_said_plainly(tmp_path):
    rows = [f"p{i},{i},{30 - i},{'Dead' if i % 5 == 0 else 'Alive'}" for i in range(20)]
    (tmp_path / "p.csv").write_text("\n".join(["patient_id,risk,time,event", *rows]))
    assert commands.evaluate(tmp_path / "p.csv", tmp_path / "out", quick()).value[0] == 1
    assert "too few events" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "p.csv").write_text("patient_id,risk,time,event\na,1,5,0\nb,2,3,0")
    with pytest.raises(InputError, match="no event"):
        commands.evaluate(tmp_path / "p.csv", tmp_path / "out")


# Splits


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_each_patient_is_tested_once_and_predict_agrees(bags, recipe):
    model = fit(*bags, recipe=recipe)
    validation = model.validation.set_index("patient_id")
    held = validation[validation.part == "hold-out"]
    assert sorted(validation.index) == [f"{i:03d}" for i in range(PATIENTS)] and abs(len(held) - PATIENTS / 4) <= 1
    table = model.predict(str(bags[0]), labels=str(bags[1])).set_index("patient_id")
    assert list(table.columns[:7]) == ["p_I", "p_II", "p_III", "predicted", "review", "unfamiliar", "stage"]
    assert set(table.index[~table.seen_in_training]) == set(held.index)
    assert np.allclose(table.loc[held.index].iloc[:, :3], held.iloc[:, :3])


def test_hold_out_patients_shape_nothing(bags, tmp_path):
    labels = read_text_table(bags[1]).rename(columns={"age": "years"})
    labels.to_csv(bags[1], index=False)
    first = fit(*bags, covariates="years")
    held = first.tested().table.patient_id
    for patient in held:
        np.save(bags[0] / f"{int(patient)}.1.npy", np.full((3, 16), 50.0))
    labels.loc[labels.patient_id.isin(held), "years"] = "99"
    labels.to_csv(bags[1], index=False)
    second = fit(*bags, covariates="years")
    for name, model in {"a": first, "b": second}.items():
        save_model(model, tmp_path / name)
    assert read_json(tmp_path / "a/model.json") == read_json(tmp_path / "b/model.json")
    assert not np.allclose(first.tested().p, second.tested().p)


def test_the_same_seed_gives_the_same_tables(trained, tmp_path):
    features, labels, model = trained
    commands.train(features, labels, tmp_path, quick(), group="site")
    tables = [path.relative_to(model) for path in model.rglob("*.csv")]
    assert len(tables) > 8 and all((model / name).read_bytes() == (tmp_path / name).read_bytes() for name in tables)


def test_the_report_names_the_held_out_hospitals(trained):
    model = ps.load_model(trained[2])
    assert model.validation.groupby("site").part.nunique().max() == 1
    lead = read_json(trained[2] / "report/summary.json")["lead"]
    named = {f"H{number}" for number in range(8) if f"H{number} (15 patients)" in lead}
    assert named == set(model.tested().table.site) and "cross-validation on the other 90 patients" in lead
    by_site = read_text_table(trained[2] / "report/by_site.csv")
    assert len(by_site) == 8 and set(by_site.site[by_site.part == "hold-out"]) == named


def test_patients_who_fine_tuned_the_encoder_are_refused(bags, monkeypatch):
    monkeypatch.setattr(training, "finetuned_patients", lambda identity: {patient_digest("007")})
    with pytest.raises(InputError, match=r"fine-tuned on 1 patient .*007"):
        fit(*bags)
    monkeypatch.setattr(training, "finetuned_patients", lambda identity: {patient_digest("elsewhere")})
    assert fit(*bags).has_seen(["Elsewhere"])


@pytest.mark.parametrize("name", ["binary", "covariates"])
def test_the_chapters_read_a_cohort_as_the_commands_do(tmp_path, name):
    for cohort in "ab":
        (tmp_path / cohort).mkdir()
        write_cohort(tmp_path / cohort)
    other = read_text_table(tmp_path / "b/labels.csv")
    for slide_id in other.slide_id:
        (tmp_path / f"b/bags/{slide_id}.npy").rename(tmp_path / f"b/bags/b{slide_id}.npy")
    other = other.assign(slide_id="b" + other.slide_id, patient_id="b" + other.patient_id)
    other.rename(columns={"patient_id": "Study no"}).to_csv(tmp_path / "b/labels.csv", index=False)
    sections = [f"[cohort:{cohort}]\nfeatures = {cohort}/bags\nclinical = {cohort}/labels.csv" for cohort in "ab"]
    (tmp_path / "settings.ini").write_text("\n".join([*sections, "columns = patient_id: Study no", "rules = none"]))
    study = ps.Study(tmp_path, mil={"epochs": 1, "folds": 2} | TARGETS[name], resamples=100)

    model = external_steps.model_to_test(study, "b", "a")
    features = external_steps.features_to_test(study, "b", model)
    clusters = external_steps.clusters_step(study, "b", features)
    table = external_steps.predictions_step(study, "b", model, features, clusters.slides.slide_id)
    options = {"labels": tmp_path / "b/labels.csv", "columns": {"patient_id": "Study no"}, "rules": "none"}
    by_command, _ = commands.predict(model.folder, tmp_path / "b/bags", tmp_path / "out", **options)
    pd.testing.assert_frame_equal(
        table, by_command[by_command.patient_id.isin(table.patient_id)].reset_index(drop=True)
    )

    report = Report(tmp_path / "external.html", "External")
    scored = Scored(table, model.target)
    external.show_external(report, scored, model, features.cohort, study.settings.study)
    external.show_clusters(report, clusters, model.target.labels(features.cohort).iloc[:, -1], ())
    external.show_patients(report, scored, features.cohort, clusters, (), features.left_out)
    assert f"{len(table)} patients of this cohort" in report.findings[0]


def test_the_gallery_of_clusters_is_capped(tmp_path):
    slides = pd.DataFrame({"cluster": np.arange(160) // 4, "typicality_rank": np.arange(160) % 4, "thumbnail": b"x"})
    report = Report(tmp_path / "external.html", "External")
    external._show_gallery(report, SlideClusters(slides.assign(slide_id="s"), np.zeros(0), pd.DataFrame()), ())
    assert len(report.blocks[0]["pictures"]) == 24 and "24 of the 40 clusters" in report.blocks[0]["caption"]


def test_unusable_cohorts_are_explained(bags):
    labels = read_text_table(bags[1])
    cases = [
        (labels[:16], "", "4 or more of each"),
        (labels.assign(slide_id="x" + labels.slide_id), "", "slide_id column"),
        (labels.assign(site=labels.site < "H4"), "site", "in 2 groups, are too few"),
    ]
    for table, group, message in cases:
        table.to_csv(bags[1], index=False)
        with pytest.raises(InputError, match=message):
            fit(*bags, group=group)


# Covariates, and comparisons


def test_the_slide_adds_to_a_useless_covariate_and_not_to_a_perfect_one(bags, tmp_path):
    with pytest.raises(InputError, match="defines the target"):
        fit(*bags, covariates="age,pT")
    perfect = by_predictor(fit(*bags, covariates="age,pT", force_covariates=True).tested()).roc_auc
    assert perfect["clinical alone"] == 1 and perfect["model"] > 0.98

    scores = pd.DataFrame({"patient_id": [f"{i:03d}" for i in range(100)], "score": np.arange(100) * 7 % 11})
    scores.to_csv(second := tmp_path / "patients.csv", index=False)
    metrics = commands.train(*bags, tmp_path / "model", quick(covariates="age,score"), covariate_table=second)
    metrics = metrics.set_index("metric")
    gain = metrics.loc["roc_auc_gain_over_clinical"]
    assert gain.value == pytest.approx(metrics.value.roc_auc - metrics.value.roc_auc_clinical_alone) and gain.low > 0

    model = ps.load_model(tmp_path / "model")
    with pytest.raises(InputError, match="also predicts from age, score"):
        model.predict(bags[0])
    read_text_table(bags[1])[["slide_id", "patient_id", "age"]].to_csv(new := tmp_path / "new.csv", index=False)
    table = model.predict(bags[0], new, second).set_index("patient_id")
    assert table.missing_covariates[["001", "007", "101", "105"]].tolist() == ["", "age", "score", "age, score"]
    alone = model.explain("001", {name: bags[0] / f"{name}.npy" for name in ("1.1", "1.2")})
    assert alone.row["p_II"] == pytest.approx(table.slide_alone_p_II["001"]) and "without knowing" in alone.sentence


def predictions(rng, patients, signal):
    truth = np.arange(patients) % 3
    odds = np.exp(rng.normal(size=(patients, 3)) + signal * np.eye(3)[truth])
    table = pd.DataFrame(odds / odds.sum(1, keepdims=True), columns=["p_I", "p_II", "p_III"])
    return table.assign(patient_id=[f"P{i}" for i in range(patients)], stage=np.array(["I", "II", "III"])[truth])


def test_compare_pairs_the_patients_that_neither_model_has_seen(tmp_path):
    rng = np.random.default_rng(0)
    a = predictions(rng, 100, 0.2).assign(seen_in_training=["yes"] * 10 + ["no"] * 90)
    b = predictions(rng, 120, 2)
    a.to_csv(tmp_path / "a.csv", index=False)
    b[::-1].to_csv(tmp_path / "b.csv", index=False)
    lead = commands.compare(str(tmp_path / "a.csv"), str(tmp_path / "b.csv"), str(tmp_path / "out"), quick()).iloc[0]
    before, after = (sk.roc_auc_score(t.stage[10:100], t.iloc[10:100, :3], multi_class="ovr") for t in (a, b))
    assert lead.value == pytest.approx(after - before) and lead.low > 0
    assert "B is the better model on the 90 patients" in (tmp_path / "out/report.html").read_text()

    (tmp_path / "Jane Smith").mkdir()
    b.to_csv(tmp_path / "Jane Smith/a.csv", index=False)
    commands.compare(tmp_path / "a.csv", tmp_path / "Jane Smith/a.csv", tmp_path / "out", quick())
    page = (tmp_path / "out/report.html").read_text()
    assert "B (the second file)" in page and "Jane" not in page

    b.assign(stage="II").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match="disagree on the outcome of P0, P2"):
        commands.compare(tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "out")
    (tmp_path / "b.csv").write_text("patient_id,risk\nP1,2")
    with pytest.raises(InputError, match="like with like"):
        commands.compare(tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "out")


@pytest.mark.parametrize("thresholds", [None, (0.5, 0.2, 0.3)])
def test_a_baseline_with_the_models_probabilities_has_its_metrics(tmp_path, thresholds):
    table = predictions(np.random.default_rng(0), 90, 1)
    table = table.join(table.iloc[:, :3].add_prefix("mean_features_")).assign(predicted=table.stage)
    table.to_csv(tmp_path / "p.csv", index=False)
    metrics = by_predictor(read_predictions(tmp_path / "p.csv", thresholds))
    assert metrics.loc["model"].tolist() == metrics.loc["mean features"].tolist()


def test_baselines_have_thresholds_of_their_own(trained):
    decisions = ps.load_model(trained[2]).decisions
    assert {name: decision.rule for name, decision in decisions.items()} == dict.fromkeys(
        ["model", "bag size", "mean features"], "at least"
    )
    assert decisions["bag size"].thresholds != decisions["model"].thresholds


def test_tables_from_elsewhere(tmp_path):
    path = tmp_path / "p.csv"
    path.write_text("Case;HER2;p_neg;p_pos\na;NEG;0,9;0,1\nb;pos;0,7;0,3\nc;pos;0,2;0,8\nd;;0,5;0,5")
    assert read_predictions(path).called.tolist() == [0, 0, 1]
    assert read_predictions(path, [0.25]).called.tolist() == [0, 1, 1]
    with pytest.raises(InputError, match="one number, for pos"):
        read_predictions(path, [0.1, 0.2, 0.3])
    path.write_text("patient_id,HER2,P_NEG,P_POS\na,neg,1,0\nb,pos,0,1\nc,pso,0,1")
    with pytest.raises(InputError, match="line 4: HER2 is 'pso'"):
        read_predictions(path)
    path.write_text("patient_id,stage,p_I,p_II,p_III,seen_in_training\na,I,1,0,0,perhaps")
    with pytest.raises(InputError, match="line 2"):
        read_predictions(path)


def test_evaluate_gives_the_papers_figures(data, tmp_path):
    commands.evaluate(data / "published/tcga_predictions.csv", tmp_path, thresholds=(0.387, 0.290, 0.374))
    expected = read_json(data / "published/expected.json")["recomputed_from_cases"]["tcga"]
    found = pd.read_csv(tmp_path / "metrics.csv").set_index("metric")
    assert tuple(found.index[:6]) == METRICS and list(found.columns) == ["value", "low", "high"]
    for name in [*METRICS, "quadratic_kappa"]:
        assert found.value[name] == pytest.approx(expected[name], abs=1e-12)
    for name, limits in expected["ci_stratified_bootstrap_default_rng42"].items():
        assert np.allclose(found.loc[name, ["low", "high"]], limits, atol=0.005, rtol=0)
    assert "30 of 152 stage III and 95 of 404 stage II" in (tmp_path / "report.html").read_text()


def test_cohort_evaluate_and_compare_never_import_torch(tmp_path):
    (tmp_path / "p.csv").write_text("patient_id,stage,p_I,p_II,p_III\na,I,.6,.3,.1\nb,II,.2,.5,.3\nc,III,.2,.2,.6")
    script = """import sys, pleo_stage as ps
ps.commands.cohort("p.csv", "c.csv")
ps.commands.evaluate("p.csv", "e")
ps.commands.compare("p.csv", "p.csv", "d")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert not pd.read_csv(tmp_path / "d/metrics.csv").value.any()


# Flags and maps


def test_spoilt_bags_are_unfamiliar_and_never_confident(trained, tmp_path):
    model = ps.load_model(trained[2])
    assert model.tested().table.unfamiliar.mean() <= 0.1
    rng = np.random.default_rng(0)
    for number, kind in enumerate(["multiplied by 100", "multiplied by 0.5", "features shuffled", "noise"]):
        for slide in range(10):
            np.save(tmp_path / f"{number}-{slide}.npy", SPOILT[kind](np.load(trained[0] / f"{slide}.1.npy"), rng))
    table = model.predict(tmp_path)
    assert table.unfamiliar.all() and table.review.all() and table[["p_I", "p_II", "p_III"]].max(axis=None) < 0.7


@pytest.mark.parametrize("name", ["stage", "binary", "survival"])
def test_contributions_find_the_patches_that_carry_the_signal(bags, name):
    model = fit(*bags, **TARGETS[name])
    explanations = [model.explain(str(i), {"a": bags[0] / f"{i}.1.npy"}) for i in range(2, 62, 3)]
    by_patch = pd.concat(explanation.patches for explanation in explanations).contribution
    assert by_patch[by_patch.index < 3].mean() > by_patch[by_patch.index >= 3].mean() + 0.3

    bag = np.load(bags[0] / "2.1.npy").astype("f4")
    assert np.ptp(model.contributions(np.repeat(bag[:1], 9, axis=0))) < 1e-3
    p = model.decisions["model"](model.parts.of_bag(bag)[None]).p[0] / model.decisions["model"].typical
    assert model.contributions(bag).mean() == pytest.approx(np.log(p[-1] / p[0]))
    assert len(model.contributions(bag[:1])) == 1


def test_real_bags(data, tmp_path):
    folder = data / "tcga_bags"
    cli("train", folder / "bags", "--labels", folder / "slides.csv", "-o", tmp_path, "--group", "site")
    folds = pd.read_csv(tmp_path / "report/cross_validation.csv").set_index(["predictor", "metric"]).value
    assert 0.58 < folds["model", "roc_auc"] < 0.72

    model = ps.load_model(tmp_path)
    table = model.validation
    right = table.predicted == table.stage
    assert table.review.mean() < 0.3 and right[table.review].mean() < right[~table.review].mean() - 0.1
    held = model.tested().table
    assert held.unfamiliar.mean() <= 0.1

    rng = np.random.default_rng(0)
    bags = [np.load(next(folder.glob(f"bags/{name}*"))).astype("f4") for name in held.patient_id[:60]]
    for kind in ("multiplied by 100", "features shuffled", "noise"):
        assert np.mean([bool(model.familiarity(SPOILT[kind](bag, rng))) for bag in bags]) >= 0.95
    effects = pd.DataFrame([deletion_effects(model, bag, rng) for bag in bags if len(bag) >= 10])
    moved = effects.abs().mean()
    assert moved["highest contribution"] > 1.5 * max(moved["random"], moved["most attention"])
    assert (effects["highest contribution"] < 0).mean() > 0.9 and (effects["lowest contribution"] > 0).mean() > 0.9


@pytest.mark.parametrize("sites", ["BH", "A2", "(?!BH|A2|A8).."])
def test_another_hospital_is_familiar_without_grouping(data, tmp_path, sites):
    slides = read_text_table(data / "tcga_bags/slides.csv")
    is_learnt = slides.site.str.fullmatch(sites)
    slides[is_learnt].to_csv(tmp_path / "labels.csv", index=False)
    model = fit(data / "tcga_bags/bags", tmp_path / "labels.csv", epochs=1, holdout=0)
    bags = [np.load(data / f"tcga_bags/bags/{name}.npy").astype("f4") for name in slides.slide_id[~is_learnt]]
    assert np.mean([bool(model.familiarity(bag)) for bag in bags]) <= 0.1
    rng = np.random.default_rng(0)
    for kind in ("multiplied by 2", "features shuffled", "noise"):
        assert all(model.familiarity(SPOILT[kind](bag, rng)) for bag in bags[:40])


# Inputs and outputs


def test_predict_names_every_input_that_it_does_not_use(trained, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pleo_stage.stage.bags.log.propagate", True)
    (folder := tmp_path / "new").mkdir()
    shutil.copy(trained[0] / "1.1.npy", folder / "good.npy")
    np.save(folder / "bare.npy", np.zeros((0, 16)))
    table, complete = commands.predict(trained[2], folder, tmp_path / "out")
    assert table.patient_id.tolist() == ["good"] and not complete and "(bare): its bag has no patches" in caplog.text

    (tmp_path / "who.csv").write_text("slide_id,patient_id\ngood,A\nbare,A")
    assert commands.predict(trained[2], folder, tmp_path / "out", labels=tmp_path / "who.csv")[1]

    np.save(folder / "narrow.npy", np.ones((3, 5)))
    (folder / "cut.h5").write_bytes(b"not whole")
    assert not commands.predict(trained[2], folder, tmp_path / "out", labels=tmp_path / "who.csv")[1]
    status = read_text_table(tmp_path / "out/slides.csv").set_index("slide_id")
    assert status.status.to_dict() == {"bare": "empty", "cut": "failed", "good": "ok", "narrow": "failed"}
    assert "width is 5, not 16" in status.reason["narrow"] and status.used.tolist() == ["False"] * 2 + ["True", "False"]


def test_training_keeps_the_users_files_and_the_old_model(trained, tmp_path, monkeypatch):
    features, labels, model = trained
    shutil.copytree(model, real := tmp_path / "real")
    (link := tmp_path / "link").symlink_to(real)
    (real / "report/mine.txt").write_text("mine")
    (killed := real / ".pleo_stage/0123.partial").mkdir()
    folder_id = real.stat().st_ino
    card = (real / "model.json").read_bytes()

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pleo_stage.reports.validation.show_result", lambda *_: 1 / 0)
        commands.train(features, labels, link, quick(target="ER"))
    assert (real / "model.json").read_bytes() == card and not killed.exists()

    commands.train(features, labels, link, quick(**TARGETS["survival"]))
    assert ps.load_model(real).target.kind == "survival" and (real / "report/mine.txt").read_text() == "mine"
    assert link.is_symlink() and real.stat().st_ino == folder_id  # as a mount point needs
    assert not (real / "report/confusion.csv").exists()


def test_a_clash_is_refused_before_any_work(trained, tmp_path, monkeypatch):
    features, labels, model = trained
    monkeypatch.setattr("pleo_stage.stage.bags.SlideReader.patients", None)
    for name in ("metrics.csv", "predictions.csv", "cohort.csv"):
        (tmp_path / name).write_text("mine")
    runs = [
        lambda: commands.train(features, labels, tmp_path),
        lambda: commands.predict(model, features, tmp_path),
        lambda: commands.evaluate(model / "validation.csv", tmp_path),
        lambda: commands.compare(model / "validation.csv", model / "validation.csv", tmp_path),
        lambda: commands.cohort(labels, tmp_path / "cohort.csv"),
    ]
    for run in runs:
        with pytest.raises(InputError, match="not written by pleo_stage"):
            run()
    assert {path.read_text() for path in tmp_path.glob("*.csv")} == {"mine"}


def test_a_model_of_format_1_predicts_as_it_did():
    model = ps.load_model(str(STORED / "model"))
    table = model.predict(STORED / "a.h5")
    expected = pd.read_csv(STORED / "predictions.csv")
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, atol=1e-5)
    explanation = model.explain("a", {"a": STORED / "a.h5"})
    assert explanation.row["unfamiliar"] is None and explanation.patches.contribution.notna().all()


def test_a_model_shows_itself(trained):
    model = ps.load_model(trained[2])
    assert "stage: I, II, III" in repr(model) and "90 in training, 30 held out" in model._repr_html_()
    assert len(model.plot().axes[0].get_legend().texts) == 3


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
    write_json(model / "model.json", read_json(model / "model.json") | {"format_version": 3})
    with pytest.raises(InputError, match="Upgrade"):
        commands.predict(model, [tmp_path / "features"], tmp_path / "out")
