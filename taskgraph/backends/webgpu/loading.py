"""Lets wgpu be imported even if the program has set up its logger already."""

import importlib
import logging
import sys


def prepare_for_wgpu() -> None:
    """wgpu insists on making that logger itself, of a class of its own. The program's becomes that one."""
    loggers = logging.Logger.manager.loggerDict
    if "wgpu" in sys.modules or not isinstance(programs := loggers.get("wgpu"), logging.Logger):
        return
    del loggers["wgpu"]
    try:
        importlib.import_module("wgpu")
        own = logging.getLogger("wgpu")
        level = programs.level or own.level
        programs.__class__ = type(own)
        own.__dict__ = programs.__dict__  # wgpu's modules keep theirs, so the two share all their state
        programs.setLevel(level)
    finally:
        loggers["wgpu"] = programs
