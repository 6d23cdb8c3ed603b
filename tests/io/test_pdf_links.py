"""What lies on a PDF page, or points into it, follows the content."""

import numpy as np
import pikepdf
import pytest
from pdf_files import (
    SHAPES,
    as_bytes,
    colour_at,
    new_pdf,
    on_screen,
    reopened,
    rewritten,
    shown,
    wrong_pixels,
)
from pikepdf import Array, Dictionary, Name

BLUE, RED = (0, 0, 255), (255, 0, 0)
INSIDE = [23, 33, 77, 47]  # Of the page's blue bar.
QUAD = [23, 47, 77, 47, 23, 33, 77, 33]


def annotated(kind, pdf=None, **entries):
    pdf = pdf or new_pdf()
    entries = {"Rect": INSIDE, "F": 4, **entries}
    annotation = pdf.make_indirect(Dictionary(Type=Name.Annot, Subtype=Name(kind), **entries))
    annots = pdf.make_indirect(Array([annotation]))
    for page in pdf.pages:
        page.Annots = annots
    return pdf


def appearance(pdf, **entries):
    return pdf.make_stream(b"1 0 0 rg 5 5 20 4 re 5 5 4 10 re f", BBox=[5, 5, 25, 15], **entries)


def points(values):
    return np.array(list(map(float, values))).reshape(-1, 2)


def all_blue(pdf, values, index=0):
    return all(colour_at(pdf, point, index) == BLUE for point in points(values))


@pytest.mark.parametrize("degrees", [6, 90, 200])
@pytest.mark.parametrize("quad", [{}, {"QuadPoints": QUAD}], ids=["rect", "quad"])
def test_a_link_covers_the_same_ink(quad, degrees):
    action = Dictionary(S=Name.URI, URI="https://example.org")
    source = annotated("/Link", A=action, Border=[0, 0, 0], **quad)
    result = reopened(rewritten(source, degrees))
    (link,) = result.pages[0].Annots
    assert link.A.URI == "https://example.org"
    area = link.get("/QuadPoints", link.Rect)
    assert all_blue(result, area)
    assert points(link.Rect).tolist() == [
        points(area).min(0).tolist(),
        points(area).max(0).tolist(),
    ]


@pytest.mark.parametrize(
    ("kind", "key"), [("/Highlight", "QuadPoints"), ("/Polygon", "Vertices"), ("/Line", "L")]
)
def test_the_points_of_markup_move(kind, key):
    result = reopened(rewritten(annotated(kind, F=2, **{key: QUAD}), 25))
    assert all_blue(result, result.pages[0].Annots[0][f"/{key}"])


def test_ink_moves():
    result = reopened(rewritten(annotated("/Ink", F=2, InkList=[QUAD[:4], QUAD[4:]]), 25))
    assert all(all_blue(result, stroke) for stroke in result.pages[0].Annots[0].InkList)


@pytest.mark.parametrize("matrix", [[1, 0, 0, 1, 0, 0], [0, 1, -1, 0, 7, 7], [4, 3, -3, 4, 0, 0]])
@pytest.mark.parametrize("states", [False, True])
def test_an_appearance_turns_with_the_page(matrix, states):
    pdf = new_pdf()
    look = appearance(pdf, Matrix=matrix)
    looks = {"AP": Dictionary(N=Dictionary(On=look)), "AS": Name.On}
    annotated("/Stamp", pdf, Rect=[60, 90, 180, 170], **(looks if states else {"AP": {"/N": look}}))
    assert RED in {colour for _, colour in shown(pdf).getcolors(1 << 20)}
    once = rewritten(pdf, 110)
    assert wrong_pixels(shown(pdf), shown(once), 110) == 0
    assert wrong_pixels(shown(pdf), shown(rewritten(once, 15)), 125) == 0


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("/Square", {"IC": [1, 0, 0]}),
        ("/Square", {"BS": Dictionary(W=4), "CA": 0.6}),
        ("/Circle", {"IC": [0, 1, 0], "Border": [0, 0, 2]}),
        ("/Highlight", {"QuadPoints": [20, 55, 180, 55, 20, 35, 180, 35]}),
    ],
)
def test_an_annotation_without_an_appearance_covers_the_same_content(kind, entries):
    pdf = annotated(kind, Rect=[12, 35, 180, 55], C=[1, 0, 0], **entries)
    assert shown(pdf) != shown(new_pdf())
    assert wrong_pixels(shown(pdf), shown(rewritten(pdf, 8)), 8) == 0


