"""PDF. PDFium shows the pages and pikepdf edits the file; both are imported on first use."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from affinet.io.correction import Correction, normalised
from affinet.io.formats.base import Format
from affinet.io.picture import Picture

# The key of a page's options that is true unless the page is a single photo.
ONLY_AFFINE = "only affine"


def nearest_affine(correction: Correction) -> Correction:
    """The one that agrees with a homography around the middle of the result."""
    if correction.is_affine:
        return correction
    matrix, linear = normalised(correction.matrix, correction.size)
    middle = (np.array(correction.size[::-1]) - 1) / 2
    offset = middle - linear @ np.linalg.solve(matrix, [*middle, 1])[:2]
    return correction._replace(matrix=np.vstack([np.c_[linear, offset], [0, 0, 1]]))


class Pdf(Format):
    name = "PDF"
    suffixes = (".pdf",)
    signature = rb".*%PDF-"  # Viewers allow junk before the header.

    def read(self, file: IO[bytes]) -> Iterator[Picture]:
        return (page for _, page in self.read_near(file, 1))

    def read_near(self, file: IO[bytes], number: int) -> Iterator[tuple[int, Picture]]:
        from affinet.io.formats.pdf.rendering import rendered_pages

        return rendered_pages(file, number)

    def count_pages(self, file: IO[bytes]) -> int:
        from affinet.io.formats.pdf.rendering import count_pages

        return count_pages(file)

    def check_rewritable(self, file: IO[bytes]) -> None:
        from affinet.io.formats.pdf.opening import check_rewritable

        check_rewritable(file)

    def rewrite(
        self,
        source: IO[bytes],
        pages: Iterable[Picture],
        corrections: Sequence[Correction | None],
        file: IO[bytes],
    ) -> list[str]:
        from affinet.io.formats.pdf.rewriting import rewrite

        if any(corrections):
            return rewrite(source, corrections, file)
        return super().rewrite(source, pages, corrections, file)
