"""Old names of modules. A pickle names the module of each class, and stored ones must still load."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "taskgraph.observe.records": "taskgraph.trace.records",
    "taskgraph.observe.stats": "taskgraph.trace.stats",
    "taskgraph.observe.summary": "taskgraph.trace.summary",
    "taskgraph.observe.trace": "taskgraph.trace.trace",
    "taskgraph.runtime.graphs": "taskgraph.api.graphs",
    "taskgraph.runtime.plans": "taskgraph.api.plans",
}


def register_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[old] = importlib.import_module(new)
        # In a fresh process, pickle imports the old package on its way to the module.
        package = old.rpartition(".")[0]
        try:
            importlib.import_module(package)
        except ModuleNotFoundError:
            sys.modules[package] = ModuleType(package)
