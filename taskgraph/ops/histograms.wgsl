// Counts elements in bins. Arithmetic only guesses the bin; the table of edges.py decides.
// With SLOTS, a workgroup keeps that table and its own counts in workgroup memory.

#include "elements.wgsl"

struct Job {
    // The first and last ordinals that count.
    lowest_high: u32,
    lowest_low: u32,
    highest_high: u32,
    highest_low: u32,
    count: u32,
    words: u32,  // for each thread: a multiple of BATCH
    bins: u32,
    earlier_bins: u32,
    low: f32,
    scale: f32,
}

const BATCH = 4u;

var<storage> x: array<Bits>;
var<storage, read_write> counts: array<atomic<u32>>;
var<uniform> job: Job;

#if BYTES == 8
#define PAIR(low, high) vec2u(low, high)
#define LINES (SLOTS / 2)
#else
#define PAIR(low, high) low
#define LINES (SLOTS / 4)
#endif

#if SLOTS
var<uniform> table: array<vec4u, LINES>;
var<workgroup> starts: array<Bits, SLOTS>;
var<workgroup> tally: array<atomic<u32>, SLOTS>;
#else
var<storage> table: array<Bits>;
#define starts table
#define tally counts
#endif

fn roughly(bits: Bits) -> f32 {
#if BYTES < 8
    return f32(bitcast<WIDE>(bits));
#elif FLOAT
    let top = clamp(bits.y & ~SIGN, 896u << 20u, 1150u << 20u) - (896u << 20u);
    return bitcast<f32>((bits.y & SIGN) | (top << 3u) | (bits.x >> 29u));
#elif SIGNED
    let low = bitcast<i32>(bits.x);
    return (f32(bitcast<i32>(bits.y)) + f32(low < 0)) * 0x1p32f + f32(low);
#else
    return f32(bits.y) * 0x1p32f + f32(bits.x);
#endif
}

// The last bin that starts at or before the ordinal.
fn bin_of(ordinal: Bits, guess: u32) -> u32 {
    let last = job.bins - 1u;
    let is_earlier = is_less(ordinal, starts[guess]);
    let is_later = !is_less(ordinal, starts[min(guess + 1u, last)]) & (guess < last);
    if !(is_earlier | is_later) {
        return guess;
    }
    // Bisect, beginning with the neighbour, which is nearly always right.
    var low = select(0u, guess + 1u, is_later);
    var high = select(guess - 1u, last, is_later);
    var probe = select(high, low + 1u, is_later);
    while low < high {
        if is_less(ordinal, starts[probe]) {
            high = probe - 1u;
        } else {
            low = probe;
        }
        probe = (low + high + 1u) / 2u;
    }
    return low;
}

// Atomic additions to one address take turns. So each thread counts its commonest bin by itself, and finds
// that by Boyer and Moore's majority vote.
var<private> favourite: u32;
var<private> held: u32;
var<private> lead: u32;

fn add(bin: u32) {
    if bin == favourite {
        held++;
        lead++;
        return;
    }
    let takes_over = lead == 0u;
    atomicAdd(&tally[select(bin, favourite, takes_over)], select(1u, held, takes_over));
    favourite = select(favourite, bin, takes_over);
    held = select(held, 1u, takes_over);
    lead = select(lead - 1u, 1u, takes_over);
}

fn count_word(word: Bits, index: u32) {
    let lowest = PAIR(job.lowest_low, job.lowest_high);
    let highest = PAIR(job.highest_low, job.highest_high);
    for (var lane = 0u; lane < PER_WORD; lane++) {
        let bits = widened(word, lane);
        let ordinal = ordinal_of(bits);
        if (index * PER_WORD + lane < job.count) & !is_less(ordinal, lowest) & !is_less(highest, ordinal) {
            let guess = u32((roughly(bits) - job.low) * job.scale - f32(job.earlier_bins));
            add(bin_of(ordinal, min(guess, job.bins - 1u)));
        }
    }
}

@compute @workgroup_size(THREADS)
fn histogram(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
#if SLOTS
    for (var bin = thread; bin < job.bins; bin += THREADS) {
#if BYTES == 8
        starts[bin] = select(table[bin / 2u].xy, table[bin / 2u].zw, bin % 2u == 1u);
#else
        starts[bin] = table[bin / 4u][bin % 4u];
#endif
    }
    workgroupBarrier();
#endif

    for (var done = 0u; done < job.words; done += BATCH) {
        let first = (group.x * job.words + done) * THREADS + thread;
        var words: array<Bits, BATCH>;
        for (var k = 0u; k < BATCH; k++) {
            words[k] = x[first + k * THREADS];
        }
        for (var k = 0u; k < BATCH; k++) {
            count_word(words[k], first + k * THREADS);
        }
    }
    if held > 0u {
        atomicAdd(&tally[favourite], held);
    }

#if SLOTS
    workgroupBarrier();
    for (var bin = thread; bin < job.bins; bin += THREADS) {
        let found = atomicLoad(&tally[bin]);
        if found > 0u {
            atomicAdd(&counts[bin], found);
        }
    }
#endif
}
