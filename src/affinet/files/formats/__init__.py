"""One reader and writer for each format. To add a format, write its file and list it here."""

from affinet.files.formats.avif import Avif
from affinet.files.formats.base import Format
from affinet.files.formats.bmp import Bmp
from affinet.files.formats.gif import Gif
from affinet.files.formats.heic import Heic
from affinet.files.formats.jpeg import Jpeg
from affinet.files.formats.pdf import Pdf
from affinet.files.formats.png import Png
from affinet.files.formats.pnm import Pnm
from affinet.files.formats.tiff import Tiff
from affinet.files.formats.webp import WebP

# The first to recognise a file reads it, and an AVIF file may call itself HEIF too.
FORMATS: dict[str, Format] = {
    kind.name: kind() for kind in (Png, Jpeg, Tiff, WebP, Avif, Heic, Bmp, Gif, Pnm, Pdf)
}
# What a folder of examples is searched for. A PDF there is likelier its licence than an example.
IMAGE_FORMATS = {name: kind for name, kind in FORMATS.items() if name != Pdf.name}
FORMAT_NAMES, IMAGE_FORMAT_NAMES = (
    " or ".join(", ".join(names).rsplit(", ", 1)) for names in (FORMATS, IMAGE_FORMATS)
)
