// The unsharp mask of filter_image.py, on one tile.
//
// A sample is one channel of one pixel. `pixels` and `sharp` hold samples in the image's own type, with
// the channels interleaved and no gap between rows, so a row can start in the middle of a word.

override BITS: u32;  // of a sample: 8, 16 or 32
override SIGNED: bool;
override FLOAT: bool;

// Positions and lengths along a row count samples.
struct Tile {
    size: vec2u,    // with the halo
    corner: vec2u,  // where the part inside the halo starts
    inner: vec2u,   // the size of that part
    depth: u32,     // channels
    colours: u32,   // the channels before alpha
    amount: f32,
}

@group(0) @binding(0) var<uniform> tile: Tile;
@group(0) @binding(1) var<storage, read> weights: array<f32>;
@group(0) @binding(2) var<storage, read> pixels: array<u32>;
@group(0) @binding(3) var<storage, read_write> blurred: array<f32>;
@group(0) @binding(4) var<storage, read_write> sharp: array<u32>;
@group(0) @binding(5) var<storage, read_write> overflowed: atomic<u32>;

// Samples

// The 32 bits that start at a sample of `pixels`.
fn word_at(index: u32) -> u32 {
    let at = index / (32u / BITS);
    let shift = (index * BITS) & 31u;
    if shift == 0u { return pixels[at]; }
    return (pixels[at] >> shift) | (pixels[min(at + 1u, arrayLength(&pixels) - 1u)] << (32u - shift));
}

fn low_sample(word: u32) -> u32 {
    return word & (0xffffffffu >> (32u - BITS));
}

// The value of a word's lowest sample.
fn decode(word: u32) -> f32 {
    if FLOAT {
        if BITS == 16u { return from_half(word); }
        return bitcast<f32>(word);
    }
    if SIGNED { return f32(bitcast<i32>(word << (32u - BITS)) >> (32u - BITS)); }
    return f32(low_sample(word));
}

// Integers are rounded to even, and saturate.
fn encode(value: f32) -> u32 {
    if FLOAT {
        if BITS == 16u { return to_half(value); }
        return bitcast<u32>(value);
    }
    let largest = 0xffffffffu >> (32u - BITS + u32(SIGNED));
    // Only the 24 bits that a float holds are kept, since the rest would round it up and out of range.
    let highest = f32(largest - (largest >> 24u));
    if SIGNED { return low_sample(bitcast<u32>(i32(clamp(round(value), -f32(largest + 1u), highest)))); }
    return u32(clamp(round(value), 0.0, highest));
}

// WGSL's own half-float conversions leave rounding, subnormals and infinities to the device.
fn from_half(word: u32) -> f32 {
    let magnitude = word & 0x7fffu;
    let exponent_offset = select(112u, 224u, magnitude >= 0x7c00u) << 23u;  // infinity and NaN stay so
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    let bits = select((magnitude << 13u) + exponent_offset, subnormal, magnitude < 0x400u);
    return bitcast<f32>(bits | ((word & 0x8000u) << 16u));
}

fn to_half(value: f32) -> u32 {
    let sign_bit = (bitcast<u32>(value) >> 16u) & 0x8000u;
    let magnitude = bitcast<u32>(value) & 0x7fffffffu;
    if magnitude > 0x7f800000u { return 0x7e00u; }  // NaN
    if magnitude == 0x7f800000u { return sign_bit | 0x7c00u; }  // infinity
    if magnitude < (113u << 23u) { return sign_bit | u32(round(abs(value) * 0x1p24f)); }  // subnormal
    let rounded = (magnitude - (112u << 23u) + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;  // ties to even
    if rounded >= 0x7c00u { atomicStore(&overflowed, 1u); }
    return sign_bit | min(rounded, 0x7c00u);
}

// Kernels. A halo stops at the image's edge, so to clamp to the tile is to repeat that edge.

// A thread takes one word's worth of a row. Columns go first because their taps are far apart in memory,
// and packed samples are the fewest bytes to fetch.
@compute @workgroup_size(32, 8)
fn blur_columns(@builtin(global_invocation_id) id: vec3u) {
    let per_word = 32u / BITS;
    let x = id.x * per_word;
    if x >= tile.size.x || id.y >= tile.inner.y { return; }
    let taps = arrayLength(&weights);
    let radius = taps / 2u;
    var sums = vec4f(0.0);
    for (var tap = 0u; tap < taps; tap++) {
        let y = min(max(tile.corner.y + id.y + tap, radius) - radius, tile.size.y - 1u);
        let word = word_at(y * tile.size.x + x);
        var values = vec4f(decode(word), 0.0, 0.0, 0.0);
        if BITS == 16u { values.y = decode(word >> 16u); }
        if BITS == 8u { values = vec4f(values.x, decode(word >> 8u), decode(word >> 16u), decode(word >> 24u)); }
        sums += weights[tap] * values;
    }
    for (var lane = 0u; lane < per_word; lane++) {
        if x + lane < tile.size.x { blurred[id.y * tile.size.x + x + lane] = sums[lane]; }
    }
}

// The bits of one sample of `sharp`.
fn sharpened(index: u32) -> u32 {
    let y = index / tile.inner.x;
    let x = tile.corner.x + index - y * tile.inner.x;
    let channel = x % tile.depth;
    let stored = low_sample(word_at((tile.corner.y + y) * tile.size.x + x));
    if channel >= tile.colours { return stored; }

    let taps = arrayLength(&weights);
    let first = i32(y * tile.size.x + channel);
    let last = first + i32(tile.size.x - tile.depth);
    var at = i32(y * tile.size.x + x) - i32(taps / 2u * tile.depth);
    var sum = 0.0;
    for (var tap = 0u; tap < taps; tap++) {
        sum += weights[tap] * blurred[clamp(at, first, last)];
        at += i32(tile.depth);
    }
    let pixel = decode(stored);
    return encode(pixel + tile.amount * (pixel - sum));
}

var<workgroup> samples: array<u32, 256>;

// A thread takes one sample, so that neighbouring threads read neighbouring floats. They are numbered
// through the whole tile, so that a word which spans two rows still has one writer.
@compute @workgroup_size(256)
fn sharpen_rows(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) local: u32) {
    let per_word = 32u / BITS;
    let inside = id.x < tile.inner.x * tile.inner.y;
    var bits = 0u;
    if inside { bits = sharpened(id.x); }
    samples[local] = bits;
    workgroupBarrier();
    if inside && local % per_word == 0u {
        for (var lane = 1u; lane < per_word; lane++) {
            bits |= samples[local + lane] << (lane * BITS);
        }
        sharp[id.x / per_word] = bits;
    }
}
