"""One reader and writer for each format. To add a format, write its file and list it here."""

from affinet.io.formats.base import Format
from affinet.io.formats.bmp import Bmp
from affinet.io.formats.gif import Gif
from affinet.io.formats.heif import Avif, Heic
from affinet.io.formats.jpeg import Jpeg
from affinet.io.formats.pdf import Pdf
from affinet.io.formats.png import Png
from affinet.io.formats.pnm import Pnm
from affinet.io.formats.tiff import Tiff
from affinet.io.formats.webp import WebP

# The first to recognise a file reads it, and an AVIF file may call itself HEIF too.
FORMATS: dict[str, Format] = {
    kind.name: kind() for kind in (Png, Jpeg, Tiff, WebP, Avif, Heic, Bmp, Gif, Pnm, Pdf)
}
# What a folder of examples is searched for. A PDF there is likelier its licence than an example.
IMAGE_FORMATS = {name: kind for name, kind in FORMATS.items() if name != Pdf.name}
FORMAT_NAMES, IMAGE_FORMAT_NAMES = (
    " or ".join(", ".join(names).rsplit(", ", 1)) for names in (FORMATS, IMAGE_FORMATS)
)
