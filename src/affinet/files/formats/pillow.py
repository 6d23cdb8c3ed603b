"""What the formats that Pillow reads and writes have in common."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import ImageFile

from affinet.files.formats.base import Format, check_size
from affinet.files.metadata import as_dpi, dpi_in, exif_of, orientation_in
from affinet.files.notes import Notes
from affinet.files.picture import Picture
from affinet.files.pillow_images import stored_picture, to_pillow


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
                notes=self.notes(image),
            ).oriented(self.orientation(image))

    def decode(self, image: Any, file: IO[bytes]) -> Picture:
        """The pixels of the frame that ``image`` is on."""
        return stored_picture(image)

    def options(self, image: Any, file: IO[bytes]) -> dict[str, object]:
        return {key: image.info[key] for key in ("duration", "loop") if key in image.info}

    def notes(self, image: Any) -> Notes:
        return Notes.from_info(image.info)

    def dpi(self, image: Any) -> tuple[float, float] | None:
        return as_dpi(*image.info.get("dpi", (0, 0))) or dpi_in(exif_of(image))

    def orientation(self, image: Any) -> object:
        return orientation_in(exif_of(image), image.info.get("xmp"))

    def write(self, pages: Iterable[Picture], file: IO[bytes]) -> None:
        first, *others = pages
        if others:
            self._write_animation([first, *others], file)
        else:
            self.write_page(first, file)

    def save_options(self, page: Picture) -> dict[str, Any]:
        """Arguments for Pillow's ``save``."""
        options = {
            "dpi": page.dpi,
            "icc_profile": page.icc,
            "exif": page.notes.exif_for(page.size, page.dpi),
            "xmp": page.notes.xmp_for(page.size),
            "comment": page.notes.comment,
        }
        return {key: value for key, value in options.items() if value}

    def write_page(self, page: Picture, file: IO[bytes]) -> None:
        to_pillow(page).save(file, self.opener.format, **self.save_options(page))

    def _write_animation(self, frames: Sequence[Picture], file: IO[bytes]) -> None:
        # Frames share one canvas. Growing it down and to the right moves no pixel.
        size = np.max([frame.size for frame in frames], axis=0)
        mode = "RGBA" if any(frame.has_alpha for frame in frames) else "RGB"
        images = []
        for frame in frames:
            samples = np.pad(frame.samples, [(0, n) for n in (*(size - frame.size), 0)], "edge")
            if samples.dtype == np.uint16:  # Pillow would clip these, not scale them.
                samples = (samples >> 8).astype(np.uint8)
            images.append(to_pillow(replace(frame, samples=samples, palette=None)).convert(mode))
        options = self.save_options(replace(frames[0], samples=samples))  # At the canvas's size.
        options["duration"] = [frame.options.get("duration", 0) for frame in frames]
        if "loop" in frames[0].options:
            options["loop"] = frames[0].options["loop"]
        images[0].save(file, self.opener.format, save_all=True, append_images=images[1:], **options)
