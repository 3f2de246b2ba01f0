"""Whether kernels compute what the WGSL specification says: `python -m tests.wgsl.conformance [adapter]`."""
