"""Each heavy step beside its peer, in one run.

python benchmarks/peers.py [PART ...] [--lazyslide PYTHON] [--slide FILE ...]
"""

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openslide
import torch
import torchstain
from common import BIN, linked, outlined_region, run, scratch, timed, write_large_slide
from sklearn import metrics as sk
from torch import nn

from pleo_stage import commands
from pleo_stage.core.metrics import bootstrap
from pleo_stage.nets.devices import autocast, fast_dtype, pick_device
from pleo_stage.nets.encoder_loading import build_timm
from pleo_stage.nets.encoder_lookup import ENCODERS, find_encoder
from pleo_stage.nets.encoders import Encoder
from pleo_stage.nuclei.cellpose_sam import cellpose_flows, cellpose_masks, contrast_limits, load_cellpose
from pleo_stage.nuclei.segmentation_scores import panoptic_quality
from pleo_stage.nuclei.segmenters import find_segmenter
from pleo_stage.nuclei.stitch import stitch_image
from pleo_stage.settings import MilSettings, NucleiSettings, load_settings
from pleo_stage.slides.batch import feeders, read_ahead
from pleo_stage.slides.reading import Slide
from pleo_stage.slides.stain import normalise
from pleo_stage.slides.tiling import overlapping_spans, tile_slide
from pleo_stage.stage.mil import Fold, cross_validate, focal_loss, resampled_epoch, train_together
from pleo_stage.stage.patients import Patients
from pleo_stage.study.demo_tissue import Plan, make_scene, paint

DEVICE = pick_device()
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


class PlainPatches(torch.utils.data.Dataset):
    """Patches as they are usually fed: OpenSlide, then torchstain's Macenko."""

    def __init__(self, path: Path, corners_px: np.ndarray) -> None:
        self.path, self.corners_px = path, corners_px.tolist()

    def __len__(self) -> int:
        return len(self.corners_px)

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        return openslide.OpenSlide(self.path)

    def __getitem__(self, row: int) -> torch.Tensor:
        rgb = self.slide.read_region(self.corners_px[row], 2, (224, 224)).convert("RGB")
        normaliser = torchstain.normalizers.MacenkoNormalizer(backend="torch")
        return (
            normaliser.normalize(torch.tensor(np.array(rgb)).permute(2, 0, 1), stains=False)[0].permute(2, 0, 1) / 255
        )


def vit(work: Path, options: argparse.Namespace) -> Rows:
    """UNI's architecture with random weights, already loaded. The plain loop is given its patches; we find ours."""
    network, slide = build_timm(ENCODERS["uni"]).eval(), write_large_slide(work / "vit.svs", 80_000, 60_000)
    torch.save(network.state_dict(), weights := work / "uni.bin")
    settings, corners_px = load_settings(features={"encoder": f"uni={weights}"}), tile_slide(Slide(slide)).kept_px
    count, half = (1, fast_dtype(DEVICE)) if DEVICE.type == "cpu" else (48, torch.float16)
    network.to(DEVICE)

    @torch.inference_mode()
    def plain(slides: int) -> None:
        patches = torch.utils.data.ConcatDataset([PlainPatches(slide, corners_px) for _ in range(slides)])
        for batch in torch.utils.data.DataLoader(patches, 64, num_workers=os.cpu_count() or 1):
            with autocast(DEVICE, half):
                network(batch.to(DEVICE)).cpu()

    commands.features([slide], work / "warm", settings)
    ours = timed(lambda: commands.features([linked(slide, count)], work / "vit", settings), 1)
    what = f"ViT-L, {count * len(corners_px):,} patches on {DEVICE}, against"
    if DEVICE.type != "cpu":
        plain(1)  # to warm it up
    yield f"{what} a plain loop in {half}", ours, timed(lambda: plain(count), 1)
    encoder, ready = (
        Encoder(find_encoder(f"uni={weights}")).frozen("auto"),
        np.zeros((len(corners_px), 224, 224, 3), "u1"),
    )
    encoder.encode(ready[:8])
    yield f"{what} our encoder alone on ready patches", ours, count * timed(lambda: encoder.encode(ready), 1)


def plain_mil(patients: Patients, folds: np.ndarray, settings: MilSettings) -> None:
    """The paper's network and loop: a fold at a time, and a bag at a time."""
    bags, truth, rng = [bag[:].to(DEVICE) for bag in patients.bags], patients.truth, np.random.default_rng(0)
    labels, last = torch.tensor(truth, device=DEVICE), settings.widths[-1]
    for fold in range(5):
        pairs = itertools.pairwise([bags[0].shape[1], *settings.widths])
        embed = nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.LeakyReLU(), nn.Dropout(0.6))))
        attend = nn.Sequential(nn.Linear(last, last), nn.Tanh(), nn.Dropout(0.6), nn.Linear(last, 1))
        head = nn.Sequential(nn.Linear(last, last), nn.LeakyReLU(), nn.Dropout(0.6), nn.Linear(last, 3))
        network, train = nn.ModuleList([embed, attend, head]).to(DEVICE), np.flatnonzero(folds != fold)
        optimiser = torch.optim.AdamW(network.parameters(), 2e-5)
        for _, learning in itertools.product(range(settings.epochs), (True, False)):
            network.train(learning)
            for row in train[resampled_epoch(truth[train], rng)] if learning else np.flatnonzero(folds == fold):
                with torch.set_grad_enabled(learning):
                    hidden = embed(bags[row])
                    loss = focal_loss(head(attend(hidden).T.softmax(1) @ hidden), labels[row, None], 1).mean()
                if learning:
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                loss.item()


