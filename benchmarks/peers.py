"""Each heavy step beside its peer, in one run.

python benchmarks/peers.py [PART ...] [--lazyslide PYTHON] [--slide FILE ...]
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from common import BIN, region, run, scratch, timed, write_large_slide
from sklearn import metrics as sk
from torch import nn

from pleo_stage.demo_tissue import Plan, make_scene, paint
from pleo_stage.metrics import bootstrap
from pleo_stage.mil import cross_validate, resampled_epoch
from pleo_stage.patients import Patients
from pleo_stage.settings import load_settings
from pleo_stage.stain import normalise

Rows = Iterator[tuple[str, float, float]]  # what, our seconds, the peer's seconds
LAZYSLIDE = """import sys, lazyslide, wsidata
slide = wsidata.open_wsi(sys.argv[1], store=sys.argv[2])
lazyslide.pp.find_tissues(slide)
lazyslide.pp.tile_tissues(slide, 224, mpp=4.0)
lazyslide.tl.feature_extraction(slide, "resnet50")
slide.write()"""


def features(work: Path, options: argparse.Namespace) -> Rows:
    """The whole process, ours with Macenko and LazySlide's without."""
    if not options.lazyslide:
        print("features: skipped, since --lazyslide names no Python that has it")
        return
    slides = options.slide or [write_large_slide(work / f"{mpp}.svs", 80_000, 60_000, mpp) for mpp in (0.25, 0.2527)]
    for slide in slides:
        ours = [
            run(BIN / "pleo-stage", "features", slide, "--encoder", "resnet50", "-o", work / f"{slide.stem}{i}")
            for i in range(2)
        ]
        theirs = [run(options.lazyslide, "-c", LAZYSLIDE, slide, work / f"{slide.stem}{i}.zarr") for i in range(2)]
        (a, a_gb), (b, b_gb) = min(ours), min(theirs)
        yield f"features of {slide.name} against LazySlide ({a_gb:.2f} and {b_gb:.2f} GB)", a, b


def stain(work: Path, options: argparse.Namespace) -> Rows:
    import torchstain

    rng, theirs = np.random.default_rng(0), torchstain.normalizers.MacenkoNormalizer(backend="torch")
    patches = np.stack([paint(rng, make_scene(rng, Plan((896, 896))), 4.0)[0] for _ in range(100)])
    tensors = torch.from_numpy(patches).permute(0, 3, 1, 2).contiguous()
    yield (
        "Macenko, 100 patches, against torchstain",
        timed(lambda: normalise(patches)),
        timed(lambda: [theirs.normalize(t, stains=False) for t in tensors]),
    )


def statistics(work: Path, options: argparse.Namespace) -> Rows:
    rng = np.random.default_rng(0)
    truth, p = np.repeat([0, 1, 2], [122, 404, 152]), rng.dirichlet([3, 3, 3], 678)

    def loop() -> None:
        for _ in range(200):
            rows = np.concatenate([rng.choice(np.flatnonzero(truth == c), (truth == c).sum()) for c in range(3)])
            y, q = truth[rows], p[rows]
            sk.roc_auc_score(y, q, multi_class="ovr"), sk.average_precision_score(np.eye(3)[y], q)
            sk.accuracy_score(y, q.argmax(1)), sk.precision_recall_fscore_support(y, q.argmax(1), average="macro")

    yield (
        "10,000 resamples against scikit-learn (200, scaled)",
        timed(lambda: bootstrap(truth, p, p.argmax(1))),
        50 * timed(loop, 1),
    )


