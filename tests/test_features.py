import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import timm
import torch
from helpers import BIN, cli, read_text_table, tissue, write_tiff

from pleo_stage import commands
from pleo_stage.files import InputError
from pleo_stage.settings import load_settings
from pleo_stage.stage.features import BagReader, find_features, read_bag
from pleo_stage.study.demo_tissue import write_slide


def extract(slides, out, replace=False, **features):
    settings = load_settings(features={"encoder": "resnet18"} | features)
    return commands.features(slides, out, settings, replace=replace)


def written(out):
    return {path.stem: path.stat().st_mtime_ns for path in out.glob("*.h5")}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Twelve slides, and their features from one undisturbed run."""
    folder = tmp_path_factory.mktemp("many")
    for seed in range(12):
        write_slide(folder / f"slides/s{seed:02d}.svs", tissue(896, seed=seed), 4.0)
    extract(folder / "slides", folder / "expected")
    return folder / "slides", folder / "expected"


def test_one_bad_slide_stops_no_other(slides, tmp_path):
    write_tiff(slides / "no_scale.tif", tissue(224))
    write_tiff(slides / "glass.tif", np.full((300, 300, 3), 243), mpp=4.0)
    write_tiff(slides / "coarse.tif", tissue(224), mpp=16.0)
    cli("features", slides, "-o", tmp_path / "out", "--encoder", "resnet18", status=1)
    table = read_text_table(tmp_path / "out/slides.csv").set_index("slide_id")
    assert list(table.columns) == ["status", "n_patches", "mpp", "reason"]
    assert table.status.to_dict() == dict.fromkeys(["007", "a.1", "a.2"], "ok") | {
        "coarse": "failed",
        "glass": "empty",
        "no_scale": "failed",
    }
    assert "--mpp" in table.reason["no_scale"] and "glass" in table.reason["glass"] and table.n_patches["007"] == "4"
    assert set(written(tmp_path / "out")) == {"007", "a.1", "a.2"}


def test_only_what_changed_is_recomputed(slides, tmp_path):
    out, weights = tmp_path / "out", tmp_path / "w.pth"
    state = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()

    def redone(**settings):
        before = written(out) if out.exists() else {}
        extract(slides, out, replace=True, encoder=f"resnet18={weights}", **settings)
        return {name for name, when in written(out).items() if before.get(name) != when}

    torch.save(state, weights)
    assert len(redone()) == 3 and not redone()
    write_slide(slides / "a.2.svs", tissue(448, seed=9), 4.0)
    assert redone() == {"a.2"} and len(redone(stain="patch")) == 3
    torch.save(state | {"bn1.bias": state["bn1.bias"] + 0.1}, weights)
    assert len(redone(stain="patch")) == 3 and not redone(stain="patch")


def test_a_slide_that_goes_bad_leaves_no_features_to_train_on_until_it_is_mended(slides, tmp_path):
    extract(slides, out := tmp_path / "out")
    before, content = written(out), (slides / "007.svs").read_bytes()
    (slides / "007.svs").write_bytes(b"")
    extract(slides, out)
    assert set(written(out)) == {"a.1", "a.2"}
    assert (out / "007.h5.stale").exists()
    (slides / "007.svs").write_bytes(content)
    extract(slides, out)
    assert written(out).keys() == before.keys()
    assert not (out / "007.h5.stale").exists()


def test_a_slide_is_known_by_its_content(slides, tmp_path):
    extract(slides, out := tmp_path / "out")
    before = written(out)
    shutil.copytree(slides, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(slides)
    write_slide(tmp_path / "other/007.svs", tissue(448, seed=9), 4.0)
    with pytest.raises(InputError, match="another slide called '007'"):
        extract(tmp_path / "other", out)
    assert set(extract(str(tmp_path / "moved"), str(out)).status) == {"ok"}
    assert written(out) == before


@pytest.mark.parametrize("has_record", [True, False])
def test_other_settings_are_refused_also_for_new_slides(slides, tmp_path, has_record):
    extract(slides / "007.svs", out := tmp_path / "out")
    if not has_record:
        shutil.rmtree(out / ".pleo_stage")
    before = written(out)
    for name in ("007.svs", "a.1.svs"):
        with pytest.raises(InputError, match="made with stain = slide, not none"):
            extract(slides / name, out, stain="none")
    extract(slides, out)
    assert before.items() < written(out).items()


def test_other_peoples_files_are_not_overwritten(slides, tmp_path):
    with h5py.File(tmp_path / "007.h5", "w") as file:
        file["features"] = np.ones((2, 2))
    with pytest.raises(InputError, match="007.h5 was not written by pleo_stage"):
        extract(slides, tmp_path)
    (slides / "slides.csv").write_text("slide_id,patient_id,stage\n")
    with pytest.raises(InputError, match="would be overwritten"):
        extract(slides, slides)


def test_a_name_with_a_trailing_space_has_one_row(slides, tmp_path):
    (slides / "007.svs").rename(slides / "=007 .svs")
    for _ in range(2):
        extract(slides, tmp_path / "out")
    assert len(read_text_table(tmp_path / "out/slides.csv")) == 3


def test_a_killed_run_resumes_to_the_same_files(many, tmp_path):
    slides, expected = many
    with subprocess.Popen([BIN / "pleo-stage", "features", slides, "-o", tmp_path, "--encoder", "resnet18"]) as run:
        wait_for(lambda: len(written(tmp_path)) >= 2)
        run.kill()
    before = written(tmp_path)
    extract(slides, tmp_path)
    assert len(before) < 12 and before.items() <= written(tmp_path).items()
    resumed, undisturbed = ({p.name: p.read_bytes() for p in f.iterdir() if p.is_file()} for f in (tmp_path, expected))
    assert resumed == undisturbed


def test_a_full_disk_leaves_nothing_that_counts_as_done(slides, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    command = [BIN / "pleo-stage", "features", slides, "-o", out := tmp_path / "out", "--encoder", "resnet18"]
    assert subprocess.run(command, preexec_fn=limit, capture_output=True).returncode == 1
    assert set(read_text_table(out / "slides.csv").status) == {"failed"} and not [
        *out.glob("*.h5"),
        *out.glob(".*.partial"),
    ]
    assert set(extract(slides, out).status) == {"ok"}


def assert_same_features(out, expected):
    assert set(read_text_table(out / "slides.csv").status) == {"ok"}
    for path in expected.glob("*.h5"):
        assert np.allclose(read_bag(out / path.name)[0], read_bag(path)[0], atol=0.02)


def test_local_workers(many, tmp_path):
    cli("features", many[0], "-o", tmp_path, "--encoder", "resnet18", "--workers", 2)
    assert_same_features(tmp_path, many[1])


def test_a_cluster_survives_a_killed_worker(many, tmp_path):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 0}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--host", "127.0.0.1"]
        worker += ["--nthreads", "1", "--no-nanny", "--no-dashboard"]
        started = [subprocess.Popen(worker, env=os.environ | {"OMP_NUM_THREADS": "1"}) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=60)
            command = [
                "features",
                many[0],
                "-o",
                tmp_path,
                "--encoder",
                "resnet18",
                "--scheduler",
                cluster.scheduler_address,
            ]
            started.append(run := subprocess.Popen([BIN / "pleo-stage", *command]))
            wait_for(lambda: len(written(tmp_path)) >= 3)
            started[0].kill()
            assert len(written(tmp_path)) < 12 and run.wait(120) == 0
        finally:
            for process in started:
                process.kill()
                process.wait()
    assert_same_features(tmp_path, many[1])


def test_our_files_have_what_trident_and_clam_read(slides, tmp_path):
    write_slide(slides / "fine.svs", tissue(896, mpp=1.0), 1.0)
    extract(slides / "fine.svs", tmp_path)
    with h5py.File(tmp_path / "fine.h5") as file:
        coords = file["coords"]
        assert (file["features"].dtype, coords.dtype, coords[()].tolist()) == ("f4", "i8", [[0, 0]])
        stated = [
            coords.attrs[key] for key in ("patch_size", "patch_level", "patch_size_level0", "level0_magnification")
        ]
        assert stated == [224, 1, 896, 10] and coords.attrs["target_magnification"] == 2.5
        assert file.attrs["format_version"] == 1 and file.attrs["patch_mpp"] == 4.0


def test_other_tools_files_are_read(tmp_path):
    bag = np.arange(12, dtype="f4").reshape(3, 4)
    with h5py.File(tmp_path / "trident.h5", "w") as file:
        file.create_dataset("features", data=bag).attrs["encoder"] = "uni_v1"
        file.create_dataset("coords", data=np.zeros((3, 2), int)).attrs["target_magnification"] = 20
    with h5py.File(tmp_path / "stamp.h5", "w") as file:
        file["feats"], file.attrs["extractor"], file.attrs["tile_size_um"] = bag.astype("f2"), "ctranspath", 256.0
    with h5py.File(tmp_path / "clam.h5", "w") as file:
        file["features"] = bag
    with h5py.File(tmp_path / "none.h5", "w") as file:
        file["features"] = np.zeros(0)
    torch.save(torch.tensor(bag), tmp_path / "clam.pt")
    for name, encoder in {
        "trident.h5": "uni_v1",
        "stamp.h5": "ctranspath",
        "clam.h5": "unknown",
        "clam.pt": "unknown",
    }.items():
        found, identity = read_bag(tmp_path / name)
        assert np.array_equal(found, bag) and identity["encoder"] == encoder
    assert len(BagReader()(tmp_path / name for name in ("clam.h5", "none.h5", "clam.pt"))) == 6
    with pytest.raises(InputError, match="encoder is ctranspath, not uni_v1"):
        BagReader()(tmp_path / name for name in ("trident.h5", "stamp.h5"))


@pytest.mark.parametrize(
    "content", [np.array([[np.nan, 1]]), np.array([{"a": 1}]), np.zeros((2, 3, 4)), np.array(["a"])]
)
def test_bad_bags_are_named(tmp_path, content):
    np.save(tmp_path / "bad.npy", content)
    with pytest.raises(InputError, match="bad.npy"):
        read_bag(tmp_path / "bad.npy")


def test_other_tools_folders_are_refused_with_the_subfolder_to_give(tmp_path):
    for name in ("clam/h5_files/a.h5", "trident/features_uni/a.h5", "trident/patches/a_patches.h5"):
        (tmp_path / name).parent.mkdir(parents=True)
        with h5py.File(tmp_path / name, "w") as file:
            file["coords"] = np.zeros((3, 2))
            if "patches" not in name:
                file["features"] = np.ones((3, 4))
    (tmp_path / "clam/pt_files").mkdir()
    torch.save(torch.ones(3, 4), tmp_path / "clam/pt_files/a.pt")
    with pytest.raises(InputError, match="h5_files and .*pt_files .* Give one"):
        find_features(tmp_path / "clam")
    with pytest.raises(InputError, match="Give this folder instead: .*features_uni"):
        find_features(tmp_path / "trident")


def test_a_bag_in_a_format_that_is_not_read_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", np.ones((3, 4)))
    with pytest.raises(InputError, match="a.npz is not read"):
        read_bag(find_features(tmp_path)["a"])


def test_a_real_slide(data, tmp_path):
    cli("features", data / "slides/CMU-1-Small-Region.svs", "-o", tmp_path, "--encoder", "resnet18")
    assert read_bag(tmp_path / "CMU-1-Small-Region.h5")[0].shape == (2, 512)
