"""Any input gives a result or an InputError, in bounded time. To fuzz for longer, set FUZZ_EXAMPLES and FUZZ_SEED."""

import contextlib
import csv
import io
import os

import openpyxl
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from pleo_stage.clinical.cohorts import pair_slides, read_cohort, read_grades
from pleo_stage.clinical.covariates import read_covariates
from pleo_stage.clinical.staging import NOT_STUDIED, STAGES, parse_stage, possible_stages, read_category, stage_from_tnm
from pleo_stage.clinical.survival import parse_event
from pleo_stage.clinical.targets import STAGE, read_for_testing, read_for_training
from pleo_stage.core.tables import yes_or_no
from pleo_stage.files import InputError
from pleo_stage.settings import MilSettings

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "25"))


def quickly(test):
    limits = settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return seed(int(os.environ.get("FUZZ_SEED", "0")))(limits(test))


@contextlib.contextmanager
def within(seconds):
    start = os.times().user
    yield
    assert os.times().user - start < seconds


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=9).map("".join)


tnm_like = joined(*"ypcramTNMtnx01234()+-,/. ", "is", "mi", "sn", "I", "V", "Stage", "(i+)", "İ", "٢")
any_text = tnm_like | st.text(max_size=30) | st.builds(lambda text, times: text * times, tnm_like, st.integers(1, 3000))


@quickly
@given(any_text, any_text, any_text)
def test_any_cells_give_a_stage_or_a_value_error(t, n, m):
    with within(1):
        with contextlib.suppress(ValueError):
            assert parse_stage(t) in {*STAGES, *NOT_STUDIED}
        with contextlib.suppress(ValueError):
            assert possible_stages(t, n, m) <= {*STAGES, *NOT_STUDIED}
        for parse in (yes_or_no, parse_event):
            with contextlib.suppress(ValueError):
                assert parse(t) in (True, False, None)


@quickly
@given(
    st.sampled_from(["is", "1", "1mi", "1c", "2", "3", "4b"]),
    st.sampled_from(["0", "1mi", "1a", "2a", "3c"]),
    st.sampled_from(["", "p", "yp", "c", "rp"]),
    st.sampled_from(["", "m", "(m)", " (2)"]),
    st.sampled_from(["", "sn", " sn", "(sn)", " (1/12)"]),
    st.sampled_from([str.upper, str.lower, str]),
)
def test_suffixes_and_case_never_change_a_stage_and_prefixes_always_do(t, n, prefix, after_t, after_n, case):
    size = case(f"{prefix}T{t}{after_t}")
    nodes = case(f"{prefix}N{n}{after_n}")
    expected = {"yp": "post-therapy", "c": "clinical", "rp": "recurrence"}.get(prefix, stage_from_tnm(t, n))
    assert stage_from_tnm(size, nodes) == parse_stage(f"{size} {nodes} cM0") == expected
    assert read_category(size, "t").number == read_category(t, "t").number


HEADINGS = [
    "patient_id", "slide_id", "Slide number", "stage", "Tumor Stage", "pT", "pN", "pM", "TNM", "excluded", "age",
    "sex", "prior_dx", "Distant metastasis yes/no", "diagnoses.diagnosis_is_primary_disease", "site", "x", "X",
    "time", "grade", "",
]  # fmt: skip
USUAL = [
    "", "NA", "I", "IIB", "3", "0", "1", "2", "T2", "ypN1", "M1", "T1 N0", "yes", "N", "Dead", "1,5", "1,234", "-3",
    "1e99", "TCGA-AB-0001", "tcga-ab-0002-01", "10.1, 10.2", "=1", "a", "A", "(rows differ)", "(dropped)", "*",
    "#comment that is long",
]  # fmt: skip
cells = st.sampled_from(USUAL) | st.sampled_from(USUAL[:8]) | tnm_like | st.text(max_size=5)


@st.composite
def tables(draw):
    """Columns of a few values each, so that many tables are nearly right, and reach far into the readers."""
    header = ["patient_id"] * draw(st.booleans()) + draw(st.lists(st.sampled_from(HEADINGS), min_size=1, max_size=6))
    if draw(st.booleans()):
        header = list(dict.fromkeys(["patient_id", "stage", "x", "time", *header]))
    count = draw(st.sampled_from([0, 1, 2, 5, 40]))
    columns = [draw(st.lists(cells, min_size=1, max_size=3)) for _ in header]
    if header[0] == "patient_id" and draw(st.integers(0, 3)):
        columns[0] = [f"{draw(st.sampled_from(['', 'TCGA-AB-']))}{n:04}" for n in range(draw(st.integers(1, 2)))]
        columns[0] += [f"TCGA-AB-{n:04}" for n in range(2, draw(st.sampled_from([2, 20, 40])))]
    return [header, *([column[row % len(column)] for column in columns] for row in range(count))]


def read_in_every_way(path):
    wishes = [{}, {"target": "x"}, {"target": "node_status"}, {"survival": "time,x"}, {"merge": "I: a\n*: b"}]
    wishes.append({"target": "x", "merge": "<2: a\n>=2: b"})
    with within(5):
        with contextlib.suppress(InputError):
            cohort = read_cohort(path)
            assert cohort.patients.index.is_unique and cohort.included.stage.isin(STAGES).all()
            assert cohort.flowchart().left.iloc[-1] == len(cohort.included) > 0
            assert len(pair_slides(["0001_a", "10.1"], cohort)) == 2
        with contextlib.suppress(InputError):
            assert read_grades(path).included.grade.isin([1, 2, 3]).all()
        with contextlib.suppress(InputError):
            assert STAGE.labels(read_for_testing(path, STAGE, required=False)).stage.isin(["", *STAGES]).all()
        for wish in wishes:
            with contextlib.suppress(InputError):
                cohort, target = read_for_training(path, MilSettings(**wish))
                labels = target.labels(cohort).loc[cohort.included.index]
                assert labels.notna().all(axis=None) and (labels != "").all(axis=None)
                assert target.labels(read_for_testing(path, target)).loc[labels.index].equals(labels)
                for name in cohort.patients.columns[:4]:
                    with contextlib.suppress(InputError):
                        assert len(read_covariates(cohort, target, [name], path)) == len(cohort)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@quickly
@given(tables(), st.sampled_from(",;\t"), st.none() | st.none() | st.binary(max_size=6), st.integers(0, 200))
def test_any_text_table_gives_a_cohort_or_an_input_error(folder, rows, separator, damage, place):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    content = text.getvalue().encode()
    (folder / "t.csv").write_bytes(content if damage is None else content[:place] + damage + content[place + 1 :])
    read_in_every_way(folder / "t.csv")


@quickly
@given(st.lists(st.floats() | st.integers() | st.booleans() | st.dates(), min_size=2, max_size=2), st.data())
def test_any_workbook_gives_a_cohort_or_an_input_error(folder, row, data):
    book = openpyxl.Workbook()
    for line in [["patient_id", "stage"], ["a", "II"], row]:
        book.active.append(line)
    book.save(folder / "t.xlsx")
    content = bytearray((folder / "t.xlsx").read_bytes())
    for place, byte in data.draw(st.lists(st.tuples(st.integers(0, 4500), st.integers(0, 255)), max_size=3)):
        content[-1 - place] = byte
    (folder / "t.xlsx").write_bytes(content)
    with within(5), contextlib.suppress(InputError):
        assert len(read_cohort(folder / "t.xlsx")) >= 1
