"""Two other ways to find the paper in a BGR photo. Each gives four corners, or None."""

from pathlib import Path

import cv2
import numpy as np


def clockwise(corners: np.ndarray) -> np.ndarray:
    offsets = corners - corners.mean(0)
    return corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))].astype(float)


def by_contours(image: np.ndarray) -> np.ndarray | None:
    """The usual OpenCV recipe: the largest contour that simplifies to a convex quadrilateral.

    It tries three edge thresholds and Otsu's, where the recipe has one.
    """
    zoom = 600 / max(image.shape)
    small = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    grey = cv2.GaussianBlur(cv2.cvtColor(small, cv2.COLOR_BGR2GRAY), (5, 5), 0)
    edges = [cv2.Canny(grey, low, 3 * low) for low in (10, 30, 70)]
    masks = [cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3))) for mask in edges]
    masks.append(cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU)[1])
    found = []
    for mask in masks:
        for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            if 0.03 < cv2.contourArea(contour) / grey.size < 0.95:
                polygon = cv2.approxPolyDP(contour, 0.02 * cv2.arcLength(contour, True), True)
                if len(polygon) == 4 and cv2.isContourConvex(polygon):
                    found.append(polygon[:, 0])
    if not found:
        return None
    return clockwise((max(found, key=cv2.contourArea) + 0.5) / zoom - 0.5)


class Scanic:
    """scanic's DocCornerNet, fed as its model card says."""

    def __init__(self, model: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model, options)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        small = cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA)[..., ::-1] / 255
        small = (small - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feed = {self.session.get_inputs()[0].name: small[None].astype(np.float32)}
        coords = next(one for one in self.session.run(None, feed) if one.size == 8)
        return clockwise(coords.reshape(4, 2) * image.shape[1::-1])


def by_longest_sides(corners: np.ndarray) -> np.ndarray:
    """The homography of the usual recipe, in which the longer of two opposite sides sets each."""
    top, right, bottom, left = np.hypot(*(np.roll(corners, -1, 0) - corners).T)
    target = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * [max(top, bottom), max(left, right)]
    return cv2.getPerspectiveTransform(np.float32(corners), np.float32(target))
