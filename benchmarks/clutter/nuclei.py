"""The nuclei of the 2018 Data Science Bowl, trained on crops and tested on whole images.

FOLDER has ID/images/*.png and ID/masks/*.png. README.md has the method.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timed import Record, batches, parser_for, run_all, train
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from affinet.models import EquivariantUNet

CROP, SMALL, LARGE = 64, 256, 512
NETWORKS = {
    "local": partial(EquivariantUNet, group="rotation"),
    "pyramid": partial(EquivariantUNet, group="similarity"),
    "sup": partial(EquivariantUNet, group="rotation", norm="sup"),
    "plain": partial(EquivariantUNet, group="rotation", convolutions=True),
}
RECIPE = {"rate": 0.025, "decay": 0.05, "batch": 8, "labels": 1.0}
SETTINGS: dict[str, Record] = {name: {} for name in NETWORKS} | {"plain": {"rate": 0.01}}
Example = tuple[Tensor, Tensor]


@cache
def read(folder: Path) -> dict[str, list[Example]]:
    """Return RGB images and masks. Of every five in a fixed order, one tests and one validates."""
    examples = []
    for path in sorted(folder.glob("*/images/*.png")):
        image = np.asarray(Image.open(path).convert("RGB"))
        masks = [
            np.asarray(Image.open(one).convert("L")) for one in path.parents[1].glob("masks/*")
        ]
        examples.append(
            (torch.tensor(image).permute(2, 0, 1), torch.tensor(np.any(masks, 0))[None])
        )
    if not examples:
        raise SystemExit(f"{folder} holds no ID/images/*.png")
    trained = examples[2::5] + examples[3::5] + examples[4::5]
    return {"test": examples[::5], "validation": examples[1::5], "train": trained}


def scaled(images: Tensor) -> Tensor:
    return (images / 64.0).contiguous(memory_format=torch.channels_last)


def crop(example: Example, turns: bool) -> Tensor:
    """A random window of the image with its mask, mirrored at random and perhaps rotated."""
    top, left = (int(torch.randint(side - CROP + 1, ())) for side in example[0].shape[1:])
    both = torch.cat([part[:, top : top + CROP, left : left + CROP] for part in example])
    both = both.flip(2) if torch.rand(()) < 0.5 else both
    return both.rot90(int(torch.randint(4, ())) * turns, (1, 2))


def resized(example: Example, factor: float) -> Example:
    both = torch.cat(example)[None].float()
    both = interpolate(both, scale_factor=factor, mode="bilinear", antialias=True)[0]
    return both[:3], both[3:] >= 0.5


def overlap(found: Tensor, mask: Tensor) -> float:
    return float((found & mask).sum() / (found | mask).sum())


@torch.no_grad()
def scores(model: EquivariantUNet, examples: list[Example]) -> Record:
    """Mean IoU of the images, and the largest changes of a logit that should change nothing."""
    overlaps = [overlap(model(scaled(image[None]))[0] > 0, mask) for image, mask in examples]
    large = [place for place, (image, _) in enumerate(examples) if min(image.shape[1:]) >= LARGE]
    found: Record = {
        "all": np.mean(overlaps),
        "large": np.mean([overlaps[place] for place in large]),
    }
    found = {name: round(100 * value, 2) for name, value in found.items()}

    for factor in (0.5, 1, 2):
        small = [resized(one, factor) for one in examples if max(one[0].shape) <= SMALL]
        overlaps = [overlap(model(scaled(image[None]))[0] > 0, mask) for image, mask in small]
        found[f"small x{factor}"] = round(100 * np.mean(overlaps), 2)

    x = scaled(examples[large[0]][0][None, :, :LARGE, :LARGE])
    clean, far = model(x), (..., slice(LARGE // 2, None), slice(LARGE // 2, None))
    for name, value in (("hot", 16.0), ("nan", torch.nan)):
        spoilt = x.clone()
        spoilt[..., 0, 0] = value
        found[name] = f"{(model(spoilt) - clean)[far].abs().max():.1g}"
    if model.reach is not None:
        found["tiles"] = f"{(model.predict(x, 128, quiet=True) - clean).abs().max():.1g}"
    found["blank"] = round(100 * float((model(torch.zeros_like(x)) > 0).float().mean()), 1)
    return found


def run(arguments, method: str, settings: Record) -> tuple[nn.Module, Record]:
    sets = read(arguments.folder)
    rate, decay, batch, share = (settings.pop(name) for name in RECIPE)
    trained = sets["train"][:: round(1 / share)]
    model = NETWORKS[method](3, 1, **settings).to(memory_format=torch.channels_last)
    places = batches(len(trained), batch)

    def loss() -> Tensor:
        both = torch.stack([crop(trained[place], method == "plain") for place in next(places)])
        return binary_cross_entropy_with_logits(model(scaled(both[:, :3])), both[:, 3:].float())

    steps = train(model, loss, arguments.minutes, rate, decay)
    test = sets["validation" if arguments.validation else "test"]
    large = sum(min(image.shape[1:]) >= LARGE for image, _ in test)
    counts = [len(test), large, sum(max(image.shape) <= SMALL for image, _ in test)]
    return model, {"steps": steps, "images": counts, "scores": scores(model, test)}


def main() -> None:
    arguments = parser_for(__doc__, list(NETWORKS), minutes=1.5).parse_args()
    run_all("nuclei", arguments, lambda method: RECIPE | SETTINGS[method], partial(run, arguments))


if __name__ == "__main__":
    main()
