// Runs a user's `statements` for each element. map_kernels.py defines what depends on the variables.

#if HAS_F16
enable f16;
#endif

struct Given { MEMBERS }
var<uniform> given: Given;
DECLARATIONS

// Bool and narrow integers lie several to a word. A thread takes LANES neighbours, and so writes whole words.
#define MASK(bytes) (0xffffffffu >> (32u - bytes * 8u))
#define SHIFT(index, bytes) (index * bytes % 4u * 8u)
#define UNPACK(words, index, bytes) ((words[index * bytes / 4u] >> SHIFT(index, bytes)) & MASK(bytes))
#define PACK(words, word, index, bytes, value) \
    word |= (value & MASK(bytes)) << SHIFT(index, bytes); \
    if (index + 1u) * bytes % 4u == 0u || index + 1u == given.count { \
        words[index * bytes / 4u] = word; \
        word = 0u; \
    }

fn index_of(group: u32, thread: u32, k: u32) -> u32 {
    return (group * PER_THREAD + k / LANES * LANES) * THREADS + thread * LANES + k % LANES;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    // All loads come before the first store, so that they are in flight together.
    REGISTERS
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = index_of(group.x, thread, k);
        LOADS
    }
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = index_of(group.x, thread, k);
        if i < given.count {
            RUN
            STORES
        }
    }
}
