// The kernels of a stable merge sort. Each workgroup makes one tile of the output. Merges are shared out
// by merge paths (Green, McColl and Bader): a search finds how many of the first n outputs come from the left.

#include "elements.wgsl"

const TILE = THREADS * PER_THREAD;

struct Part {
    count: u32,
    first_index: u32,
}

// Pairs of runs of `width` elements are merged. The left ones start at multiples of twice that, and each
// right one `gap` later. Of all the outputs, `count` are written, after the first `skipped`.
struct Job {
    left_count: u32,
    right_count: u32,
    width: u32,
    gap: u32,
    skipped: u32,
    count: u32,
}

var<uniform> part: Part;
var<uniform> job: Job;
var<storage> x: array<Bits>;
var<storage> left: array<Bits>;
var<storage> right: array<Bits>;
var<storage> left_indices: array<u32>;
var<storage> right_indices: array<u32>;
var<storage> splits: array<u32>;
var<storage, read_write> new_splits: array<u32>;
var<storage, read_write> out: array<Bits>;
var<storage, read_write> out_indices: array<u32>;

var<workgroup> tile: array<Bits, TILE>;
var<workgroup> tile_indices: array<u32, TILE>;

// An ordinal, but the same for both zeros, and the last for all NaNs.
fn key_of(bits: Bits) -> Bits {
#if FLOAT
    return select(ordinal_of(select(bits, Bits(0u), all(bits == SIGN_BIT))), Bits(ONES), is_nan(bits));
#else
    return ordinal_of(bits);
#endif
}

// Runs hold the elements themselves. If only their indices are wanted, they hold keys, which compare faster.
#if HAS_INDICES
#define KEPT(bits) key_of(bits)
#define KEY(kept) kept
#else
#define KEPT(bits) bits
#define KEY(kept) key_of(kept)
#endif

fn goes_before(a: Bits, b: Bits) -> bool {
    return is_less(KEY(a), KEY(b));
}

// How many of the first `outputs` of merging start:middle and middle:stop come from the left. Ties do.
fn split_in_tile(outputs: u32, start: u32, middle: u32, stop: u32) -> u32 {
    var least = outputs - min(outputs, stop - middle);
    var most = min(outputs, middle - start);
    while least < most {
        let probe = (least + most) / 2u;
        let is_enough = goes_before(tile[middle + outputs - 1u - probe], tile[start + probe]);
        most = select(most, probe, is_enough);
        least = select(probe + 1u, least, is_enough);
    }
    return least;
}

// Merges the runs start:middle and middle:stop of the tile in place. Each thread makes its own elements.
fn merge_in_tile(thread: u32, start: u32, middle: u32, stop: u32) {
    let first = thread * PER_THREAD;
    let outputs = min(first, stop) - start;
    let taken = split_in_tile(outputs, start, middle, stop);
    var i = start + taken;
    var j = middle + outputs - taken;
    var a = tile[i];
    var b = tile[j];
    var a_key = KEY(a);
    var b_key = KEY(b);
    var values: array<Bits, PER_THREAD>;
    var indices: array<u32, PER_THREAD>;
    for (var k = 0u; k < PER_THREAD; k++) {
        let takes_right = (j < stop) & ((i >= middle) | is_less(b_key, a_key));
        let source = select(i, j, takes_right);
        values[k] = select(a, b, takes_right);
#if HAS_INDICES
        indices[k] = tile_indices[source];
#endif
        let next = tile[source + 1u];
        a = select(next, a, takes_right);
        b = select(b, next, takes_right);
        a_key = select(KEY(next), a_key, takes_right);
        b_key = select(b_key, KEY(next), takes_right);
        i += u32(!takes_right);
        j += u32(takes_right);
    }
    workgroupBarrier();
    for (var k = 0u; k < PER_THREAD; k++) {
        tile[first + k] = values[k];
#if HAS_INDICES
        tile_indices[first + k] = indices[k];
#endif
    }
    workgroupBarrier();
}

fn write_tile(group: u32, thread: u32, count: u32) {
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = k * THREADS + thread;
        if group * TILE + i < count {
            out[group * TILE + i] = tile[i];
#if HAS_INDICES
            out_indices[group * TILE + i] = tile_indices[i];
#endif
        }
    }
}

