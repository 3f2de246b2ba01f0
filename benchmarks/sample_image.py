"""A large image that is quick to make, and quick to check against SciPy."""

from pathlib import Path

import numpy as np
import scipy.ndimage

BLOCK_ROWS = 251  # a prime, so that tiles do not start where blocks do
BAND = 16


def write_noise(path: Path, side: int) -> None:
    """One block of noise, brighter each time, so that no two rows are alike. Noise shows any lost halo."""
    block = np.random.default_rng(0).integers(0, 256, (BLOCK_ROWS, side, 3), np.uint8)
    header = {"descr": "|u1", "fortran_order": False, "shape": (side, side, 3)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, side, BLOCK_ROWS):
            file.write(block[: side - start].data)
            block += 1


class Bands:
    """Whole rows and whole columns, at each edge and in the middle.

    However the image is cut, they cross every line along which its tiles meet.
    """

    def __init__(self, path: Path, sigma: float, amount: float) -> None:
        image, radius = np.load(path, mmap_mode="r"), int(4 * sigma + 0.5)
        self._places: list[tuple[slice, ...]] = []
        self._plain: list[np.ndarray] = []
        self._sharp: list[np.ndarray] = []
        for axis, length in enumerate(image.shape[:2]):
            whole = (slice(None),) * axis
            for start in (0, (length - BAND) // 2, length - BAND):
                halo = min(radius, start)
                pixels = np.array(image[*whole, start - halo : start + BAND + radius], float)
                blurred = scipy.ndimage.gaussian_filter(pixels, (sigma, sigma, 0), mode="nearest")
                inner = (*whole, slice(halo, halo + BAND))
                self._places.append((*whole, slice(start, start + BAND)))
                self._plain.append(pixels[inner])
                self._sharp.append((pixels + amount * (pixels - blurred))[inner].clip(0, 255))

    def check_copied(self, path: Path, name: str) -> None:
        self._check(path, name, self._plain, 0)

    def check_sharpened(self, path: Path, name: str) -> None:
        """Against unrounded values, since float32 may take one near a half to either side."""
        self._check(path, name, self._sharp, 0.51)

    def _check(self, path: Path, name: str, bands: list[np.ndarray], tolerance: float) -> None:
        image = np.load(path, mmap_mode="r")
        for place, band in zip(self._places, bands, strict=True):
            worst = np.abs(image[place] - band).max()
            if worst > tolerance:
                raise AssertionError(f"{name} is off by {worst:.2f} in {place}")
