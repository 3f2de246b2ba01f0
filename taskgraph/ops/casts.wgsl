// Converts elements to the dtype that TO_BYTES and TO_BOOL, TO_SIGNED or TO_FLOAT describe.

#include "elements.wgsl"

#if TO_BYTES == 8
alias Word = vec2u;
#else
alias Word = u32;
#endif

#if TO_BYTES < 4
const LANES = 4u / TO_BYTES;
const LANE_MASK = ONES >> (32u - TO_BYTES * 8u);
#else
const LANES = 1u;
#endif

// Each of these defines `converted`. Above a narrow result's own bits, it may leave anything.
#if TO_BOOL
fn converted(bits: Bits) -> Word {
#if FLOAT
    return u32(is_less(Bits(0u), bits & ~SIGN_BIT));
#else
    return u32(is_less(Bits(0u), bits));
#endif
}
#elif BYTES == 8 || TO_BYTES == 8
#include "casts_64.wgsl"
#else
#include "casts_32.wgsl"
#endif

var<storage> x: array<Bits>;
var<storage, read_write> y: array<Word>;
var<uniform> count: u32;

const WORDS = PER_THREAD / LANES;

fn word_at(index: u32) -> Word {
#if TO_BYTES < 4
    var word = 0u;
    for (var lane = 0u; lane < LANES; lane++) {
        let i = index * LANES + lane;
        word |= (converted(LOAD(x, i)) & select(0u, LANE_MASK, i < count)) << (lane * TO_BYTES * 8u);
    }
    return word;
#else
    return converted(LOAD(x, index));
#endif
}

@compute @workgroup_size(THREADS)
fn convert(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * THREADS * WORDS + thread;
    // All loads come before the first store, so that they are in flight together.
    var words: array<Word, WORDS>;
    for (var k = 0u; k < WORDS; k++) {
        words[k] = word_at(first + k * THREADS);
    }
    for (var k = 0u; k < WORDS; k++) {
        if (first + k * THREADS) * LANES < count {
            y[first + k * THREADS] = words[k];
        }
    }
}
