import json

import numpy as np
import pandas as pd
import pytest

from pleo_stage.files import InputError
from pleo_stage.nuclei.pleomorphism import SCORE_COLUMNS, Scale, load_scale, save_scale, score_tumour
from pleo_stage.nuclei.training_sets import read_m2c
from pleo_stage.public.pleomorphism import CHANGES, changed_nuclei, patient_scores, shifts
from pleo_stage.settings import PleomorphismSettings

SETTINGS = PleomorphismSettings(normal_um2=30)


def nuclei(mean_um2=52, count=500, seed=0, **columns):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 1000, (2, count))
    table = pd.DataFrame({"x": x, "y": y, "area_um2": mean_um2 * np.exp(rng.normal(-0.07, 0.38, count))})
    return table.assign(**{"nucleoli": 0, "cell_type": "tumour", "blur_um": 0.5, "edge_um": 50.0} | columns)


def score(*tables, settings=SETTINGS, normal=None):
    return score_tumour(pd.concat(tables, ignore_index=True), 1.0, settings, normal)


def test_cut_blurred_and_other_nuclei_do_not_move_the_score():
    cut = nuclei(15, 100, edge_um=2.0)
    blurred = nuclei(120, 300, blur_um=2.0).eval("x = x + 2000")
    result = score(nuclei(), cut, blurred, nuclei(20, cell_type="lymphocyte"), nuclei(20, cell_type="epithelial"))
    assert result.score == score(nuclei()).score
    assert (result.row["n_tumour"], result.row["n_cut"], result.row["n_blurred"]) == (500, 100, 300)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (pd.DataFrame(), "no tumour nuclei"),
        (nuclei(cell_type="stromal"), "no tumour nuclei"),
        (nuclei(count=19), "too little tumour"),
        (nuclei(blur_um=2.0), "out of focus"),
        (nuclei(blur_um=2.0, cell_type="stromal"), "out of focus"),
        (nuclei().eval("blur_um = 0.5 + 2 * (x > 125)"), "out of focus"),
    ],
)
def test_no_score_has_a_reason(table, reason):
    result = score(table)
    assert result.reason.startswith(reason)
    assert np.isnan(result.score) and result.grade is None
    assert list(result.row) == SCORE_COLUMNS
    assert result.squares().empty
    result.plot().draw_without_rendering()


def test_sharp_lymphocytes_do_not_vouch_for_a_soft_tumour():
    result = score(nuclei(blur_um=0.95), nuclei(20, 3000, cell_type="lymphocyte"))
    assert result.reason.startswith("out of focus")


def test_the_interval_covers_the_score_of_a_patchy_tumour():
    rng = np.random.default_rng(0)
    tumour = nuclei(50, 18_000)
    field = tumour.index // 60
    tumour = tumour.assign(x=tumour.x / 4 + 250 * field, y=tumour.y / 4)
    tumour["area_um2"] *= np.exp(rng.normal(0, 0.15, 300))[field]
    whole = score(tumour).score
    samples = [score(tumour[field.isin(rng.choice(300, 16, replace=False))]) for _ in range(150)]
    assert 0.86 < np.mean([sample.low <= whole <= sample.high for sample in samples]) < 0.995


def test_borderline_is_an_interval_across_a_step():
    assert score(nuclei(45)).borderline
    assert not score(nuclei(52, 5000)).borderline


def test_the_reference_follows_the_settings():
    ducts = nuclei(20, cell_type="epithelial")
    lymphocytes = nuclei(15, cell_type="lymphocyte")

    def reference(name, normal):
        return score(nuclei(), lymphocytes, settings=SETTINGS.model_copy(update={"reference": name}), normal=normal).row

    assert reference("normal", ducts)["reference_um2"] == pytest.approx(20, rel=0.05)
    assert reference("normal", ducts[:10])["reference"] == "typical"
    assert reference("lymphocytes", None)["reference_um2"] == pytest.approx(18, rel=0.05)
    assert reference("fixed", ducts)["reference_um2"] == 30
    assert score(nuclei(), settings=PleomorphismSettings(normal_um2=45)).grade == 1


def test_a_fitted_scale_ignores_the_reference(tmp_path):
    save_scale(Scale((1.0, 0.0, 0.0), -np.log(52)), tmp_path / "scale.json")
    settings = PleomorphismSettings(scale=str(tmp_path / "scale.json"))
    result = score(nuclei(), settings=settings, normal=nuclei(20, cell_type="epithelial"))
    assert result.score == pytest.approx(2, abs=0.05)
    result.plot().draw_without_rendering()


@pytest.mark.parametrize("fault", [{"weights": [1, 1]}, {"weights": "abc"}, {"intercept": None}, {"weights": 3}])
def test_a_damaged_scale_is_refused(tmp_path, fault):
    (path := tmp_path / "scale.json").write_text(
        json.dumps({"format_version": 1, "weights": [1, 1, 0], "intercept": 0} | fault)
    )
    with pytest.raises(InputError, match="not a pleomorphism scale"):
        load_scale(path)


def test_real_scores_hold_under_another_stain_and_go_when_out_of_focus(data):
    examples = [e for e in read_m2c(data / "brca_m2c") if (e.dot_classes == "tumour").sum() > 100][::5]

    def scores(change):
        return patient_scores(changed_nuclei(examples, change), PleomorphismSettings())

    before = scores(np.asarray)
    assert before.score.notna().all()
    assert abs(shifts(before, scores(CHANGES["stain x0.6"]))["mean shift"]) < 0.05
    assert scores(CHANGES["blur 1 um"]).reason.str.startswith("out of focus").all()
