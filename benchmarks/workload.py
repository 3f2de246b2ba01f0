"""The kernels and the data, for the library and for each peer.

Each kernel's WGSL and CUDA do the same work: they have the same guard, constants and parameters.
"""

import numpy as np

import taskgraph as tg
from benchmarks.harness import SOFTWARE, MiB

TOTAL, CHUNK, LIMIT = (256 * MiB, 4 * MiB, "32MiB") if SOFTWARE else (1024 * MiB, 32 * MiB, "512MiB")
DECAY = float(np.float32(0.9999))

WGSL = """
override ROUNDS: u32;
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&data) { return; }
    var value = data[id.x];
    for (var i = 0u; i < ROUNDS; i++) { value = fma(value, 0.9999, 1.0); }
    data[id.x] = value;
}"""
CUDA = """
extern "C" __global__ void work(float* data, unsigned length) {
    unsigned id = blockIdx.x * 256 + threadIdx.x;
    if (id >= length) return;
    float value = data[id];
    for (unsigned i = 0; i < ROUNDS; i++) value = fmaf(value, 0.9999f, 1.0f);
    data[id] = value;
}"""

STEP_WGSL = """
@group(0) @binding(0) var<storage, read> before: array<f32>;
@group(0) @binding(1) var<storage, read_write> after: array<f32>;
@group(0) @binding(2) var<uniform> shift: f32;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&after) { return; }
    after[id.x] = before[id.x] + shift;
}"""
STEP_CUDA = """
extern "C" __global__ void add_shift(const float* before, float* after, float shift, unsigned length) {
    unsigned id = blockIdx.x * 256 + threadIdx.x;
    if (id >= length) return;
    after[id] = before[id] + shift;
}"""
STEP_SIZE = 256
"""The elements of a tiny kernel's buffer: one workgroup."""

Chunks = list[tuple[np.ndarray, np.ndarray]]


def kernel(rounds: int) -> tg.Kernel:
    return tg.Kernel(WGSL, constants={"ROUNDS": rounds}, name="work")


def expected(values: np.ndarray, rounds: int) -> np.ndarray:
    return values * DECAY**rounds + (1 - DECAY**rounds) / (1 - DECAY)


class Data:
    """Ordinary NumPy arrays, in and out."""

    def __init__(self, nbytes: int = TOTAL) -> None:
        self.source = np.random.default_rng(0).random(nbytes // 4, np.float32)
        self.source *= 100
        self.target = np.full_like(self.source, -1)

    def chunks(self, nbytes: int = CHUNK) -> Chunks:
        return list(
            zip(self.source.reshape(-1, nbytes // 4), self.target.reshape(-1, nbytes // 4), strict=True)
        )

    def check(self, rounds: int) -> None:
        """A sample from every 16 KiB, which is then spoiled for the next run."""
        np.testing.assert_allclose(self.target[::4099], expected(self.source[::4099], rounds), rtol=2e-3)
        self.target[::4099] = -1


def declare_loop(gpu: tg.Scope | tg.Graph, chunks: Chunks, work: tg.Kernel, links: int = 1) -> None:
    for source, target in chunks:
        x = gpu.buffer(source.shape, source.dtype)
        done = gpu.copy_in(x, source)
        for _ in range(links):
            done = gpu.compute(work(data=x), threads=x.size, after=done)
        stored = gpu.copy_out(x, target, after=done)
        gpu.free(x, after=stored)


def run_loop(gpu: tg.Scheduler, chunks: Chunks, work: tg.Kernel, links: int = 1) -> None:
    declare_loop(gpu, chunks, work, links)
    gpu.wait_sync()
