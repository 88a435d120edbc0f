// GEMM with quantized weights, by cooperative matrices of bytes. The tile is cut into fragments of the
// device's shape, and each subgroup has a few side by side.

#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "quant.glsl"

layout(constant_id = 6) const uint M = 16;
layout(constant_id = 7) const uint N = 16;
layout(constant_id = 8) const uint K = 16;
layout(constant_id = 9) const uint SUBGROUP_SIZE = 32;

const uint SUBGROUPS = INVOCATIONS / SUBGROUP_SIZE;
// For each subgroup. Where there are too few to go round, the last subgroups only stage.
const uint FRAGMENTS = (TILE / M * (TILE / N) + SUBGROUPS - 1) / SUBGROUPS;
// The multiplications that one group takes.
const uint STEPS = (32 / GROUPS + K - 1) / K;

#define Activations coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Weights coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Fragment coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
const int COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

void main() {
    uint row = gl_SubgroupID * FRAGMENTS / (TILE / N) * M;
    uint column = gl_SubgroupID * FRAGMENTS % (TILE / N) * N;
    bool has_results = row < TILE && first_m() + row < gemm.m;

    // Which elements an invocation holds is up to the device. A matrix of positions tells it.
    for (uint i = gl_LocalInvocationIndex; i < M * N; i += INVOCATIONS) levels[i] = i;
    barrier();
    Fragment positions;
    coopMatLoad(positions, levels, 0, N, ROW_MAJOR);
    barrier();

    // The bits of floats, in the type whose positions are known.
    Fragment sums[FRAGMENTS];
    [[unroll]] for (uint f = 0; f < FRAGMENTS; f++) sums[f] = Fragment(0);
    begin();
    for (uint first_run = 0; first_run < runs(); first_run += DEPTH) {
        stage(first_run);
        barrier();
        uint groups = has_results ? min(DEPTH, runs() - first_run) * GROUPS : 0;
        [[dont_unroll]] for (uint term = 0; term < groups; term++) {
            uint group = term % GROUPS;
            uint x = term / GROUPS * TILE + row;
            uint w = term / GROUPS * TILE + column;
            // A matrix 32 deep takes all the activations, and the zeros beside a group of weights.
            uint x_at = x * STRIDE + (K == 32 ? 0 : 4 * group);
            uint w_at = WEIGHT_LEVELS + w * STRIDE + (K == 32 ? 4 : 8) * group;

            Fragment dots[FRAGMENTS];
            [[unroll]] for (uint f = 0; f < FRAGMENTS; f++) dots[f] = Fragment(0);
            [[unroll]] for (uint step = 0; step < STEPS; step++) {
                Activations a;
                coopMatLoad(a, levels, x_at + step * K / 4, STRIDE, ROW_MAJOR);
                [[unroll]] for (uint f = 0; f < FRAGMENTS; f++) {
                    Weights b;
                    coopMatLoad(b, levels, w_at + f * N * STRIDE + step * K / 4, STRIDE, COLUMN_MAJOR);
                    dots[f] = coopMatMulAdd(a, b, dots[f]);
                }
            }
            [[unroll]] for (int i = 0; i < positions.length(); i++) {
                uint position = uint(positions[i]);
                vec2 row_factors = activation_factors(x + position / N, group);
                [[unroll]] for (uint f = 0; f < FRAGMENTS; f++) {
                    vec2 factors = weight_factors(w + f * N + position % N, group);
                    float sum = accumulate(dots[f][i], row_factors, factors, intBitsToFloat(sums[f][i]));
                    sums[f][i] = floatBitsToInt(sum);
                }
            }
        }
        barrier();
    }
    if (needs_soft_float) {
        multiply_in_soft_float();
        return;
    }

    // Results go through shared memory, half of the tile at a time, so that their stores coalesce.
    for (uint first_row = 0; first_row < TILE; first_row += TILE / 2) {
        if (row - first_row < TILE / 2) {
            [[unroll]] for (uint f = 0; f < FRAGMENTS; f++) {
                coopMatStore(sums[f], levels, (row - first_row) * TILE + column + f * N, TILE, ROW_MAJOR);
            }
        }
        barrier();
        for (uint i = gl_LocalInvocationIndex; i < TILE * TILE / 2; i += INVOCATIONS) {
            store(first_row + i / TILE, i % TILE, result_bits(uintBitsToFloat(levels[i])));
        }
        barrier();
    }
}
