"""PDFs through `an.straighten`, with the shipped model."""

import numpy as np
import pytest
from pdf_files import as_bytes, image_streams, new_pdf, reopened, scanned, wrong_pixels
from PIL import Image
from text_pages import miss, page, turned

import affinet as an

ANGLES = [0, 90, 3.5, -172, 38]


def straightened(pdf, folder, **options):
    (source := folder / "a.pdf").write_bytes(as_bytes(pdf))
    results = an.straighten(source, folder / "out", model="text", quiet=True, **options)
    assert all(isinstance(one, an.PageResult) for one in results), results
    return results, source, folder / "out" / "a.pdf"


def look(path, number):
    return Image.fromarray((an.read_image(path, number)[0] * 255).byte().numpy())


def test_scans_of_mixed_sizes_come_out_upright_with_the_same_images(tmp_path):
    pdf = scanned(*(turned(page(), angle) for angle in ANGLES))
    results, source, result = straightened(pdf, tmp_path)
    assert [one.changed for one in results] == [False, True, True, True, True]
    assert max(miss(one.angle, angle) for one, angle in zip(results, ANGLES, strict=True)) < 0.3
    assert image_streams(result.read_bytes()) == image_streams(source.read_bytes())
    with reopened(result.read_bytes()) as new:
        assert [one.obj.get("/Rotate", 0) for one in new.pages] == [0, 90, 0, 180, 0]
    again = an.straighten(result, model="text", quiet=True)
    assert max(abs(one.angle) for one in again) < 0.3


@pytest.mark.parametrize("options", [{}, {"size": (300, 500)}], ids=str)
def test_the_matrix_takes_read_images_pixels_to_the_results(options, tmp_path):
    scan = turned(page(), 20).convert("RGB")
    scan.paste((255, 0, 0), (20, 30, 40, 50))
    pdf = scanned(scan)
    pdf.pages[0].Rotate = 90
    (found,), source, result = straightened(pdf, tmp_path, **options)

    def mark(path):
        red, green, _ = an.read_image(path).numpy()
        return np.argwhere(red - green > 0.5).mean(0)[::-1]

    # A result is read at its scan's resolution, which a zoom has changed.
    zoom = np.linalg.det(found.matrix) ** 0.5
    expected = (np.array(found.matrix) @ [*mark(source), 1])[:2]
    assert (mark(result) + 0.5) * zoom - 0.5 == pytest.approx(expected, abs=1)


def test_a_wrong_rotate_is_undone(tmp_path):
    pdf = scanned(page())
    pdf.pages[0].Rotate = 270
    _, _, result = straightened(pdf, tmp_path)
    assert wrong_pixels(page().convert("RGB"), look(result, 1).convert("RGB"), 0) == 0


WORDS = b"BT /F 12 Tf 60 150 Td (Some words) Tj ET"


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({}, [None] * 3),
        ({"correct": "quarter-turns", "canvas": "crop"}, [None] * 3),
        ({"correct": "skew"}, ["straight"] * 3),
        ({"max_angle": 100}, [None, "past a limit", None]),
    ],
    ids=str,
)
def test_a_typeset_page_gets_exact_quarter_turns_as_the_settings_allow(options, reasons, tmp_path):
    pdf = new_pdf(*[WORDS] * 3)
    for one, rotate in zip(pdf.pages, (90, 180, 270), strict=True):
        one.Rotate = rotate
    results, _, result = straightened(pdf, tmp_path, **options)
    assert [one.angle for one in results] == [-90, 180, 90]
    assert [one.reason for one in results] == reasons
    with reopened(result.read_bytes()) as new:
        assert [one.Rotate == 0 for one in new.pages] == [why is None for why in reasons]
        assert {one.Contents.read_bytes() for one in new.pages} == {WORDS}


@pytest.mark.parametrize("name", ["digits", "text"])
def test_only_a_model_of_pages_takes_a_typeset_page_on_trust(name, tmp_path):
    new_pdf(WORDS).save(path := tmp_path / "a.pdf")
    canon, looks = an.load(name), []
    canon.network.register_forward_hook(lambda *_: looks.append(1))
    an.straighten(path, model=canon, quiet=True)
    assert bool(looks) == (name == "digits")


def test_a_file_with_nothing_to_change_is_copied(tmp_path):
    pdf = scanned(page())
    # The slanted ink outweighs the level, as a watermark or a chart's labels may.
    slanted = b"".join(
        b"BT /F 9 Tf 0.87 0.5 -0.5 0.87 20 %d Tm (the quick brown fox jumps over a dog) Tj ET " % y
        for y in range(10, 200, 12)
    )
    level = b"BT 0.9 g /F 9 Tf 5 290 Td (a pale line of text that runs across the page) Tj ET "
    other = new_pdf(slanted + level * 20, b"")
    pdf.pages.extend(other.pages)
    results, source, result = straightened(as_bytes(pdf) + b"% the end\n", tmp_path)
    assert [one.reason for one in results] == ["straight", "straight", "no text"]
    assert result.read_bytes() == source.read_bytes()
