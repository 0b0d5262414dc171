"""This checkout beside an earlier one, on a real slide, in one run.

python benchmarks/release.py CLONE_OF_THE_EARLIER_RELEASE SLIDE [PART ...]

The earlier release runs in this environment, so it needs its own dependencies to be here too (0.1.0: bokeh).
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import BIN, run, scratch, train_small_model

HERE = Path(__file__).parents[1]
Timing = tuple[float, float]  # seconds, GB
Rows = Iterator[tuple[str, Timing, Timing]]  # what, now, earlier
_runs = itertools.count()


def command(checkout: Path, work: Path, *arguments: object) -> Timing:
    """One command of a checkout, writing to a new folder."""
    with patch.dict(os.environ, PYTHONPATH=str(checkout)):
        return run(BIN / "pleo-stage", *arguments, "-o", work / f"out{next(_runs)}")


def both(earlier: Path, work: Path, *arguments: object) -> tuple[Timing, Timing]:
    return command(HERE, work, *arguments), command(earlier, work, *arguments)


def nuclei(earlier: Path, slide: Path, work: Path) -> Rows:
    now, then = both(earlier, work, "nuclei", slide)
    yield "`nuclei`", now, then
    yield "`grade`, beside the earlier `nuclei`", command(HERE, work, "grade", slide), then


def features(earlier: Path, slide: Path, work: Path) -> Rows:
    yield "`features`, ResNet-50", *both(earlier, work, "features", slide, "--encoder", "resnet50")


def case(earlier: Path, slide: Path, work: Path) -> Rows:
    with patch.dict(os.environ, PYTHONPATH=str(earlier)):  # both can open the earlier format
        model = train_small_model(work)
    yield "`case`, ResNet-50", *both(earlier, work, "case", model, slide)


def evaluate(earlier: Path, slide: Path, work: Path) -> Rows:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.dirichlet([2, 2, 2], 100_000), columns=["p_I", "p_II", "p_III"])
    table = table.assign(patient_id=table.index, stage=rng.choice(["IA", "IIB", "III"], len(table)))
    table.to_csv(work / "predictions.csv", index=False)
    yield "`evaluate`, 100,000 patients", *both(earlier, work, "evaluate", work / "predictions.csv")


def main() -> None:
    parts = {part.__name__: part for part in (nuclei, features, case, evaluate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    options = parser.parse_args()
    print("| Job | Seconds | GB | Earlier seconds | Earlier GB | Times as fast |")
    with scratch() as work:
        for name in options.parts or parts:
            for what, now, then in parts[name](options.earlier, options.slide, Path(work)):
                figures = " | ".join(f"{figure:.3g}" for figure in (*now, *then, then[0] / now[0]))
                print(f"| {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
