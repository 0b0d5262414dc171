import json

import numpy as np
import pandas as pd
import pytest

from pleo_stage.clinical.covariates import read_covariates
from pleo_stage.clinical.targets import STAGE, Target, read_for_testing, read_for_training
from pleo_stage.files import InputError
from pleo_stage.settings import MilSettings

ROWS = 48


@pytest.fixture
def read(tmp_path):
    """Reads a table whose columns repeat the given cells, with the given settings."""

    def read(columns, slide_ids=None, **settings):
        table = pd.DataFrame({name: np.resize(np.array(cells, object), ROWS) for name, cells in columns.items()})
        table.to_csv(tmp_path / "t.csv", index_label="patient_id")
        return read_for_training(tmp_path / "t.csv", MilSettings(**settings), slide_ids)

    return read


@pytest.mark.parametrize(
    ("cells", "settings", "kind", "classes"),
    [
        (["Positive", "Negative"] * 23 + ["Indeterminate"] * 2, {}, "binary", ("Negative", "Positive")),
        (["+", "-", "NA"], {}, "binary", ("negative", "positive")),
        (["+++", "-", "+"], {}, "ordered", ("0", "1+", "3+")),
        (["Y", "no", "yes", "N"], {}, "binary", ("no", "yes")),
        (["2.0", "1", "3", "2"], {}, "ordered", ("1", "2", "3")),
        (["3+", "0", "2+", "1+"], {}, "ordered", ("0", "1+", "2+", "3+")),
        (["LumB", "Basal", "LumA"], {}, "unordered", ("Basal", "LumA", "LumB")),
        (["1", "2", "3"], {"order": "none"}, "unordered", ("1", "2", "3")),
        (["poor", "well", "fair"], {"order": "Well,fair,poor"}, "ordered", ("well", "fair", "poor")),
        (["ductal", "lobular"], {"order": "lobular,ductal"}, "binary", ("lobular", "ductal")),
        (["Positive", "Equivocal", "Negative"], {"drop": "equivocal"}, "binary", ("Negative", "Positive")),
        (["1", "2", "3"], {"merge": "*: low\n3: high"}, "binary", ("low", "high")),
        (["Other, specify", "a", "b"], {"merge": "Other, specify: a"}, "binary", ("a", "b")),
        (range(ROWS), {"merge": "<10: low\n<30: medium\n*: high"}, "ordered", ("low", "medium", "high")),
    ],
)
def test_cells_become_classes(read, cells, settings, kind, classes):
    cohort, target = read({"x": list(cells), "stage": ["no stage at all"]}, target="X", **settings)
    assert (target.kind, target.classes) == (kind, classes)
    stored = Target(**json.loads(json.dumps(target.model_dump(), sort_keys=True)))
    labels = target.labels(cohort)
    assert set(labels.X[cohort.included.index]) == set(classes)
    assert stored.labels(read_for_testing(cohort.path, stored)).equals(labels)


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (np.linspace(0, 90, ROWS), {}, "is a number.*--survival.*--merge"),
        (range(ROWS), {}, "is a number"),
        ([0.5, 1.7, 2.2], {}, "is a number"),
        (["0:LIVING", "1:DECEASED"], {}, "censored.*--survival"),
        (["Alive", "Dead"], {}, "censored.*--survival"),
        (["a"] * 46 + ["b"] * 2, {}, "two classes of 4"),
        (["a", "b", "equivocal"], {"drop": "equivocall"}, "Did you mean 'equivocal'"),
        (["a", "b", "c"], {"order": "a,b"}, "lacks c"),
    ],
)
def test_what_is_no_set_of_classes_is_refused(read, cells, settings, message):
    with pytest.raises(InputError, match=message):
        read({"x": list(cells)}, target="x", **settings)


def test_a_class_that_is_rare_among_patients_with_slides_is_left_out_by_name(read):
    cohort, target = read({"x": ["a", "b"] * 18 + ["c"] * 12}, slide_ids=map(str, range(38)), target="x")
    assert target.classes == ("a", "b")
    assert cohort.flowchart().set_index("rule").excluded["too few with x c"] == "12"


def test_stage_can_be_merged_and_nodes_need_no_list_of_spellings(read):
    columns = {"pT": ["1c", "2", "3"], "PATH_N_STAGE": ["N0 (i+)", "pN1mi", "N2a"]}
    assert read(columns, target="Stage")[1] == STAGE
    cohort, target = read(columns, merge="I, II: early\nIII: late")
    assert target.labels(cohort).stage[:3].tolist() == ["early", "early", "late"] and not target.is_stage
    assert read(columns, target="PATH_N_STAGE")[1].classes == ("N0", "N1", "N2")
    cohort, target = read(columns, target="node_status")
    assert target.labels(cohort).node_status[:3].tolist() == ["negative", "positive", "positive"]


