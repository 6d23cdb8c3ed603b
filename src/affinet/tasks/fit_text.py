"""``affinet.fit_text``: a canonicalizer for pages, from fonts or upright scans."""

import copy
from pathlib import Path
from random import Random

import torch

from affinet._progress import counting, note
from affinet.canonical.pages.canonicalizer import TiledCanonicalizer
from affinet.canonical.pages.judge import TileJudge
from affinet.canonical.pages.lines import LineAlignment
from affinet.data.text.fonts import FONT_SUFFIXES, Fonts
from affinet.data.text.sheets import Sheet, other_sheet, rendered_sheet, scan_sheets
from affinet.files.finding import has_image_suffix, visible_files
from affinet.files.reading import BrokenImage, read_picture
from affinet.models.pose_net import PoseNet
from affinet.training import fingerprint
from affinet.training.outputs import Place, RunFiles
from affinet.training.pages.task import TileTask
from affinet.training.run import recipe_for, running

_MOST_SHEETS = 6000
_MOST_FROM_A_SCAN = 200


def fit_text(
    folder: Place,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: Place | None = None,
    restart: bool = False,
    start: TiledCanonicalizer | None = None,
    batch_size: int = 64,
    device: str | torch.device | None = None,
    metrics: Place | None = None,
    quiet: bool = False,
) -> TiledCanonicalizer:
    """Train a canonicalizer like the shipped ``text``. It needs no labels.

    Arguments that :func:`fit` has too mean the same.

    Args:
        folder: Holds fonts (TTF, OTF), upright scans of text, or both, at any depth. Fonts are
            used to render Latin text; scans may be in any script that runs in level lines.
        resume: A file for the run's state, which is resumed from if it exists.
        start: A copy of this is trained further, such as ``affinet.load("text")``.

    Returns:
        The canonicalizer, on the CPU and in eval mode. The scores on its ``card`` are those of
        single tiles; a page pools many.
    """
    if start is not None and not isinstance(getattr(start, "judge", None), TileJudge):
        raise ValueError("only text, or a model that was trained like it, can be trained further")
    rate = 1e-2 if start is None else 3e-3
    recipe = recipe_for(steps, minutes, batch_size=batch_size, learning_rate=rate, seed=seed)
    files = RunFiles(resume, metrics, restart)
    font_files, scans = _sources(Path(folder))
    fonts = Fonts(font_files) if font_files else None
    skipped = list(fonts.broken) if fonts else []
    fonts = fonts if fonts and fonts.paths else None

    with running(recipe, files, device, quiet) as run:
        quiet, minutes, rng = run.quiet, recipe.minutes, Random(seed)
        # A short run would not get through more.
        count = min(_MOST_SHEETS, max(16, (steps or int(250 * (minutes or 0))) * batch_size // 16))
        sheets = _text_sheets(fonts, scans, count, rng, skipped, quiet)
        run.name_skipped(skipped)
        if len(sheets) < 4:
            raise ValueError(f"{folder} holds no usable font, and no scan with lines of text")
        held_out = max(1, min(len(sheets) // 10, 400))
        parts = [_with_others(part, rng, quiet) for part in (sheets[held_out:], sheets[:held_out])]

        canon = (_untrained() if start is None else copy.deepcopy(start)).to(run.device)
        identity = {
            "fonts and scans": fingerprint.of_files(font_files + scans, quiet),
            "amount of text": count,
            "starting weights": start and fingerprint.of_weights(start),
        }
        task = TileTask(canon, parts[0], parts[1], identity)
        del sheets, parts
        scores = run.train(task)

    canon.card = {
        "fonts": len(fonts.paths) if fonts else 0,
        "families": fonts.families if fonts else [],
        "scans": len(scans),
        "seed": seed,
        "scores": scores,
        "equivariance": "By construction: rotation and translation, and scale in steps of two. "
        "Learned: scale between those steps, which way is up, and what is text. Shear is measured.",
        "skipped": skipped,
    }
    return canon.cpu().eval()


def _untrained() -> TiledCanonicalizer:
    network = PoseNet(1, "similarity", (16, 32, 48), (1, 2, 2), sigma=0.85)
    return TiledCanonicalizer(network, judge=TileJudge(), refining=LineAlignment())


def _sources(folder: Path) -> tuple[list[Path], list[Path]]:
    if not folder.is_dir():
        raise NotADirectoryError(f"a folder of fonts or upright scans is needed, got {folder}")
    files = sorted(visible_files(folder))
    fonts = [path for path in files if path.suffix.lower() in FONT_SUFFIXES]
    scans = list(filter(has_image_suffix, files))
    if not fonts and not scans:
        raise ValueError(f"{folder} holds no fonts (TTF, OTF) and no images, at any depth")
    return fonts, scans


def _text_sheets(
    fonts: Fonts | None, scans: list[Path], count: int, rng: Random, skipped: list[str], quiet: bool
) -> list[Sheet]:
    """About ``count`` sheets, up to half of them from scans if there are fonts too."""
    wanted = count // 2 if fonts else count
    scans = sorted(rng.sample(scans, wanted)) if len(scans) > wanted else scans
    sheets: list[Sheet] = []
    with counting("Reading scans", len(scans), quiet or not scans) as advance:
        for path in scans:
            try:
                page = read_picture(path).to_tensor().mean(0).numpy()
                found = list(scan_sheets(page, min(wanted // len(scans), _MOST_FROM_A_SCAN), rng))
                sheets += found
                if not found:
                    note(f"{path} shows no lines of text, and is not used.", quiet)
            except BrokenImage as error:
                skipped.append(str(error))
            advance(1)
    with counting("Rendering text", count - len(sheets), quiet or not fonts) as advance:
        while fonts and len(sheets) < count:
            sheets.append(rendered_sheet(fonts, rng))
            advance(1)
    rng.shuffle(sheets)
    return sheets


def _with_others(text: list[Sheet], rng: Random, quiet: bool) -> list[Sheet]:
    sheets, sources = list(text), text[::3]
    with counting("Drawing pictures", len(sources), quiet) as advance:
        for source in sources:
            sheets.append(other_sheet(source, rng))
            advance(1)
    return sheets
