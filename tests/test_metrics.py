import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk

from pleo_stage.core.concordance import Concordance, bootstrap_c_index, c_index, paired_c_index
from pleo_stage.core.metrics import (
    across_folds,
    all_metrics,
    bootstrap,
    estimate,
    paired_bootstrap,
    patients_behind,
    resamples_used,
    roc_band,
    share_interval,
    stratified_counts,
)
from pleo_stage.core.splits import deal_folds

STAGES = ("I", "II", "III")


def predictions(rows, classes, seed=0, signal=0.3):
    rng = np.random.default_rng(seed)
    truth = np.arange(rows) % classes
    p = (rng.random((rows, classes)) + signal * np.eye(classes)[truth]).round(2)
    return truth, p, p.argmax(1)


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


def test_two_classes_have_scikit_learns_sensitivity_and_specificity():
    truth, p, called = predictions(75, 2)
    table = bootstrap(truth, p, called, 200, names=("negative", "positive"))
    assert table.metric.tolist()[6:8] == ["sensitivity", "specificity"]
    assert estimate(table, "sensitivity").value == pytest.approx(sk.recall_score(truth, called))
    assert estimate(table, "specificity").value == pytest.approx(sk.recall_score(truth, called, pos_label=0))
    assert estimate(table, "roc_auc_positive").value == pytest.approx(sk.roc_auc_score(truth, p[:, 1]))


def test_ordered_metrics_equal_those_of_the_confusion_matrix():
    truth, p, called = predictions(200, 4)
    ours = all_metrics(truth, p, called, names="abcd", ordered=True).iloc[0]
    matrix = sk.confusion_matrix(truth, called)
    assert ours.quadratic_kappa == pytest.approx(sk.cohen_kappa_score(truth, called, weights="quadratic"))
    assert ours.called_too_low == pytest.approx(np.tril(matrix, -1).sum() / 200)
    assert ours.c_called_a == pytest.approx(matrix[2, 0] / matrix[2].sum())


@pytest.mark.parametrize(("count", "total"), [(0, 6), (6, 6), (1, 1), (12, 20)])
def test_a_share_has_scipys_exact_interval(count, total):
    assert share_interval(count, total)[1:] == pytest.approx(tuple(binomtest(count, total).proportion_ci()))


def test_rates_of_0_and_1_have_intervals_with_a_width():
    truth = np.repeat([0, 1, 2], [10, 9, 6])
    called = truth.clip(max=1)
    table = bootstrap(truth, np.eye(3)[called], called, 200, names=STAGES, ordered=True)
    assert estimate(table, "recall_III") == pytest.approx((0, 0, 0.4593), abs=1e-4)
    assert estimate(table, "III_called_I") == pytest.approx((0, 0, 0.4593), abs=1e-4)
    assert estimate(table, "recall_I") == pytest.approx((1, 0.6915, 1), abs=1e-4)
    assert estimate(table, "precision_III") == (0, 0, 1)  # never called
    perfect = bootstrap(truth, np.eye(3)[truth], truth, 200, names=STAGES, ordered=True)
    assert (perfect.high - perfect.low > 0.1).all()


def test_perfect_folds_do_not_claim_certainty():
    truth = np.arange(30) % 3
    by_fold = pd.DataFrame({"accuracy": [1.0] * 5, "recall": [0.0, 0.0, 0.0, 0.0, 0.5]})
    table = across_folds(by_fold, behind=patients_behind(truth, truth))
    assert estimate(table, "accuracy") == pytest.approx(share_interval(30, 30))
    assert estimate(table, "recall").low == 0


def test_repeating_a_cross_validation_does_not_make_it_certain():
    once = pd.DataFrame({"gain": [0.0, 0.01, 0.02, 0.03, 0.04]})
    repeated = estimate(across_folds(pd.concat([once] * 100), folds=5), "gain")
    assert repeated.high - repeated.value == pytest.approx(1.965 * once.gain.std(ddof=0) * 0.5, rel=0.01)


