"""Timing, and the generated inputs that both benchmarks use."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import tifffile
import torch

from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide

BIN = Path(sys.executable).parent
# A child's peak memory starts from its parent's, so a bare interpreter starts each command.
LAUNCHER = """import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20))
sys.exit(bool(status))"""


def run(*command: object, cwd: Path | None = None) -> tuple[float, float]:
    """A command's wall time in seconds, and the peak memory of its largest process in GB."""
    done = subprocess.run([sys.executable, "-c", LAUNCHER, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    seconds, gigabytes = map(float, done.stdout.split())
    return seconds, gigabytes


def timed(call: Callable[[], object], repeats: int = 3) -> float:
    """The median wall time of a call."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def scratch() -> tempfile.TemporaryDirectory:
    print(f"{os.cpu_count()} cores, {torch.cuda.get_device_name() if torch.cuda.is_available() else 'no CUDA'}")
    return tempfile.TemporaryDirectory()


def outlined_region(side_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Crowded tumour at 0.25 um/px, and its label map."""
    rng = np.random.default_rng(0)
    return paint(rng, make_scene(rng, Plan((side_px / 4,) * 2, tumour=0.97, lymphocytes=0.5, fat=0.01)), 0.25)


def region(side_px: int) -> np.ndarray:
    return outlined_region(side_px)[0]


def write_large_slide(path: Path, width: int, height: int, mpp: float = 0.25, glass: bool = True) -> Path:
    """An Aperio pyramid (1, 4, 16, 32). Its two finer levels repeat one region, so it serves for timing only."""
    rng, fine = np.random.default_rng(0), region(2048)
    coarse = paint(rng, make_scene(rng, Plan((width / 4, height / 4), fat=0.22 * glass + 0.01, glass=glass)), 4.0)[0]
    empty = imagecodecs.jpeg8_encode(np.full((256, 256, 3), 244, np.uint8), level=80)

    def repeated(down: int) -> Iterator[bytes]:
        source = cv2.resize(fine, None, fx=1 / down, fy=1 / down, interpolation=cv2.INTER_AREA)
        n = len(source) // 256
        parts = source.reshape(n, 256, n, 256, 3).swapaxes(1, 2).copy()
        tiles = [[imagecodecs.jpeg8_encode(tile, level=80) for tile in row] for row in parts]
        for y, x in np.ndindex(-(-height // down // 256), -(-width // down // 256)):
            yield empty if glass and coarse[y * 16 * down, x * 16 * down, 1] > 235 else tiles[y % n][x % n]

    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None, "dtype": "u1"}
    options["description"] = f"Aperio Image Library\r\n{width}x{height}|AppMag = 40|MPP = {mpp}"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for down in (1, 4):
            tiff.write(repeated(down), shape=(height // down, width // down, 3), photometric="ycbcr", **options)
        for level in (coarse, cv2.resize(coarse, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)):
            tiff.write(level, photometric="rgb", **options)
    return path


def linked(slide: Path, count: int) -> Path:
    """A folder that holds `slide` under `count` names."""
    (folder := slide.with_name(f"{slide.stem}_x{count}")).mkdir()
    for number in range(count):
        (folder / f"{number}.svs").symlink_to(slide)
    return folder


def write_bags(folder: Path, patients: int, patches: int, width: int) -> Path:
    """Random bags with a weak signal, and their table, which is returned."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    pool, stages = rng.standard_normal((20 * patches, width), "f4"), rng.choice(3, patients, p=[0.3, 0.5, 0.2])
    for number, stage in enumerate(stages):
        start = rng.integers(19 * patches)
        np.save(folder / f"P{number}.npy", (pool[start : start + patches] + 0.01 * stage).astype("f2"))
    table = pd.DataFrame({"patient_id": [f"P{number}" for number in range(patients)], "stage": stages + 1})
    table.to_csv(path := folder.with_suffix(".csv"), index=False)
    return path


def train_small_model(work: Path) -> Path:
    """A model of ResNet-50 features from 24 generated slides. It serves for timing only."""
    rng = np.random.default_rng(0)
    patients = [f"P{number}" for number in range(24)]
    for patient in patients:
        write_slide(work / f"slides/{patient}.svs", paint(rng, make_scene(rng, Plan((896, 896))), 4.0)[0], 4.0)
    pd.DataFrame({"patient_id": patients, "stage": [1, 2, 3] * 8}).to_csv(work / "stages.csv", index=False)
    run(BIN / "pleo-stage", "features", work / "slides", "--encoder", "resnet50", "-o", work / "bags")
    run(BIN / "pleo-stage", "train", work / "bags", "--labels", work / "stages.csv", "-o", work / "model")
    return work / "model"
