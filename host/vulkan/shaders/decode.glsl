// Unpacks quantized weights to signed bytes, four to a word. The firmware's `WeightRun::unpack` is
// the definition, and describes each layout.

// Where each table of codebooks.rs starts, in words.
const uint IQ1_TABLE = 0;
const uint IQ2_XXS_TABLE = IQ1_TABLE + 2 * 2048;
const uint IQ2_XS_TABLE = IQ2_XXS_TABLE + 2 * 256;
const uint IQ2_S_TABLE = IQ2_XS_TABLE + 2 * 512;
const uint IQ3_XXS_TABLE = IQ2_S_TABLE + 2 * 1024;
const uint IQ3_S_TABLE = IQ3_XXS_TABLE + 256;

const uint ONES = 0x01010101;
const uint SIGNS = 0x80808080;

// Sixteen signed bytes each.
const uvec4 IQ4_LEVELS = uvec4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535);
const uvec4 E2M1_DOUBLED = uvec4(0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc);

float f16_at(uint at) { return from_f16(load16(at)); }

// Field `index` of each byte, which is cut into fields of `bits`.
uvec4 fields(uvec4 bytes, uint bits, uint index) {
    return bytes >> bits * index & ((1u << bits) - 1) * ONES;
}

// Subtracts from each byte, with no borrow from the next.
uvec4 minus(uvec4 bytes, uvec4 amounts) {
    return (bytes | SIGNS) - amounts * ONES ^ ~bytes & SIGNS;
}

// Gives each of 16 bits a byte.
uvec4 spread(uint bits) { return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15) * 0x00204081 & ONES; }

// Negates the bytes whose bit is set. None is zero, so nothing carries.
uvec4 with_signs(uvec4 magnitudes, uint bits) {
    uvec4 negative = spread(bits);
    return (magnitudes ^ negative * 255) + negative;
}

// Sixteen signs from two sets of seven, each completed to an even number of negative weights.
uint with_parity(uint first, uint second) {
    return first | (bitCount(first) & 1) << 7 | second << 8 | (bitCount(second) & 1) << 15;
}

uvec4 look_up(uvec4 table, uvec4 nibbles) {
    uvec4 levels = uvec4(0);
    [[unroll]] for (uint shift = 0; shift < 32; shift += 8) {
        uvec4 index = nibbles >> shift;
        bvec4 odd = notEqual(index & 4, uvec4(0));
        bvec4 late = notEqual(index & 8, uvec4(0));
        uvec4 word = mix(mix(table.xxxx, table.yyyy, odd), mix(table.zzzz, table.wwww, odd), late);
        levels |= (word >> (index & 3) * 8 & 255) << shift;
    }
    return levels;
}

// Two entries of eight levels.
uvec4 entries(uint table, uvec2 indices) {
    uvec2 at = table + 2 * indices;
    return uvec4(codebooks[at.x], codebooks[at.x + 1], codebooks[at.y], codebooks[at.y + 1]);
}

// Four entries of four levels.
uvec4 entries(uint table, uvec4 indices) {
    uvec4 at = table + indices;
    return uvec4(codebooks[at.x], codebooks[at.y], codebooks[at.z], codebooks[at.w]);
}

uvec4 bytes_of(uint word) { return uvec4(word) >> uvec4(0, 8, 16, 24) & 255; }
uvec2 two_bytes(uint at) { return bytes_of(load16(at)).xy; }

// Half of a run: 16 weights that share a scale.
struct Half {
    uvec4 levels;
    // The bits of a float: as a float, a subnormal one might be flushed.
    uint scale;
    float minimum;
};

Half scaled(uvec4 levels, float scale) { return Half(levels, floatBitsToUint(scale), 0); }

uint halved_e8m0(uint exponent) { return exponent < 2 ? 1u << 21 + exponent : exponent - 1 << 23; }