@pytest.mark.parametrize(
    ("kind", "heights"),
    [("/Underline", (33, 35)), ("/Squiggly", (33, 37)), ("/StrikeOut", (39, 41))],
)
@pytest.mark.parametrize("quad", [QUAD, [23, 33, 77, 33, 77, 47, 23, 47]], ids=["Acrobat", "ISO"])
def test_a_line_through_text_runs_along_it(kind, heights, quad):
    back = rewritten(annotated(kind, C=[1, 0, 0], QuadPoints=quad), 12, keep=True)
    red = np.asarray(shown(back).rotate(12, fillcolor="white"), int)
    rows, columns = np.nonzero(red[..., 0] - red[..., 1] > 100)
    assert heights[0] - 1 <= 300 - rows.max() / 2 <= 300 - rows.min() / 2 <= heights[1] + 1
    assert np.ptp(columns) / 2 == pytest.approx(54, abs=2)


@pytest.mark.parametrize("quad", [{}, {"QuadPoints": QUAD}], ids=["rect", "quad"])
def test_a_redaction_erases_as_much_as_before_and_no_neighbour(quad):
    result = reopened(rewritten(annotated("/Redact", **quad), 7))
    slices = points(result.pages[0].Annots[0].QuadPoints).reshape(-1, 4, 2)
    sides = slices[:, 1:3] - slices[:, :1]
    assert abs(np.linalg.det(sides)).sum() == pytest.approx(54 * 14, rel=1e-3)
    # Even the level box around each slice stays on the bar, which is 3 points larger all round.
    for (left, bottom), (right, top) in zip(slices.min(1), slices.max(1), strict=True):
        assert all_blue(result, [left, bottom, left, top, right, bottom, right, top])


def test_an_annotation_that_cannot_be_rotated_keeps_its_size():
    result = reopened(rewritten(annotated("/Stamp", Name=Name.Draft), 12))
    assert np.ptp(points(result.pages[0].Annots[0].Rect), 0) == pytest.approx([54, 14], abs=0.01)


def test_an_annotation_that_the_crop_hid_stays_hidden():
    pdf = new_pdf(CropBox=[0, 0, 100, 300])
    annotated("/Stamp", pdf, Rect=[102, 100, 160, 200], AP=Dictionary(N=appearance(pdf)))
    assert wrong_pixels(shown(pdf), shown(rewritten(pdf, 30)), 30) == 0


def test_an_annotation_on_several_pages_follows_each():
    source = annotated("/Link", new_pdf(*[SHAPES] * 3), F=2)
    result = reopened(rewritten(source, 20, None, -20))
    assert list(result.pages[1].Annots[0].Rect) == INSIDE
    assert all(all_blue(result, result.pages[n].Annots[0].QuadPoints, n) for n in (0, 2))


def test_a_field_moves_stays_level_and_is_still_the_forms():
    pdf = new_pdf()
    annotated("/Widget", pdf, FT=Name.Tx, T="name", V="Ada", AP=Dictionary(N=appearance(pdf)))
    pdf.Root.AcroForm = Dictionary(Fields=[pdf.pages[0].Annots[0]])
    result = reopened(rewritten(pdf, 12))
    (field,) = result.Root.AcroForm.Fields
    assert (field.objgen, field.V) == (result.pages[0].Annots[0].objgen, "Ada")
    low, high = points(field.Rect)
    assert high - low == pytest.approx([54, 14], abs=0.01)
    assert colour_at(result, low + 2) == RED
    del result.pages[0].Annots
    assert all_blue(result, (low + high) / 2)


def test_malformed_annotations_are_passed_over():
    pdf = annotated("/Ink", InkList=[[1, 2, 3], Name.x, 4], QuadPoints=["a", 1], AP=7, F="x")
    pdf.pages[0].Annots.extend([None, 3, Dictionary(Subtype=Name.Link, Rect=[1, 2])])
    result = reopened(rewritten(pdf, 5))
    assert len(result.pages[0].Annots) == 2


def with_destinations(*view, **attributes):
    """A file with that destination in each place where one can be."""
    pdf = new_pdf(**attributes)

    def destination():
        return Array([pdf.pages[0].obj, Name(view[0]), *view[1:]])

    shared = pdf.make_indirect(destination())
    with pdf.open_outline() as outline:
        outline.root.append(pikepdf.OutlineItem("bookmark", shared))
    pdf.Root.OpenAction = shared
    pdf.Root.Dests = Dictionary(old=destination())
    pdf.Root.Names = Dictionary(Dests=Dictionary(Names=["new", Dictionary(D=destination())]))
    return annotated("/Link", pdf, F=2, A=Dictionary(S=Name.GoTo, D=destination()))


