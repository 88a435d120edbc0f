//! The quantized formats, one weight at a time: exact dequantization and the scalar GEMM.

use core::array::from_fn;

use forebay_shared::weight::WeightType;
use half::{bf16, f16};

use super::activations::ActivationRun;
use super::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::fused::{fused, to_float};
use super::{E2M1_DOUBLED, IQ4_LEVELS, RUN};
use crate::image::{not_in_image, only_listed_types};
use crate::kernels::WeightTile;

/// A run of quantized weights, unpacked. Weight `i` is `scales[i / 16] * levels[i] + minimums[i / 16]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WeightRun {
    /// The integers.
    pub levels: [i8; RUN],
    /// For each half.
    pub scales: [f32; 2],
    /// For each half.
    pub minimums: [f32; 2],
}

/// Which terms a run of some weight type adds to a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunForm {
    /// 2 if each half of a run has a scale of its own, or else 1.
    pub groups: usize,
    /// Whether each group also has a minimum.
    pub has_minimum: bool,
}

impl RunForm {
    /// The form of a quantized type.
    pub const fn of(ty: WeightType) -> Self {
        use WeightType::*;
        let has_halves = matches!(ty, Q2K | Q3K | Q6K | Iq1M | Iq2Xs | Iq2S | Nvfp4 | Nvfp4Split);
        Self {
            groups: if has_halves { 2 } else { 1 },
            has_minimum: matches!(ty, Q4_1 | Q5_1 | Q2K | Q4K | Q5K),
        }
    }
}

impl WeightRun {
    /// Run `index` of a tile of quantized weights, counted through all its rows.
    pub fn unpack(tile: WeightTile, index: usize) -> Self {
        weight_run(tile, index)
    }

    /// Adds the run's terms to `sum`, given the integer dot product of each half with `x`.
    ///
    /// This defines the bits of a quantized GEMM on every instruction set and engine: a sum starts
    /// from zero and takes the runs in order, each by these fused multiply-adds.
    #[inline(always)]
    pub fn accumulate(
        &self,
        form: RunForm,
        x: &ActivationRun,
        dots: [i32; 2],
        mut sum: f32,
    ) -> f32 {
        for group in 0..form.groups {
            let (dot, span) =
                if form.groups == 1 { (dots[0] + dots[1], 2) } else { (dots[group], group) };
            sum = fused(to_float(dot), self.scales[group] * x.scale, sum);
            if form.has_minimum {
                sum = fused(self.minimums[group], x.scaled_sums[span], sum);
            }
        }
        sum
    }
}

/// Adding -0.0 changes nothing, not even the sign of a zero.
const NO_MINIMUM: [f32; 2] = [-0.0; 2];

/// Dequantizes the whole tile.
pub fn decode(w: WeightTile, out: &mut [f32]) {
    for (index, out) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let WeightRun { levels, scales, minimums } = weight_run(w, index);
        *out = from_fn(|i| scales[i / 16] * f32::from(levels[i]) + minimums[i / 16]);
    }
}

/// The dot product of half a run.
pub fn dot_bytes(a: &[i8; 16], b: &[i8; 16]) -> i32 {
    a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum()
}

/// The dot product of every packed row, `row_bytes` apart, with every row of `w`.
pub fn reference(
    w: WeightTile,
    packed: &[u8],
    row_bytes: usize,
    out: &mut [f32],
    dot_bytes: impl Fn(&[i8; 16], &[i8; 16]) -> i32,
) {
    let packed: &[ActivationRun] = bytemuck::cast_slice(packed);
    let runs = w.columns / RUN;
    let stride = row_bytes / size_of::<ActivationRun>();
    let form = RunForm::of(w.ty);
    out.fill(0.0);
    for n in 0..w.rows {
        for run in 0..runs {
            let index = n * runs + run;
            // Q8_0 needs no unpacking, and on a small core the dispatch costs more than its dot product.
            let weights = match w.ty {
                WeightType::Q8_0 => q8_0_run(&w.data.as_chunks().0[index]),
                _ => weight_run(w, index),
            };
            for (x, out) in packed.chunks_exact(stride).zip(out.chunks_exact_mut(w.rows)) {
                let x = &x[run];
                let dots = from_fn(|half| {
                    dot_bytes(&weights.levels.as_chunks().0[half], &x.levels.as_chunks().0[half])
                });
                out[n] = weights.accumulate(form, x, dots, out[n]);
            }
        }
    }
}

