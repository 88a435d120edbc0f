// What both paths for quantized weights share: the tiles in shared memory, and the order of the
// sums, which is that of the firmware's `WeightRun::accumulate`.

#extension GL_EXT_integer_dot_product : require

#include "gemm.glsl"
#include "decode.glsl"
#include "fma.glsl"

// The type's `RunForm`.
layout(constant_id = 3) const uint GROUPS = 1;
layout(constant_id = 4) const bool HAS_MINIMUM = false;

// Each `ActivationRun` is four of these: the levels in two, then the scale and the sums.
layout(binding = 0) readonly buffer Activations { uvec4 activations[]; };

// The runs of each row that are in shared memory at a time. One invocation stages each half.
const uint DEPTH = INVOCATIONS / TILE / 2;
const uint STAGED = DEPTH * TILE;
// Words from one run to the next: 16-byte rows for cooperative loads, and few bank conflicts.
const uint STRIDE = 12;
// Where the second half of a run of weights starts. Two groups lie around 16 zeros, so that a
// matrix 32 deep can take either alone.
const uint SECOND_HALF = 4 * GROUPS;

// The levels of activations, then those of weights. Run `depth` of `row` is `depth * TILE + row`.
const uint WEIGHT_LEVELS = STAGED * STRIDE;
shared uint levels[2 * STAGED * STRIDE];
shared uint activation_scales[STAGED];
// These have a value for each half of a run.
shared uint activation_sums[2][STAGED];
shared uint weight_scales[2][STAGED];
shared uint weight_minimums[2][STAGED];
// Set once a factor is not moderate.
shared bool needs_soft_float;

uint runs() { return gemm.k / 32; }

void put_levels(uint at, uvec4 words) {
    [[unroll]] for (uint i = 0; i < 4; i++) levels[at + i] = words[i];
}

void begin() {
    uint index = gl_LocalInvocationIndex;
    if (index == 0) needs_soft_float = false;
    if (GROUPS == 2 && index < STAGED) put_levels(WEIGHT_LEVELS + index * STRIDE + 4, uvec4(0));
    barrier();
}

// Brings `DEPTH` runs of each row to shared memory. Past an edge, the last row or run repeats.
void stage(uint first_run) {
    uint h = gl_LocalInvocationIndex % 2;
    uint depth = gl_LocalInvocationIndex / 2 % DEPTH;
    uint row = gl_LocalInvocationIndex / 2 / DEPTH;
    uint run = min(first_run + depth, runs() - 1);
    uint staged = depth * TILE + row;

    uint x = 4 * (min(first_m() + row, gemm.m - 1) * runs() + run);
    uint scale = activations[x + 2].x;
    put_levels(staged * STRIDE + 4 * h, activations[x + h]);
    if (h == 0) activation_scales[staged] = scale;

    Half w = unpack(min(first_n() + row, gemm.n - 1) * runs() + run, h);
    put_levels(WEIGHT_LEVELS + staged * STRIDE + SECOND_HALF * h, w.levels);
    weight_scales[h][staged] = w.scale;

    bool moderate = is_moderate(scale) && is_moderate(w.scale);
    if (HAS_MINIMUM) {
        uvec4 sums = activations[x + 3];
        uint sum = GROUPS == 1 ? sums.z : h == 0 ? sums.x : sums.y;
        activation_sums[h][staged] = sum;
        weight_minimums[h][staged] = floatBitsToUint(w.minimum);
        moderate = moderate && is_moderate(sum) && is_moderate(floatBitsToUint(w.minimum));
    }
    if (!moderate) needs_soft_float = true;
}

// What one operand brings to a group's terms: its scale, and its sum or its minimum.
vec2 activation_factors(uint x, uint group) {
    return uintBitsToFloat(uvec2(activation_scales[x], HAS_MINIMUM ? activation_sums[group][x] : 0));
}

vec2 weight_factors(uint w, uint group) {
    return uintBitsToFloat(uvec2(weight_scales[group][w], HAS_MINIMUM ? weight_minimums[group][w] : 0));
}

float accumulate(int dot, vec2 x, vec2 w, float sum) {
    precise float scale = w[0] * x[0];
    sum = fast_fma(float(dot), scale, sum);
    return HAS_MINIMUM ? fast_fma(w[1], x[1], sum) : sum;
}

// A sum of moderate terms is never -0, but a device need not keep the signs of zeros.
uint result_bits(float sum) { return sum == 0 ? 0 : floatBitsToUint(sum); }

// Computes the whole tile again, slowly, for factors that are tiny, huge or not finite.
void multiply_in_soft_float() {
    const uint EACH = TILE * TILE / INVOCATIONS;
    uint first_row = gl_LocalInvocationIndex / TILE * EACH;
    uint column = gl_LocalInvocationIndex % TILE;
    uint sums[EACH];
    for (uint i = 0; i < EACH; i++) sums[i] = 0;
    for (uint first_run = 0; first_run < runs(); first_run += DEPTH) {
        barrier();
        stage(first_run);
        barrier();
        uint groups = min(DEPTH, runs() - first_run) * GROUPS;
        [[dont_unroll]] for (uint term = 0; term < groups * EACH; term++) {
            uint i = term % EACH;
            uint group = term / EACH % GROUPS;
            uint x = term / EACH / GROUPS * TILE + first_row + i;
            uint w = term / EACH / GROUPS * TILE + column;
            int dot = 0;
            [[unroll]] for (uint word = 0; word < 8 / GROUPS; word++) {
                uint weights = levels[WEIGHT_LEVELS + w * STRIDE + 8 * group + word];
                dot += dotPacked4x8EXT(int(levels[x * STRIDE + 4 * group + word]), int(weights));
            }
            uint scale = soft_fma(weight_scales[group][w], activation_scales[x], SIGN);
            uint sum = soft_fma(floatBitsToUint(float(dot)), scale, sums[i]);
            if (HAS_MINIMUM) sum = soft_fma(weight_minimums[group][w], activation_sums[group][x], sum);
            sums[i] = sum;
        }
    }
    for (uint i = 0; i < EACH; i++) store(first_row + i, column, sums[i]);
}