def mil(work: Path, options: argparse.Namespace) -> Rows:
    """The paper's recipe, cut short on a CPU. Bags so small that only the calls cost show what stacking saves."""
    truth, folds = np.repeat([0, 1, 2], [63, 108, 43]), np.arange(214) % 5
    sizes = np.random.default_rng(0).integers(100, 660, 214)
    patients = Patients.of([torch.randn(size, 1024) for size in sizes], truth, truth, folds)
    settings = load_settings(study={"recipe": "paper"}, mil={"epochs": 2 if DEVICE.type == "cpu" else 50})
    torch.optim.AdamW(nn.Linear(1, 1).parameters()).step()  # neither side pays for torch's late imports
    yield (
        f"MIL, five folds of {settings.mil.epochs} epochs on {DEVICE}, against a plain loop",
        timed(lambda: cross_validate(patients, folds, settings.mil, settings.study), 1),
        timed(lambda: plain_mil(patients, folds, settings.mil), 1),
    )
    tiny, narrow = (
        Patients.of(torch.randn(214, 4, 8), truth, truth, folds),
        settings.mil.model_copy(update={"widths": (8, 8, 8), "epochs": 10}),
    )
    yield (
        "MIL, five folds together on bags of 4 x 8, against a plain loop",
        timed(
            lambda: train_together(
                [Fold(tiny[folds != k], tiny[folds == k], narrow, settings.study) for k in range(5)]
            ),
            1,
        ),
        timed(lambda: plain_mil(tiny, folds, narrow), 1),
    )


def timed_on_a_few_blocks(network: nn.Module, call: Callable[[], object]) -> float:
    """A CPU takes seconds for each block, so it runs six. Every later block is charged their median."""
    if DEVICE.type != "cpu":
        return timed(call, 1)
    forward, times, outputs = network.forward, [], []

    def sampled(block: torch.Tensor) -> object:
        if len(times) < 6:
            times.append(timed(lambda: outputs.append(forward(block)), 1))
        return outputs[-1]

    with patch.object(network, "forward", side_effect=sampled) as calls:
        return timed(call, 1) - sum(times) + calls.call_count * float(np.median(times))


def cellpose(work: Path, options: argparse.Namespace) -> Rows:
    """The network with random weights, which give no masks; then the masks, from the flows of true outlines."""
    from cellpose import dynamics, models, vit

    network, (rgb, truth) = vit.CPSAM(), outlined_region(3000)
    for name, weight in network.named_parameters():
        if "rel_pos" in name:
            nn.init.normal_(weight, std=0.02)
    torch.save(network.state_dict(), weights := work / "cpsam")
    theirs = models.CellposeModel(
        pretrained_model=str(weights), device=DEVICE, use_bfloat16=fast_dtype(DEVICE) == torch.bfloat16
    )
    ours, limits, spec = (
        load_cellpose(weights, "auto"),
        contrast_limits(rgb),
        find_segmenter(NucleiSettings(segmenter=str(weights))),
    )

    def windows(patch_px: int, stride_px: int) -> list[tuple[slice, slice]]:
        return list(
            itertools.product([slice(*span[:2]) for span in overlapping_spans(3000, patch_px, stride_px)], repeat=2)
        )

    how = {"channel_axis": 2, "compute_masks": False, "normalize": {"normalize": True, "lowhigh": np.transpose(limits)}}
    a, b = cellpose_flows(ours, rgb[:224, :224], limits)[2], theirs.eval(rgb[:224, :224], **how)[1][2]
    print(f"cellpose: the two outputs correlate at {np.corrcoef(a.ravel(), b.ravel())[0, 1]:.4f}")
    own, papers, what = windows(spec.patch_px, spec.stride_px), windows(224, 192), f"3000 px on {DEVICE}, against"
    seconds, sizes = (
        timed_on_a_few_blocks(ours, lambda: [cellpose_flows(ours, rgb[w], limits) for w in own]),
        [1] if DEVICE.type == "cpu" else [8, 32, 64],
    )
    yield (
        f"Cellpose-SAM's network, {what} its eval",
        seconds,
        min(timed_on_a_few_blocks(theirs.net, partial(theirs.eval, rgb, batch_size=n, **how)) for n in sizes),
    )
    yield (
        f"Cellpose-SAM's network, {what} a call a patch",
        seconds,
        timed_on_a_few_blocks(theirs.net, lambda: [theirs.eval(rgb[w], **how) for w in papers]),
    )
    flows = np.concatenate(
        [5 * dynamics.labels_to_flows([truth], device=DEVICE)[0][2:], [(truth > 0) * 10.0 - 5]]
    ).astype("f4")

    def masks(where: list[tuple[slice, slice]], threads: int = 0) -> float:
        return timed(lambda: list(read_ahead(lambda w: cellpose_masks(flows[:, *w], DEVICE), where, threads)), 1)

    seconds = masks(own, feeders("auto"))
    yield f"Cellpose's masks, {what} the whole region", seconds, masks(windows(3000, 2000))
    yield f"Cellpose's masks, {what} a call a patch", seconds, masks(papers)
    stitched = stitch_image(
        flows.transpose(1, 2, 0),
        lambda part: cellpose_masks(part.transpose(2, 0, 1), DEVICE),
        spec.patch_px,
        spec.stride_px,
    )
    print(f"cellpose: stitched against whole masks, PQ {panoptic_quality(cellpose_masks(flows, DEVICE), stitched):.4f}")


def main() -> None:
    parts = {part.__name__: part for part in (features, vit, stain, statistics, mil, cellpose)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--lazyslide", help="the Python of an environment that has LazySlide")
    parser.add_argument("--slide", type=Path, nargs="+", help="slides to use in place of generated ones")
    options = parser.parse_args()
    with scratch() as work:
        for name in options.parts or parts:
            for what, ours, theirs in parts[name](Path(work), options):
                print(f"| {what} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.3g}x |", flush=True)


if __name__ == "__main__":
    main()