#[inline(always)]
fn q8_0_run(block: &[u8; 2 + RUN]) -> WeightRun {
    let [_, _, levels @ ..] = *block;
    WeightRun {
        levels: bytemuck::cast(levels),
        scales: [f16_at(block, 0); 2],
        minimums: NO_MINIMUM,
    }
}

/// Run `index` of the tile, counted through all its rows.
fn weight_run(w: WeightTile, index: usize) -> WeightRun {
    let runs = w.ty.block_weights() / RUN;
    let block = &w.data[index / runs * w.ty.block_bytes()..][..w.ty.block_bytes()];
    // The types whose scales are a second tensor have consecutive weights in a byte.
    let neighbour = |i: usize| field(block[i / 2], 4, i % 2);
    let e2m1 = |nibble: u8| E2M1_DOUBLED[usize::from(nibble)];
    let ty = w.ty;
    let (levels, scales) = only_listed_types!(
        match ty {
            WeightType::Mxfp4Split => {
                (from_fn(|i| e2m1(neighbour(i))), [halved_e8m0(w.scales[index]); 2])
            }
            WeightType::Int4 => {
                let scale = bf16::from_le_bytes(w.scales.as_chunks().0[index]).to_f32_const();
                (from_fn(|i| neighbour(i) as i8 - 8), [scale; 2])
            }
            WeightType::Int4F16 => {
                (from_fn(|i| neighbour(i) as i8 - 8), [f16_at(w.scales, 2 * index); 2])
            }
            WeightType::Nvfp4Split => {
                let scales = from_fn(|half| halved_e4m3(w.scales[2 * index + half]));
                (from_fn(|i| e2m1(neighbour(i))), scales)
            }
            // 4 scales, then 8 bytes for each group, whose low nibbles come before their high ones.
            WeightType::Nvfp4 => {
                let first = index % 2 * 2;
                let nibble =
                    |i: usize| field(block[4 + 8 * (first + i / 16) + i % 8], 4, i / 8 % 2);
                (from_fn(|i| e2m1(nibble(i))), from_fn(|half| halved_e4m3(block[first + half])))
            }
        },
        return if runs == 1 {
            small_block(ty, block)
        } else {
            super_block(ty, block, index % runs)
        }
    );
    WeightRun { levels, scales, minimums: NO_MINIMUM }
}

/// A block of 32. It opens with its scale, and its last 16 bytes hold weights 0 to 15 in their low
/// nibbles and 16 to 31 in their high ones.
fn small_block(ty: WeightType, block: &[u8]) -> WeightRun {
    let nibble = |i: usize| field(block[block.len() - 16 + i % 16], 4, i / 16);
    let five_bits = |i: usize| nibble(i) | field(block[block.len() - 20 + i / 8], 1, i % 8) << 4;
    let levels: [i8; RUN] = only_listed_types!(
        match ty {
            WeightType::Q8_0 => from_fn(|i| block[2 + i] as i8),
            WeightType::Q4_0 => from_fn(|i| nibble(i) as i8 - 8),
            WeightType::Q4_1 => from_fn(|i| nibble(i) as i8),
            WeightType::Q5_0 => from_fn(|i| five_bits(i) as i8 - 16),
            WeightType::Q5_1 => from_fn(|i| five_bits(i) as i8),
            WeightType::Iq4Nl => from_fn(|i| IQ4_LEVELS[usize::from(nibble(i))]),
            WeightType::Mxfp4 => from_fn(|i| E2M1_DOUBLED[usize::from(nibble(i))]),
        },
        not_in_image()
    );
    let scale = if ty == WeightType::Mxfp4 { halved_e8m0(block[0]) } else { f16_at(block, 0) };
    let minimums = match ty {
        WeightType::Q4_1 | WeightType::Q5_1 => [f16_at(block, 2); 2],
        _ => NO_MINIMUM,
    };
    WeightRun { levels, scales: [scale; 2], minimums }
}

