"""The real device. Only this package imports wgpu, and only `native.py` its private parts."""
