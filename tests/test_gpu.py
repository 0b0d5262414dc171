"""Every step on a GPU, against the CPU: on a real one where there is one, and otherwise on `pretend_gpu`."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import tissue
from pretend_gpu import pretend_gpu

from pleo_stage import commands
from pleo_stage.commands import nuclei
from pleo_stage.files import shipped
from pleo_stage.nets.encoder_lookup import find_encoder
from pleo_stage.nets.encoders import Encoder
from pleo_stage.nuclei.attributes import load_backbone, train_task
from pleo_stage.nuclei.compact import read_compact
from pleo_stage.nuclei.compact_lessons import from_outlines
from pleo_stage.nuclei.compact_training import train_compact
from pleo_stage.nuclei.segmentation_scores import paired_dots
from pleo_stage.nuclei.training_sets import Example
from pleo_stage.settings import AttributeSettings, FinetuneSettings, MilSettings, StudySettings, load_settings
from pleo_stage.slides import batch
from pleo_stage.stage import extract, mil
from pleo_stage.stage.bracs_ft import finetune
from pleo_stage.stage.features import read_bag
from pleo_stage.stage.patients import Patients
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide

CPU, GPU = StudySettings(device="cpu"), StudySettings(device="cuda")
pytestmark = pytest.mark.filterwarnings("ignore:CUDA initialization")


@pytest.fixture
def gpu(monkeypatch):
    real = torch.cuda.is_available()
    return contextlib.nullcontext if real else lambda: pretend_gpu(monkeypatch, capability=(6, 0))


def cosines(a, b):
    return torch.cosine_similarity(torch.tensor(a), torch.tensor(b))


def test_the_pretend_gpu_keeps_a_gpus_rules(monkeypatch):
    with pretend_gpu(monkeypatch, room_gb=1e-3) as memory:
        x = torch.ones(4).to("cuda") * 2
        assert x.device.type == "cuda" and x.cpu().numpy().sum() == 8 and memory.used_bytes == 16
        for mistake in (x.numpy, lambda: x + torch.ones(4), lambda: x.repeat(10**6)):
            with pytest.raises((TypeError, RuntimeError)):
                mistake()


@pytest.mark.parametrize("encoder", ["resnet18", "dinov2-small"])
def test_features_of_several_slides_at_once(gpu, slides, tmp_path, monkeypatch, encoder):
    monkeypatch.setattr(batch, "READERS", 3)
    (slides / "b.svs").write_text("damaged")
    commands.features([slides], tmp_path / "cpu", load_settings(study={"device": "cpu"}, features={"encoder": encoder}))
    with gpu():
        status = commands.features([slides], tmp_path / "gpu", load_settings(features={"encoder": encoder}))
        assert [loaded.mean.device.type for loaded in extract._loaded.values()] == ["cuda"]
        extract._loaded.clear()
    assert status.status.tolist() == ["ok", "ok", "ok", "failed"]
    for name in status.slide_id[:3]:
        assert cosines(*(read_bag(tmp_path / side / f"{name}.h5")[0] for side in ("cpu", "gpu"))).min() >= 0.999


@pytest.mark.parametrize(("capability", "dtype"), [((8, 0), torch.bfloat16), ((7, 5), torch.float16)])
def test_an_encoder_takes_the_gpus_own_half_precision(monkeypatch, capability, dtype):
    patches = tissue(112)[None]
    plain = Encoder(find_encoder("dinov2-small")).encode(patches)
    with pretend_gpu(monkeypatch, capability=capability):
        quick = (encoder := Encoder(find_encoder("dinov2-small")).frozen("cuda")).encode(patches)
    assert encoder.dtype == dtype and cosines(plain, quick).min() >= 0.999
    assert not encoder.network.use_kernels  # code that transformers would download


@pytest.mark.parametrize("backbone", ["descriptors", "compact"])
def test_nuclei_with_marks(gpu, tmp_path, monkeypatch, backbone):
    monkeypatch.setattr(batch, "READERS", 3)
    scene = make_scene(rng := np.random.default_rng(0), Plan((160, 160), nest_um=60, lymphocytes=0.2))
    write_slide(slide := tmp_path / "a.svs", paint(rng, scene, 0.25)[0], 0.25)
    marks = scene.nuclei.assign(x=scene.nuclei.x_um * 4, y=scene.nuclei.y_um * 4, label=scene.nuclei.kind)
    marks.groupby("kind").head(8)[["x", "y", "label"]].to_csv(tmp_path / "a.csv", index=False)

    def run(device):
        spread = {"backbones": backbone, "folds": 2} | (
            {"epochs": 2, "mining": "random"} if backbone == "compact" else {}
        )
        settings = load_settings(study={"device": device}, spread=spread, nuclei={"patch_px": 384})
        return nuclei([slide], tmp_path / device, settings, marks=tmp_path / "a.csv").table("a")

    expected = run("cpu")
    with gpu():
        found = run("cuda")
    a, b = paired_dots(expected[["x", "y"]] / 4, found[["x", "y"]] / 4, within_um=0.5)
    assert len(a) >= 0.98 * max(len(expected), len(found)) and set(found.label_source) == {"mark", "classifier"}
    assert np.median(abs(found.area_um2.to_numpy()[b] / expected.area_um2.to_numpy()[a] - 1)) < 0.01


def cohort(count=41):
    rng, truth = np.random.default_rng(0), np.arange(count) % 3
    bags = [torch.from_numpy(rng.normal(0.3 * stage, 1, (rng.integers(3, 60), 64)).astype("f4")) for stage in truth]
    return Patients.of(bags, truth, truth, np.arange(count)), np.minimum(np.arange(count) // 7, 4)


def probabilities(trained, patients):
    return np.array([mil.logits_of(network.cpu(), patients.bags).softmax(1).numpy() for network, _ in trained])


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_folds_trained_together_learn_what_they_learn_alone(gpu, monkeypatch, recipe):
    settings = load_settings(
        study={"recipe": recipe}, mil={"epochs": 3, "dropout": 0, "widths": "32", "learning_rate": 2e-3}
    ).mil
    (patients, folds), stacks, train = cohort(), [], mil.train_together
    alone = probabilities(mil.cross_validate(patients, folds, settings, CPU), patients)
    monkeypatch.setattr(mil, "train_together", lambda stack: stacks.append(len(stack)) or train(stack))
    with gpu():
        together = probabilities(mil.cross_validate(patients, folds, settings, GPU), patients)
    assert stacks == [5] and abs(together - alone).max() < 0.02 < abs(alone[0] - alone[4]).max()


def test_folds_that_do_not_fit_together_are_trained_in_smaller_stacks(monkeypatch):
    (patients, folds), settings = cohort(), MilSettings(epochs=1, dropout=0)
    with pretend_gpu(monkeypatch, capability=(6, 0)) as roomy:
        expected = probabilities(mil.cross_validate(patients, folds, settings, GPU), patients)
    with pretend_gpu(monkeypatch, 0.6 * roomy.peak_bytes / 2**30, (6, 0)) as tight:
        found = probabilities(mil.cross_validate(patients, folds, settings, GPU), patients)
    assert tight.refused and np.allclose(found, expected, atol=1e-4)


def test_a_model_trained_on_the_gpu_predicts_without_one(gpu, tmp_path):
    (tmp_path / "bags").mkdir()
    for number, bag in enumerate((patients := cohort(60)[0]).bags):
        np.save(tmp_path / f"bags/{number}.npy", bag.numpy())
    pd.DataFrame({"patient_id": range(60), "stage": patients.truth + 1}).to_csv(labels := tmp_path / "labels.csv")
    with gpu():
        metrics = commands.train(tmp_path / "bags", labels, tmp_path / "model", load_settings(study={"resamples": 100}))
    found = commands.predict(tmp_path / "model", [tmp_path / "bags"], tmp_path / "out")[0].set_index("patient_id")
    held = pd.read_parquet(tmp_path / "model/validation.parquet").query("part == 'hold-out'")
    assert metrics.value[0] > 0.9 and np.allclose(found.p_I[held.patient_id], held.p_I)


def fine_tune(how, name, checkpoint):
    table = pd.DataFrame({"label": ["a", "b"] * 20, "split": np.repeat(["train", "validation", "test"], [32, 4, 4])})
    patches = np.stack([tissue(56, seed=n, tumour=0.1 + 0.8 * (n % 2), nest_um=60) for n in range(40)])
    return finetune(find_encoder(name), how, patches, table, FinetuneSettings(epochs=2), GPU, checkpoint)[2]


@pytest.mark.parametrize(("how", "name"), [("full", "resnet18"), ("lora", "dinov2-small")])
def test_fine_tuning(gpu, tmp_path, how, name):
    with gpu():
        losses = fine_tune(how, name, tmp_path / "checkpoint")
    assert losses.training[1] < losses.training[0]


def test_a_training_batch_that_does_not_fit_is_split(monkeypatch, tmp_path):
    with pretend_gpu(monkeypatch, 0.15, (6, 0)) as memory:
        losses = fine_tune("lora", "dinov2-small", tmp_path / "checkpoint")
    assert memory.refused and losses.training[1] < losses.training[0]


def test_attributes(gpu):
    answers = np.arange(16)[:, None] % 2
    crops = np.stack(
        [np.dstack([tissue(28, 0.5, seed=n) // (1 + 2 * (n % 2)), np.full((28, 28), 255, "u1")]) for n in range(16)]
    )
    settings = AttributeSettings(backbone="dinov2-small", blocks=1, input_px=28, steps=40, batch_size=16)
    with gpu():
        assert np.array_equal(
            train_task(load_backbone(settings), crops, answers, 2, settings, GPU).answer(crops), answers
        )


def test_training_the_compact_segmenter(gpu, tmp_path):
    rgb, labels = paint(rng := np.random.default_rng(0), make_scene(rng, Plan((80, 80), nest_um=40)), 0.25)

    def run(device):
        network = read_compact(shipped("assets/compact.safetensors"))
        lessons = [from_outlines(Example("a", "a", rgb, 0.25, labels))]
        path = tmp_path / f"{device}.safetensors"
        return train_compact(network, [lessons] * 2, path, steps=3, learning_rate=1e-3, device=device)

    expected = run("cpu")
    with gpu():
        assert np.allclose(run("cuda"), expected, rtol=0.05)
