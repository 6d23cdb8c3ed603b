"""What the formats that Pillow reads and writes have in common."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import ImageFile

from affinet.io import dropped, exif
from affinet.io.exif import as_dpi, dpi_in, exif_of, orientation_in
from affinet.io.formats.base import Format, check_size
from affinet.io.metadata import Metadata
from affinet.io.picture import Picture
from affinet.io.pillow_images import stored_picture, to_pillow
from affinet.io.placement import Placement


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
    return [grown[0].with_updated_metadata(), *grown[1:]]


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
        return Metadata.from_info(image.info)

    def dpi(self, image: Any) -> tuple[float, float] | None:
        return as_dpi(*image.info.get("dpi", (0, 0))) or dpi_in(exif_of(image))

    def orientation(self, image: Any) -> int:
        return orientation_in(exif_of(image), image.info.get("xmp"))

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> list[str]:
        pages = list(pages)
        is_deep = len(pages) > 1 and pages[0].samples.dtype == np.uint16
        return super().write(pages, file) + [dropped.DEPTH] * is_deep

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
