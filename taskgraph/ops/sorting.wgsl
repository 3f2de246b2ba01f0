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

fn goes_before(a: Bits, b: Bits) -> bool {
    return is_less(key_of(a), key_of(b));
}

// Sets `taken` to how many of the first `outputs` come from the left run. Ties go to the left.
#define SEARCH(taken, outputs, lefts, left_start, left_count, rights, right_start, right_count) \
    var taken = outputs - min(outputs, right_count); \
    for (var most = min(outputs, left_count); taken < most;) { \
        let probe = (taken + most) / 2u; \
        let is_enough = goes_before(rights[right_start + outputs - 1u - probe], lefts[left_start + probe]); \
        most = select(most, probe, is_enough); \
        taken = select(probe + 1u, taken, is_enough); \
    }

// Merges the runs start:middle and middle:stop of the tile in place. Each thread makes its own elements.
fn merge_in_tile(thread: u32, start: u32, middle: u32, stop: u32) {
    let first = thread * PER_THREAD;
    let outputs = min(first, stop) - start;
    SEARCH(taken, outputs, tile, start, middle - start, tile, middle, stop - middle)
    var i = start + taken;
    var j = middle + outputs - taken;
    var a = tile[i];
    var b = tile[j];
    var values: array<Bits, PER_THREAD>;
    var indices: array<u32, PER_THREAD>;
    for (var k = 0u; k < PER_THREAD; k++) {
        let takes_right = (j < stop) & ((i >= middle) | goes_before(b, a));
        let source = select(i, j, takes_right);
        values[k] = select(a, b, takes_right);
#if HAS_INDICES
        indices[k] = tile_indices[source];
#endif
        let next = tile[source + 1u];
        a = select(next, a, takes_right);
        b = select(b, next, takes_right);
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
    for (var k = 0u; k < PER_THREAD; k++) {
        values[k] = tile[first + k];
    }
    for (var k = 0u; k < PER_THREAD; k++) {
        var rank = 0u;
        for (var other = 0u; other < PER_THREAD; other++) {
            let earlier = values[min(k, other)];
            let later = values[max(k, other)];
            rank += u32(goes_before(later, earlier) != (other < k));
        }
        tile[first + rank] = values[k];
#if HAS_INDICES
        tile_indices[first + rank] = first_index + k;
#endif
    }
}

@compute @workgroup_size(THREADS)
fn sort_tiles(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    // The last tile is filled up with the greatest value, which stays behind its equals.
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = group.x * TILE + k * THREADS + thread;
        tile[k * THREADS + thread] = select(bits_of(Bits(ONES)), LOAD(x, i), i < part.count);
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

// Finds where each tile starts, and where the last one ends. Here, the slow searches run side by side.
@compute @workgroup_size(64)
fn split(@builtin(global_invocation_id) id: vec3u) {
    if id.x * TILE < job.count + TILE {
        let pair = pair_at(min(id.x * TILE, job.count));
        SEARCH(taken, pair.outputs, left, pair.left_start, pair.left_count, right, pair.right_start, pair.right_count)
        new_splits[id.x] = taken;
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
