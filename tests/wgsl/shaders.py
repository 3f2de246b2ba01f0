"""Shaders, and ways to build them, that several test files share."""

from taskgraph.wgsl import read_interface
from taskgraph.wgsl.mends import mend
from taskgraph.wgsl.source import sendable

MAIN = "@compute @workgroup_size(1) fn main() {}"

REDUCTION = """\
enable f16;
requires readonly_and_readwrite_storage_textures, packed_4x8_integer_dot_product;
diagnostic(off, derivative_uniformity);

/* A sum /* in two */ stages. */
const TILE = vec2(0x8u, 4u);
const WIDTH = TILE.x * TILE[1];
@id(7) override rounds: u32 = max(2u, WIDTH >> 4u);
alias Sum = atomic<u32>;

@group(0) @binding(0) var<storage> input: array<vec4<f32>>;
@binding(1) @group(0) var<storage, read_write> totals: Totals;
@group(1) @binding(0) var<uniform> params: Params;
@group(1) @binding(1) var picture: texture_2d<f32>;
var<workgroup> partial: array<f32, WIDTH * rounds>;
var<private> seed = 1u;

struct Params { scale: f32, @align(16) @size(32) shift: vec3f, turn: mat2x2<f32>, }
struct Totals { count: Sum, items: array<Item> }
struct Item { key: u32, weight: f16 };
const_assert WIDTH <= 256;

fn next(state: ptr<private, u32>) -> u32 {
    *state = (*state * 1664525u + 1013904223u) ^ ~0u; // not /* a comment
    return *state >> 8u;
}

@compute @workgroup_size(WIDTH, 1,)
fn main(@builtin(local_invocation_index) lane: u32, @builtin(workgroup_id) group: vec3<u32>) {
    var sum = 0.0;
    var pair: array<vec2<f32>, 2>= array<vec2<f32>, 2>(vec2(1.e0), vec2f(.5, -0x1.8p1));
    for (var i = lane; i < arrayLength(&input) && i >= 0u; i += WIDTH) {
        sum += dot(input[i].xyz, params.shift) * params.scale;
        if sum < 0 { continue; } else if !(sum > 1e9) { pair[0].x = sum; } else { break; }
    }
    partial[lane] = sum + (params.turn * pair[1]).y;
    var step = WIDTH / 2;
    loop {
        workgroupBarrier();
        if lane < step { partial[lane] += partial[lane + step]; }
        continuing { step >>= 1u; break if step == 0; }
    }
    switch next(&seed) % 3 {
        case 0, 1: { _ = atomicAdd(&totals.count, 1u); }
        case 2, default { totals.items[group.x] = Item(lane, f16(sum)); }
    }
    while step < 2 { step++; }
}

@vertex fn corner(@builtin(vertex_index) i: u32) -> @builtin(position) vec4f { return vec4f(f32(i)); }
@fragment fn paint(@location(0) @interpolate(flat) at: vec2u) -> @location(0) vec4f {
    if at.x == 0 { discard; }
    return textureLoad(picture, at, 0);
}
"""

SMALL = """\
struct P { n: u32, k: array<vec4f, N> }
const N = clamp(i32(sqrt(17.0)), 1, array(3, 9)[1]) % 5;
const V = select(vec3(1, 2, 3), vec3u(4).zyx << vec3(1u), N > 2 || false);
override w = countOneBits(V.x - 1u) / 1;
@group(N - 4) @binding(V.y) var<uniform> p: P;
var<immediate> m: mat2x2f;
var<workgroup> t: array<atomic<i32>, w>;
@compute @workgroup_size(w, -(-N)) fn main() { var x = p.k[0] * m[0].x; atomicStore(&t[0], i32(x.w)); }
"""


def with_body(body, declarations=""):
    return f"{declarations}\n@compute @workgroup_size(1) fn main() {{ {body} }}"


def code_of(interface):
    """The text that wgpu gets on Vulkan."""
    return sendable(mend(interface, frozenset()).source.text)


def binding_of(type, declarations=""):
    """The binding `x` of this type."""
    return read_interface(f"{declarations} @group(0) @binding(0) var<storage> x: {type}; {MAIN}").bindings[
        "x"
    ]
