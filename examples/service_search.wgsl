// A workgroup scores one block of a shard's rows against one query, and merges them into the k best
// that it kept from the same block of earlier shards. So `best` does not grow with the index.

struct Hit { score: f32, id: u32 }
struct Step { first_id: u32, k: u32 }

var<storage, read> shard: array<f32>;
var<storage, read> queries: array<f32>;
var<storage, read_write> best: array<Hit>;  // (query, block, k)
var<uniform> step: Step;

const NO_HIT = Hit(-3e38, 0);

// The kept hits, and then the new ones. Among equal scores, that is the order of their ids.
var<workgroup> hits: array<Hit, LARGEST_K + BLOCK>;

fn score(row: u32, query: u32) -> Hit {
    if row >= arrayLength(&shard) / WIDTH { return NO_HIT; }
    var sum = 0.0;
    for (var i = 0u; i < WIDTH; i++) { sum += shard[row * WIDTH + i] * queries[query * WIDTH + i]; }
    return Hit(sum, step.first_id + row);
}

// How many hits go before this one, counted no further than k.
fn rank(mine: u32) -> u32 {
    let score = hits[mine].score;
    var ahead = 0u;
    for (var i = 0u; i < step.k + BLOCK && ahead < step.k; i++) {
        ahead += u32(hits[i].score > score || (hits[i].score == score && i < mine));
    }
    return ahead;
}

@compute @workgroup_size(BLOCK)
fn keep_best(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let kept = (group.y * groups.x + group.x) * step.k;
    if thread < step.k {
        if step.first_id == 0 { hits[thread] = NO_HIT; } else { hits[thread] = best[kept + thread]; }
    }
    hits[step.k + thread] = score(group.x * BLOCK + thread, group.y);
    workgroupBarrier();

    for (var i = thread; i < step.k + BLOCK; i += BLOCK) {
        let place = rank(i);
        if place < step.k { best[kept + place] = hits[i]; }
    }
}
