"""Reads what a WGSL compute shader needs from its host, and lays data out as WGSL does.

Needs no device and never imports wgpu. It judges syntax and the interface; the rest is left to wgpu.
"""

from taskgraph.wgsl.binding import Binding, packer_of
from taskgraph.wgsl.interface import Interface, read_interface

__all__ = ["Binding", "Interface", "packer_of", "read_interface"]
