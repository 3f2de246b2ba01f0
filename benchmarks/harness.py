"""Timing and printing, shared by all sections."""

import importlib.util
import resource
import statistics
import time
from collections.abc import Callable, Mapping

import taskgraph as tg
from taskgraph.units import format_seconds

Runners = dict[str, Callable[[], object]]

KiB, MiB = 1 << 10, 1 << 20
SOFTWARE = tg.devices()[0].kind == "software"
"""On a software adapter the work is smaller, and the targets that need a GPU are left out."""


def has(peer: str) -> bool:
    found = importlib.util.find_spec(peer) is not None and not (peer == "cupy" and SOFTWARE)
    if not found:
        print(f"  (skipped: {peer})")
    return found


def race(
    runners: Mapping[str, Callable[[], object]],
    check: Callable[[str], None] = lambda name: None,
    repeats: int = 7,
    per: int = 1,
) -> dict[str, float]:
    """Prints and returns median seconds. After a warm-up, runners take turns, so drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeats + 1):
        for name, runner in runners.items():
            began = time.perf_counter()
            runner()
            times[name].append((time.perf_counter() - began) / per)
            check(name)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    for name, (first, *each) in times.items():
        figures = map(format_seconds, (medians[name], min(each), max(each), first))
        show(name, "{}  ({} to {}; first run {})".format(*figures))
    return medians


def resident_mib() -> float:
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize() / MiB


def show(what: str, figure: str) -> None:
    print(f"  {what:<66} {figure}", flush=True)


def ratio(what: str, value: float) -> None:
    show(what, f"{value:.3g}")


def at_most_on_gpu(what: str, value: float, target: float) -> None:
    if SOFTWARE:
        ratio(what, value)
    else:
        at_most(what, value, target)


def at_least(what: str, value: float, target: float) -> None:
    show(what, f"{value:.3g}  [target ≥ {target:g}: {'met' if value >= target else 'MISSED'}]")


def at_most(what: str, value: float, target: float) -> None:
    show(what, f"{value:.3g}  [target ≤ {target:g}: {'met' if value <= target else 'MISSED'}]")
