"""Train `page-outline`, the network that marks the paper in a photo.

    python scripts/train_page_outline.py PHOTOS SCANS -o page-outline.safetensors

PHOTOS holds photos of anything, for backgrounds and figures, and SCANS holds scanned pages. The
model's card names those that the shipped weights were trained on. A run that was stopped continues
from the file OUTPUT.state.
"""

import argparse
import math
import time
from pathlib import Path
from random import Random

import cv2
import numpy as np
import torch
from desk_scenes import Scenes, draw_page
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import affinet as an
from affinet.io.finding import find_images
from affinet.pages.perspective.segmenting import CELL, CHANNELS, features_of
from affinet.training.optimizer import MuonAdamW

COMMAND = "python scripts/train_page_outline.py photos scans -o page-outline.safetensors"
SHAPES = ((64, 80), (64, 80), (72, 72), (56, 96))  # In cells. The layers need no upright twins.
WIDTHS = (16, 32, 32, 32, 48)
BATCH, RATE, PAGES = 12, 0.012, 2000


def read_all(folder: Path, margin: float = 0.0) -> list[np.ndarray]:
    """RGB images of at most 560 pixels a side, less a share of each side at both of its ends."""
    images = []
    for path in find_images(folder):
        image = cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_4 if margin else cv2.IMREAD_COLOR)
        zoom = min(1, 560 / max(image.shape))
        image = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        rows, columns = (slice(int(n * margin), n - int(n * margin)) for n in image.shape[:2])
        images.append(cv2.cvtColor(image[rows, columns], cv2.COLOR_BGR2RGB))
    return images


def example(scenes: Scenes, shape: tuple[int, int]) -> np.ndarray:
    """The features, and then the two targets."""
    image, mask = scenes(CELL * shape[0], CELL * shape[1])
    outline = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    targets = cv2.resize(cv2.merge([mask, outline]), shape[::-1], interpolation=cv2.INTER_AREA)
    return np.dstack([features_of(image), targets]).astype(np.float16)


def draw_examples(photos: Path, scans: Path, count: int, seed: int) -> list[np.ndarray]:
    """An array of examples for each shape."""
    # Scans lose their margins, which show the scanner.
    rng, backgrounds, real = Random(seed), read_all(photos), read_all(scans, 0.1)
    pages = [draw_page(rng, backgrounds, real) for _ in range(min(PAGES, count))]
    scenes, each = Scenes(backgrounds, pages, seed), count // len(SHAPES)
    return [np.stack([example(scenes, shape) for _ in range(each)]) for shape in SHAPES]


def varied(examples: np.ndarray) -> tuple[Tensor, Tensor]:
    """Features and targets, mirrored at random and with slightly different colours."""
    batch = torch.from_numpy(examples).float()
    batch = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, batch, batch.flip(2))
    features, targets = batch.split([CHANNELS, 2], 3)
    gain, offset = 0.12 * torch.randn(2, len(batch), 1, 1, CHANNELS)
    features = features * (1 + gain) + offset
    return features.permute(0, 3, 1, 2), targets.permute(0, 3, 1, 2)


def train(examples: list[np.ndarray], steps: int, seed: int, output: Path) -> None:
    torch.manual_seed(seed)
    network = an.models.EquivariantUNet(CHANNELS, 2, "rotation", widths=WIDTHS, depth=2)
    optimizer, losses = MuonAdamW(network.parameters(), weight_decay=0.02), []
    weights = torch.tensor([1.0, 3.0])[:, None, None]
    state, done = output.with_name(f"{output.name}.state"), 0
    if state.exists():
        done, tensors, moments = torch.load(state)
        network.load_state_dict(tensors)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, steps + 1):
        torch.manual_seed(seed * steps + step)
        optimizer.param_groups[0]["lr"] = RATE * min(step / 50, 1, 1.4 * (1 - step / steps) + 0.01)
        group = examples[step % len(examples)]
        features, targets = varied(group[torch.randint(len(group), (BATCH,)).numpy()])
        loss = binary_cross_entropy_with_logits(network(features), targets, weights)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if (steps - step) % math.ceil(steps / 30) == 0:
            print(
                f"step {step}: loss {np.mean(losses):.4f}, {time.process_time():.0f} s", flush=True
            )
            losses.clear()
            scenes = sum(map(len, examples))
            network.card = {"command": COMMAND, "scenes": scenes, "steps": step, "seed": seed}
            network.save(output)
            torch.save((step, network.state_dict(), optimizer.state_dict()), state)
    state.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("scans", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--scenes", type=int, default=16_000)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    examples = draw_examples(args.photos, args.scans, args.scenes, args.seed)
    train(examples, args.steps, args.seed, args.output)


if __name__ == "__main__":
    main()
