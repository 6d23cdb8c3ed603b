"""Saving pictures as they are, through the writer of their own format."""

from affinet.io.formats import FORMATS


def write_pages(path, pages):
    pages = list(pages)
    with path.open("w+b") as file:
        return FORMATS[pages[0].format].write(pages, file)
