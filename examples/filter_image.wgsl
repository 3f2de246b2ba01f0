// The unsharp mask of filter_image.py, on one tile.
//
// A sample is one channel of one pixel. `pixels` and `sharp` hold samples in the image's own type, with
// the channels interleaved and no gap between rows, so a row can start in the middle of a word.

override BITS: u32;  // of a sample: 8, 16 or 32
override SIGNED: bool;
override FLOAT: bool;
override BOOLEAN = false;
override HAS_NODATA = false;
override NODATA = 0u;  // the bits of the sample that marks a hole

// A hole is NaN, infinity or NODATA. It stays as it is, and the blur is a mean of the other samples.
// An image that cannot have any leaves the macro HOLES undefined, and needs no `shares`.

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
@group(0) @binding(4) var<storage, read_write> shares: array<f32>;  // the weights that went into `blurred`
@group(0) @binding(5) var<storage, read_write> sharp: array<u32>;
@group(0) @binding(6) var<storage, read_write> overflowed: atomic<u32>;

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

fn magnitude_bits(sample: u32) -> u32 {
    return sample & (0x7fffffffu >> (32u - BITS));
}

// Judged by bits, since a compiler may assume that no float is NaN.
fn is_hole(sample: u32) -> bool {
    return is_nodata(sample) || (FLOAT && magnitude_bits(sample) >= select(0x7f800000u, 0x7c00u, BITS == 16u));
}

// For each sample of a word. Lanes past the last mean nothing.
fn holes_in(word: u32) -> vec4<bool> {
    let lanes = vec4u(word) >> ((vec4u(0u, 1u, 2u, 3u) * BITS) & vec4u(31u));
    return vec4(
        is_hole(low_sample(lanes.x)), is_hole(low_sample(lanes.y)),
        is_hole(low_sample(lanes.z)), is_hole(low_sample(lanes.w)),
    );
}

fn is_nodata(sample: u32) -> bool {
    return HAS_NODATA && (sample == NODATA || (FLOAT && magnitude_bits(sample | NODATA) == 0u));
}

// The value next to NODATA, on the side where `sample` lies.
fn beside_nodata(sample: u32) -> u32 {
    let sign_bit = select(0u, 1u << (BITS - 1u), SIGNED || FLOAT);
    var nodata = NODATA;  // not a constant, or a step past 0 would be refused even where it is not taken
    if FLOAT {
        if magnitude_bits(NODATA) == 0u { return (sample & sign_bit) | 1u; }
        let outwards = ((sample ^ NODATA) & sign_bit) == 0u && sample > NODATA;
        return select(nodata - 1u, nodata + 1u, outwards);
    }
    return low_sample(select(nodata - 1u, nodata + 1u, (sample ^ sign_bit) > (NODATA ^ sign_bit)));
}

// Integers are rounded to even, and saturate.
fn encode(value: f32) -> u32 {
    if FLOAT {
        if BITS == 16u { return to_half(value); }
        // Infinity would be a new hole, so the largest float stands in.
        let bits = bitcast<u32>(value);
        return (bits & 0x80000000u) | min(magnitude_bits(bits), 0x7f7fffffu);
    }
    if BOOLEAN { return u32(value > 0.5); }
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
#ifdef REPORT_OVERFLOW
    if rounded >= 0x7c00u { atomicStore(&overflowed, 1u); }
#endif
    return sign_bit | min(rounded, 0x7c00u);
}

// Kernels. A tile has its whole halo, also at the image's edges, so no tap falls outside it.

// A thread takes one word's worth of a row. Columns go first because their taps are far apart in memory,
// and packed samples are the fewest bytes to fetch.
@compute @workgroup_size(32, 8)
fn blur_columns(@builtin(global_invocation_id) id: vec3u) {
    let per_word = 32u / BITS;
    let x = id.x * per_word;
    if x >= tile.size.x || id.y >= tile.inner.y { return; }
    let taps = arrayLength(&weights);
    var sums = vec4f(0.0);
    var share = vec4f(0.0);
    for (var tap = 0u; tap < taps; tap++) {
        let word = word_at((id.y + tap) * tile.size.x + x);
        var values = vec4f(decode(word), 0.0, 0.0, 0.0);
        if BITS == 16u { values.y = decode(word >> 16u); }
        if BITS == 8u { values = vec4f(values.x, decode(word >> 8u), decode(word >> 16u), decode(word >> 24u)); }
#ifdef HOLES
        let holes = holes_in(word);
        values = select(values, vec4f(0.0), holes);
        share += select(vec4f(weights[tap]), vec4f(0.0), holes);
#endif
        sums += weights[tap] * values;
    }
    for (var lane = 0u; lane < per_word; lane++) {
        if x + lane >= tile.size.x { break; }
        let at = id.y * tile.size.x + x + lane;
        blurred[at] = sums[lane];
#ifdef HOLES
        shares[at] = share[lane];
#endif
    }
}

// The bits of one sample of `sharp`.
fn sharpened(index: u32) -> u32 {
    let y = index / tile.inner.x;
    let x = tile.corner.x + index - y * tile.inner.x;
    let channel = x % tile.depth;
    let stored = low_sample(word_at((tile.corner.y + y) * tile.size.x + x));
    if channel >= tile.colours || is_hole(stored) { return stored; }

    let taps = arrayLength(&weights);
    var at = y * tile.size.x + x - tile.corner.x;
    var sum = 0.0;
    var share = 0.0;
    for (var tap = 0u; tap < taps; tap++) {
        sum += weights[tap] * blurred[at];
#ifdef HOLES
        share += weights[tap] * shares[at];
#endif
        at += tile.depth;
    }
#ifdef HOLES
    sum /= share;
#endif
    let pixel = decode(stored);
    let value = pixel + tile.amount * (pixel - sum);
    // An integer of 32 bits may have more of them than a float.
    if BITS == 32u && (tile.amount == 0.0 || value == pixel) { return stored; }
    let result = encode(value);
    return select(result, beside_nodata(stored), is_nodata(result));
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