// Half `h` of the block of 32 at byte `at`, which is block number `index` of the operand.
Half small_block(uint at, uint index, uint h) {
    if (TYPE == Q8_0) return scaled(load128(at + 2 + 16 * h), f16_at(at));
    if (TYPE == MXFP4_SPLIT) {
        uvec4 pairs = uvec2(load32(at + 8 * h), load32(at + 8 * h + 4)).xxyy >> uvec4(0, 16, 0, 16);
        uvec4 nibbles = pairs & 15 | (pairs & 0xf0) << 4 | (pairs & 0xf00) << 8 | (pairs & 0xf000) << 12;
        return Half(look_up(E2M1_DOUBLED, nibbles), halved_e8m0(scale8(index)), 0);
    }
    uvec4 levels = fields(load128(at + BLOCK_BYTES - 16), 4, h);
    if (TYPE == MXFP4) return Half(look_up(E2M1_DOUBLED, levels), halved_e8m0(load8(at)), 0);
    if (TYPE == IQ4_NL) return scaled(look_up(IQ4_LEVELS, levels), f16_at(at));
    if (TYPE == Q5_0 || TYPE == Q5_1) levels |= spread(load16(at + BLOCK_BYTES - 20 + 2 * h)) << 4;
    if (TYPE == Q4_0) return scaled(minus(levels, uvec4(8)), f16_at(at));
    if (TYPE == Q5_0) return scaled(minus(levels, uvec4(16)), f16_at(at));
    return Half(levels, floatBitsToUint(f16_at(at)), f16_at(at + 2));
}

// Planes of 32 bytes hold one field of each weight for `8 / bits` consecutive runs.
uvec4 plane(uint at, uint bits, uint run, uint h) {
    return fields(load128(at + run / (8 / bits) * 32 + 16 * h), bits, run % (8 / bits));
}

// The scale (0) or the minimum (1) of a run of Q4_K or Q5_K.
float six_bits(uint at, uint run, uint which) {
    uint early = load8(at + 4 + 4 * which + run % 4);
    uint late = field(load8(at + 12 + run % 4), 4 * which, 4) | early >> 6 << 4;
    return float(run < 4 ? early & 63 : late);
}

// Half `h` of a run of a K type, or of IQ4_XS.
Half super_block(uint at, uint run, uint h) {
    uint group = 2 * run + h;
    if (TYPE == Q2_K) {
        uint nibbles = load8(at + group);
        uint scale = floatBitsToUint(f16_at(at + 80) * float(nibbles & 15));
        return Half(plane(at + 16, 2, run, h), scale, -(f16_at(at + 82) * float(nibbles >> 4)));
    }
    if (TYPE == Q3_K) {
        uvec4 levels = plane(at + 32, 2, run, h) | plane(at, 1, run, h) << 2;
        uint low = field(load8(at + 96 + group % 8), group / 8 * 4, 4);
        uint high = field(load8(at + 104 + group % 4), group / 4 * 2, 2);
        return scaled(minus(levels, uvec4(4)), f16_at(at + 108) * float(int(low | high << 4) - 32));
    }
    if (TYPE == Q6_K) {
        uvec4 low = fields(load128(at + run / 4 * 64 + run % 2 * 32 + 16 * h), 4, run / 2 % 2);
        uvec4 levels = minus(low | plane(at + 128, 2, run, h) << 4, uvec4(32));
        return scaled(levels, f16_at(at + 208) * float(int(load8(at + 192 + group) << 24) >> 24));
    }
    if (TYPE == IQ4_XS) {
        uvec4 levels = look_up(IQ4_LEVELS, fields(load128(at + 8 + 16 * run), 4, h));
        uint low = field(load32(at + 4), 4 * run, 4);
        uint high = field(load16(at + 2), 2 * run, 2);
        return scaled(levels, f16_at(at) * float(int(low | high << 4) - 32));
    }
    uvec4 levels = plane(at + BLOCK_BYTES - 128, 4, run, h);
    if (TYPE == Q5_K) levels |= plane(at + 16, 1, run, h) << 4;
    uint scale = floatBitsToUint(f16_at(at) * six_bits(at, run, 0));
    return Half(levels, scale, -(f16_at(at + 2) * six_bits(at, run, 1)));
}

