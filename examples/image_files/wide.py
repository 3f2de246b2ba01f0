"""Shows a picture of 64-bit samples as float32, a region at a time, since most devices lack such types."""

import numpy as np

from .pictures import Array, Picture, convert

Region = tuple[slice, ...]


class Narrowed:
    """A source to read from. Samples that are not to be filtered read as NaN."""

    dtype = np.dtype(np.float32)

    def __init__(self, source: Picture) -> None:
        self.source = source
        self.shape = source.channels().shape

    def __getitem__(self, region: Region) -> Array:
        stored = self.source.channels()[region]
        kept = self.source.holes(stored)
        if self.source.alpha and region[2].stop == self.shape[2]:
            kept[..., -1] = True
        convert(np.where(kept, np.nan, stored), narrow := np.empty(stored.shape, self.dtype))
        return narrow


class Widened:
    """A target to write the filtered values of `before` to."""

    def __init__(self, before: Narrowed, target: Picture) -> None:
        self._before, self._target = before, target
        self.shape, self.dtype = before.shape, before.dtype

    def __setitem__(self, region: Region, values: Array) -> None:
        stored, into = self._before.source.channels()[region], self._target.channels()[region]
        # Only the change is taken from the device, so the bits that float32 lacks are not lost.
        change = np.nan_to_num(np.subtract(values, self._before[region], dtype=float), copy=False)
        is_same = change == 0
        convert(np.add(stored, change, out=change), into)
        np.copyto(into, stored, where=is_same)
        if (nodata := self._target.nodata) is not None:
            hit = (into == nodata) & (stored != nodata)
            into[hit] = _next_towards(into[hit], stored[hit])


def _next_towards(values: Array, goals: Array) -> Array:
    if values.dtype.kind == "f":
        return np.nextafter(values, goals)
    return np.where(goals > values, values + 1, values - 1)
