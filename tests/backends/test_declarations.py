"""What the executors declare of wgpu's C interface, against the header that wgpu-py loads.

Nothing includes that header or links to the library, so no compiler would notice a difference.
"""

import ctypes
import re
from pathlib import Path

import cffi
import pytest
from wgpu.backends.wgpu_native._ffi import ffi, lib

from taskgraph.backends.webgpu import lists, native

SOURCES = Path(native.__file__).with_name("c")
COMMANDS = (SOURCES / "commands.c").read_text()
FUNCTIONS = re.findall(r"^ +F\((.+?), (\w+), (.+)\)", COMMANDS, re.MULTILINE)
OURS = cffi.FFI()
OURS.cdef("\n".join(re.findall(r"^typedef .*", COMMANDS.partition("#define FUNCTIONS")[0], re.MULTILINE)))

# Ours, wgpu's, and the members that we name differently.
CALLBACK_INFO = {"callbacks": "userdata1", "unused": "userdata2"}
STRUCTS = [
    ("Text", "WGPUStringView", {}),
    ("Future", "WGPUFuture", {}),
    ("CallbackInfo", "WGPUBufferMapCallbackInfo", CALLBACK_INFO),
    ("CallbackInfo", "WGPUQueueWorkDoneCallbackInfo", CALLBACK_INFO),
    ("Entry", "WGPUBindGroupEntry", {"view": "textureView"}),
    ("GroupDescriptor", "WGPUBindGroupDescriptor", {"count": "entryCount"}),
    ("PassDescriptor", "WGPUComputePassDescriptor", {"writes": "timestampWrites"}),
    (
        "TimestampWrites",
        "WGPUPassTimestampWrites",
        {"queries": "querySet", "at_start": "beginningOfPassWriteIndex", "at_end": "endOfPassWriteIndex"},
    ),
]


def layout(type):
    """All of a cffi type that matters to a call."""
    if type.kind == "struct":
        return [(field.offset, layout(field.type)) for _, field in type.fields], ffi.sizeof(type)
    if type.kind == "function":
        return "function", layout(type.result), [layout(argument) for argument in type.args]
    return type.kind if type.kind in ("pointer", "void") else ffi.sizeof(type)


def ctypes_layout(type):
    return {None: "void", ctypes.c_void_p: "pointer", ctypes.c_char_p: "pointer"}.get(type) or ctypes.sizeof(
        type
    )


@pytest.mark.parametrize(("ours", "theirs", "renamed"), STRUCTS, ids=[row[1] for row in STRUCTS])
def test_a_struct_in_c(ours, theirs, renamed):
    ours, theirs, renamed = OURS.typeof(ours), ffi.typeof(theirs), renamed | {"next": "nextInChain"}
    assert layout(ours) == layout(theirs)
    assert [renamed.get(name, name) for name, _ in ours.fields] == [name for name, _ in theirs.fields]


@pytest.mark.parametrize(("result", "name", "arguments"), FUNCTIONS, ids=[row[1] for row in FUNCTIONS])
def test_a_function_in_c(result, name, arguments):
    assert layout(OURS.typeof(f"{result} (*)({arguments})")) == layout(
        ffi.typeof(getattr(lib, f"wgpu{name}"))
    )


def test_no_declaration_in_c_is_missed():
    assert set(OURS.list_types()[0]) == {"Callback", *(row[0] for row in STRUCTS)}
    assert {row[1] for row in FUNCTIONS} == set(re.findall(r"\bwgpu([A-Z]\w+)\(", COMMANDS))


def test_the_constants_in_c():
    assert {name: int(value) for name, value in re.findall(r"\b([A-Z_]+) = (\d+)", COMMANDS)} == {
        "SUCCESS": lib.WGPUMapAsyncStatus_Success,
        "MAP_READ": lib.WGPUMapMode_Read,
        "MAP_WRITE": lib.WGPUMapMode_Write,
        "ALLOW_PROCESS_EVENTS": lib.WGPUCallbackMode_AllowProcessEvents,
    }
    assert lib.WGPUQueueWorkDoneStatus_Success == lib.WGPUMapAsyncStatus_Success


def test_the_functions_that_python_calls_through_ctypes():
    ours = {
        ctypes.cast(function, ctypes.c_void_p).value: function
        for function in vars(native).values()
        if hasattr(function, "argtypes")
    }
    names = re.findall(r'_recording\(\s*"(\w+)"', Path(native.__file__).read_text())
    assert len(names) == len(ours) > 0
    for name in names:
        function = ours[native.function_address(name)]
        declared = "function", ctypes_layout(function.restype), list(map(ctypes_layout, function.argtypes))
        assert declared == layout(ffi.typeof(getattr(lib, name))), name


def test_python_and_c_agree_on_the_lists():
    header = (SOURCES / "executor.h").read_text()
    codes = re.search(r"enum \{ (SKIPPED.*) \}", header)[1].split(", ")
    assert [getattr(lists, code) for code in codes] == list(range(len(codes)))
    members = re.search(r"Word (.*);\n\} Staging;", header)[1].split(", ")
    assert [(name, ctypes.c_int64) for name in members] == lists.StagingRecord._fields_