/// Run `run` of a block of 256.
fn super_block(ty: WeightType, block: &[u8], run: usize) -> WeightRun {
    // Planes of 32 bytes hold one field of each weight for `8 / bits` consecutive runs.
    let plane = |at: usize, bits: usize, i: usize| {
        field(block[at + run / (8 / bits) * RUN + i], bits, run % (8 / bits))
    };
    only_listed_types!(
        match ty {
            // 16 scale and minimum nibbles, 2-bit planes, then the two factors.
            WeightType::Q2K => {
                let nibble = |half: usize, which| f32::from(field(block[2 * run + half], 4, which));
                WeightRun {
                    levels: from_fn(|i| plane(16, 2, i) as i8),
                    scales: from_fn(|half| f16_at(block, 80) * nibble(half, 0)),
                    minimums: from_fn(|half| -(f16_at(block, 82) * nibble(half, 1))),
                }
            }
            // A plane of top bits, 2-bit planes, 16 scales split into 4 and 2 bits, then the factor.
            WeightType::Q3K => WeightRun {
                levels: from_fn(|i| (plane(32, 2, i) | plane(0, 1, i) << 2) as i8 - 4),
                scales: from_fn(|half| {
                    let group = 2 * run + half;
                    let low = field(block[96 + group % 8], 4, group / 8);
                    let high = field(block[104 + group % 4], 2, group / 4);
                    f16_at(block, 108) * f32::from((low | high << 4) as i8 - 32)
                }),
                minimums: NO_MINIMUM,
            },
            // Two factors, 8 scales and minimums of 6 bits, top bits (Q5_K only), then 4-bit planes.
            WeightType::Q4K | WeightType::Q5K => {
                let six_bits = |which: usize| {
                    let early = block[4 + 4 * which + run % 4];
                    let late = field(block[12 + run % 4], 4, which) | field(early, 2, 3) << 4;
                    f32::from(if run < 4 { early & 63 } else { late })
                };
                WeightRun {
                    levels: match ty {
                        WeightType::Q4K => from_fn(|i| plane(16, 4, i) as i8),
                        _ => from_fn(|i| (plane(48, 4, i) | plane(16, 1, i) << 4) as i8),
                    },
                    scales: [f16_at(block, 0) * six_bits(0); 2],
                    minimums: [-(f16_at(block, 2) * six_bits(1)); 2],
                }
            }
            // Low nibbles in planes of 64 bytes, 2-bit planes, 16 signed scales, then the factor.
            WeightType::Q6K => WeightRun {
                levels: from_fn(|i| {
                    let low = field(block[run / 4 * 64 + run % 2 * RUN + i], 4, run / 2 % 2);
                    (low | plane(128, 2, i) << 4) as i8 - 32
                }),
                scales: from_fn(|h| f16_at(block, 208) * f32::from(block[192 + 2 * run + h] as i8)),
                minimums: NO_MINIMUM,
            },
            // The factor, 8 scales split into 2 and 4 bits, then each run's nibbles as in IQ4_NL.
            WeightType::Iq4Xs => {
                let nibble = |i: usize| field(block[8 + 16 * run + i % 16], 4, i / 16);
                let low = field(block[4 + run / 2], 4, run % 2);
                let high = field(block[2 + run / 4], 2, run % 4);
                WeightRun {
                    levels: from_fn(|i| IQ4_LEVELS[usize::from(nibble(i))]),
                    scales: [f16_at(block, 0) * f32::from((low | high << 4) as i8 - 32); 2],
                    minimums: NO_MINIMUM,
                }
            }
        },
        low_bit_block(ty, block, run)
    )
}

