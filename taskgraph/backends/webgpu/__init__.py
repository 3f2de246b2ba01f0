"""The real device. Only this package imports wgpu, and only `native.py` its private parts."""

from taskgraph.backends.webgpu.loading import import_wgpu

import_wgpu()
