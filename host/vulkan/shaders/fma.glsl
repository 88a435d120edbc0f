// Fused multiply-adds with the bits of IEEE 754, on devices that neither promise to fuse nor to
// keep subnormals.

#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require

// Whether the device's `fma` rounds once. The host finds out by trying each pipeline.
layout(constant_id = 5) const bool FMA_IS_FUSED = false;

const uint SIGN = 0x80000000;
const uint INFINITY = 0x7f800000;
const uint NAN = 0x7fc00000;

// Whether a factor is zero, or from 2^-40 to 2^40. While all are, every term, sum and rounding error
// is a multiple of 2^-126 and far from overflow, so `fast_fma` never meets a subnormal.
bool is_moderate(uint bits) {
    uint magnitude = bits & ~SIGN;
    return magnitude == 0 || magnitude - (87u << 23) < 80u << 23;
}

// The rounded sum, and its error (Knuth).
vec2 two_sum(float a, float b) {
    precise float sum = a + b;
    precise float from_b = sum - a;
    precise float error = (a - (sum - from_b)) + (b - from_b);
    return vec2(sum, error);
}

// Two floats of 12 bits each, whose products are exact.
vec2 split(float a) {
    float high = uintBitsToFloat(floatBitsToUint(a) & 0xfffff000);
    precise float low = a - high;
    return vec2(high, low);
}

// `a * b + c` for moderate factors. The emulation is Boldo and Melquiond's: the errors of the product
// and of the sum are added with rounding to odd, so that the last addition rounds as if once.
float fast_fma(float a, float b, float c) {
    if (FMA_IS_FUSED) {
        precise float fused = fma(a, b, c);
        return fused;
    }
    vec2 x = split(a);
    vec2 y = split(b);
    precise float product = a * b;
    precise float error = x[0] * y[0] - product + x[0] * y[1] + x[1] * y[0] + x[1] * y[1];
    vec2 sum = two_sum(c, product);
    vec2 tail = two_sum(sum[1], error);
    uvec2 bits = floatBitsToUint(tail);
    uint odd = tail[1] == 0 ? bits[0] : bits[0] - ((bits[0] ^ bits[1]) >> 31) | 1;
    precise float result = sum[0] + uintBitsToFloat(odd);
    return result;
}

// A magnitude: `digits * 2^exponent`.
struct Wide {
    uint64_t digits;
    int exponent;
};

Wide widen(uint bits) {
    uint exponent = field(bits, 23, 8);
    return Wide(bits & 0x7fffff | min(exponent, 1) << 23, int(max(exponent, 1)) - 150);
}

int top_bit(uint64_t digits) {
    uvec2 words = unpackUint2x32(digits);
    return words.y != 0 ? 32 + findMSB(words.y) : findMSB(words.x);
}

// With its top bit at 61. A zero gets an exponent below any other.
Wide normalize_wide(Wide a) {
    int shift = 61 - top_bit(a.digits);
    return Wide(a.digits << shift, a.digits == 0 ? -1000 : a.exponent - shift);
}

// Shifts right, and sets the lowest bit if any was lost.
uint64_t shift_sticky(uint64_t digits, int by) {
    uint64_t kept = digits >> min(by, 63);
    return kept | uint64_t(kept << min(by, 63) != digits);
}

// `a * b + c` for the bits of any floats, in integers. Every NaN comes out as the same one.
uint soft_fma(uint a, uint b, uint c) {
    uint product_sign = (a ^ b) & SIGN;
    uint larger = max(a & ~SIGN, b & ~SIGN);
    bool is_zero = min(a & ~SIGN, b & ~SIGN) == 0;
    if (larger > INFINITY || (c & ~SIGN) > INFINITY) return NAN;
    if (larger == INFINITY) {
        return is_zero || c == (product_sign ^ SIGN | INFINITY) ? NAN : product_sign | INFINITY;
    }
    if (is_zero) return c == SIGN ? product_sign : c;
    if ((c & ~SIGN) == INFINITY) return c;

    Wide x = widen(a);
    Wide y = widen(b);
    Wide product = normalize_wide(Wide(x.digits * y.digits, x.exponent + y.exponent));
    Wide addend = normalize_wide(widen(c));
    int exponent = max(product.exponent, addend.exponent);
    uint64_t p = shift_sticky(product.digits, exponent - product.exponent);
    uint64_t q = shift_sticky(addend.digits, exponent - addend.exponent);
    uint64_t sum = product_sign == (c & SIGN) ? p + q : p > q ? p - q : q - p;
    if (sum == 0) return 0;

    // Two bits below the result's last place decide the rounding, to nearest and then to even.
    int last_place = max(exponent + top_bit(sum) - 23, -149);
    int by = last_place - 2 - exponent;
    uint guarded = uint(by >= 0 ? shift_sticky(sum, by) : sum << -by);
    uint digits = guarded + 1 + (guarded >> 2 & 1) >> 2;
    uint magnitude = min((uint(min(last_place + 149, 255)) << 23) + digits, INFINITY);
    return (p > q ? product_sign : c & SIGN) | magnitude;
}