def mil(work: Path, options: argparse.Namespace) -> Rows:
    """Two epochs of each fold of the paper's recipe; it has fifty."""
    settings = load_settings(study={"recipe": "paper"}, mil={"epochs": 2})
    truth, folds, rng = np.repeat([0, 1, 2], [63, 108, 43]), np.arange(214) % 5, np.random.default_rng(0)
    bags = [torch.randn(380, 1024) for _ in truth]

    def plain() -> None:
        for fold in range(5):
            pairs = itertools.pairwise([1024, 1024, 256, 256])
            patch = nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.LeakyReLU(), nn.Dropout(0.6))))
            attend = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Dropout(0.6), nn.Linear(256, 1))
            head = nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU(), nn.Dropout(0.6), nn.Linear(256, 3))
            network, train = nn.ModuleList([patch, attend, head]), np.flatnonzero(folds != fold)
            optimiser = torch.optim.AdamW(network.parameters(), 2e-5)
            for _ in range(2):
                for learning, rows in [
                    (True, train[resampled_epoch(truth[train], rng)]),
                    (False, np.flatnonzero(folds == fold)),
                ]:
                    network.train(learning)
                    for row in rows:
                        with torch.set_grad_enabled(learning):
                            hidden = patch(bags[row])
                            loss = nn.functional.cross_entropy(
                                head(attend(hidden).T.softmax(1) @ hidden), torch.tensor([truth[row]])
                            )
                        if learning:
                            optimiser.zero_grad()
                            loss.backward()
                            optimiser.step()

    patients = Patients.of(bags, truth, truth, np.arange(214))
    torch.optim.AdamW(nn.Linear(1, 1).parameters()).step()  # neither side pays for torch's late imports
    yield (
        "MIL, five folds of 2 epochs, against a plain loop",
        timed(lambda: cross_validate(patients, folds, settings.mil, settings.study), 1),
        timed(plain, 1),
    )


def cellpose(work: Path, options: argparse.Namespace) -> Rows:
    """With random weights, which give no masks: this times the network. On a CPU the region is kept small."""
    from cellpose.models import CellposeModel
    from cellpose.vit import CPSAM

    from pleo_stage.cellpose_sam import cellpose_flows, contrast_limits, load_cellpose
    from pleo_stage.compute import fast_dtype, pick_device

    device, network = pick_device(), CPSAM()
    for name, weight in network.named_parameters():
        if "rel_pos" in name:
            nn.init.normal_(weight, std=0.02)
    torch.save(network.state_dict(), weights := work / "cpsam")
    theirs = CellposeModel(
        pretrained_model=str(weights), device=device, use_bfloat16=fast_dtype(device) == torch.bfloat16
    )
    ours, rgb = load_cellpose(weights, "auto"), region(672 if device.type == "cpu" else 3000)
    limits, corners = contrast_limits(rgb), range(0, len(rgb) - 32, 192)
    how = {"channel_axis": 2, "compute_masks": False, "normalize": {"normalize": True, "lowhigh": np.transpose(limits)}}
    a, b = cellpose_flows(ours, rgb[:224, :224], limits)[2], theirs.eval(rgb[:224, :224], **how)[1][2]
    print(f"cellpose: the two outputs correlate at {np.corrcoef(a.ravel(), b.ravel())[0, 1]:.4f}")
    seconds = timed(lambda: cellpose_flows(ours, rgb, limits), 1)
    whole = min(
        timed(lambda n=n: theirs.eval(rgb, batch_size=n, **how), 1) for n in ([1] if device.type == "cpu" else [8, 32])
    )
    yield f"Cellpose-SAM, {len(rgb)} px on {device}, against its eval", seconds, whole
    patchwise = timed(lambda: [theirs.eval(rgb[y : y + 224, x : x + 224], **how) for y in corners for x in corners], 1)
    yield f"Cellpose-SAM, {len(rgb)} px on {device}, against a call a patch", seconds, patchwise


def main() -> None:
    parts = {part.__name__: part for part in (features, stain, statistics, mil, cellpose)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--lazyslide", help="the Python of an environment that has LazySlide")
    parser.add_argument("--slide", type=Path, nargs="+", help="slides to use in place of generated ones")
    options = parser.parse_args()
    with scratch() as work:
        for name in options.parts or parts:
            for what, ours, theirs in parts[name](Path(work), options):
                print(f"| {what} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