@pytest.mark.parametrize("patients", [5, 30])
def test_intervals_of_patches_cover_the_truth_when_patients_are_drawn_whole(patients):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(patients), 600 // patients)
    truth = np.arange(600) % 2
    covered = {"patients": [], "patches": []}
    for _ in range(60):
        is_right = rng.random(600) < rng.beta(1.4, 0.6, patients)[patient]  # an accuracy of 0.7, unequal among patients
        called = np.where(is_right, truth, 1 - truth)
        for unit, groups in {"patients": patient, "patches": None}.items():
            table = bootstrap(truth, np.eye(2)[called], called, 200, groups=groups)
            covered[unit].append(not estimate(table, "accuracy").excludes(0.7))
    assert np.mean(covered["patients"]) > 0.85
    assert np.mean(covered["patches"]) < 0.65


def test_a_paired_difference_is_that_of_scikit_learn_on_the_same_resamples():
    truth, first, _ = predictions(60, 2, seed=1)
    second = predictions(60, 2, seed=2, signal=0.6)[1]
    table = paired_bootstrap(truth, (first, first.argmax(1)), (second, second.argmax(1)), 100, 3, names="np")
    gains = [
        sk.roc_auc_score(truth, second[:, 1], sample_weight=w) - sk.roc_auc_score(truth, first[:, 1], sample_weight=w)
        for w in [np.ones(60), *next(stratified_counts(truth, 100, seed=3)).T]
    ]
    assert estimate(table, "roc_auc_p") == pytest.approx([gains[0], *np.quantile(gains[1:], [0.025, 0.975])])


def test_the_roc_band_lies_around_scikit_learns_curve():
    truth, p, _ = predictions(300, 2)
    grid = np.linspace(0.005, 0.995, 34)
    curve, low, high = roc_band(truth == 1, p[:, 1], grid)
    false, true, _ = sk.roc_curve(truth, p[:, 1], drop_intermediate=False)
    assert np.allclose(curve, true[np.searchsorted(false, grid, "right") - 1])
    assert (low <= curve).all() and (curve <= high).all() and (high - low).max() > 0.1


def test_200_classes_take_little_memory():
    truth, p, called = predictions(800, 200)
    tracemalloc.start()
    table = bootstrap(truth, p, called, 100, names=tuple(map(str, range(200))), ordered=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6
    assert estimate(table, "f1").value == pytest.approx(sk.f1_score(truth, called, average="macro"))


def test_a_very_large_cohort_gets_the_same_interval_from_fewer_resamples():
    assert resamples_used(3000, 10_000) == 10_000
    truth, p, called = predictions(100_000, 2)
    ours = estimate(bootstrap(truth, p, called), "accuracy")
    assert ours == pytest.approx(share_interval(int((truth == called).sum()), 100_000), abs=5e-4)


@pytest.mark.parametrize("seed", range(6))
def test_the_c_index_is_that_of_lifelines_on_the_same_resamples(seed):
    from lifelines.utils import concordance_index

    rng = np.random.default_rng(seed)
    rows = rng.integers(10, 150)
    risk = rng.normal(size=rows).round(seed % 3)
    time = (5 * rng.exponential(np.exp(-risk))).round(seed % 2)
    event = np.arange(rows) % 3 > 0
    assert c_index(time, event, risk) == pytest.approx(concordance_index(time, -risk, event))
    counts = next(stratified_counts(event, 4, seed))
    for column, ours in zip(counts.T, Concordance(time, event, risk)(counts), strict=True):
        drawn = np.repeat(np.arange(rows), column)
        assert ours == pytest.approx(concordance_index(time[drawn], -risk[drawn], event[drawn]))


def test_c_index_intervals():
    time = np.arange(1.0, 41)
    event = np.arange(40) % 2
    assert estimate(bootstrap_c_index(time, event, -time, 200), "c_index") == share_interval(20, 20)
    assert estimate(paired_c_index(time, event, time, -time, 200), "c_index").value == 1
    assert estimate(paired_c_index(time, event, time % 7, time % 7, 200), "c_index") == (0, 0, 0)
    assert bootstrap_c_index(time, np.zeros(40), time, 200).value.isna().all()


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_in_two_folds(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(12, size=100).astype(str)
    folds = deal_folds(groups, 5, seed, rng.integers(3, size=100) if seed % 2 else None)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert set(folds) == set(range(5))
