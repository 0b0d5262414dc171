import openpyxl
import pandas as pd
import pytest
from helpers import cli, read_text_table

import pleo_stage
from pleo_stage.clinical.cohorts import pair_slides, read_cohort, read_grades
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
    paired = pair_slides(["s1", "s2", "s3", "s4"], cohort)
    assert paired.patient_id.tolist() == ["p1", "p1", "p2", "p3"]
    assert paired.unused.tolist() == ["", "its biopsy is excluded", "clinical stage only", "rows disagree on stage"]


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


@pytest.mark.parametrize(
    ("cells", "outcome"),
    [
        ("IIB,pT2m,pN1a,", "II"),
        (",mpT2,pN0(i+)(sn),cM0", "II"),
        (",pT1c(m),pN1mi sn,MX", "I"),
        (",pT1 mic,pNO,", "I"),
        (",TX,pN3a (12/20),", "III"),
        ("IIIA,pT3,pNX,", "III"),
        ("IIA,pT2,not done,", "II"),
        ("IIB,ypT2,ypN1,", "staged after therapy"),
        ("IA,ypTX,,", "staged after therapy"),
        (",(y)pT1,pN0,", "staged after therapy"),
        (",(m)ypT3,pN1,", "staged after therapy"),
        (",yp1b,0,", "staged after therapy"),
        (",c3,c1,", "clinical stage only"),
        ("IIA,cT2,cN0,", "clinical stage only"),
        (",rpT1c,pN0,", "staged at a recurrence"),
        ("IIIA,T3,N1,pM1", "stage contradicts TNM"),
        ("IA,pT3,pN2,", "stage contradicts TNM"),
        ("IA,pT2,pNX,", "stage contradicts TNM"),
        ("IA,pTis,pN0,", "stage contradicts TNM"),
        (",T1,N0,M1 (OSS)", "stage IV"),
        ("STAGE IS,T1,N0,", "not a stage of breast cancer"),
        ("Stage I/II NOS,,,", "not a stage of breast cancer"),
        (",Ta,N0,", "not a stage of breast cancer"),
        ("Stage 0is,,,", "stage 0"),
        ("pT1cN0M0,,,", "I"),
        ("pT1 cN0,,,", "clinical stage only"),
    ],
)
def test_tnm_has_one_reading(tmp_path, cells, outcome):
    patient = cohort_of(tmp_path, f"patient_id,stage,pT,pN,pM\na,{cells}\nb,I,,,\n").patients.loc["a"]
    assert (patient.excluded or patient.stage) == outcome


def test_a_stage_that_is_kept_against_its_tnm_or_unchecked_is_named(tmp_path):
    cohort = cohort_of(tmp_path, "patient_id,stage,pT,pN\nTCGA-AB-0001,IIA,T1c,N1mi\nTCGA-AB-0002,I,T1,17\n")
    assert len(cohort.included) == 2
    assert "cannot all be read on 1 line (3)" in cohort.notes[0]
    assert "TCGA-AB-0001 (stage II with T1c N1mi)" in cohort.notes[1]


def test_a_column_that_only_has_the_name_of_a_category_excludes_nobody(tmp_path):
    cohort = cohort_of(tmp_path, "N,patient_id,stage\n" + "".join(f"{n},P{n},I\n" for n in range(1, 10)))
    assert len(cohort.included) == 9 and "cannot all be read" in cohort.notes[0]


def test_metastasis_as_yes_or_no(tmp_path):
    header = "Slide number,T,N,Distant metastasis yes/no\n"
    assert cohort_of(tmp_path, header + "1,2,0,No\n2,2,0,y\n").patients.excluded.tolist() == ["", "stage IV"]
    with pytest.raises(InputError, match="line 2: metastasis 'liver' is neither yes nor no"):
        cohort_of(tmp_path, header + "1,2,0,liver\n")


def test_excluded_is_yes_no_or_a_reason(tmp_path):
    cells = ["n", "No", "FALSE", "0", "0.0", "-", "n/a", "none", "y", "1", "TRUE", "no consent"]
    cohort = cohort_of(tmp_path, "patient_id,stage,Excluded\n" + "\n".join(f"{i},I,{c}" for i, c in enumerate(cells)))
    assert cohort.patients.excluded.tolist() == [""] * 8 + ["excluded in the table"] * 3 + ["no consent"]


def test_one_row_that_excludes_a_patient_is_enough(tmp_path):
    cohort = cohort_of(tmp_path, "patient_id,stage,excluded\na,I,N\na,I,Y\nb,I,N\nb,I,\n")
    assert cohort.patients.excluded.tolist() == ["excluded in the table", ""]


