"""Calls a transfer function, on staging or on an array, and notices if it keeps its view of staging."""

import inspect
import traceback
import weakref
from typing import Any

import numpy as np

from taskgraph.driver.payloads import Function
from taskgraph.driver.runner import Runner
from taskgraph.engine.batches import Block
from taskgraph.engine.failures import Failure
from taskgraph.errors import DeviceLostError, UsageError
from taskgraph.graph.nodes import Upload
from taskgraph.host.arrays import Array


class _Window:
    """The base of the array that a function sees. It lives exactly as long as any view of that."""

    def __init__(self, memory: Array, buffer: object) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._keeps_alive = buffer, memory


def call_transfer_function(runner: Runner, function: Function, data: Block | Array | None) -> None:
    node: Any = function.given
    fills, (access,), function.started = isinstance(node, Upload), node.accesses, runner.now()
    array: Any = data
    shape, dtype, result, error, watch = node.shape, node.dtype, None, None, None
    if isinstance(data, Block):
        backend = runner.backends[data.device]
        if (array := backend.memory(data)) is None:
            runner.do(runner.lost, data.device, lost := backend.lost or DeviceLostError())
            failure = Failure(DeviceLostError, "failed, because the device was lost", function.node, lost)
            runner.returned(function, None, failure)
            return
        array = np.asarray(_Window(array[access.start % 4 :][: access.nbytes], backend.buffer(data)))
        watch = weakref.ref(array.base)
        if fills:
            array.fill(0)
    try:
        array = np.zeros(shape, dtype) if array is None else array.view(dtype).reshape(shape)
        result = _checked((node.source if fills else node.target)(array), array, fills)
        if fills:
            result = None if watch else array
    except BaseException as raised:
        result, error = None, raised
        traceback.clear_frames(raised.__traceback__)  # or the error would keep the view
    array = None
    window = watch and watch()
    if window is not None and error is None and fills:
        # A block that stays mapped cannot go to the device, so its content goes by another.
        result = np.array(window).view(dtype).reshape(shape)
    function.kept = window is not None
    runner.returned(function, result, error)
    if window is not None:
        weakref.finalize(window, runner.do, runner.engine.view_dropped, function.node).atexit = False
    del window  # the error's traceback holds this frame


def _checked(result: Any, array: Array, fills: bool) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError("a transfer function cannot be async: use a host step, then an ordinary transfer")
    is_array = isinstance(result, np.ndarray) and result.ndim and result.size
    if fills and is_array and not np.may_share_memory(result, array):
        raise UsageError("a copy_in function must fill the array that it is given, as in view[...] = data")
    return result
