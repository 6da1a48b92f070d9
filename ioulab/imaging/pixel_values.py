"""Bringing deep, float and transparent pixels to 8-bit colour, without losing what shows in them."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
GREY = 114  # of padding, and of what shows through a transparent image
WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)  # the largest value at each bit depth
NO_DATA = -9999  # rasters mark a missing value with this, or with a lower one
LEAST_RANGE = 0.25  # of the bit depth; values in a narrower range are stretched
UNDERSHOOT = 0.1  # of the peak; interpolation gives negative values of up to this size


def to_uint8(array: Array) -> Array:
    """Scale (height, width, channels) values from the bit depth in use, or else stretch their own range.

    Cameras keep 10 to 14 bits in a 16-bit file, which would be near black. A thermal camera's values lie close together
    far from zero, and a radar's may be negative, so no bit depth suits them.
    """
    with np.errstate(over="ignore"):
        values = array.astype(np.float32)
    is_known = np.isfinite(values) & (values > NO_DATA)
    if not is_known.any():
        return np.zeros(array.shape, np.uint8)
    values[~is_known] = 0
    # The extremes may be dead or hot pixels, or an interpolation's overshoot.
    peak = float(np.percentile(values.clip(0), 99.9))
    floor, middle = np.percentile(values[is_known], (0.1, 50))
    black = 0.0
    white = float(next((white for white in WHITES if peak <= 1.25 * white), peak))

    is_measurement = white > 255 or (array.dtype.kind == "f" and array.shape[2] == 1)  # not an 8-bit photo's values
    is_negative = floor < -UNDERSHOOT * peak
    if is_negative or (is_measurement and peak - floor < LEAST_RANGE * white):
        low, high = _range_without_specks(np.where(is_known, values, np.float32(middle)))
        if is_negative or 0 < high - low < LEAST_RANGE * white:
            black = low
            white = high if high > low else low + 1
    scaled = np.where(is_known, (values - np.float32(black)) * np.float32(255 / (white - black)), 0)
    return np.asarray(scaled.clip(0, 255).round(), np.uint8)


def _range_without_specks(values: Array) -> tuple[float, float]:
    """Return the lowest and highest value, single pixels aside. A percentile would cut off a small, hot object."""
    smooth = cv2.medianBlur(np.ascontiguousarray(values), 3)
    return float(smooth.min()), float(smooth.max())


def is_transparency(band: Array) -> bool:
    """Tell whether an image's last band cuts a shape out of it. Otherwise it is opaque, or holds infrared or depth."""
    highest = band.max()
    return bool(band.min() == 0 < highest and ((band == 0) | (band == highest)).mean() > 0.5)


def on_grey(colours: Array, alpha: Array) -> Array:
    """Return uint8 colours as they show on a grey ground, where both black and white ink stand out."""
    opacity = (alpha / np.float32(alpha.max())).astype(np.float32)[..., None]
    return np.asarray((colours * opacity + GREY * (1 - opacity)).round(), np.uint8)
