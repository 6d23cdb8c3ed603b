"""Make a pretrained timm classifier give the same answer on rotated, scaled and sheared pictures.

    python examples/wrap_timm_classifier.py upright_photos/ --minutes 10

With no folder it draws toy houses. It needs the "vision" extra, and downloads 47 MB of weights.
"""

import argparse
import random
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image, ImageDraw
from torchvision.transforms import InterpolationMode, v2

import affinet as an
from affinet.data import ImageFolder

SIDE = 224


def draw_houses(folder: Path, count: int = 200) -> None:
    rng = random.Random(0)
    for index in range(count):
        wall, roof, door = (tuple(rng.randrange(200) for _ in "rgb") for _ in range(3))
        half, eaves, entrance = rng.uniform(33, 42), rng.uniform(95, 105), rng.uniform(88, 118)
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        pen = ImageDraw.Draw(picture)
        pen.rectangle([112 - half, eaves, 112 + half, 160], wall)
        pen.polygon([100 - half, eaves, 112, eaves - rng.uniform(38, 46), 124 + half, eaves], roof)
        pen.rectangle([entrance, 126, entrance + 18, 160], door)
        picture.save(folder / f"{index}.png")


def upright_and_warped(folder: Path, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    pictures = ImageFolder(folder)
    square = v2.Compose([v2.RGB(), v2.Resize(SIDE), v2.CenterCrop(SIDE)])
    torch.manual_seed(0)
    upright = [square(pictures[i]) for i in torch.randperm(len(pictures))[:count].tolist()]
    poses = {"degrees": 180, "scale": (0.8, 1.2), "shear": (-10, 10, -10, 10)}
    warped = [
        v2.RandomAffine(
            **poses, interpolation=InterpolationMode.BILINEAR, fill=x[:, 0, 0].tolist()
        )(x)
        for x in upright
    ]
    return torch.stack(upright), torch.stack(warped)


def compare(folder: Path, minutes: float, count: int) -> None:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    canon = an.fit(folder, minutes=minutes)
    robust = an.Canonicalized(canon, model)  # reads the size and normalisation from the model

    normalise = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    upright, warped = upright_and_warped(folder, count)
    with torch.no_grad():
        wanted = model(normalise(upright)).argmax(1)
        answers = {
            "warped, model alone": model(normalise(warped)),
            "warped, wrapped": robust(warped),
            "upright, wrapped": robust(upright),
        }
    # The poses are new, but fit has seen these pictures upright.
    print(f"Of {len(wanted)} pictures, how many get the class the model gives them upright:")
    for name, logits in answers.items():
        print(f"  {name:<20} {(logits.argmax(1) == wanted).sum():>4}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="upright pictures; no labels needed")
    parser.add_argument("--minutes", type=float, default=1, help="time to fit the canonicalizer")
    parser.add_argument("--count", type=int, default=50, help="pictures to compare on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as drawn:
        if arguments.folder is None:
            draw_houses(Path(drawn))
        compare(arguments.folder or Path(drawn), arguments.minutes, arguments.count)


if __name__ == "__main__":
    main()
