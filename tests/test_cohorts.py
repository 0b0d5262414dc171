import openpyxl
import pandas as pd
import pytest
from helpers import cli, read_text_table

from pleo_stage.clinical.cohorts import pair_slides, read_cohort
from pleo_stage.clinical.staging import parse_stage, stage_from_tnm
from pleo_stage.core.tables import read_table
from pleo_stage.files import InputError
from pleo_stage.stage.patch_sets import split_by_patient

CLEAN = "patient_id,age,stage\n007,61.5,Stage IIA\n7,48,I\n1e3,70,IIIC\nŽ-4,55,IV\n"
EXPECTED = {"007": "II", "7": "I", "1e3": "III", "Ž-4": ""}


def cohort_of(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return read_cohort(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("61.5", "61,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Breast cases, by stage\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("patient_id,age,stage", "Patient ID,AGE,Stage")
        .replace("Stage IIA", "2a")
        .replace("IIIC", "iiic"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN,
    ],
)
def test_a_sheet_reads_the_same_however_it_is_saved(tmp_path, text):
    assert cohort_of(tmp_path, text).patients.stage.to_dict() == EXPECTED


def test_excel_numbers_keep_the_look_they_have(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("cases")
    for row in [["Our cohort"], [], ["Patient", "Stage"], [7, 2], [7.0, 1], ["1e3", "IIIC"], ["Ž-4", 4]]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_cohort(tmp_path / "t.xlsx").patients.stage.to_dict() == EXPECTED
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="sheet 'cases', sheet 'cases Copy'"):
        read_cohort(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient_id,stage\na,II\n,I\n", "line 3, has no patient id"),
        ("patient_id,stage\na,II,3\n", "line 2, has more cells"),
        ("patient_id,stage,Stage\na,II,I\n", "two different columns"),
        ("patient_id,stage\np1,II\nP1,II\n", "differ only in case"),
        ("slide_id,stage\na,II\n", "no patient_id column"),
        ("slide_id,patient_id,stage\ns,a,II\ns.svs,b,II\n", "belongs to both"),
        ("patient_id,pT,pN\na,T7,N0\n", "'T7' is not a pT"),
        ('patient_id,stage\n"a,II\nb,I\n', "cannot be read"),
        ("patient_id,stage\n", "no patients"),
        ("who,what\na,II\n", "no header row"),
    ],
)
def test_ambiguity_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        cohort_of(tmp_path, text)


def test_columns_can_be_mapped(tmp_path):
    columns = {"patient_id": "Číslo", "stage": "Štádium"}
    assert cohort_of(tmp_path, "číslo;štádium;stage\n1;II;III\n", columns=columns).patients.stage["1"] == "II"


def test_semmelweis_slide_numbers(tmp_path):
    cohort = cohort_of(tmp_path, 'Slide number,T,N\n"10.1, 10.2",1c,0\n10b,4b,1\n11,2,x\n')
    assert pair_slides(["10.2", "10b", "11"], cohort).to_numpy().tolist() == [
        ["10.2", "10", ""], ["10b", "10b", ""], ["11", "11", "stage unknown"],
    ]  # fmt: skip


def test_the_cohort_command_writes_what_train_can_read(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN + "=cmd,40,II\n7,48,II\n")
    cli("cohort", tmp_path / "t.csv", "-o", tmp_path / "out.csv")
    table = read_text_table(tmp_path / "out.csv")
    assert list(table.columns) == ["patient_id", "stage", "excluded"] and table.patient_id.iloc[-1] == "'=cmd"
    assert table.excluded.tolist() == ["", "rows disagree on stage", "", "stage IV", ""]
    again, first = (read_cohort(tmp_path / name).patients[["stage", "excluded"]] for name in ("out.csv", "t.csv"))
    pd.testing.assert_frame_equal(again, first)
    assert "would be overwritten" in cli("cohort", tmp_path / "t.csv", "-o", tmp_path / "t.csv", status=2)


def test_nightingale_labels_come_from_pathological_rows(tmp_path):
    slides = "slide_id,biopsy_id,patient_ngsci_id\ns1,b1,p1\ns2,b2,p1\ns3,b3,p2\ns4,b4,p3\n"
    rows = (
        "b1,p1,Clinical,IA\nb1,p1,Pathological,IIB\nb3,p2,Clinical,IA\nb4,p3,Pathological,IA\nb4,p3,Pathological,IIIA"
    )
    (tmp_path / "biopsy-slides.csv").write_text(slides)
    (tmp_path / "cancer-staging.csv").write_text("biopsy_id,patient_ngsci_id,assessment_type,stage\n" + rows)
    cohort = read_cohort(tmp_path)
    assert cohort.patients.excluded.tolist() == ["", "clinical stage only", "rows disagree on stage"]
    assert cohort.patients.stage["p1"] == "II" and cohort.flowchart().excluded.iloc[-1] == "not applied"
    assert (pair_slides(["s1", "s2", "s3", "s4"], cohort).unused == "").tolist() == [True, False, False, False]


def test_tcga_tables_agree_with_each_other(data):
    names = ["cbioportal_pancan_data_clinical_patient.txt", "gdc_clinical_with_ajcc.tsv"]
    names.append("nationwidechildrens.org_clinical_patient_brca.txt")
    cohorts = [read_cohort(data / "tcga_clinical" / name) for name in names]
    flowchart = cohorts[0].flowchart().set_index("rule")
    assert len(cohorts[0].patients) == 1084 and flowchart.left["stage IV"] == 1046  # the paper's counts
    assert flowchart.excluded["sampled after treatment began"] == "not applied"
    paper = read_text_table(data / "published/tcga_predictions.csv").set_index("case_id").stage
    assert (cohorts[0].patients.stage[paper.index] == paper).all() and not cohorts[0].patients.excluded[
        paper.index
    ].any()
    for other in cohorts[1:]:
        assert (other.patients.stage.reindex(paper.index) == paper).mean() > 0.98


def test_gdcs_dotted_layout_uses_the_primary_diagnosis(data):
    patients = read_cohort(data / "tcga_clinical/gdc_clinical_dotted_layout_THCA.tsv", rules="none").patients
    assert len(patients) == 505 and not (patients.excluded == "rows disagree on stage").any()


def test_a_manifest_is_not_a_clinical_table(data):
    with pytest.raises(InputError, match="no header row"):
        read_cohort(data / "tcga_clinical/gdc_manifest_diagnostic_subset.txt")


def test_ajcc_7_gives_tcgas_recorded_stage(data):
    cases = read_text_table(data / "tcga_bags/slides.csv").query("ajcc_edition == '7th'").drop_duplicates("patient_id")
    pairs = [(stage_from_tnm(c.pT, c.pN, c.pM), parse_stage(c.stage)) for c in cases.itertuples()]
    agree = [ours == recorded for ours, recorded in pairs if ours and recorded]
    assert len(agree) > 220 and sum(agree) / len(agree) > 0.97


def test_bracs_patient_67_ends_in_one_set(data):
    table = read_table(data / "bracs/BRACS.xlsx", {"patient_id": [], "split": ["set"]}, [["patient_id", "split"]])
    split = split_by_patient(table, seed=0)
    assert len(table) == 547 and table.split[table.patient_id == "67"].nunique() == 2
    assert (
        set(split[table.patient_id == "67"]) == {"validation"} and split.groupby(table.patient_id).nunique().max() == 1
    )
