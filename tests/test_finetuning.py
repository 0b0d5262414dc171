import numpy as np
import pandas as pd
import pytest
import torch
from helpers import tissue
from PIL import Image

import pleo_stage as ps
from pleo_stage.files import digest
from pleo_stage.nets.encoder_lookup import find_encoder, finetuned_patients
from pleo_stage.settings import FinetuneSettings, StudySettings
from pleo_stage.stage import bracs_ft
from pleo_stage.stage.patch_sets import PatchSet
from pleo_stage.study.finetune_steps import candidates_step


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


def test_a_fine_tuned_encoder_remembers_who_shaped_it(tmp_path):
    for number in range(20):
        folder = tmp_path / "patches" / f"P{number // 2}" / "ab"[number % 2]
        folder.mkdir(parents=True)
        Image.fromarray(tissue(32, seed=number)).save(folder / "1.png")
    (tmp_path / "settings.ini").write_text(
        "[features]\npatch_px = 32\nstain = none\n[finetune]\ncandidates = frozen resnet18, full resnet18\nepochs = 1\n"
        "[cohort:mine]\npatches = patches"
    )
    candidates = candidates_step(ps.Study(tmp_path), "mine")
    table = candidates.patches.table
    shaping = {digest("patient", name.lower()) for name in table.patient_id[table.split != "test"]}
    frozen, full = (finetuned_patients({"location": str(one.folder)}) for one in candidates.all)
    assert len(shaping) == 8 and full == shaping and frozen == set()
    assert set(candidates.predictions().patient_id) == set(table.patient_id[table.split == "test"])


def test_bracs_patients_are_not_taken_for_another_cohorts():
    table = pd.DataFrame({"patient_id": ["7", "8"], "slide_id": ["BRACS_1", "BRACS_2"], "split": ["train", "test"]})
    assert PatchSet(np.zeros(2), table, 4.0, []).learnt_from() == {"BRACS 7", "BRACS_1"}