def test_each_row_takes_its_stage_from_the_column_that_has_one(tmp_path):
    text = "Patient ID,Stage,Tumor Stage,Pathologic stage\na,NA,Stage IIA,\nb,III,NA,\nc,I,Stage IA,\nd,I,II,\n"
    cohort = cohort_of(tmp_path, text)
    assert cohort.included.stage.to_dict() == {"a": "II", "b": "III", "c": "I"}
    assert cohort.patients.excluded["d"] == "stage columns disagree"
    assert cohort_of(tmp_path, text, columns={"stage": "Tumor Stage"}).patients.stage["d"] == "II"


def test_a_tumour_stage_may_be_the_t_category(tmp_path):
    assert cohort_of(tmp_path, "case,Tumor stage,N stage\na,T3,N1\n").patients.stage["a"] == "III"
    assert cohort_of(tmp_path, "case,stage,Tumor stage\na,IIIA,T3\n").patients.stage["a"] == "III"


def test_cbioportals_download_has_long_headings(tmp_path):
    stage = "Neoplasm Disease Stage American Joint Committee on Cancer Code"
    text = (
        f"Study ID\tPatient ID\t{stage}\tSex\nbrca\tTCGA-AB-0001\tSTAGE IIIA\tFemale\nbrca\tTCGA-AB-0002\tSTAGE I\tMale"
    )
    assert cohort_of(tmp_path, text).included.stage.to_dict() == {"TCGA-AB-0001": "III"}


def test_a_table_that_yields_nobody_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"yields no patient.*stage unknown \(2\).*--column"):
        cohort_of(tmp_path, "patient_id,stage\na,\nb,NA\n")


@pytest.mark.parametrize("gender", ["", "\tdemographic.gender"])
def test_gdcs_sex_at_birth_excludes_men(tmp_path, gender):
    header = f"cases.submitter_id\tdiagnoses.ajcc_pathologic_stage\tdemographic.sex_at_birth{gender}\n"
    cohort = cohort_of(tmp_path, header + "TCGA-AB-0001\tStage I\tfemale\nTCGA-AB-0002\tStage I\tmale\n")
    assert cohort.patients.excluded.tolist() == ["", "not female"]


def test_a_malformed_barcode_is_named_and_the_tcga_rules_stay(tmp_path):
    cohort = cohort_of(tmp_path, "patient_id,stage,sex\nTCGA-AB-0001,I,male\nTCGA-AB-0002,I,F\nTCGA-AB-03,I,F\n")
    assert cohort.patients.excluded.tolist() == ["not female", "", ""]
    assert cohort.patients.site.tolist() == ["AB", "AB", ""]
    assert "TCGA-AB-03" in cohort.notes[0]


@pytest.mark.parametrize("numbers", [("2019-0042", "2019-0043"), ("19/42", "19/43"), ("2019.42", "2019.43")])
def test_accession_numbers_are_not_read_as_semmelweis_slide_numbers(tmp_path, numbers):
    with pytest.raises(InputError, match="does not tell its patient"):
        cohort_of(tmp_path, "Slide number,stage\n" + "".join(f"{number},I\n" for number in numbers))


def test_a_missing_header_points_to_the_column_option(tmp_path):
    with pytest.raises(InputError, match="--column stage=HEADING"):
        cohort_of(tmp_path, "Nummer,UICC\n1,II\n")


def test_columns_apply_to_grades_and_to_the_clinical_table_alike(tmp_path):
    columns = {"patient_id": "Nr", "stage": "UICC", "grade": "Kerngrad"}
    (tmp_path / "grades.csv").write_text("Nr,Kerngrad\n1,G2\n2,3.0\n3,GX\n")
    assert read_grades(tmp_path / "grades.csv", columns).included.grade.to_dict() == {"1": 2, "2": 3}
    assert cohort_of(tmp_path, "Nr,UICC\n1,IIA\n", columns=columns).patients.stage["1"] == "II"
    assert read_grades(tmp_path / "t.csv", {"patient_id": "Nr"}, required=False).included.grade.isna().tolist() == [
        True
    ]
    (tmp_path / "grades.csv").write_text("Nr,Kerngrad\n1,4\n")
    with pytest.raises(InputError, match="patient 1: '4' is not a grade"):
        read_grades(tmp_path / "grades.csv", columns)


def test_a_cohort_takes_a_string_and_shows_itself(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN + "<b>x</b>,50,I\n")
    cohort = pleo_stage.read_cohort(str(tmp_path / "t.csv"))
    assert repr(cohort) == "t.csv: 5 patients, 4 included"
    assert "&lt;b&gt;x" in cohort._repr_html_() and "<b>x" not in cohort._repr_html_()
    assert any("stage IV" in text.get_text() for text in cohort.plot().axes[0].texts)
