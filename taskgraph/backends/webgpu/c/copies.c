// Copies between staging and a host array of any layout. host/forms.py makes the table that describes it.
#include "executor.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { MOST_AXES = 64, TILE = 32, LONG_RUN = 2048, PREFETCH = 4096, LARGE_COPY = 256 << 10 };

// The array is units of `unit` packed bytes, repeated along some axes. Without fields, a unit lies in the
// host as it does in staging. The words go on with the axes, the sample's places, and the fields.
typedef struct {
    Word unit, axes, fields, places, sample_width, rest[];
} Form;

typedef struct {
    Word length, stride;
} Axis;

// `flip` reverses the bytes of each word, as a mask on their index.
typedef struct {
    Word packed, host, nbytes, flip;
} Field;

static Word least(Word a, Word b) { return a < b ? a : b; }

#ifdef __x86_64__
// Writes past the cache. An ordinary store first reads the line, which costs a third of the bandwidth.
// The processor does not prefetch across pages, so this asks for what lies `ahead`.
__attribute__((target("avx"))) static void stream(char *to, const char *from, Word nbytes, Word ahead) {
    Word head = least(nbytes, -(intptr_t)to & 63);
    memcpy(to, from, head);
    for (to += head, from += head, nbytes -= head; nbytes >= 64; to += 64, from += 64, nbytes -= 64) {
        _mm_prefetch(from + ahead, _MM_HINT_T1);
        for (int i = 0; i < 2; i++) _mm256_stream_si256((__m256i *)to + i, _mm256_loadu_si256((const __m256i *)from + i));
    }
    memcpy(to, from, nbytes);
}
static bool can_stream(void) { return __builtin_cpu_supports("avx"); }
static void finish_streaming(void) { _mm_sfence(); }
#else
static void stream(char *to, const char *from, Word nbytes, Word Py_UNUSED(ahead)) { memcpy(to, from, nbytes); }
static bool can_stream(void) { return false; }
static void finish_streaming(void) {}
#endif

static void move(char *host, char *staged, Word nbytes, bool upwards, bool streams) {
    char *to = upwards ? staged : host, *from = upwards ? host : staged;
    if (streams && nbytes >= LONG_RUN) stream(to, from, nbytes, PREFETCH);
    else memcpy(to, from, nbytes);
}

static void move_units(char *host, Word stride, char *staged, Word unit, Word count, bool upwards, bool streams) {
    char *to = upwards ? staged : host, *from = upwards ? host : staged;
    Word to_step = upwards ? unit : stride, from_step = upwards ? stride : unit;
    // With a constant size, the compiler turns memcpy into one instruction.
#define EACH(size) case size: for (Word i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, size); return
    switch (unit) { EACH(1); EACH(2); EACH(3); EACH(4); EACH(8); EACH(16); }
    Word ahead = unit <= 4 * PREFETCH ? from_step : PREFETCH;  // what follows a short row is mostly not copied
    for (Word i = 0; i < count; i++, to += to_step, from += from_step) {
        if (streams && unit >= LONG_RUN) stream(to, from, unit, ahead);
        else memcpy(to, from, unit);
    }
}

// The bytes from `skip` on of one unit. What no field covers is padding.
static void move_fields(char *host, char *staged, const Field *fields, Word count, Word skip, Word nbytes, bool upwards) {
    if (upwards && (count > 1 || fields->packed > skip || fields->packed + fields->nbytes < skip + nbytes))
        memset(staged, 0, nbytes);
    for (const Field *field = fields; field < fields + count; field++) {
        Word first = skip > field->packed ? skip - field->packed : 0, flip = field->flip;
        Word end = least(field->nbytes, skip + nbytes - field->packed), shift = field->packed - skip;
        char *there = host + field->host;
        if (!flip && first < end) move(there + first, staged + shift + first, end - first, upwards, false);
        else if (upwards) for (Word i = first; i < end; i++) staged[shift + i] = there[i ^ flip];
        else for (Word i = first; i < end; i++) there[i ^ flip] = staged[shift + i];
    }
}

// For a transposed array: whole rows, a few columns at a time, so that each cache line is fetched once.
static void move_tiles(char *host, Axis down, Axis across, char *staged, Word unit, Word rows, bool upwards) {
    for (Word column = 0; column < across.length; column += TILE)
        for (Word row = 0; row < rows; row++)
            move_units(host + row * down.stride + column * across.stride, across.stride,
                       staged + (row * across.length + column) * unit, unit,
                       least(TILE, across.length - column), upwards, false);
}

void copy_part(const Copy *copy, Word done, Word nbytes, bool upwards) {
    const Form *form = (const Form *)copy->form;
    const Axis *axes = (const Axis *)form->rest;
    const Field *fields = form->fields ? (const Field *)(form->rest + 2 * form->axes + form->places) : NULL;
    char *staged = (char *)((const Staging *)copy->staging)->memory + copy->at + done, *host = (char *)copy->host;
    Word unit = form->unit, last = form->axes - 1, skip = (copy->start + done) % unit, index[MOST_AXES];
    bool streams = copy->nbytes >= LARGE_COPY && can_stream();
    for (Word axis = last, position = (copy->start + done) / unit; axis >= 0; position /= axes[axis--].length) {
        index[axis] = position % axes[axis].length;
        host += index[axis] * axes[axis].stride;
    }
    while (nbytes) {
        Word axis = last, steps = 1, moved = least(nbytes, unit - skip), whole = nbytes / unit;
        if (last < 0 || moved < unit) {
            if (fields) move_fields(host, staged, fields, form->fields, skip, moved, upwards);
            else move(host + skip, staged, moved, upwards, streams);
        } else if (!fields && last && !index[last] && whole >= axes[last].length && unit < 64 &&
                   llabs(axes[last - 1].stride) < llabs(axes[last].stride)) {
            axis = last - 1;
            steps = least(least(TILE, whole / axes[last].length), axes[axis].length - index[axis]);
            moved = steps * axes[last].length * unit;
            move_tiles(host, axes[axis], axes[last], staged, unit, steps, upwards);
        } else {
            steps = least(whole, axes[last].length - index[last]);
            moved = steps * unit;
            if (!fields) move_units(host, axes[last].stride, staged, unit, steps, upwards, streams);
            else for (Word i = 0; i < steps; i++)
                move_fields(host + i * axes[last].stride, staged + i * unit, fields, form->fields, 0, unit, upwards);
        }
        staged += moved, nbytes -= moved, skip = 0;
        for (; nbytes && axis >= 0; axis--, steps = 1) {
            Word next = index[axis] + steps < axes[axis].length ? index[axis] + steps : 0;
            host += (next - index[axis]) * axes[axis].stride;
            if ((index[axis] = next)) break;
        }
    }
    if (streams) finish_streaming();
}

bool sample_matches(const Check *check, const char *samples) {
    const Form *form = (const Form *)check->form;
    const Word *places = form->rest + 2 * form->axes, width = form->sample_width;
    for (Word i = 0; i < form->places; i++)
        if (memcmp((char *)check->host + places[i], samples + check->sample + i * width, width)) return false;
    return true;
}
