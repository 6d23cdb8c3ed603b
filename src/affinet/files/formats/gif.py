"""GIF."""

from dataclasses import replace
from typing import IO, Any

from PIL import GifImagePlugin

from affinet.files.formats.pillow import PillowFormat
from affinet.files.picture import Picture


class Gif(PillowFormat):
    name = "GIF"
    suffixes = (".gif",)
    signature = rb"GIF8[79]a"
    opener = GifImagePlugin.GifImageFile
    longest_side = 65535

    def save_options(self, page: Picture) -> dict[str, Any]:
        # Clear each frame, or it shows through the next.
        return {"disposal": 2, "comment": page.notes.comment}

    def write_page(self, page: Picture, file: IO[bytes]) -> None:
        if page.mode == "LA":  # Pillow would drop the alpha.
            page = replace(page, samples=page.samples[..., [0, 0, 0, 1]], mode="RGBA")
        super().write_page(page, file)
