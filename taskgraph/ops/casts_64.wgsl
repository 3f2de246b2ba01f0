// Conversions to or from 64 bits, on pairs of words. A device's own would round twice on the way to f16,
// leave overflow undefined, and need the features of both sides.

struct Number {
    is_negative: bool,
    digits: vec2u,  // zero, or with the top bit set
    exponent: i32,  // of that bit
}

const BEYOND_ALL = 4096i;

fn is_zero(a: vec2u) -> bool {
    return (a.x | a.y) == 0u;
}

fn plus(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn negated(a: vec2u) -> vec2u {
    return plus(~a, vec2u(1u, 0u));
}

fn least(a: vec2u, b: vec2u) -> vec2u {
    return select(b, a, (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)));
}

// Both shifts take a count below 64.
fn shifted_left(a: vec2u, count: u32) -> vec2u {
    let n = count % 32u;
    return select(vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n))), vec2u(0u, a.x << n), count >= 32u);
}

fn shifted_right(a: vec2u, count: u32) -> vec2u {
    let n = count % 32u;
    return select(vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n), vec2u(a.y >> n, 0u), count >= 32u);
}

// a / 2**count, with ties to even.
fn rounded(a: vec2u, count: u32) -> vec2u {
    if count == 0u { return a; }
    if count > 64u { return vec2u(); }
    let kept = shifted_right(shifted_right(a, count - 1u), 1u);
    let lost = shifted_left(a, 64u - count);
    let goes_up = (lost.y > SIGN) | ((lost.y == SIGN) & ((lost.x | (kept.x & 1u)) != 0u));
    return plus(kept, vec2u(u32(goes_up), 0u));
}

// magnitude * 2**scale
fn number(is_negative: bool, magnitude: vec2u, scale: i32) -> Number {
    let zeros = select(countLeadingZeros(magnitude.y), 32u + countLeadingZeros(magnitude.x | 1u), magnitude.y == 0u);
    let exponent = select(scale + 63 - i32(zeros), -BEYOND_ALL, is_zero(magnitude));
    return Number(is_negative, shifted_left(magnitude, zeros), exponent);
}

fn decoded(bits: Bits) -> Number {
#if FLOAT
#if BYTES == 8
    const BIAS = 1023u;
    const PLACES = 52u;
    let biased = (bits.y >> 20u) & 0x7ffu;
    let magnitude = vec2u(bits.x, (bits.y & 0xfffffu) | (min(biased, 1u) << 20u));
#else
    const BIAS = 127u;
    const PLACES = 23u;
    let biased = (bits >> 23u) & 0xffu;
    let magnitude = vec2u((bits & 0x7fffffu) | (min(biased, 1u) << 23u), 0u);
#endif
    let scale = select(i32(max(biased, 1u)) - i32(BIAS + PLACES), BEYOND_ALL, biased > 2u * BIAS);
    return number(top_word(bits) >= SIGN, magnitude, scale);
#else
#if SIGNED
    let is_negative = top_word(bits) >= SIGN;
#else
    let is_negative = false;
#endif
#if BYTES == 8
    let value = bits;
#else
    let value = vec2u(bits, select(0u, ONES, is_negative));
#endif
    return number(is_negative, select(value, negated(value), is_negative), 0);
#endif
}

const TO_BITS = TO_BYTES * 8u;

#if TO_FLOAT

#if TO_BYTES == 8
const TO_PLACES = 52u;
#elif TO_BYTES == 4
const TO_PLACES = 23u;
#else
const TO_PLACES = 10u;
#endif
const TO_BIAS = (1i << (TO_BITS - TO_PLACES - 2u)) - 1i;

fn encoded(value: Number, is_nan: bool) -> vec2u {
    let biased = value.exponent + TO_BIAS;
    // The leading digit, and any carry from rounding, add themselves to the exponent.
    let digits = rounded(value.digits, 63u - TO_PLACES + u32(max(1 - biased, 0)));
    let finite = plus(shifted_left(vec2u(u32(max(biased - 1, 0)), 0u), TO_PLACES), digits);
    let beyond = shifted_left(vec2u(u32(4 * TO_BIAS + 2) + u32(is_nan), 0u), TO_PLACES - 1u);
    let sign = shifted_left(vec2u(u32(value.is_negative), 0u), TO_BITS - 1u);
    return select(finite, beyond, biased > 2 * TO_BIAS) | sign;
}

#else

fn encoded(value: Number, is_nan: bool) -> vec2u {
#if TO_SIGNED
    let most = plus(shifted_right(vec2u(ONES), 65u - TO_BITS), vec2u(u32(value.is_negative), 0u));
#else
    let most = select(shifted_right(vec2u(ONES), 64u - TO_BITS), vec2u(), value.is_negative);
#endif
    let whole = rounded(value.digits, u32(max(63 - value.exponent, 0)));
    let magnitude = select(least(whole, most), most, value.exponent > 63);
    return select(select(magnitude, negated(magnitude), value.is_negative), vec2u(), is_nan);
}

#endif

fn converted(bits: Bits) -> Word {
    let result = encoded(decoded(bits), is_nan(bits));
#if TO_BYTES == 8
    return result;
#else
    return result.x;
#endif
}
