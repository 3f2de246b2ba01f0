// The library's own kernels.

// stream: a copy that can run beside a user's kernel. It takes few workgroups, which mostly wait for the bus.

@group(0) @binding(0) var<storage, read> source_lines: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> target_lines: array<vec4u>;

@compute @workgroup_size(256)
fn stream(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let count = arrayLength(&source_lines);
    for (var i = id.x; i < count; i += groups.x * 256u) {
        target_lines[i] = source_lines[i];
    }
}

// splice: writes bytes at any offset, which copy commands cannot. The source repeats, so it also fills.

struct Splice {
    first: u32,
    count: u32,
    source: u32,
    period: u32,
    phase: u32,
}

@group(0) @binding(0) var<storage, read> source_words: array<u32>;
@group(0) @binding(1) var<storage, read_write> target_words: array<u32>;
@group(0) @binding(2) var<uniform> span: Splice;

@compute @workgroup_size(256)
fn splice(@builtin(global_invocation_id) id: vec3u) {
    let word = span.first / 4u + id.x;
    let end = span.first + span.count;
    if word * 4u >= end {
        return;
    }
    if (span.first | span.count | span.source | span.period | span.phase) % 4u == 0u {
        target_words[word] = source_words[(span.source + (span.phase + id.x * 4u) % span.period) / 4u];
        return;
    }
    var value = target_words[word];
    for (var at = max(word * 4u, span.first); at < min(word * 4u + 4u, end); at++) {
        let i = span.source + (span.phase + at - span.first) % span.period;
        let byte = (source_words[i / 4u] >> (i % 4u * 8u)) & 0xffu;
        let shift = at % 4u * 8u;
        value = (value & ~(0xffu << shift)) | (byte << shift);
    }
    target_words[word] = value;
}

// copy_runs: copies equal runs of bytes between two strided layouts. A thread writes some words of one run.

struct Runs {
    source: u32,
    start: u32,
    width: u32,
    lanes: u32,  // the threads that share a run
    threads: u32,
    rank: u32,
    // A length, and strides in the source and the target. The last axis comes first. No more fit in 32 MiB.
    axes: array<vec3u, 25>,
}

@group(0) @binding(1) var<storage, read_write> shared_words: array<atomic<u32>>;
@group(0) @binding(2) var<uniform> runs: Runs;

@compute @workgroup_size(256)
fn copy_runs(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let thread = id.y * groups.x * 256u + id.x;
    if thread >= runs.threads {
        return;
    }
    var run = thread / runs.lanes;
    let lane = thread - run * runs.lanes;
    var offsets = vec2u(runs.source, runs.start);
    for (var axis = 0u; axis < runs.rank; axis++) {
        let outer = run / runs.axes[axis].x;
        offsets += (run - outer * runs.axes[axis].x) * runs.axes[axis].yz;
        run = outer;
    }
    let end = offsets.y + runs.width;
    let lanes = runs.lanes;
    for (var word = offsets.y / 4u + lane; word * 4u < end; word += lanes) {
        let first = max(word * 4u, offsets.y);
        copy_within_a_word(offsets.x + first - offsets.y, first, min(word * 4u + 4u, end));
    }
}

fn copy_within_a_word(at: u32, first: u32, end: u32) {
    let word = first / 4u;
    let bits = (end - first) * 8u;
    let skew = at % 4u * 8u;
    var value = source_words[at / 4u] >> skew;
    if skew + bits > 32u {
        value |= source_words[at / 4u + 1u] << (32u - skew);
    }
    if bits == 32u {
        atomicStore(&shared_words[word], value);
    } else {
        // Another run may have the rest of this word.
        let shift = first % 4u * 8u;
        let mask = ((1u << bits) - 1u) << shift;
        atomicAnd(&shared_words[word], ~mask);
        atomicOr(&shared_words[word], (value << shift) & mask);
    }
}

// zero: clears a buffer without leaving the pass.

@compute @workgroup_size(256)
fn zero(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&target_words) {
        target_words[id.x] = 0u;
    }
}
