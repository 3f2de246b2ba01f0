"""The sizes that the engine works with, from a device's profile and its memory limit."""

from dataclasses import dataclass

from taskgraph.plan.profile import Profile
from taskgraph.units import UNLIMITED, GiB, KiB, MiB


@dataclass(frozen=True)
class Tuning:
    profile: Profile
    limit: int | None
    overhead: int
    """The bytes that the backend holds for itself."""
    ring: int
    """How much staging of one size each direction aims at."""
    piece: int
    """The most that one staging block holds."""
    look_ahead: int
    """The most that a scope allocates out of turn, while its oldest segment is delayed."""
    pool: int
    batch_seconds: float
    batch_kernels: int
    window_seconds: float
    """How far the engine issues ahead. It must outlast the 5 ms for which a busy thread keeps the GIL."""


def tune(profile: Profile, limit: int | None, overhead: int, value_alignment: int) -> Tuning:
    room = UNLIMITED if limit is None else limit
    scale = 4 if profile.software else 1
    return Tuning(
        profile=profile,
        limit=limit,
        overhead=overhead,
        ring=min(room // 4, 128 * MiB // scale),
        piece=1 << min(room // 16, 32 * MiB // scale).bit_length() - 1,
        look_ahead=min(room * 3 // 8, 256 * MiB // scale),
        pool=GiB // scale if limit is None else limit,
        batch_seconds=0.004 * scale,
        batch_kernels=min(256, 20 * KiB // value_alignment),  # so that three batches' values fit in transit
        window_seconds=0.04 * scale,
    )
