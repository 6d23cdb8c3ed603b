"""GIF."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from PIL import GifImagePlugin

from affinet.io.formats.base import PillowFormat
from affinet.io.picture import Picture

_EXTENSIONS = {"XMP": b"!\xff\x0bXMP DataXMP", "ICC profile": b"!\xff\x0bICCRGBG1012"}


class Gif(PillowFormat):
    name = "GIF"
    suffixes = (".gif",)
    signature = rb"GIF8[79]a"
    opener = GifImagePlugin.GifImageFile
    longest_side = 65535
    holds = frozenset({"comment"})

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        content = file.read()
        names = [name for name, extension in _EXTENSIONS.items() if extension in content]
        for page in super().read(io.BytesIO(content)):
            yield replace(page, metadata=page.metadata.dropping(names))

    def save_options(self, page: Picture) -> dict[str, Any]:
        # Clear each frame, or it shows through the next.
        return {"disposal": 2, "comment": page.metadata.comment}

    def encode_page(self, page: Picture, file: IO[bytes]) -> None:
        if page.mode == "LA":  # Pillow would drop the alpha.
            page = replace(page, samples=page.samples[..., [0, 0, 0, 1]], mode="RGBA")
        super().encode_page(page, file)
