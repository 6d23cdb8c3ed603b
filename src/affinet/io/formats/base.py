"""What every file format provides, and what those that Pillow reads and writes share."""

import math
import shutil
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
from PIL import ImageFile

from affinet.io import exif, xmp
from affinet.io.correction import Correction
from affinet.io.exif import as_dpi, dpi_in, exif_of
from affinet.io.metadata import Dropped, Metadata
from affinet.io.orientation import Placement, orientation_in
from affinet.io.picture import Picture
from affinet.io.pillow_images import stored_picture, to_pillow
from affinet.io.pixel_limit import pixel_limit, too_large

# The kinds of metadata that a format may have a place for.
EVERYTHING = frozenset(
    {"ICC profile", "code points", Dropped.HDR_LEVELS, "EXIF", "XMP", "IPTC", "comment", "PNG text"}
)


class Refused(ValueError):
    """A file is not damaged, but is not read. The message says why, without the file's name."""


def check_size(width: int, height: int) -> None:
    """Call before decoding a page."""
    if width * height > pixel_limit():
        raise Refused(f"{width} x {height} is {too_large()}")


def with_updated_metadata(page: Picture) -> Picture:
    """The page with metadata that is true of it as it is now, and holds no older picture of it."""
    old = page.metadata
    tags, from_tags = exif.updated(old.tags, old.placement, page.size)
    packet, from_xmp = xmp.updated(old.xmp, old.extended_xmp, old.placement, page.size)
    new = replace(old, tags=tags, xmp=packet, extended_xmp=b"").dropping([*from_tags, *from_xmp])
    return replace(page, metadata=new.without_previews())


class Outcome(NamedTuple):
    """The facts about a straightened file that decide its format.

    Attributes:
        sample: One of its pages, as read.
        longest_side: Of any page, once straightened.
        exact: No page is resampled, since only whole pixels move.
    """

    sample: Picture
    pages: int
    longest_side: int
    exact: bool


class Format(ABC):
    """Reads a kind of file, and writes it or names the format to write instead."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """In lower case, the usual one first."""
    signature: ClassVar[bytes]
    """A regular expression that the file's first bytes match."""
    longest_side: ClassVar[float] = math.inf
    holds: ClassVar[frozenset[str]] = frozenset()
    """The kinds of metadata that it writes, as :meth:`cannot_hold` names them."""
    has_orientation: ClassVar[bool] = False
    """Whether it implements :meth:`set_orientation`."""

    @abstractmethod
    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        """Decode the pages one at a time, each with its orientation applied."""

    def read_near(self, file: IO[bytes], number: int) -> Iterator[tuple[int, Picture]]:
        """Pages with their numbers from 1, starting as near before ``number`` as the format can."""
        return enumerate(self.read(file), 1)

    def count_pages(self, file: IO[bytes]) -> int | None:
        """None unless any page can be read, and the file rewritten, without decoding the others."""
        return None

    def check_rewritable(self, file: IO[bytes]) -> None:
        """Raise :class:`Refused` for a file that can be read, but must not be changed."""
        return

    def saved_as(self, outcome: Outcome) -> str:
        """The name of the format that a straightened file is written in."""
        return self.name if outcome.longest_side <= self.longest_side else "PNG"

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        """Save pages whose metadata is up to date, with all of it that the format holds."""
        raise NotImplementedError

    def cannot_hold(self, page: Picture) -> list[str]:
        """The names of what :meth:`encode` leaves out of a page."""
        metadata = page.metadata
        parts = {
            "ICC profile": page.icc,
            Dropped.HDR_LEVELS: metadata.light_levels,
            "EXIF": metadata.tags,
            "XMP": metadata.xmp,
            "IPTC": metadata.iptc,
            "comment": metadata.comment,
            "PNG text": metadata.text,
            "extra bands": page.extra_bands is not None,
        }
        names = [name for name, part in parts.items() if part and name not in self.holds]
        as_profile = "ICC profile" in self.holds and page.profile
        if metadata.code_points and not ("code points" in self.holds or as_profile):
            names.append(Dropped.COLOUR_SPACE)
        return names

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> list[str]:
        """Save pages as one file. Returns the names of what could not be carried over."""
        names: list[str] = []

        def updated(page: Picture) -> Picture:
            page = with_updated_metadata(page)
            names.extend([*page.metadata.dropped, *self.cannot_hold(page)])
            return page

        self.encode(map(updated, pages), file)
        return list(dict.fromkeys(names))

    def rewrite(
        self,
        source: IO[bytes],
        pages: Iterable[Picture],
        corrections: Sequence[Correction | None],
        file: IO[bytes],
    ) -> list[str]:
        """Save ``source`` with its corrected ``pages``, which are computed only when asked for.

        A format that can rotate a page without encoding it again overrides this.

        Returns:
            Plain names of whatever the source holds that could not be carried over.
        """
        if any(corrections):
            return self.write(pages, file)
        source.seek(0)  # Encoding a JPEG again would change its pixels.
        shutil.copyfileobj(source, file)
        return []

    def set_orientation(self, data: bytearray, quarter_turns: Sequence[int]) -> None:
        """Edit a whole file in place for :meth:`reorient`."""
        raise ValueError(f"{self.name} has no orientation that viewers apply")

    def reorient(self, source: IO[bytes], quarter_turns: Sequence[int], file: IO[bytes]) -> None:
        """Copy ``source`` with an orientation that displays each page rotated.

        The compressed pixels, gain maps, videos and maker notes keep their bytes. Face regions and
        crop values need no change, since they refer to the pixels as stored. Imaging libraries
        cannot do this: they write all metadata anew, and drop what they do not understand.

        Args:
            quarter_turns: For each page, the clockwise quarter turns to add to its orientation.

        Raises:
            ValueError: This file's orientation cannot be rewritten. Nothing has been written.
        """
        source.seek(0)
        data, turns = bytearray(source.read()), [count % 4 for count in quarter_turns]
        try:
            if any(turns):
                self.set_orientation(data, turns)
        except (ValueError, LookupError, struct.error) as error:
            cause = error if isinstance(error, ValueError) else "its structure is damaged"
            raise ValueError(
                f"its orientation cannot be rewritten, because {cause}. --turn-pixels rotates the "
                "pixels instead"
            ) from error
        file.write(data)


