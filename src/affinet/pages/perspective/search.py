"""Deciding on a photo's perspective: from the paper's edges, from its content, or not at all."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from affinet.canonical.proposal import Reason
from affinet.geometry.camera import at_own_resolution, front_view, mapped, rectangle_shape
from affinet.pages.corrections import Found, Scope, linear_of
from affinet.pages.perspective.content import Content, find_content
from affinet.pages.perspective.distortion import distortion, turn_at, uncertainty
from affinet.pages.perspective.framing import MOST_ENLARGED, affordable, near_side
from affinet.pages.perspective.marks import Marks, area_of, mark_sheet
from affinet.pages.perspective.outline import CLEAR, SETTLED, Outline, find_outline
from affinet.pages.perspective.photo import Photo, as_grey, framed
from affinet.pages.perspective.surroundings import surroundings_of
from affinet.pages.rules import off_axis
from affinet.pages.votes import background_at

Read = Callable[[Tensor, Scope], tuple[list[Found], Tensor]]
"""Finds the rotations of a flat page, likeliest first, and the colour of its paper."""

_SMALLEST_SIDE = 48
_READ_PIXELS = (1_000_000, 3_500_000)  # The fewest and the most that a front view is read at.
_SURE = 0.75  # The page model's default threshold of confidence.
# These were chosen on validation photos and scans. Angles are in degrees.
_SEEN = 0.3  # The support of an edge that counts.
_PRINTED = 0.3  # The darkness of an edge that may be a printed line.
_MOST_OUT_OF_SQUARE = 15.0
_FLAT = 1.5  # A distortion that hand-cut paper and the scanner's glass may account for.
_WARPED = 2.5  # And one of the print, in a scan of a bound or an old page.
_MILD = 6.0  # A distortion of the paper's outline that its print must not contradict.
_ASKEW = 4.0  # By which print may be rotated on its paper.


class Pose(NamedTuple):
    """One pose of a photo.

    Attributes:
        matrix: The homography, or None if ``found`` says all.
        subject: ``(N, 2)`` points of the photo, around what must stay in view.
        corners: The paper's, clockwise from the top left of the upright page.
    """

    found: Found
    matrix: np.ndarray | None = None
    subject: np.ndarray | None = None
    corners: np.ndarray | None = None


def _turning(degrees: float) -> np.ndarray:
    matrix = np.eye(3)
    matrix[:2, :2] = linear_of(degrees, 0).numpy()
    return matrix


def _is_read(found: Found) -> bool:
    return found.valid and found.reason is not Reason.LINES_DISAGREE and found.confidence >= _SURE


def _is_oriented(found: Found) -> bool:
    return _is_read(found) and not found.levelled_only


def _runs_along(found: Found, turn: float) -> bool:
    """Whether there is legible print, and it is parallel to a side of the front view."""
    return _is_read(found) and off_axis(found.angle - turn) < _ASKEW


class PerspectiveSearch:
    """The search on one ``(C, H, W)`` image, which is float, or uint8 on the CPU."""

    def __init__(self, read: Read, image: Tensor, scope: Scope, focal_length: float | None) -> None:
        self.read, self.image, self.scope, self.focal_length = read, image, scope, focal_length
        self.photo = Photo(image)

    def poses(self) -> tuple[list[Pose], Tensor]:
        """The poses, likeliest first, and the colour of the paper."""
        if self.scope.correct == "quarter-turns" or min(self.photo.size) < _SMALLEST_SIDE:
            poses = None
        elif (outline := self._outline) is None or not self._is_rectangle(outline):
            poses = self._by_content(outline)
        elif self._is_printed(outline):
            poses = self._by_content(None, is_marked=False)
        else:
            poses = self._by_edges(outline)
        if poses and (subject := poses[0].subject) is not None:
            places = torch.from_numpy((subject + 2 * subject.mean(0)) / 3).to(self.image.device)
            return poses, background_at(self.image, places, math.sqrt(area_of(subject)) / 3)
        found, colour = self._plain
        return poses or [Pose(one) for one in found], colour

    @cached_property
    def _plain(self) -> tuple[list[Found], Tensor]:
        """What is found without the option."""
        return self.read(self.image, self.scope)

    @cached_property
    def _marks(self) -> Marks:
        return mark_sheet(self.photo)

    @cached_property
    def _outline(self) -> Outline | None:
        return find_outline(self.photo, self._marks)

    def _is_rectangle(self, outline: Outline) -> bool:
        """Whether all four edges are in the photo, three show, and they may be a rectangle's."""
        if len(outline.supports) < 4 or outline.supports[1] < _SEEN:
            return False
        shape = rectangle_shape(outline.corners, self.photo.size, self.focal_length)
        return shape[1] < _MOST_OUT_OF_SQUARE

    def _is_printed(self, outline: Outline) -> bool:
        """Whether it is a table or a block of text on a larger page, which a crop would spoil."""
        dark = sum(edge.darkness > _PRINTED for edge in outline.edges if edge)
        is_doubtful = dark >= 2 or outline.supports[0] < CLEAR
        return is_doubtful and surroundings_of(self.photo, outline.corners).is_printed_paper

    def _front(self, corners: np.ndarray) -> np.ndarray:
        return front_view(corners, self.photo.size, self.focal_length)

    def _content(self, outline: Outline | None = None, is_marked: bool = True) -> Content | None:
        # Where no edge shows, a small mark may be a block of print on blank paper.
        is_sheet = bool(self._outline and self._outline.clear_edges)
        is_sheet |= area_of(self._marks.sheet()) > 0.15 * math.prod(self.photo.size)
        marks = self._marks if is_marked and is_sheet and self._marks.is_definite else None
        edges = outline.clear_edges if outline else []
        return find_content(self.photo, marks, edges, self.focal_length)

    def _read_front(self, front: np.ndarray, subject: np.ndarray) -> list[Found]:
        """The rotations of the page once its perspective is gone.

        The page keeps the rotation that it has in the photo, so that one which lies square there
        needs more evidence to be flipped.
        """
        kept = _turning(-turn_at(front, subject.mean(0))) @ front
        area = area_of(mapped(kept, subject))
        zoom = min(math.sqrt(np.clip(area, *_READ_PIXELS) / area), 2.5)
        matrix, size = framed(kept, subject, zoom)
        view, beside = as_grey(self.photo.view(matrix, size)), np.ones(size, np.uint8)
        outline = mapped(matrix, subject)
        inner = outline.mean(0) + 0.985 * (outline - outline.mean(0))
        cv2.fillConvexPoly(beside, inner.round().astype(np.int32), 0)
        sample = view[::8, ::8][beside[::8, ::8] == 0]
        np.copyto(view, np.uint8(np.median(sample) if len(sample) else 0), where=beside.view(bool))
        page = torch.from_numpy(view)[None]
        page = page if self.image.is_cpu else page.to(self.image.device) / 255
        return self.read(page, Scope("all", False, 0))[0]

    def _upright(self, found: Found, turn: float) -> tuple[Found, int]:
        """The pose of a front view that rotates by ``turn``, and the quarter turns to add to it."""
        quarters = round((found.angle - turn) / 90)
        angle = math.remainder(turn + 90 * quarters, 360)
        quarters = round(-turn / 90) if self.scope.correct == "skew" else quarters
        return found._replace(angle=angle, valid=True, reason=None), quarters

    def _as_flat(self, corners: np.ndarray, turn: float) -> list[Pose]:
        """The poses that are found without the option, with the paper's corners."""
        return [
            Pose(one, corners=np.roll(corners, round((one.angle - turn) / 90), 0))
            for one in self._plain[0]
        ]

    def _by_edges(self, outline: Outline) -> list[Pose] | None:
        corners, weakest = outline.corners, outline.supports[0]
        front = self._front(corners)
        slant, turn = distortion(front, corners), turn_at(front, corners.mean(0))
        # A file that names a lens is a photo, and so is a small sheet on a desk.
        is_mild = slant < _MILD and self.focal_length is None
        on_plain = is_mild and surroundings_of(self.photo, corners).is_plain
        fills = area_of(corners) > 0.5 * math.prod(self.photo.size)
        may_be_scan = on_plain or (is_mild and fills and off_axis(turn) < _ASKEW)
        if may_be_scan and slant < _FLAT:
            return self._as_flat(corners, turn)
        # An open book's outline is this far from a rectangle even from the front.
        is_bent = any(edge.bow for edge in outline.edges if edge)
        if is_mild and is_bent and slant < _WARPED and _is_oriented(self._plain[0][0]):
            return self._as_flat(corners, turn)

        found = self._read_front(front, corners)
        if slant < _MILD and not _is_oriented(found[0]) and _is_oriented(self._plain[0][0]):
            found = self._plain[0]  # The photo itself may be sharper than its front view.
        agrees = _runs_along(found[0], turn)
        if not agrees and outline.supports[1] < CLEAR and _is_oriented(self._plain[0][0]):
            return self._by_content(None, is_marked=False)
        if (may_be_scan or weakest < SETTLED or not agrees) and (content := self._content()):
            own, error = content.fit.plane.to_front, uncertainty(content)
            off = distortion(own, content.hull, front)
            is_slight = slant < _FLAT + 2 * min(error, 1.25)  # No more than a curl accounts for.
            if may_be_scan and (is_slight or distortion(own, content.hull) + error < off):
                return self._as_flat(corners, turn)
            is_disputed = off > 2 * _FLAT + 3 * error and weakest < SETTLED
            if is_disputed and (by_content := self._by_content(None)):
                return by_content
        shown = max(weakest, _SEEN * (outline.supports[1] > CLEAR))  # Three clear edges suffice.
        if not agrees and shown < _SEEN:
            by_content = self._by_content(outline)
            if by_content or self._plain[0][0].valid:
                return by_content

        if not _is_read(found[0]):  # The edges alone give the smallest rotation.
            sure = float(np.interp(shown, (0, _SEEN, CLEAR), (0, _SURE, 1)))
            found = [
                Found(one.linear, 180 * rank, sure * (rank == 0), levelled_only=True)
                for rank, one in enumerate(found)
            ]
        poses = []
        for one, quarters in (self._upright(one, turn) for one in found):
            upright = np.roll(corners, quarters, 0)
            matrix = affordable(self._front(upright), upright, self.photo.size)
            poses.append(Pose(one, matrix, upright, upright))
        return poses

    def _by_content(self, outline: Outline | None, is_marked: bool = True) -> list[Pose] | None:
        """The outline's clear edges count too. Unless ``is_marked``, the whole photo is read."""
        if (content := self._content(outline, is_marked)) is None:
            return None
        hull, middle = content.hull, content.hull.mean(0)
        front = at_own_resolution(content.fit.plane.to_front, middle)
        turn = turn_at(front, middle)
        may_be_scan = self.focal_length is None and off_axis(turn) < _ASKEW
        least = _WARPED if may_be_scan else _FLAT
        if distortion(front, hull) < least + 1.5 * uncertainty(content):
            return None
        found = self._read_front(front, hull)
        if not _runs_along(found[0], turn):
            return None
        if found[0].levelled_only and not self._marks.is_definite:  # Planks are parallel too.
            return None
        sheet = np.concatenate(
            [hull, near_side(front, self._marks.sheet(0.3), MOST_ENLARGED, middle)]
        )
        subject = cv2.convexHull(sheet.astype(np.float32)).reshape(-1, 2).astype(float)
        return [
            Pose(
                one, affordable(_turning(90 * quarters) @ front, subject, self.photo.size), subject
            )
            for one, quarters in (self._upright(one, turn) for one in found)
        ]
