"""Reads what a WGSL compute shader needs from its host, and rewrites what wgpu would get wrong in it.

Needs no device and never imports wgpu. It judges syntax and the interface; the rest is left to wgpu.
"""

from taskgraph.wgsl.binding import Binding, packer_of
from taskgraph.wgsl.interface import Interface, interface_of, read_interface

__all__ = ["Binding", "Interface", "interface_of", "packer_of", "read_interface"]
