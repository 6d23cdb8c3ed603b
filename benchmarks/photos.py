"""A canonicalizer of photos, on a folder of upright photos that it was not trained on.

    upright   `straighten` with default options: how many upright files does it change?
    sideways  the same on copies that lie on a side or upside down: how many come upright?
    library   quarter turns: how many are right, and what each threshold leaves alone
    classify  top-1 of a classifier at any angle, beside two rivals; FOLDER is Imagenette's `val`
    detect    DETR's boxes on turned photos, against its own on upright ones
    strange   noise, which must stay at chance, and pictures that are no photos
    rounding  quarter turns: what changes at the files' threshold, in float32 and not bfloat16?

With --work, the backbone's features are kept there, so a run resumes and a second one is quick.
"""

import argparse
import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from pages import log, table
from PIL import Image, ImageOps
from torch import Tensor

import affinet as an
from affinet.data import ImageFolder, sample_digits
from affinet.photos.backbone import central_square, disc, turned
from affinet.tasks.loading import load_classifier

# ImageNet's numbers for Imagenette's folders, in their sorted order.
IMAGENETTE = (0, 217, 482, 491, 497, 566, 569, 571, 574, 701)


def remembering(module: torch.nn.Module, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    compute = module.forward

    def forward(pictures: Tensor, shown: Tensor | float = 1.0, rough: bool = False) -> Tensor:
        digest = hashlib.sha256((pictures * shown).numpy().tobytes()).hexdigest()
        path = folder / (digest + "-rough" * rough)
        if path.exists():
            return torch.from_numpy(np.load(path))
        found = compute(pictures, shown, rough)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            np.save(file, found.numpy())
        Path(file.name).replace(path)
        return found

    module.forward = forward


def drawn(total: int, count: int) -> list[int]:
    return torch.randperm(total, generator=torch.Generator().manual_seed(1))[:count].tolist()


def chosen(options: argparse.Namespace) -> list[Tensor]:
    photos = ImageFolder(options.folder)
    return [photos[index].expand(3, -1, -1) for index in drawn(len(photos), options.count)]


def chosen_files(options: argparse.Namespace) -> list[Path]:
    files = ImageFolder(options.folder).paths
    return [files[index] for index in drawn(len(files), options.count)]


def off_by(angles: Tensor, period: float = 360) -> Tensor:
    return ((angles + period / 2) % period - period / 2).abs()


def share(flags: Tensor) -> str:
    return f"{flags.float().mean():.1%}"


def straightened(canon: an.Canonicalizer, file: Path, out: Path) -> Path:
    (result,) = an.straighten(file, out, model=canon, quiet=True)
    return Path(result.output)


def displayed(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"), np.float32)


def upright_files(canon: an.Canonicalizer, options: argparse.Namespace) -> None:
    """A file counts as changed if any byte of its output differs."""
    files, changed = chosen_files(options), 0
    for index, file in enumerate(files, 1):
        with tempfile.TemporaryDirectory() as out:
            if straightened(canon, file, Path(out)).read_bytes() != file.read_bytes():
                changed += 1
                print(f"Changed: {file}")
        if index % 100 == 0:
            log(f"{index} photos")
    print(f"{changed} of {len(files)} upright photos were changed: {changed / len(files):.2%}.")


def sideways_files(canon: an.Canonicalizer, options: argparse.Namespace) -> None:
    """An output is judged by how Pillow displays it, and not by what `straighten` reports."""
    files, tally = chosen_files(options), {"put upright": 0, "left alone": 0, "wrongly turned": 0}
    for index, file in enumerate(files):
        with tempfile.TemporaryDirectory() as scratch:
            turns, copy = 1 + index % 3, Path(scratch, "sideways.jpg")
            Image.fromarray(np.rot90(displayed(file), turns).astype(np.uint8)).save(
                copy, quality=95
            )
            output = straightened(canon, copy, Path(scratch, "out"))
            if np.array_equal(displayed(output), np.rot90(displayed(copy), -turns)):
                tally["put upright"] += 1
            else:
                same = output.read_bytes() == copy.read_bytes()
                tally["left alone" if same else "wrongly turned"] += 1
    print(f"Of {len(files)} photos:", ", ".join(f"{n} {what}" for what, n in tally.items()))


def library(canon: an.Canonicalizer, options: argparse.Namespace) -> None:
    """Each photo is seen on one side. The answers for its other three follow exactly from that."""
    canon.correct, rows = "quarter-turns", []
    for index, photo in enumerate(chosen(options)):
        found = canon.estimate(photo.rot90(index % 4, (1, 2)))
        rows.append((off_by(found.angle - 90 * index) == 0, found.confidence))
        if index % 100 == 99:
            log(f"{index + 1} photos")
    right, confidence = map(torch.cat, zip(*rows, strict=True))
    print(f"{len(right)} photos; always answering, {share(right)} are right.")
    table(
        ["Threshold", "Upright photos wrongly turned", "Turned photos fixed"],
        [
            [f"{least:g}", *(share((confidence >= least) & side) for side in (~right, right))]
            for least in sorted({0.5, 0.7, 0.8, 0.9, 0.95, canon.file_confidence})
        ],
    )


def classify(canon: an.Canonicalizer, options: argparse.Namespace) -> None:
    if options.classifier.startswith("timm/"):
        model = load_classifier(options.classifier)[0]
    else:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(options.classifier)
    model = model.bfloat16() if options.bfloat16 else model
    photos = ImageFolder(options.folder)
    labels = [IMAGENETTE[label] for label in photos.labels()]
    report = an.evaluate(canon, photos, model, labels, max_images=options.count, mask=True)
    print(report, end="\n\n")
    upright, warped = report.accuracy["upright"], report.accuracy["warped"]
    for name, top in {"wrapped": warped["wrapped"], **report.rivals}.items():
        won = (top - warped["alone"]) / (upright["alone"] - warped["alone"])
        print(f"Won back, {name}: {won:.1%}")
    errors, trials = report.trials["angle_error"], report.trials
    near = errors <= 45
    print(f"Within 45°: {share(near)}; their median error {errors[near].median():.1f}°")
    sure = trials["confidence"] >= canon.file_confidence
    print(f"Sure enough for a file: {share(sure)}; and over 45° off: {share(sure & (errors > 45))}")
    print(
        f"Upright photos that stay exactly as they are: {share(trials['upright_angle_error'] == 0)}"
    )


def objects_of(output: dict, side: int) -> tuple[Tensor, Tensor]:
    """The classes and the boxes, as centre and size in pixels, that DETR is sure of."""
    chances, classes = output["logits"][0].softmax(-1)[:, :-1].max(-1)
    return classes[chances > 0.7], output["pred_boxes"][0, chances > 0.7] * side


def matches(
    found: tuple[Tensor, Tensor], wanted: tuple[Tensor, Tensor], degrees: float, side: int
) -> int:
    """Of one class, with the centre in the middle half of the wanted box. A turn inflates boxes."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    centres = (found[1][:, :2] - side / 2) @ torch.tensor([[cos, sin], [-sin, cos]]).float()
    free = torch.ones(len(centres), dtype=torch.bool)
    for kind, box in zip(*wanted, strict=True):
        near = ((centres + side / 2 - box[:2]).abs() <= box[2:] / 4).all(1)
        free[(free & near & (found[0] == kind)).nonzero()[:1]] = False
    return int((~free).sum())


def detect(canon: an.Canonicalizer, options: argparse.Namespace, side: int = 448) -> None:
    from transformers import AutoModelForObjectDetection

    detr = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    robust = an.Canonicalized(canon, detr, side, "equivariant")
    tallies: dict[tuple[str, str], Tensor] = defaultdict(lambda: torch.zeros(3))
    random = np.random.default_rng(0)
    for index, photo in enumerate(photos := chosen(options)):
        square = central_square(photo[None], 1, side)
        angle, quarters, mask = (
            random.uniform(0, 360),
            int(random.integers(1, 4)),
            disc(side, photo),
        )
        grey, oblique = (
            square.mean((2, 3), keepdim=True),
            turned(square, torch.tensor([angle]), side),
        )
        scenes = {
            "quarter-turns": (square, square.rot90(quarters, (2, 3)), 90 * quarters),
            "all": (grey.lerp(square, mask), grey.lerp(oblique, mask), angle),
        }
        for canon.correct, (upright, moved, degrees) in scenes.items():
            wanted = objects_of(detr(robust.preprocessing(upright)), side)
            arms = {"alone": detr(robust.preprocessing(moved)), "wrapped": robust(moved)}
            for arm, output in arms.items():
                found = objects_of(output, side)
                counts = matches(found, wanted, degrees, side), len(wanted[0]), len(found[0])
                tallies[canon.correct, arm] += torch.tensor(counts)
        if index % 10 == 9:
            log(f"{index + 1} of {len(photos)} photos")
    table(
        ["Turns", "DETR", "Its upright boxes", "Found again", "Found boxes that match"],
        [
            [*key, f"{wanted:.0f}", f"{hits / wanted:.1%}", f"{hits / found:.1%}"]
            for key, (hits, wanted, found) in tallies.items()
        ],
    )


def noise_of(slope: float, side: int) -> Tensor:
    """Cut from a larger field, since the longest waves of an FFT run along its axes."""
    steps = torch.fft.fftfreq(4 * side)
    falling = torch.hypot(steps[:, None], steps).clamp_min(1 / side) ** slope
    field = torch.fft.ifft2(torch.fft.fft2(torch.randn(1, 3, 4 * side, 4 * side)) / falling).real
    return 0.5 + 0.15 * field[..., :side, :side] / field.std()


def strange(canon: an.Canonicalizer, options: argparse.Namespace, side: int = 224) -> None:
    """FOLDER holds upright pictures that are no photos, such as pages."""
    for name, slope in ("white", 0), ("pink", 1):
        noise = torch.cat([noise_of(slope, side) for _ in range(options.count)])
        angles = 360 * torch.rand(options.count)
        # Outside the turned square it is black, as after most programs' turns.
        moved = turned(torch.nn.functional.pad(noise, [2] * 4), angles, side + 4)
        found = canon.estimate(moved[..., 2:-2, 2:-2].clamp(0, 1))
        errors = found.angle - angles
        print(
            f"{len(noise)} turned {name} noises: {share(off_by(errors) <= 15)} within 15° (chance "
            f"8.3%), {share(off_by(errors, 90) <= 15)} modulo 90° (33.3%); "
            f"{share(found.confidence >= canon.file_confidence)} sure enough for a file"
        )
    canon.correct, rows = "quarter-turns", []
    kinds = {"Noise": noise[:50], "Digits": sample_digits()[0][:50]}
    for name, pictures in (kinds | {options.folder.name: chosen(options)[:50]}).items():
        answers = [canon.estimate(picture) for picture in pictures]
        sure = torch.cat([one.confidence for one in answers]) >= canon.file_confidence
        wrong = torch.cat([one.angle for one in answers]) != 0
        rows.append([name, str(len(sure)), share(sure & ~wrong), share(sure & wrong)])
    table(["Upright pictures", "Count", "Sure, and right", "Sure, and turned"], rows)


def rounding(canon: an.Canonicalizer, options: argparse.Namespace) -> None:
    canon.correct, changes, gaps = "quarter-turns", 0, []
    canon.min_confidence = canon.file_confidence
    remembering(canon.backbone, Path((scratch := tempfile.TemporaryDirectory()).name))
    with scratch:
        for index, photo in enumerate(chosen(options)):
            photo = photo.rot90(index % 4, (1, 2))
            rough = canon.estimate(photo)
            with mock.patch("affinet.photos.canonicalizer.has_bfloat16", return_value=False):
                exact = canon.estimate(photo)
            changes += not torch.equal(rough.matrix, exact.matrix)
            gaps.append(float((rough.confidence - exact.confidence).abs()))
    print(f"{changes} of {len(gaps)} decisions differ; confidences by up to {max(gaps):.4f}")


if __name__ == "__main__":
    parts = {
        part.__name__.removesuffix("_files"): part
        for part in (upright_files, sideways_files, library, classify, detect, strange, rounding)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=500, help="photos, chosen at random")
    parser.add_argument("--model", default="photos")
    parser.add_argument("--classifier", default="timm/resnet18.a1_in1k", help="or a hub name")
    parser.add_argument("--bfloat16", action="store_true", help="run the classifier in bfloat16")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    loaded = an.load(arguments.model)
    if arguments.work:
        remembering(loaded.backbone, arguments.work / loaded.backbone.sha256[:16])
    parts[arguments.part](loaded, arguments)
