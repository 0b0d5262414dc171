"""Version 1 files, from generated data. Every later release must open them, so never remake them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pleo_stage import commands
from pleo_stage.nets.encoder_lookup import find_encoder
from pleo_stage.nets.encoders import Encoder
from pleo_stage.nuclei.classifiers import load_classifier
from pleo_stage.nuclei.labelled import read_nuclei
from pleo_stage.nuclei.pleomorphism import load_scale
from pleo_stage.settings import load_settings
from pleo_stage.stage.features import read_bag

STORED = Path(__file__).parent / "stored/1"


def test_features_and_a_stage_model(tmp_path):
    assert read_bag(STORED / "a.h5")[1]["patch_mpp"] == 4.0
    found, _ = commands.predict(STORED / "model", [STORED / "a.h5"], tmp_path)
    expected = pd.read_csv(STORED / "predictions.csv")
    assert (
        np.allclose(found.iloc[:, 1:4], expected.iloc[:, 1:4], atol=1e-5)
        and found.predicted[0] == expected.predicted[0]
    )


def test_an_encoder():
    encoder = Encoder(find_encoder(str(STORED / "encoder")))
    assert np.allclose(
        encoder.encode(np.full((1, 32, 32, 3), 150, np.uint8)), np.load(STORED / "encoded.npy"), atol=1e-4
    )


def test_nuclei_a_classifier_and_a_scale():
    table = read_nuclei(STORED / "a.nuclei.parquet").table
    assert (
        load_classifier(STORED / "classifier")(np.load(STORED / "descriptions.npy")).label.tolist()
        == table.label.tolist()
    )
    assert load_scale(str(STORED / "scale.json"))(np.array([70, 26.6, 0])) == pytest.approx(2.5)


def test_settings():
    assert load_settings(STORED / "settings.ini").cohorts["ng"].clinical == STORED / "data/ng/v2.1"
