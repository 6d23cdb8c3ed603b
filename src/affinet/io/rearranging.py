"""Quarter turns, flips and crops of ``(H, W, C)`` samples, which lose nothing."""

import cv2
import numpy as np

_STRIP = 32  # Rows that are rotated at once, so that they stay in the cache.
_PIXEL_BYTES = (1, 2, 3, 4, 6, 8, 12, 16)  # The sizes of the pixels that OpenCV transposes.


def filled(size: tuple[int, int], pixel: np.ndarray) -> np.ndarray:
    result = np.empty((*size, len(pixel)), pixel.dtype)
    result[:] = np.tile(pixel, (size[1], 1))  # NumPy is slow over a short innermost axis.
    return result


def rearranged(
    samples: np.ndarray, matrix: np.ndarray, size: tuple[int, int], background: np.ndarray
) -> np.ndarray:
    """Through a ``(3, 3)`` matrix that moves whole pixels. It may give a view of the samples."""
    samples, target = samples if matrix[0, 0] else samples.swapaxes(0, 1), []
    for axis, (x, y, shift) in enumerate(matrix[1::-1].astype(int).tolist()):
        length = samples.shape[axis]
        if x + y < 0:
            samples, shift = np.flip(samples, axis), shift - length + 1
        first, last = (min(max(end, 0), size[axis]) for end in (shift, shift + length))
        before = (slice(None),) * axis
        samples = samples[*before, max(first - shift, 0) :][*before, : last - first]
        target.append(slice(first, last))
    if samples.shape[:2] == size:
        return samples
    result = filled(size, background.astype(samples.dtype))
    _copy(samples, result[*target])
    return result


def _with_bytes(strip: np.ndarray, count: int) -> np.ndarray:
    """Pixels of three bytes padded to four, or the reverse."""
    if (strip := np.atleast_3d(strip)).shape[2] == count:
        return strip
    return cv2.cvtColor(strip, cv2.COLOR_RGB2RGBA if count == 4 else cv2.COLOR_RGBA2RGB)


def _copy(samples: np.ndarray, target: np.ndarray) -> None:
    """As ``target[:] = samples``, which is slow where the samples are a flipped or turned view."""
    pixel = samples.shape[2] * samples.itemsize
    is_turned = abs(samples.strides[0]) == pixel != abs(samples.strides[1])
    is_packed = abs(samples.strides[not is_turned]) == pixel
    is_packed &= samples.strides[2] == samples.itemsize or samples.shape[2] == 1
    if not (is_packed and pixel in _PIXEL_BYTES and samples.size):
        target[:] = samples
        return
    if samples.strides[0] < 0:
        samples, target = samples[::-1], target[::-1]
    is_mirrored, target = samples.strides[1] < 0, target.view(np.uint8)
    strip: np.ndarray
    for top in range(0, len(samples), _STRIP):
        strip = samples[top : top + _STRIP, :: -1 if is_mirrored else 1].view(np.uint8)
        if is_turned:  # Four bytes are transposed several times faster than three.
            strip = cv2.transpose(_with_bytes(strip.swapaxes(0, 1), pixel + (pixel == 3)))
        strip = cv2.flip(strip, 1) if is_mirrored else strip
        target[top : top + _STRIP] = _with_bytes(strip, target.shape[2])


def contiguous(samples: np.ndarray) -> np.ndarray:
    """As ``np.ascontiguousarray``, but quick for a page whose orientation was applied as a view."""
    if samples.flags.c_contiguous and min(samples.strides) >= 0:
        return samples
    _copy(samples, result := np.empty(samples.shape, samples.dtype))
    return result
