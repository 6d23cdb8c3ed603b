"""Makes training sheets from a folder of fonts and upright scans."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from affinet._progress import counting, note
from affinet.io.finding import has_image_suffix, visible_files
from affinet.io.reading import BrokenImage, read_pages
from affinet.pages.judge import UNKNOWN_SCRIPT, VERTICAL
from affinet.pages.rendering.fonts import FONT_SUFFIXES, Fonts
from affinet.pages.rendering.pictures import as_image, as_ink
from affinet.pages.rendering.scripts import LATIN, SQUARE, script_of
from affinet.pages.rendering.sheets import (
    SIDE,
    TEXT_SIZE,
    Sheet,
    busy_places,
    graphic_sheet,
    invented_sheet,
    negative_sheet,
    rendered_sheet,
    sheet_of,
)

_MOST_FROM_A_SCAN = 200
# These weights set how often a script is rendered. Common scripts and those with many shapes get
# more than the usual 1.5.
_SHARES = {LATIN: 15, "Cyrl": 5, "Grek": 3, "Arab": 6, "Hebr": 4, "Deva": 3, "Beng": 2, "Thai": 2}
_SHARES |= {"Hani": 6, "Jpan": 5, "Kore": 4}
_USUAL_SHARE, _UNKNOWN_SHARE, _INVENTED_SHARE = 1.5, 11, 0.07
# This share of all sheets is graphics, if there are Latin fonts for their labels.
_GRAPHIC_SHARE = 0.2


class Corpus:
    """The fonts and scans under a folder. A subfolder's name, such as ``Hebr``, gives the script.

    Attributes:
        fonts: The fonts of each script. Fonts outside such a subfolder are used for Latin.
        scans: The script of each scan, or an empty string if it is not known.
        skipped: Why each file that is left out could not be used.
    """

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise NotADirectoryError(f"a folder of fonts or upright scans is needed, got {folder}")
        files = sorted(visible_files(folder))
        font_files = [path for path in files if path.suffix.lower() in FONT_SUFFIXES]
        self.scans: dict[Path, str] = {}
        for path in filter(has_image_suffix, files):
            script, is_unknown = script_of(path, folder)
            self.scans[path] = UNKNOWN_SCRIPT if is_unknown else script
        self.files = [*font_files, *self.scans]
        if not self.files:
            raise ValueError(f"{folder} holds no fonts (TTF, OTF) and no images, at any depth")
        grouped = defaultdict(list)
        for path in font_files:
            script, is_unknown = script_of(path, folder)
            grouped[script[:4] or LATIN, is_unknown].append(path)
        found = {key: Fonts(paths, key[0]) for key, paths in grouped.items()}
        self.skipped = [cause for fonts in found.values() for cause in fonts.broken]
        self.fonts = [fonts for fonts in found.values() if fonts.paths]
        self._unknown = [fonts for key, fonts in found.items() if key[1] and fonts.paths]

    @property
    def scripts(self) -> list[str]:
        """The scripts that a new judge has to distinguish."""
        named = {fonts.script for fonts in self.fonts if fonts not in self._unknown}
        named |= set(self.scans.values()) - {"", UNKNOWN_SCRIPT}
        square = {script[:4] for script in named} & SQUARE.keys()
        return sorted(named | square | {script + VERTICAL for script in square})

    def text_sheets(self, count: int, rng: Random, doubts: bool, quiet: bool) -> list[Sheet]:
        """Make about ``count`` sheets. If there are fonts, at most a quarter come from scans.

        Args:
            doubts: Include writing whose orientation should be reported as unknown.
        """
        sheets = self._scanned(count // 4 if self.fonts else count, rng, quiet)
        shares = [
            _UNKNOWN_SHARE / len(self._unknown)
            if fonts in self._unknown
            else _SHARES.get(fonts.script, _USUAL_SHARE)
            for fonts in self.fonts
        ]
        invented = round(_INVENTED_SHARE * (count if self.fonts else len(sheets))) * doubts
        latin = [fonts for fonts in self.fonts if fonts.script == LATIN][:1]
        graphics = latin * round(_GRAPHIC_SHARE * count)
        rest = count - len(sheets) - invented - len(graphics)
        drawn = rng.choices(self.fonts, shares, k=rest) if shares else []
        total = len(drawn) + invented + len(graphics)
        with counting("Rendering text", total, quiet or not drawn) as advance:
            # Scripts are rendered one at a time, so that few fonts are open at once.
            for fonts, times in Counter(drawn).items():
                for _ in range(times):
                    sheet = rendered_sheet(fonts, rng)
                    is_unknown = fonts in self._unknown
                    sheets.append(sheet._replace(script=UNKNOWN_SCRIPT) if is_unknown else sheet)
                    advance(1)
            for fonts in graphics:
                sheets.append(graphic_sheet(fonts, rng))
                advance(1)
            for _ in range(invented):
                sheets.append(invented_sheet(rng))
                advance(1)
        rng.shuffle(sheets)
        return [sheet for sheet in sheets if doubts or sheet.script != UNKNOWN_SCRIPT]

    def _scanned(self, wanted: int, rng: Random, quiet: bool) -> list[Sheet]:
        scans = sorted(rng.sample(list(self.scans), min(wanted, len(self.scans))))
        sheets: list[Sheet] = []
        with counting("Reading scans", len(scans), quiet or not scans) as advance:
            for path in scans:
                try:
                    sheets += (found := self._from_pages(path, wanted // len(scans), rng))
                    if not found:
                        note(f"{path} shows no lines of text, and is not used.", quiet)
                except BrokenImage as error:
                    self.skipped.append(str(error))
                advance(1)
        return sheets

    def _from_pages(self, path: Path, wanted: int, rng: Random) -> list[Sheet]:
        """Take up to ``wanted`` sheets from one file, evenly from its pages that have text."""
        pages: list[list[Sheet]] = []
        for picture in read_pages(path):
            count = min(-(-wanted // (len(pages) + 1)), _MOST_FROM_A_SCAN)
            if found := list(scan_sheets(picture.to_array().mean(0), count, rng, self.scans[path])):
                pages = [*(earlier[:count] for earlier in pages), found]
        sheets = [sheet for page in pages for sheet in page]
        return sheets if len(sheets) <= wanted else rng.sample(sheets, wanted)


def with_negatives(text: list[Sheet], rng: Random, quiet: bool) -> list[Sheet]:
    """Return the sheets, plus one sheet without text for every five of them."""
    sheets, sources = list(text), text[::5]
    with counting("Drawing pictures", len(sources), quiet) as advance:
        for source in sources:
            sheets.append(negative_sheet(source, rng))
            advance(1)
    return sheets


_LONGEST_SIDE = 2400  # Text is measured on a copy whose longer side is at most this.


def text_size_of(page: np.ndarray) -> float | None:
    """Estimate the size in pixels of an upright page's text from the heights of its lines.

    Lines are measured in narrow strips, so that columns, pictures and a slight skew do no harm.
    """
    edges = np.abs(page[:, 2:] - page[:, :-2])
    edges = edges > max(0.02, 0.4 * float(np.quantile(edges[::3, ::3], 0.995)))
    width = max(8, max(page.shape) // 30)
    heights = []
    for left in range(0, edges.shape[1], width):
        counts = edges[:, left : left + width].sum(1)
        # Handwritten lines touch, but only by a stroke or two.
        inked = counts >= max(2, 0.25 * np.quantile(counts, 0.9))
        ends = np.flatnonzero(np.diff(inked, prepend=False, append=False))
        heights += (ends[1::2] - ends[::2]).tolist()
    runs = np.sort([height for height in heights if 4 <= height <= max(64, len(page) / 10)])
    if len(runs) < 3:
        return None
    # The median is weighted by height, since specks and broken letters make many short runs.
    return float(runs[np.searchsorted(runs.cumsum(), runs.sum() / 2)]) / 0.67


def _written(page: np.ndarray) -> np.ndarray:
    """Return (y, x) of cells with strokes along both axes, which page edges and rules lack."""
    slopes = np.abs(np.diff(page, axis=0))[:, 1:], np.abs(np.diff(page, axis=1))[1:]
    detail = np.minimum(*(np.asarray(Image.fromarray(slope).reduce(16)) for slope in slopes))
    return np.argwhere(detail > (np.quantile(detail, 0.99) + np.quantile(detail, 0.2)) / 2) * 16 + 8


def scan_sheets(page: np.ndarray, count: int, rng: Random, script: str = "") -> Iterator[Sheet]:
    """Cut up to ``count`` sheets from an upright ``(H, W)`` scan, at the rendered text size.

    A blank scan gives none.
    """
    image = Image.fromarray(np.rot90(page) if script.endswith(VERTICAL) else page)
    step = -(-max(page.shape) // _LONGEST_SIDE)
    image = image.reduce(step)
    if min(image.size) < 8 or (size := text_size_of(np.asarray(image))) is None:
        return
    size *= 0.76 if script[:4] in SQUARE else 1  # Square characters fill the line's whole height.
    shape = [max(2, round(side * TEXT_SIZE / size)) for side in image.size]
    page = as_ink(as_image(np.asarray(image)).resize(shape, Image.Resampling.BICUBIC))
    centres = _written(page)
    page = np.pad(page, SIDE // 2 + 8, constant_values=np.median(page[::7, ::7]))
    for _ in range(min(count, len(centres))):
        top, left = centres[rng.randrange(len(centres))] + 8
        square = page[top : top + SIDE, left : left + SIDE]
        if sheet := sheet_of(square, busy_places(square), True, rng, script):
            yield sheet
