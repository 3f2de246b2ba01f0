"""`python -m taskgraph devices`"""

import argparse
import sys
import textwrap
from pathlib import Path

from taskgraph.backends.adapter import Adapter
from taskgraph.backends.webgpu.adapters import devices, pick
from taskgraph.backends.webgpu.device import executor_for
from taskgraph.errors import TaskGraphError, UsageError
from taskgraph.measure import measure
from taskgraph.plan.profile import Profile
from taskgraph.units import format_seconds

_COMPUTE_LIMITS = ("buffer", "compute", "bind-groups", "immediate")
_STAGING = {
    "video": "video memory: the host's write is the upload, and reading it back is slow",
    "system": "system memory: the device fetches it over the bus",
    "shared": "memory that the host and the device share",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m taskgraph")
    command = parser.add_subparsers(required=True).add_parser("devices", help="list the adapters")
    command.add_argument("--device", metavar="NAME", help="only the adapter whose name holds this")
    command.add_argument(
        "--measure",
        metavar="FILE",
        nargs="?",
        const=Path("profile.json"),
        type=Path,
        help="measure the best or the named adapter, and save its profile (default: profile.json)",
    )
    arguments = parser.parse_args()
    try:
        if arguments.measure:
            _check_destination(arguments.measure)
        chosen = pick(arguments.device)
        for adapter in [chosen] if arguments.device or arguments.measure else devices():
            print(_describe(adapter))
        if arguments.measure:
            profile = measure(chosen)
            print(_report(profile))
            profile.save(arguments.measure)
            print(f"Saved as {arguments.measure}")
    except (TaskGraphError, OSError) as error:
        sys.exit(f"error: {error}")


def _check_destination(path: Path) -> None:
    """Before measuring, which takes a while. Only an earlier profile may be replaced."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot save {path}: there is no folder {path.parent}")
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        try:
            Profile.load(path)
        except UsageError:
            raise UsageError(f"{path} exists and is not a profile: choose another name") from None


def _describe(adapter: Adapter) -> str:
    limits = {name: value for name, value in adapter.limits.items() if "vertex" not in name}
    lines = [
        f"  {name:<50}{value:>16,}"
        for name, value in limits.items()
        if any(w in name for w in _COMPUTE_LIMITS)
    ]
    features = ", ".join(sorted(adapter.features))
    wrapped = textwrap.wrap(
        features, 100, initial_indent="  features: ", subsequent_indent="    ", break_on_hyphens=False
    )
    return "\n".join(
        [f"{adapter.index}: {adapter}", *lines, *wrapped, f"  executor: {executor_for(adapter)}", ""]
    )


def _report(profile: Profile) -> str:
    rows = {
        "upload, from staging": f"{profile.upload_rate / 1e9:.1f} GB/s",
        "download, to staging": f"{profile.download_rate / 1e9:.1f} GB/s",
        "copy on the device": f"{profile.device_copy_rate / 1e9:.1f} GB/s",
        "host copy, one thread": f"{profile.host_copy_rate / 1e9:.1f} GB/s",
        f"host copy, {profile.copy_threads} threads": f"{profile.host_total_rate / 1e9:.1f} GB/s",
        "arithmetic": f"{profile.arithmetic_rate / 1e9:,.0f} GFLOP/s",
        "a replayed dispatch": format_seconds(profile.dispatch_time),
        "the host's work for a node": format_seconds(profile.node_time),
        "submit and wait": format_seconds(profile.submit_time),
        "upload staging": _STAGING[profile.staging],
    }
    return "\n".join(f"  {name:<26}{value}" for name, value in rows.items())


if __name__ == "__main__":
    main()
