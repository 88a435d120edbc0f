// GEMM with F32, F16, BF16 or FP8 weights, in F32. Each invocation has 4 x 4 results.

#version 460
#include "gemm.glsl"

layout(binding = 0) readonly buffer Activations { float activations[]; };

// The columns of both operands that are in shared memory at a time.
const uint DEPTH = 32;
// In vectors, and odd so that rows fall into different banks.
const uint STRIDE = DEPTH / 4 + 1;

shared vec4 activation_tile[TILE * STRIDE];
shared vec4 weight_tile[TILE * STRIDE];

float from_e4m3(uint bits) {
    uint magnitude = bits & 0x7f;
    uint wide = magnitude == 0x7f ? 0x7fc00000u : (magnitude << 20) + (120u << 23);
    if (magnitude < 8) wide = floatBitsToUint(float(magnitude) * (1.0 / 512.0));
    return uintBitsToFloat(wide | (bits & 0x80) << 24);
}

float weight(uint n, uint k) {
    uint at = gemm.first_weight_byte + (n * gemm.k + k) * (BLOCK_BYTES / BLOCK_WEIGHTS);
    if (TYPE == F32) return uintBitsToFloat(weights[at / 4]);
    if (TYPE == F16) return from_f16(load16(at));
    if (TYPE == BF16) return uintBitsToFloat(load16(at) << 16);
    uint block = k / BLOCK_WEIGHTS;
    uint scale = TYPE == FP8 ? scales[block] : field(scales[block / 2], block % 2 * 16, 16) << 16;
    return from_e4m3(load8(at)) * uintBitsToFloat(scale);
}

// Rows past an edge repeat the last one, and columns past the end are zeros.
void stage(uint first_k) {
    for (uint index = gl_LocalInvocationIndex; index < TILE * DEPTH / 4; index += INVOCATIONS) {
        uint row = index / (DEPTH / 4);
        uint vector = index % (DEPTH / 4);
        uint m = min(first_m() + row, gemm.m - 1);
        uint n = min(first_n() + row, gemm.n - 1);
        vec4 x = vec4(0);
        vec4 w = vec4(0);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint k = first_k + 4 * vector + i;
            if (k < gemm.k) {
                x[i] = activations[m * gemm.k + k];
                w[i] = weight(n, k);
            }
        }
        activation_tile[row * STRIDE + vector] = x;
        weight_tile[row * STRIDE + vector] = w;
    }
}

void main() {
    // Neighbours take neighbouring columns, so that their stores coalesce.
    uint row = gl_LocalInvocationIndex / 16 * 4;
    uint column = gl_LocalInvocationIndex % 16;
    mat4 sums = mat4(0);
    for (uint first_k = 0; first_k < gemm.k; first_k += DEPTH) {
        stage(first_k);
        barrier();
        if (first_m() + row < gemm.m) {
            // Short partial sums lose less than one long one.
            mat4 partial = mat4(0);
            for (uint vector = 0; vector < DEPTH / 4; vector++) {
                mat4 w;
                [[unroll]] for (uint j = 0; j < 4; j++) {
                    w[j] = weight_tile[(column + 16 * j) * STRIDE + vector];
                }
                [[unroll]] for (uint i = 0; i < 4; i++) {
                    vec4 x = activation_tile[(row + i) * STRIDE + vector];
                    [[unroll]] for (uint k = 0; k < 4; k++) {
                        vec4 across = vec4(w[0][k], w[1][k], w[2][k], w[3][k]);
                        partial[i] = fma(vec4(x[k]), across, partial[i]);
                    }
                }
            }
            sums += partial;
        }
        barrier();
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        [[unroll]] for (uint j = 0; j < 4; j++) {
            store(row + i, column + 16 * j, floatBitsToUint(sums[i][j]));
        }
    }
}