// Half `h` of a run of indices into a codebook.
Half low_bit_block(uint at, uint run, uint h) {
    uint group = 2 * run + h;
    float factor = f16_at(at) * (TYPE == IQ3_S ? 1.0 : TYPE == IQ3_XXS ? 0.25 : 0.125);
    uvec4 levels;
    uint scale;
    if (TYPE == IQ1_S) {
        uint extra = load16(at + 34 + 2 * run);
        uvec2 indices = two_bytes(at + 2 + 2 * group) | (uvec2(extra) >> 6 * h + uvec2(0, 3) & 7) << 8;
        levels = minus(entries(IQ1_TABLE, indices), uvec4(extra >> 15 << 1));
        scale = field(extra, 12, 3);
    } else if (TYPE == IQ1_M) {
        uvec2 tops = uvec2(load32(at + 48), load32(at + 52));
        uvec2 bytes = tops >> 12 & 15 | tops >> 28 << 4;
        factor = from_f16(bytes.x | bytes.y << 8) * 0.125;
        uvec2 extra = uvec2(load8(at + 32 + group)) >> uvec2(0, 4);
        uvec2 indices = two_bytes(at + 2 * group) | (extra & 7) << 8;
        levels = minus(entries(IQ1_TABLE, indices), extra.xxyy >> 2 & 2);
        scale = field(load16(at + 48 + run / 2 * 2), group % 4 * 3, 3);
    } else if (TYPE == IQ2_XXS || TYPE == IQ3_XXS) {
        uint extra = load32(TYPE == IQ2_XXS ? at + 6 + 8 * run : at + 66 + 4 * run);
        if (TYPE == IQ2_XXS) levels = entries(IQ2_XXS_TABLE, two_bytes(at + 2 + 8 * run + 2 * h));
        else levels = entries(IQ3_XXS_TABLE, bytes_of(load32(at + 2 + 4 * group)));
        levels = with_signs(levels, with_parity(field(extra, 14 * h, 7), field(extra, 14 * h + 7, 7)));
        scale = extra >> 28;
    } else if (TYPE == IQ2_XS) {
        uint pair = load32(at + 2 + 4 * group);
        levels = entries(IQ2_XS_TABLE, uvec2(pair, pair >> 16) & 511);
        levels = with_signs(levels, with_parity(field(pair, 9, 7), pair >> 25));
        scale = field(load8(at + 66 + run), 4 * h, 4);
    } else if (TYPE == IQ2_S) {
        uvec2 tops = uvec2(load8(at + 66 + run)) >> 4 * h + uvec2(0, 2) & 3;
        levels = entries(IQ2_S_TABLE, two_bytes(at + 2 + 2 * group) | tops << 8);
        levels = with_signs(levels, load16(at + 34 + 2 * group));
        scale = field(load8(at + 74 + run), 4 * h, 4);
    } else {
        uvec4 tops = uvec4(load8(at + 66 + run)) >> 4 * h + uvec4(0, 1, 2, 3) & 1;
        levels = entries(IQ3_S_TABLE, bytes_of(load32(at + 2 + 4 * group)) | tops << 8);
        levels = with_signs(levels, load16(at + 74 + 2 * group));
        scale = field(load32(at + 106), 4 * run, 4);
    }
    return scaled(levels, factor * float(2 * scale + 1));
}

// Half `h` of run `index` of the operand, counted through all its rows.
Half unpack(uint index, uint h) {
    const uint RUNS = BLOCK_WEIGHTS / 32;
    uint at = gemm.first_weight_byte + index / RUNS * BLOCK_BYTES;
    if (RUNS == 1) return small_block(at, index, h);
    if (TYPE < IQ1_S) return super_block(at, index % RUNS, h);
    return low_bit_block(at, index % RUNS, h);
}
