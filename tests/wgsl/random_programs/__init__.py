"""Seeded random WGSL programs, and what they must compute.

`python -m tests.wgsl.random_programs ADAPTER FIRST_SEED COUNT` runs many of them.
"""

from dataclasses import dataclass
from random import Random

from .generate import Generator, number
from .tree import Module, filled
from .write import Writer


@dataclass
class Program:
    source: str
    module: Module
    inputs: list[dict]  # for each run, the value of each buffer by name


def program(seed):
    random = Random(seed)
    module = Generator(random).module()
    inputs = [
        {name.name: filled(name.type, lambda type: number(random, type)) for name in module.buffers}
        for _ in range(6)
    ]
    return Program(Writer(random).module(module), module, inputs)
