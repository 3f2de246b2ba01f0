// Conversions in which neither side is wider than 32 bits.

#if TO_FLOAT

// Devices differ in how they round to f16.
fn to_half(bits: u32) -> u32 {
    let magnitude = bits & ~SIGN;
    let normal = min((magnitude - (112u << 23u) + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u, 0x7c00u);
    let subnormal = u32(round(bitcast<f32>(min(magnitude, 113u << 23u)) * 0x1p24f));
    let nan = 0x7c00u | max((magnitude >> 13u) & 0x3ffu, 1u);
    let number = select(normal, subnormal, magnitude < (113u << 23u));
    return select(number, nan, magnitude > INFINITY) | ((bits >> 16u) & 0x8000u);
}

fn converted(bits: Bits) -> Word {
#if FLOAT
    let single = bits;
#else
    let single = bitcast<u32>(f32(bitcast<WIDE>(bits)));  // exact for all that f16 can hold
#endif
#if TO_BYTES == 2
    return to_half(single);
#else
    return single;
#endif
}

#else

#if TO_SIGNED
alias Integer = i32;
const HIGHEST = ONES >> (33u - TO_BYTES * 8u);
const LOWEST = -1i - i32(HIGHEST);
#else
alias Integer = u32;
const HIGHEST = ONES >> (32u - TO_BYTES * 8u);
const LOWEST = 0i;
#endif

fn converted(bits: Bits) -> Word {
#if FLOAT
    let value = round(bitcast<f32>(select(bits, 0u, is_nan(bits))));
#if TO_BYTES == 4
    // No f32 equals HIGHEST. This is the nearest below it.
    let below = f32(HIGHEST - (HIGHEST >> 24u));
    return select(bitcast<u32>(Integer(clamp(value, f32(LOWEST), below))), HIGHEST, value > below);
#else
    return bitcast<u32>(Integer(clamp(value, f32(LOWEST), f32(HIGHEST))));
#endif
#elif SIGNED
    return bitcast<u32>(clamp(bitcast<i32>(bits), LOWEST, i32(min(HIGHEST, ~SIGN))));
#else
    return min(bits, HIGHEST);
#endif
}

#endif
