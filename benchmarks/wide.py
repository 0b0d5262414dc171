"""Every command, chapter and main call, on usual and on large input, with peak memory.

python benchmarks/wide.py [PART ...]
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from common import BIN, linked, region, run, scratch, timed, train_small_model, write_bags, write_large_slide

from pleo_stage.clinical.cohorts import pair_slides, read_cohort
from pleo_stage.files import remove, shipped
from pleo_stage.study.demo_tissue import Plan, make_scene, paint, write_slide
from pleo_stage.study.folder import CHAPTERS, Study

Rows = Iterator[tuple[str, tuple[float, float | None]]]  # what, (seconds, GB)
cli = partial(run, BIN / "pleo-stage")


def start(work: Path) -> Rows:
    yield "`import pleo_stage`", min(run(sys.executable, "-c", "import pleo_stage") for _ in range(3))
    yield "`--help`", min(cli("--help") for _ in range(3))
    yield "`init`", cli("init", work / "new")


def tables(work: Path) -> Rows:
    rng = np.random.default_rng(0)
    for n in (1000, 100_000):
        table = pd.DataFrame(rng.dirichlet([2, 2, 2], n), columns=["p_I", "p_II", "p_III"])
        table.assign(patient_id=range(n), stage=rng.choice(["IA", "IIB", "III"], n)).to_csv(work / "t.csv", index=False)
        yield f"`cohort`, {n:,} patients", cli("cohort", work / "t.csv", "-o", work / "cohort.csv")
        yield f"`evaluate`, {n:,} patients", cli("evaluate", work / "t.csv", "-o", work / "evaluated")


def features(work: Path) -> Rows:
    command = partial(cli, "features", "--encoder", "resnet50", "-o")
    slide = write_large_slide(work / "large.svs", 80_000, 60_000)
    yield "`features`, ResNet-50, a slide of 80,000 x 60,000 px", command(work / "one", slide)
    yield "`features`, ten such slides", command(work / "all", linked(slide, 10))


def many(work: Path) -> Rows:
    rng = np.random.default_rng(0)
    write_slide(work / "tiny.svs", paint(rng, make_scene(rng, Plan((256, 256))), 4.0)[0], 4.0, (1,))
    (work / "tiny.ini").write_text("[features]\npatch_px = 64")
    for count in (1000, 10_000):
        options = ["--encoder", "resnet18", "-o", work / f"bags{count}", "--settings", work / "tiny.ini"]
        command = partial(cli, "features", linked(work / "tiny.svs", count), *options)
        yield f"`features`, {count:,} one-patch slides", command()
        yield "the same again, with nothing to do", command()


def stage(work: Path) -> Rows:
    for name, patients in [("usual", 280), ("large", 2800)]:
        labels = write_bags(work / name, patients, 380, 1024)
        yield (
            f"`train`, {patients:,} bags of 380 x 1024",
            cli("train", work / name, "--labels", labels, "-o", work / "model"),
        )
    yield "`predict`, 280 such bags", cli("predict", work / "model", work / "usual", "-o", work / "out")
    for number, path in enumerate(sorted((work / "large").iterdir())):
        (work / f"large/again{number}.npy").symlink_to(path)
    yield (
        "`predict`, 5,600 bags, 2.1 million patches",
        cli("predict", work / "model", work / "large", "-o", work / "out"),
    )


def nuclei(work: Path) -> Rows:
    from pleo_stage import commands
    from pleo_stage.nuclei.segmentation import segment_slides
    from pleo_stage.settings import Settings
    from pleo_stage.slides.reading import find_slides

    write_slide(slide := work / "region.svs", region(3000), 0.25)
    table, settings = commands.nuclei([slide], work / "warm").table("region"), Settings()
    table.groupby("label").head(100)[["x", "y", "label"]].to_csv(work / "region.csv", index=False)

    def afresh(marks: Path | None = None, whole: bool = True) -> None:
        remove(work / "out")
        if whole:
            commands.nuclei([slide], work / "out", marks=marks)
        else:
            segment_slides(find_slides([slide]), {}, work / "out", settings.nuclei, settings.study)

    yield f"Python, file to outlines, 3000 px, {len(table):,} nuclei", (timed(partial(afresh, whole=False)), None)
    yield "Python, all of `nuclei` on it", (timed(afresh), None)
    yield "Python, the same with marks", (timed(partial(afresh, work / "region.csv")), None)
    yield "`nuclei` on it", cli("nuclei", slide, "-o", work / "command")
    large = write_large_slide(work / "large.svs", 9600, 9600, glass=False)
    yield "`nuclei`, ten times the area", cli("nuclei", large, "-o", work / "large")


def grade(work: Path) -> Rows:
    """The tumour is drawn, so that its area is known. The time should not grow with it."""
    slide = write_large_slide(work / "large.svs", 80_000, 60_000, glass=False)
    for side_px in (20_000, 60_000):
        outline = shapely.box(0, 0, side_px, side_px).__geo_interface__
        drawn = {"type": "Feature", "geometry": outline, "properties": {"classification": {"name": "Tumor"}}}
        (work / "large.geojson").write_text(json.dumps([drawn]))
        timing = cli("grade", slide, "--marks", work / "large.geojson", "-o", work / f"out{side_px}")
        yield f"`grade`, {(side_px / 4000) ** 2:.0f} mm² of tumour", timing


def case(work: Path) -> Rows:
    train_small_model(work)
    slide = write_large_slide(work / "large.svs", 80_000, 60_000)
    yield "`case`, ResNet-50, a slide of 80,000 x 60,000 px", cli("case", work / "model", slide, "-o", work / "out")
    yield "`case`, ten such slides", cli("case", work / "model", linked(slide, 10), "-o", work / "ten")


def replicate(demo: Path, study: Path, copies: int) -> None:
    """The demo's study with each patient `copies` times over, under new names. It serves for timing only."""
    source, sections = Study(demo), [(demo / "settings.ini").read_text().partition("[cohort:")[0]]
    for name in ("semmelweis", "ng", "bracs", "lfuk"):
        given, files, folder = source.settings.cohorts[name], source.slides(name), study / name
        drawn, keys = given.marks or given.annotations, {"slides": name}
        folder.mkdir(parents=True)
        for copy, file in itertools.product(range(copies), files):
            (folder / f"{copy}-{file.path.name}").symlink_to(file.path)
            if drawn:
                name_of_marks = f"{file.slide_id.removesuffix('.ome')}.geojson"
                (folder / f"{copy}-{name_of_marks}").symlink_to(drawn / name_of_marks)
                keys["marks" if given.marks else "annotations"] = name
        if given.clinical:
            if given.annotations:
                table = pd.read_excel(
                    given.clinical, usecols=[0, 1, 4], names=["slide_id", "patient_id", "split"], dtype=str
                )
            else:
                table = pair_slides([file.slide_id for file in files], cohort := read_cohort(given.clinical))
                table = table[table.unused == ""].join(cohort.patients.stage, on="patient_id")
            parts = [
                table.assign(slide_id=f"{n}-" + table.slide_id, patient_id=f"{n}-" + table.patient_id)
                for n in range(copies)
            ]
            keys["clinical"] = f"{name}.csv"
            pd.concat(parts).to_csv(study / keys["clinical"], index=False)
        sections += [f"[cohort:{name}]", *(f"{key} = {value}" for key, value in keys.items())]
    (study / "settings.ini").write_text("\n".join(sections))


def chapters(work: Path) -> Rows:
    """Whole notebooks, explanations included. They run in order, so each computes its own steps and no others."""
    yield "`demo`", cli("demo", work / "demo")
    yield "`run`, with every step cached", cli("run", cwd=work / "demo")
    for copies in (1, 10):
        replicate(work / "demo", study := work / str(copies), copies)
        for chapter in CHAPTERS:
            notebook = shipped("nbs") / f"{chapter}.ipynb"
            yield (
                f"papermill `{chapter}`, {copies} x the demo",
                run(BIN / "papermill", notebook, "_out.ipynb", cwd=study),
            )


def main() -> None:
    parts = {part.__name__: part for part in (start, tables, features, many, stage, nuclei, grade, case, chapters)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    names = parser.parse_args().parts or parts
    with scratch() as work:
        for name in names:
            (folder := Path(work, name)).mkdir()
            for what, (seconds, gigabytes) in parts[name](folder):
                print(f"| {what} | {seconds:.3g} s | {f'{gigabytes:.2f} GB' if gigabytes else ''} |", flush=True)
            remove(folder)


if __name__ == "__main__":
    main()
