// Scans each block, starting from the sum of all earlier blocks.

#include "numbers.wgsl"

struct Job {
    count: u32,
    earlier_blocks: u32,
}

const BLOCK = THREADS * PER_THREAD;

var<storage> x: array<Number>;
var<storage> carries: array<WIDE>;  // the sum up to the end of each block
var<storage, read_write> out: array<WIDE>;
var<uniform> job: Job;
var<workgroup> block: array<WIDE, BLOCK>;
var<workgroup> totals: array<WIDE, THREADS>;

// The sum of what all earlier threads give.
fn sum_before(thread: u32, own: WIDE) -> WIDE {
    var total = own;
    totals[thread] = total;
    for (var step = 1u; step < THREADS; step *= 4u) {
        workgroupBarrier();
        for (var back = step; back < 4u * step && back <= thread; back += step) {
            total += totals[thread - back];
        }
        workgroupBarrier();
        totals[thread] = total;
    }
    workgroupBarrier();
    return select(WIDE(0), totals[max(thread, 1u) - 1u], thread > 0u);
}

@compute @workgroup_size(THREADS)
fn scan(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    // Neighbouring threads read and write neighbouring elements, but each adds up a run of its own.
    // What lies past the end reaches only sums that are not written.
    let first = group.x * BLOCK;
    for (var k = 0u; k < PER_THREAD; k++) {
        block[k * THREADS + thread] = NUMBER(x, first + k * THREADS + thread);
    }
    workgroupBarrier();

    var sums: array<WIDE, PER_THREAD>;
    var total = WIDE(0);
    for (var k = 0u; k < PER_THREAD; k++) {
        total += block[thread * PER_THREAD + k];
        sums[k] = total;
    }
    let before = sum_before(thread, total);
    for (var k = 0u; k < PER_THREAD; k++) {
        block[thread * PER_THREAD + k] = before + sums[k];
    }
    workgroupBarrier();

    let earlier = job.earlier_blocks + group.x;
    let carry = select(WIDE(0), carries[max(earlier, 1u) - 1u], earlier > 0u);
    for (var k = 0u; k < PER_THREAD; k++) {
        if first + k * THREADS + thread < job.count {
            out[first + k * THREADS + thread] = carry + block[k * THREADS + thread];
        }
    }
}