// Sorts a thread's own elements, by counting those that go before each.
fn sort_own(first: u32, first_index: u32) {
    var values: array<Bits, PER_THREAD>;
    var keys: array<Bits, PER_THREAD>;
    for (var k = 0u; k < PER_THREAD; k++) {
        values[k] = tile[first + k];
        keys[k] = KEY(values[k]);
    }
    for (var k = 0u; k < PER_THREAD; k++) {
        var place = first;
        for (var other = 0u; other < PER_THREAD; other++) {
            let is_inverted = is_less(keys[max(k, other)], keys[min(k, other)]);
            place += u32(is_inverted != (other < k));
        }
        tile[place] = values[k];
#if HAS_INDICES
        tile_indices[place] = first_index + k;
#endif
    }
}

@compute @workgroup_size(THREADS)
fn sort_tiles(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    // The last tile is filled up with the greatest value, which stays behind its equals.
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = group.x * TILE + k * THREADS + thread;
        tile[k * THREADS + thread] = KEPT(select(bits_of(Bits(ONES)), LOAD(x, i), i < part.count));
    }
    workgroupBarrier();
    sort_own(thread * PER_THREAD, part.first_index + group.x * TILE + thread * PER_THREAD);
    workgroupBarrier();
    for (var threads = 1u; threads < THREADS; threads *= 2u) {
        let start = (thread & ~(2u * threads - 1u)) * PER_THREAD;
        merge_in_tile(thread, start, start + threads * PER_THREAD, start + 2u * threads * PER_THREAD);
    }
    write_tile(group.x, thread, part.count);
}

// The two runs that an output comes from, and how many of their outputs are before it.
struct Pair {
    left_start: u32,
    left_count: u32,
    right_start: u32,
    right_count: u32,
    outputs: u32,
}

fn pair_at(position: u32) -> Pair {
    let outputs = (job.skipped + position) % (2u * job.width);
    let left_start = job.skipped + position - outputs;
    let right_start = left_start + job.gap;
    let left_count = min(job.width, job.left_count - min(left_start, job.left_count));
    let right_count = min(job.width, job.right_count - min(right_start, job.right_count));
    return Pair(left_start, left_count, right_start, right_count, outputs);
}

// As `split_in_tile`. Each step waits for memory, so it tries several places at once.
fn split_of(pair: Pair) -> u32 {
    const PROBES = 3u;
    var least = pair.outputs - min(pair.outputs, pair.right_count);
    var most = min(pair.outputs, pair.left_count);
    while least < most {
        let first = least;
        let width = most - least;
        for (var k = 1u; k <= PROBES; k++) {
            let probe = first + width * k / (PROBES + 1u);
            let opposite = right[pair.right_start + pair.outputs - 1u - probe];
            let is_enough = goes_before(opposite, left[pair.left_start + probe]);
            most = select(most, min(most, probe), is_enough);
            least = select(probe + 1u, least, is_enough);
        }
    }
    return least;
}

// Finds where each tile starts, and where the last one ends. Here, the slow searches run side by side.
@compute @workgroup_size(64)
fn split(@builtin(global_invocation_id) id: vec3u) {
    if id.x * TILE < job.count + TILE {
        new_splits[id.x] = split_of(pair_at(min(id.x * TILE, job.count)));
    }
}

@compute @workgroup_size(THREADS)
fn merge(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let pair = pair_at(group.x * TILE);
    let count = min(TILE, job.count - group.x * TILE);
    let taken = splits[group.x];
    let ends_pair = pair.outputs + count == pair.left_count + pair.right_count;
    let from_left = select(splits[group.x + 1u], pair.left_count, ends_pair) - taken;
    let left_first = pair.left_start + taken;
    let right_first = pair.right_start + pair.outputs - taken - from_left;

    // All loads come before the first store, so that they are in flight together.
    var values: array<Bits, PER_THREAD>;
    var indices: array<u32, PER_THREAD>;
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = k * THREADS + thread;
        if i < from_left {
            values[k] = left[left_first + i];
#if HAS_INDICES
            indices[k] = left_indices[left_first + i];
#endif
        } else {
            values[k] = right[right_first + i];
#if HAS_INDICES
            indices[k] = right_indices[right_first + i];
#endif
        }
    }
    for (var k = 0u; k < PER_THREAD; k++) {
        tile[k * THREADS + thread] = values[k];
#if HAS_INDICES
        tile_indices[k * THREADS + thread] = indices[k];
#endif
    }
    workgroupBarrier();
    merge_in_tile(thread, 0u, from_left, count);
    write_tile(group.x, thread, job.count);
}