def _on_one_canvas(frames: Sequence[Picture]) -> list[Picture]:
    """Growing a frame down and to the right moves no pixel."""
    size, grown = np.max([frame.size for frame in frames], axis=0), []
    for frame in frames:
        samples = np.pad(frame.samples, [(0, n) for n in (*(size - frame.size), 0)], "edge")
        if samples.dtype == np.uint16:  # Pillow would clip these, not scale them.
            samples = (samples >> 8).astype(np.uint8)
        placement = Placement(size=None if samples.shape[:2] == frame.size else frame.size)
        metadata = replace(frame.metadata, placement=placement)
        grown.append(replace(frame, samples=samples, palette=None, metadata=metadata))
    return [with_updated_metadata(grown[0]), *grown[1:]]


class PillowFormat(Format):
    """A format whose pages, if it has several, are an animation's frames."""

    opener: ClassVar[type[ImageFile.ImageFile]]
    """Not ``Image.open``, which warns of sizes that are checked here."""

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        image = self.opener(file)
        check_size(*image.size)
        for frame in range(getattr(image, "n_frames", 1)):
            image.seek(frame)
            check_size(*image.size)  # A GIF's frame may be larger than its canvas.
            stored = self.decode(image, file)
            yield replace(
                stored,
                format=self.name,
                dpi=self.dpi(image),
                icc=image.info.get("icc_profile"),
                options=self.options(image, file),
                metadata=self.metadata(image, file),
            ).oriented(self.orientation(image))

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        """The pixels of the frame that ``image`` is on."""
        return stored_picture(image)

    def options(self, image: Any, file: IO[bytes]) -> dict[str, object]:
        return {key: image.info[key] for key in ("duration", "loop") if key in image.info}

    def metadata(self, image: Any, file: IO[bytes]) -> Metadata:
        return exif.metadata_in_info(image.info)

    def dpi(self, image: Any) -> tuple[float, float] | None:
        return as_dpi(*image.info.get("dpi", (0, 0))) or dpi_in(exif_of(image))

    def orientation(self, image: Any) -> int:
        return orientation_in(exif_of(image), image.info.get("xmp"))

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> list[str]:
        pages = list(pages)
        is_deep = len(pages) > 1 and pages[0].samples.dtype == np.uint16
        return super().write(pages, file) + [Dropped.DEPTH] * is_deep

    def encode(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        first, *others = pages
        if others:
            self.encode_frames(_on_one_canvas([first, *others]), file)
        else:
            self.encode_page(first, file)

    def save_options(self, page: Picture) -> dict[str, Any]:
        """Arguments for Pillow's ``save``."""
        options = {
            "dpi": page.dpi,
            "icc_profile": page.profile,
            "exif": exif.encode(page.metadata.tags, page.dpi),
            "xmp": page.metadata.xmp,
            "comment": page.metadata.comment,
        }
        return {key: value for key, value in options.items() if value}

    def encode_page(self, page: Picture, file: IO[bytes]) -> None:
        to_pillow(page).save(file, self.opener.format, **self.save_options(page))

    def encode_frames(self, frames: Sequence[Picture], file: IO[bytes]) -> None:
        mode = "RGBA" if any(frame.has_alpha for frame in frames) else "RGB"
        images = [to_pillow(frame).convert(mode) for frame in frames]
        options = self.save_options(frames[0])
        options["duration"] = [frame.options.get("duration", 0) for frame in frames]
        if "loop" in frames[0].options:
            options["loop"] = frames[0].options["loop"]
        images[0].save(file, self.opener.format, save_all=True, append_images=images[1:], **options)
