"""OpenCV's ways to find a reference in a frame. Each gives 3 x 3 matrices to the frame's pixels."""

from functools import cached_property

import cv2
import numpy as np
from part_views import corners_of, mapped

_ASIFT_PIXELS = 1_000_000  # Larger images are reduced for ASIFT, as its authors' program does too.
_LEAST_INLIERS = {"similarity": 5, "affine": 6, "projective": 10}


def grey(image: np.ndarray) -> np.ndarray:
    """In 8 bits. Deeper images are stretched to that range."""
    image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    if image.dtype == np.uint8:
        return image
    return cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def _resizing(zoom: float) -> np.ndarray:
    return np.array([[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2], [0, 0, 1]])


class Keypoints:
    """SIFT or ASIFT, with RootSIFT descriptors, Lowe's ratio test at 0.8 and RANSAC at 3 px."""

    def __init__(self, reference: np.ndarray, group: str, asift: bool = False) -> None:
        self.reference, self.group, self.asift = reference, group, asift
        sift = cv2.SIFT.create(enable_precise_upscale=True)
        self.detector = cv2.AffineFeature.create(sift) if asift else sift

    def _described(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        image = grey(image)
        zoom = min(1, (_ASIFT_PIXELS / image.size) ** 0.5) if self.asift else 1
        image = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        found, descriptors = self.detector.detectAndCompute(image, None)
        if len(found) < 2:
            return np.zeros((0, 2)), np.zeros((0, 128), np.float32)
        points = mapped(_resizing(1 / zoom), [one.pt for one in found])
        return points, np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6))

    @cached_property
    def known(self) -> tuple[np.ndarray, cv2.DescriptorMatcher]:
        """The reference's keypoints, and their index. This is not part of a frame's time."""
        points, descriptors = self._described(self.reference)
        matcher = cv2.FlannBasedMatcher({"algorithm": 1, "trees": 4}, {"checks": 48})
        if len(points):
            matcher.add([descriptors])
            matcher.train()
        return points, matcher

    def __call__(self, frame: np.ndarray, most: int = 1) -> list[np.ndarray]:
        """For several parts, RANSAC runs again on the matches that lie outside those found."""
        (known, matcher), (points, descriptors) = self.known, self._described(frame)
        if not (len(known) and len(points)):
            return []
        pairs = matcher.knnMatch(descriptors, 2)
        good = [best for best, second in pairs if best.distance < 0.8 * second.distance]
        if most == 1 and not self.asift:  # Many matches to one point make RANSAC collapse.
            good = list({x.trainIdx: x for x in sorted(good, key=lambda x: -x.distance)}.values())
        sources, targets = known[[x.trainIdx for x in good]], points[[x.queryIdx for x in good]]
        found, least = [], _LEAST_INLIERS[self.group]
        while len(found) < most and len(sources) >= least:
            if self.group == "projective":
                matrix, inliers = cv2.findHomography(sources, targets, cv2.RANSAC, 3, None, 20_000)
            else:
                shears = self.group == "affine"
                fit = cv2.estimateAffine2D if shears else cv2.estimateAffinePartial2D
                matrix, inliers = fit(sources, targets, maxIters=20_000)
                matrix = None if matrix is None else np.r_[matrix, [[0, 0, 1]]]
            if matrix is None or inliers.sum() < least or abs(np.linalg.det(matrix)) < 1e-9:
                break
            found.append(matrix)
            back = mapped(np.linalg.inv(matrix), targets)
            is_outside = ((back < 0) | (back > corners_of(self.reference)[2])).any(1)
            left = is_outside & (inliers.ravel() == 0)
            sources, targets = sources[left], targets[left]
        return found


class Rotations:
    """`matchTemplate` at every 5° on small copies, and then at every 0.5° near each peak."""

    def __init__(self, reference: np.ndarray, side: int = 48) -> None:
        self.reference = grey(reference)
        self.zoom = min(1, side / self.reference.size**0.5)

    def _placed(self, angle: float, centre: np.ndarray) -> np.ndarray:
        middle = corners_of(self.reference)[2] / 2
        matrix = np.r_[cv2.getRotationMatrix2D(middle.tolist(), angle, 1), [[0, 0, 1]]]
        matrix[:2, 2] += centre - middle
        return matrix

    def _scores(
        self, frame: np.ndarray, template: np.ndarray, matrix: np.ndarray, reach: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """For shifts of a placed template, with the matrix from each shift to the frame."""
        matrix = matrix @ [[1, 0, -reach], [0, 1, -reach], [0, 0, 1]]
        size = np.add(template.shape[::-1], 2 * reach).tolist()
        seen = cv2.warpAffine(
            frame, matrix[:2], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        )
        return cv2.matchTemplate(seen, template, cv2.TM_CCOEFF_NORMED), matrix

    def _peaks(self, frame: np.ndarray, least: float) -> list[tuple[float, float, np.ndarray]]:
        small, template = (
            cv2.resize(x, None, fx=self.zoom, fy=self.zoom, interpolation=cv2.INTER_AREA)
            for x in (frame, self.reference)
        )
        peaks, middle = [], corners_of(template)[2] / 2
        for angle in range(0, 360, 5):
            turn = np.r_[cv2.getRotationMatrix2D((0, 0), -angle, 1), [[0, 0, 1]]]
            corners = mapped(turn, corners_of(small))
            turn[:2, 2] -= corners.min(0)
            size = np.maximum(np.ptp(corners, axis=0) + 1, template.shape[::-1]).astype(int)
            turned = cv2.warpAffine(small, turn[:2], size.tolist())
            scores = cv2.matchTemplate(turned, template, cv2.TM_CCOEFF_NORMED)
            back = _resizing(1 / self.zoom) @ np.linalg.inv(turn)
            for y, x in np.argwhere(
                (scores == cv2.dilate(scores, np.ones((5, 5)))) & (scores > least)
            ):
                peaks.append((scores[y, x], angle, mapped(back, [middle + np.array([x, y])])[0]))
        return sorted(peaks, key=lambda peak: -peak[0])

    def scored(self, frame: np.ndarray, most: int, least: float) -> list[tuple[float, np.ndarray]]:
        """Scores and matrices, best first. Centres are at least 0.3 of the shorter side apart."""
        frame, found, centres = grey(frame), [], []
        reach, apart = round(1.5 / self.zoom) + 1, 0.3 * min(self.reference.shape)
        for _, angle, centre in self._peaks(frame, least):
            if len(found) == most or any(np.linalg.norm(centre - x) < apart for x in centres):
                continue
            options = []
            for near in angle + np.arange(-2.5, 3, 0.5):
                scores, matrix = self._scores(
                    frame, self.reference, self._placed(near, centre), reach
                )
                _, score, _, (x, y) = cv2.minMaxLoc(scores)
                options.append((score, matrix @ [[1, 0, x], [0, 1, y], [0, 0, 1]]))
            found.append(max(options, key=lambda option: option[0]))
            centres.append(centre)
        return sorted(found, key=lambda one: -one[0])

    def __call__(self, frame: np.ndarray, most: int = 1) -> list[np.ndarray]:
        return [matrix for _, matrix in self.scored(frame, most, 0.5)]