def the_destination(pdf):
    root = pdf.Root
    found = [root.Outlines.First.Dest, root.OpenAction, root.Dests.old, root.Names.Dests.Names[1].D]
    found.append(pdf.pages[0].Annots[0].A.D)
    assert {one[0].objgen for one in found} == {pdf.pages[0].obj.objgen}
    assert len({one.unparse(resolved=True) for one in found}) == 1
    return list(found[0])[1:]


@pytest.mark.parametrize("degrees", [15, 90, 195])
def test_destinations_land_on_the_same_ink(degrees):
    result = reopened(rewritten(with_destinations("/XYZ", 25, 45, 2), degrees))
    kind, x, y, zoom = the_destination(result)
    assert (kind, zoom) == (Name.XYZ, 2)
    assert all_blue(result, [x, y])
    result = reopened(rewritten(with_destinations("/FitR", *INSIDE), degrees))
    assert all_blue(result, points(the_destination(result)[1:]).mean(0))


def test_a_destination_with_one_coordinate_moves_with_the_middle_of_its_line():
    result = reopened(rewritten(with_destinations("/FitH", 150), 20))
    assert abs(the_destination(result)[1] - result.pages[0].MediaBox[3] / 2) < 1


@pytest.mark.parametrize("rotate", [0, 90])
@pytest.mark.parametrize("degrees", [4, 90, 180, 266])
@pytest.mark.parametrize("view", [("/XYZ", 0, 300, None), ("/FitH", 300), ("/XYZ", None, 999, 0)])
def test_a_bookmark_to_the_top_of_a_page_still_leads_to_the_top(view, degrees, rotate):
    result = reopened(rewritten(with_destinations(*view, Rotate=rotate), degrees))
    kind, *values = the_destination(result)
    x, y = values[:2] if kind == Name.XYZ else (0, values[0])
    assert abs(on_screen(result, (x or 0, y))[1]) <= 1


@pytest.mark.parametrize("view", [("/Fit",), ("/XYZ", None, None, None), ("/FitH", None)])
def test_a_destination_without_coordinates_is_kept(view):
    assert the_destination(reopened(rewritten(with_destinations(*view), 100))) == list(view)


@pytest.mark.skipif(not hasattr(pikepdf, "explicit_conversion"), reason="needs pikepdf 10.1")
def test_pikepdfs_conversion_mode_changes_nothing():
    pdf = with_destinations("/XYZ", 25, 45.5, 2, UserUnit=2, ArtBox=[20, 30.5, 80, 50])
    pdf.pages[0].Annots.extend(
        [
            Dictionary(Subtype=Name.Stamp, Rect=INSIDE, F=16, AP=Dictionary(N=appearance(pdf))),
            Dictionary(Subtype=Name.Square, Rect=INSIDE, CA=0.5, BS=Dictionary(W=3)),
            Dictionary(Subtype=Name.Ink, Rect=INSIDE, InkList=[QUAD, [True, "1"]]),
        ]
    )
    source = as_bytes(pdf)
    with pikepdf.explicit_conversion():
        explicit = rewritten(source, 15)
    assert explicit == rewritten(source, 15)


def test_tags_and_articles_keep_their_content_and_boxes():
    pdf = new_pdf(b"/Figure <</MCID 0>> BDC 0 0 1 rg 20 30 60 20 re f EMC", StructParents=0)
    page, layout = pdf.pages[0].obj, Dictionary(O=Name.Layout, BBox=INSIDE)
    figure = pdf.make_indirect(Dictionary(S=Name.Figure, Pg=page, K=0, A=[layout, 0]))
    pdf.Root.StructTreeRoot = Dictionary(K=figure, ParentTree=Dictionary(Nums=[0, [figure]]))
    page.B = [pdf.make_indirect(Dictionary(P=page, R=INSIDE))]
    result = reopened(rewritten(pdf, 25))
    page, figure = result.pages[0], result.Root.StructTreeRoot.K
    assert figure.Pg.objgen == page.obj.objgen
    assert pikepdf.parse_content_stream(page, "BDC")[0].operands[1].MCID == figure.K
    for box in figure.A[0].BBox, page.B[0].R:
        assert all_blue(result, points(box).mean(0))