def test_a_test_table_is_read_with_the_models_classes(tmp_path):
    target = Target.of("ER", ["Negative", "Positive"])
    (tmp_path / "t.csv").write_text("patient_id,er\na,POSITIVE\nb,weak\nc,\n")
    cohort = read_for_testing(tmp_path / "t.csv", target)
    assert target.labels(cohort).ER.tolist() == ["Positive", "", ""]
    assert cohort.patients.excluded.tolist() == ["", "ER is none of the model's classes (weak)", "ER unknown"]
    (tmp_path / "t.csv").write_text("patient_id,age\na,50\n")
    for model in (target, STAGE):
        assert model.labels(read_for_testing(tmp_path / "t.csv", model, required=False)).to_numpy().tolist() == [[""]]
    assert "gives no ER" in read_for_testing(tmp_path / "t.csv", target, required=False).notes[0]
    mapped = read_for_testing(tmp_path / "t.csv", target, {"ER": "age"}, required=False)
    assert "none of the model's classes (50)" in mapped.patients.excluded["a"]
    with pytest.raises(InputError, match="no column 'ER'"):
        read_for_testing(tmp_path / "t.csv", target)


@pytest.mark.parametrize(
    "events",
    [("1:DECEASED", "0:LIVING"), ("Dead", "alive"), ("1:Recurred/Progressed", "0:DiseaseFree"), ("1", "0"), ("Y", "N")],
)
def test_survival_reads_every_spelling_of_an_event(read, events):
    cohort, target = read({"months": ["3,5", "40", "-1", ""], "status": events}, survival="months,status")
    assert target.labels(cohort).dropna().value_counts().to_dict() == {(3.5, 1): 12, (40, 0): 12}
    assert target.time_unit == "months"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"t": [5], "e": [1] * 3 + [0] * 45}, "too few events: 3 among 48"),
        ({"t": [5, ""], "e": [1, 0]}, "no t for any patient without the event"),
        ({"t": [5], "e": [1, 2]}, "patient 1: '2' does not say"),
        ({"t": ["2020-01-05"], "e": [1, 0]}, "not a number"),
    ],
)
def test_survival_that_cannot_be_used_says_why(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(columns, survival="t,e")


def test_tcgas_three_tables_give_their_events(data):
    tables = {
        "cbioportal_pancan_data_clinical_patient.txt": ("OS_MONTHS,OS_STATUS", 151),
        "gdc_clinical_with_ajcc.tsv": ("days_to_death,vital_status", 150),
    }
    for name, (survival, events) in tables.items():
        cohort, target = read_for_training(data / "tcga_clinical" / name, MilSettings(survival=survival), rules="none")
        assert target.labels(cohort).event.sum() == events and len(cohort.included) > 1070
    biotab = data / "tcga_clinical/nationwidechildrens.org_clinical_patient_brca.txt"
    cohort, target = read_for_training(biotab, MilSettings(target="er_status_by_ihc"), rules="none")
    assert target.labels(cohort).value_counts().to_dict() == {("Positive",): 810, ("Negative",): 238, ("",): 51}


def test_covariates_are_numbers_or_categories_with_their_gaps(read, tmp_path):
    columns = {"t": range(ROWS), "e": [0, 1, 1], "stage": ["IA", "IV", ""], "age": ["61,5", "90+", "NA"]}
    cohort, target = read(columns | {"type": ["Ductal", "ductal", "lobular"], "lvi": ["y", "N", ""]}, survival="t,e")
    (tmp_path / "patients.csv").write_text("patient_id,score\n1,2.5\n2,1\n")
    table = read_covariates(cohort, target, ["stage", "Age", "lvi", "score", "type"], tmp_path / "patients.csv")
    expected = [[1, 61.5, 1, np.nan], [4, 90, 0, 2.5], [np.nan, np.nan, np.nan, 1]]
    np.testing.assert_array_equal(table.iloc[:3, :4], expected)
    assert len(table.type.cat.categories) == 2
    assert read_covariates(cohort, target, ["lvi"], numeric=[], force=True).lvi.dtype == "category"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pT", {}),
        ("path_n_stage", {}),
        ("my_t", {}),
        ("copy", {}),
        ("stage", {"target": "node_status"}),
        ("x", {"target": "x", "merge": "<20: a\n*: b"}),
        ("twice_x", {"target": "x", "merge": "<20: a\n*: b"}),
        ("x", {"survival": "x,dead"}),
        ("vital", {"survival": "x,dead"}),
    ],
)
def test_a_covariate_that_defines_the_target_needs_force(read, name, settings):
    columns = {"pT": [1, 2, 2, 2], "path_n_stage": [0, 0, 1, 2], "my_t": ["T1", "T2"], "copy": list("abbc")}
    columns |= {"x": range(ROWS), "twice_x": range(0, 2 * ROWS, 2), "dead": [0, 1], "vital": ["Alive", "Dead", "Dead"]}
    cohort, target = read(columns, **settings)
    with pytest.raises(InputError, match="defines the target.*--force-covariates"):
        read_covariates(cohort, target, [name])
    assert read_covariates(cohort, target, [name], force=True)[name].notna().all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [([""], "no value"), ([*range(ROWS - 1), "12 mm"], "'12 mm', which is not a number"), (None, "48 categories")],
)
def test_a_covariate_that_cannot_be_used_says_why(read, cells, message):
    cohort, target = read({"stage": ["I", "II", "III"], "size": cells or [f"id{n}" for n in range(ROWS)]})
    with pytest.raises(InputError, match=message):
        read_covariates(cohort, target, ["size"])
