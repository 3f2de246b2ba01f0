"""The unsharp mask in CuPy, in strips of rows. Pixels travel as bytes, and are converted on the device."""

import cupy
import numpy as np
from cupyx.scipy.ndimage import gaussian_filter

ROWS = 256
"""At 16384 RGB pixels a row, a strip's bytes and its three float32 arrays stay within 256 MiB."""

_unsharp = cupy.ElementwiseKernel(
    "float32 pixel, float32 blurred, float32 amount",
    "uint8 sharp",
    "sharp = (unsigned char)fminf(fmaxf(rintf(pixel + amount * (pixel - blurred)), 0.0f), 255.0f)",
    "unsharp_to_bytes",
)


def sharpen_in_strips(source: np.ndarray, target: np.ndarray, sigma: float, amount: float) -> None:
    radius = int(4 * sigma + 0.5)

    def strip(start: int) -> None:
        top = max(start - radius, 0)
        pixels = cupy.asarray(source[top : start + ROWS + radius]).astype(np.float32)
        blurred = gaussian_filter(pixels, (sigma, sigma, 0), mode="nearest")
        inner = slice(start - top, start - top + ROWS)
        _unsharp(pixels[inner], blurred[inner], np.float32(amount)).get(out=target[start : start + ROWS])

    for start in range(0, len(source), ROWS):
        strip(start)
