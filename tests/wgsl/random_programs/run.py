"""Runs a program on a device, and compares its buffers with the evaluator's."""

import numpy as np

import taskgraph as tg

from .evaluate import evaluate
from .tree import I32, U32, Vector, filled, flat, parts


def layout(type):
    """The offset of each scalar, the size and the alignment, all in words."""
    if not parts(type):
        return [0], 1, 1
    if isinstance(type, Vector):
        return list(range(type.size)), type.size, 2 if type.size == 2 else 4
    offsets, end, alignment = [], 0, 1
    for inner, size, align in map(layout, parts(type)):
        start = end + -end % align
        offsets += [start + offset for offset in inner]
        end, alignment = start + size, max(alignment, align)
    return offsets, end + -end % alignment, alignment


def words(value):
    return [number % 2**32 for number in flat(value)]


def packed(type, value):
    offsets, size, _ = layout(type)
    array = np.zeros(size, np.uint32)
    array[offsets] = words(value)
    # A binding of one scalar type takes that dtype, and any other takes raw bytes.
    return array.view(
        {(I32,): np.int32, (U32,): np.uint32}.get(tuple(set(flat(filled(type, str)))), np.uint8)
    )


def mismatches(gpu, program, **kernel_options):
    """A line for each buffer that is wrong after each of the program's runs."""
    kernel, found = tg.Kernel(program.source, **kernel_options), []
    types = {name.name: name.type for name in program.module.buffers}
    for run, inputs in enumerate(program.inputs):
        buffers = {name: gpu.upload(packed(types[name], value)) for name, value in inputs.items()}
        gpu.compute(kernel(**buffers), workgroups=1).result()
        for name, value in evaluate(program.module, inputs).items():
            got = gpu.copy_out(buffers[name]).result().view(np.uint32)[layout(types[name])[0]].tolist()
            gpu.free(buffers[name])
            if got != words(value):
                found.append(f"run {run}: {name} is {got}, not {words(value)}")
    return found
