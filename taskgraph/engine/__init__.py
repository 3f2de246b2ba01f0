"""Every decision about running nodes. It has no thread, clock or wgpu, and sees only plain data."""
