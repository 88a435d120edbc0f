// What every GEMM shader shares: its bindings, its tile, and loads of weights at any byte.

#extension GL_EXT_control_flow_attributes : require

// A workgroup computes TILE x TILE results.
const uint TILE = 64;
const uint INVOCATIONS = 256;
layout(local_size_x = INVOCATIONS) in;

// The code of a `WeightType`, and the size of its blocks.
layout(constant_id = 0) const uint TYPE = 0;
layout(constant_id = 1) const uint BLOCK_WEIGHTS = 1;
layout(constant_id = 2) const uint BLOCK_BYTES = 4;

const uint F32 = 0, F16 = 1, BF16 = 2, Q8_0 = 3, Q4_0 = 4, Q4_1 = 5, Q5_0 = 6, Q5_1 = 7;
const uint Q2_K = 8, Q3_K = 9, Q4_K = 10, Q5_K = 11, Q6_K = 12, IQ4_NL = 13, IQ4_XS = 14;
const uint MXFP4 = 15, MXFP4_SPLIT = 16, IQ1_S = 17, IQ1_M = 18, IQ2_XXS = 19, IQ2_XS = 20;
const uint IQ2_S = 21, IQ3_XXS = 22, IQ3_S = 23, FP8 = 24, FP8_BF16 = 25;

// `Arguments` in pipelines.rs.
layout(push_constant) uniform Arguments {
    uint m;
    uint n;
    uint k;
    uint first_weight_byte;
    uint first_result;
    uint result_stride;
} gemm;

// Binding 0, the activations, has a type of each shader's own.
layout(binding = 1) readonly buffer Weights { uint weights[]; };
layout(binding = 2) readonly buffer Scales { uint scales[]; };
layout(binding = 3) readonly buffer Codebooks { uint codebooks[]; };
layout(binding = 4) writeonly buffer Results { uint results[]; };

uint first_m() { return gl_WorkGroupID.x * TILE; }
uint first_n() { return gl_WorkGroupID.y * TILE; }

// Stores the bits of the result at a row and a column of the tile, unless it is past an edge.
void store(uint row, uint column, uint bits) {
    uint m = first_m() + row;
    uint n = first_n() + column;
    if (m < gemm.m && n < gemm.n) {
        results[gemm.first_result + m * gemm.result_stride + n] = bits;
    }
}

uint field(uint word, uint from, uint count) { return word >> from & (1u << count) - 1; }

uint load8(uint at) { return field(weights[at / 4], at % 4 * 8, 8); }

// The engine puts weights on the device at a multiple of their blocks' alignment.
uint load16(uint at) { return field(weights[at / 4], at % 4 * 8, 16); }

uint load32(uint at) {
    if (BLOCK_BYTES % 4 == 0) return weights[at / 4];
    uint shift = at % 4 * 8;
    return weights[at / 4] >> shift | weights[(at + 3) / 4] << 1 << 31 - shift;
}

uvec4 load128(uint at) {
    uint word = at / 4;
    uvec4 low = uvec4(weights[word], weights[word + 1], weights[word + 2], weights[word + 3]);
    if (BLOCK_BYTES % 4 == 0) return low;
    uint shift = at % 4 * 8;
    return low >> shift | uvec4(low.yzw, weights[(at + 15) / 4]) << 1 << 31 - shift;
}

uint scale8(uint at) { return field(scales[at / 4], at % 4 * 8, 8); }

// `unpackHalf2x16` may flush subnormal halves, which small scales are.
float from_f16(uint bits) {
    uint magnitude = bits & 0x7fff;
    uint wide = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    if (magnitude < 0x400) wide = floatBitsToUint(float(magnitude) * (1.0 / 16777216.0));
    return uintBitsToFloat(wide | (bits & 0x8000) << 16);
}
