// GEMM with quantized weights, by integer dot products. Each invocation has 4 x 4 results.

#version 460
#include "quant.glsl"

ivec4 get_levels(uint at) { return ivec4(levels[at], levels[at + 1], levels[at + 2], levels[at + 3]); }

int dot16(ivec4 a, ivec4 b) {
    return dotPacked4x8EXT(a.x, b.x) + dotPacked4x8EXT(a.y, b.y)
         + dotPacked4x8EXT(a.z, b.z) + dotPacked4x8EXT(a.w, b.w);
}

// Adds one group of the staged runs, from `x` and `w` on, to an invocation's sums.
void multiply(uint x, uint w, uint group, inout mat4 sums) {
    ivec4 weights[4][2];
    vec2 factors[4];
    [[unroll]] for (uint j = 0; j < 4; j++) {
        uint at = WEIGHT_LEVELS + (w + 16 * j) * STRIDE + 8 * group;
        weights[j][0] = get_levels(at);
        if (GROUPS == 1) weights[j][1] = get_levels(at + 4);
        factors[j] = weight_factors(w + 16 * j, group);
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = (x + i) * STRIDE + 4 * group;
        ivec4 first = get_levels(at);
        ivec4 second = get_levels(at + 4);
        vec2 row_factors = activation_factors(x + i, group);
        [[unroll]] for (uint j = 0; j < 4; j++) {
            int dot = dot16(first, weights[j][0]) + (GROUPS == 1 ? dot16(second, weights[j][1]) : 0);
            sums[i][j] = accumulate(dot, row_factors, factors[j], sums[i][j]);
        }
    }
}

void main() {
    // Neighbours take neighbouring columns, so that their stores coalesce.
    uint row = gl_LocalInvocationIndex / 16 * 4;
    uint column = gl_LocalInvocationIndex % 16;
    mat4 sums = mat4(0);
    begin();
    for (uint first_run = 0; first_run < runs(); first_run += DEPTH) {
        stage(first_run);
        barrier();
        uint groups = first_m() + row < gemm.m ? min(DEPTH, runs() - first_run) * GROUPS : 0;
        [[dont_unroll]] for (uint group = 0; group < groups; group++) {
            uint first = group / GROUPS * TILE;
            multiply(first + row, first + column, group % GROUPS, sums);
        }
        barrier();
    }
    if (needs_soft_float) {
        multiply_in_soft_float();
        return;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        [[unroll]] for (uint j = 0; j < 4; j++) {
            store(row + i, column + 16 * j, result_bits(sums[i][j]));
        }
    }
}
