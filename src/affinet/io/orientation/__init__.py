"""Lossless quarter turns, made by rewriting a file's orientation and nothing else.

The compressed pixels, gain maps, videos and maker notes keep their bytes. Face regions and crop
values need no change, since they refer to the pixels as stored. Imaging libraries cannot do this
job: they write all of a file's metadata anew, and drop or move what they do not understand.
"""

import struct
from collections.abc import Callable, Sequence
from typing import IO

from affinet.io.orientation.containers import rotate_jpeg, rotate_tiff, rotate_webp
from affinet.io.orientation.heif import rotate_avif, rotate_heic

__all__ = ["can_reorient", "reorient"]

_ROTATORS: dict[str, Callable[[bytearray, Sequence[int]], None]] = {
    "JPEG": rotate_jpeg,
    "TIFF": rotate_tiff,
    "WebP": rotate_webp,
    "HEIC": rotate_heic,
    "AVIF": rotate_avif,
}


def can_reorient(format_name: str) -> bool:
    """Whether :func:`reorient` takes files of this format."""
    return format_name in _ROTATORS


def reorient(
    source: IO[bytes], format_name: str, quarter_turns: Sequence[int], target: IO[bytes]
) -> None:
    """Copy ``source`` to ``target``, with an orientation that displays each page rotated.

    Args:
        quarter_turns: For each page, the clockwise quarter turns to add to how it is displayed now.

    Raises:
        ValueError: The orientation of this file cannot be rewritten. Nothing has been written.
    """
    if not can_reorient(format_name):
        raise ValueError(
            f"the orientation can be rewritten in {', '.join(_ROTATORS)}, but not in {format_name}"
        )
    source.seek(0)
    data, turns = bytearray(source.read()), [count % 4 for count in quarter_turns]
    try:
        if any(turns):
            _ROTATORS[format_name](data, turns)
    except (ValueError, LookupError, struct.error) as error:
        cause = error if isinstance(error, ValueError) else "its structure is damaged"
        raise ValueError(
            f"its orientation cannot be rewritten, because {cause}. --turn-pixels rotates the "
            "pixels instead"
        ) from error
    target.write(data)