/// Run `run` of a block of indices into a codebook. All but IQ1_M open with their factor, and a
/// group's scale is an odd multiple of a fraction of that.
fn low_bit_block(ty: WeightType, block: &[u8], run: usize) -> WeightRun {
    // `count` bits from bit `from` of the little-endian bytes at `at`.
    let bits = |at: usize, from: usize, count: usize| {
        let byte = |i| block.get(at + from / 8 + i).map_or(0, |&byte| usize::from(byte));
        (byte(0) | byte(1) << 8) >> (from % 8) & ((1 << count) - 1)
    };
    let byte = |at: usize| usize::from(block[at]);
    // Of eight signs seven are stored, and the last makes the number of negative weights even.
    let with_parity = |signs: usize| signs | (signs.count_ones() as usize % 2) << 7;
    let signed =
        |level: i8, signs: usize, i| if signs >> (i % 8) & 1 == 1 { -level } else { level };
    let nudged = |index, down: usize, i| IQ1.level(index, i % 8) + 1 - 2 * down as i8;
    let mut factor = f16_at(block, 0);
    let (levels, fraction, groups): (_, f32, [usize; 2]) = only_listed_types!(
        match ty {
            // Low bytes of indices; for each run, their top 3 bits, a scale, and the nudge's sign.
            WeightType::Iq1S => {
                let at = 34 + 2 * run;
                let index = |j: usize| byte(2 + 4 * run + j) | bits(at, 3 * j, 3) << 8;
                (from_fn(|i| nudged(index(i / 8), bits(at, 15, 1), i)), 0.125, [bits(at, 12, 3); 2])
            }
            // Low bytes of indices; their top 3 bits and their nudges' signs; four times 4 scales and
            // a nibble of the factor.
            WeightType::Iq1M => {
                let nibbles = (0..4).map(|i| bits(48 + 2 * i, 12, 4) << (4 * i));
                factor = f16::from_bits(nibbles.sum::<usize>() as u16).to_f32_const();
                let at = 32 + 2 * run;
                let index = |j: usize| byte(4 * run + j) | bits(at, 4 * j, 3) << 8;
                let levels = from_fn(|i| nudged(index(i / 8), bits(at, i / 8 * 4 + 3, 1), i));
                (levels, 0.125, from_fn(|half| bits(48 + run / 2 * 2, run % 2 * 6 + 3 * half, 3)))
            }
            // For each run, 4 indices, their signs and a scale.
            WeightType::Iq2Xxs => {
                let at = 2 + 8 * run;
                let levels = from_fn(|i| {
                    let signs = with_parity(bits(at + 4, i / 8 * 7, 7));
                    signed(IQ2_XXS.level(byte(at + i / 8), i % 8), signs, i)
                });
                (levels, 0.125, [bits(at + 4, 28, 4); 2])
            }
            // Indices, each with its signs above it; 16 scales.
            WeightType::Iq2Xs => {
                let levels = from_fn(|i| {
                    let at = 2 + 8 * run + i / 8 * 2;
                    signed(IQ2_XS.level(bits(at, 0, 9), i % 8), with_parity(bits(at, 9, 7)), i)
                });
                (levels, 0.125, from_fn(|half| bits(66 + run, 4 * half, 4)))
            }
            // Low bytes of indices, all signs, the indices' top 2 bits, 16 scales.
            WeightType::Iq2S => {
                let levels = from_fn(|i| {
                    let j = 4 * run + i / 8;
                    let index = byte(2 + j) | bits(66, 2 * j, 2) << 8;
                    signed(IQ2_S.level(index, i % 8), byte(34 + j), i)
                });
                (levels, 0.125, from_fn(|half| bits(74 + run, 4 * half, 4)))
            }
            // Indices; for each run, its signs and a scale.
            WeightType::Iq3Xxs => {
                let levels = from_fn(|i| {
                    let signs = with_parity(bits(66 + 4 * run, i / 8 * 7, 7));
                    signed(IQ3_XXS.level(byte(2 + 8 * run + i / 4), i % 4), signs, i)
                });
                (levels, 0.25, [bits(66 + 4 * run, 28, 4); 2])
            }
            // Low bytes of indices, their top bits, all signs, 8 scales.
            WeightType::Iq3S => {
                let levels = from_fn(|i| {
                    let j = 8 * run + i / 4;
                    let index = byte(2 + j) | bits(66, j, 1) << 8;
                    signed(IQ3_S.level(index, i % 4), byte(74 + j / 2), i)
                });
                (levels, 1.0, [bits(106, 4 * run, 4); 2])
            }
        },
        not_in_image()
    );
    let scales = groups.map(|group| factor * fraction * (2 * group + 1) as f32);
    WeightRun { levels, scales, minimums: NO_MINIMUM }
}

/// Field `index` of a byte that is cut into fields of `bits`, from the low end.
fn field(byte: u8, bits: usize, index: usize) -> u8 {
    (byte >> (bits * index)) & ((1 << bits) - 1)
}

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// Half of the power of two that an E8M0 scale stands for, to go with [`E2M1_DOUBLED`].
fn halved_e8m0(exponent: u8) -> f32 {
    match u32::from(exponent) {
        subnormal @ 0..2 => f32::from_bits(1 << (21 + subnormal)),
        normal => f32::from_bits((normal - 1) << 23),
    }
}

/// Half of the magnitude of an E4M3 scale, to go with [`E2M1_DOUBLED`]. A NaN reads as 0.
fn halved_e4m3(scale: u8) -> f32 {
    match scale & 0x7f {
        0x7f => 0.0,
        subnormal @ 0..8 => f32::from(subnormal) / 1024.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (119 << 23)),
    }
}
