"""Sample images, and SciPy's answer for them."""

import numpy as np
import scipy.ndimage

from examples import filter_image


def noise(shape, dtype="u1"):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return random.random(shape).astype(dtype)
    info = np.iinfo(dtype)
    return random.integers(info.min, info.max, shape, dtype.newbyteorder("="), endpoint=True).astype(dtype)


def run(*arguments):
    filter_image.main(["--memory-limit", "1MiB", *arguments])


def assert_sharpened(result, image, alpha=False, sigma=2, nodata=None, axes=(0, 1)):
    assert (result.shape, result.dtype.name) == (image.shape, image.dtype.name)
    valid = np.isfinite(image) & (image != nodata if nodata is not None else True)
    if alpha:
        valid[..., -1] = False
    np.testing.assert_array_equal(result[~valid], image[~valid])
    assert nodata is None or not (result[valid] == nodata).any()

    exact = np.where(valid, image, 0).astype(float)
    total, weight = (
        scipy.ndimage.gaussian_filter(each, sigma, mode="nearest", axes=axes)[valid]
        for each in (exact, 1.0 * valid)
    )
    expected = 2 * exact[valid] - total / weight
    if image.dtype.kind == "f":
        tolerance = max(1e-5, 2 * np.finfo(image.dtype).eps) * max(1, np.abs(exact).max())
    else:
        info = np.iinfo(image.dtype)
        expected, tolerance = expected.clip(info.min, info.max), 0.501 + 2e-6 * info.max
        if nodata is not None:
            tolerance += np.abs(expected - nodata) < tolerance
    np.testing.assert_array_less(np.abs(result[valid] - expected), tolerance)
