//! The kernel tests of `forebay selftest`: each runs one family of kernels on a small shape.
//!
//! The host fills the operands in at the start of SRAM, and has the board run a test there. It runs
//! the same one on its own copy with the scalar kernels, and compares the two outputs.

use core::cell::Cell;
use core::ops::Range;

use forebay_shared::device::{GemmLayout, KernelTest};
use forebay_shared::kv::KvType;
use forebay_shared::weight::{KV_BLOCK_POSITIONS, WeightType};

use crate::image::OPERATIONS;
use crate::kernels::{
    Activation, Delta, Factor, Kernels, KvBlock, LatentQueries, Orientation, Packing, Shape,
    Softmax, WeightTile,
};
use crate::sram::{ALIGN, OutOfSram, Pool, Stack};

// Each size leaves a ragged end after any register block or vector.
const WEIGHT_ROWS: usize = 35;
const WIDTH: usize = 139;
const HEAD_DIM: usize = 24;
const QUERIES: usize = 5;
const RANK: usize = 17;
const LATENTS: usize = 29;
const POSITIONS: usize = KV_BLOCK_POSITIONS + 9;

/// Of a GEMM whose shape the host gives, so that no size overflows on a 32-bit core.
const MAX_SIDE: u16 = 4096;

/// Where a test keeps its operands, in bytes from the start of SRAM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperandLayout {
    /// The type of the weights.
    pub ty: WeightType,
    /// Blocks of weights, from an odd address, and then any separate scales.
    pub weights: [Range<usize>; 2],
    /// Activations, as `f32`.
    pub inputs: Range<usize>,
    /// Results, as `f32`. The rest of SRAM is scratch.
    pub outputs: Range<usize>,
}

/// Renamed to [`OperandLayout`].
#[deprecated(note = "renamed to `OperandLayout`")]
pub type Places = OperandLayout;

fn columns(ty: WeightType) -> usize {
    if ty.is_float() { WIDTH } else { 256 }
}

/// The rows and columns of a test's weights.
fn stored_shape(test: KernelTest, ty: WeightType) -> [usize; 2] {
    match test {
        KernelTest::Gemm { layout: GemmLayout::Nt, shape: [_, n, k], .. } => {
            [n, k].map(usize::from)
        }
        KernelTest::Gemm { shape: [_, n, k], .. } => [k, n].map(usize::from),
        _ => [WEIGHT_ROWS, columns(ty)],
    }
}

impl OperandLayout {
    /// `None` if the test names a type that it cannot take, or a side of no length.
    pub fn of(test: KernelTest) -> Option<Self> {
        let typed = WeightType::from_code;
        let (ty, inputs, outputs) = match test {
            KernelTest::Decode { type_code } => {
                let ty = typed(type_code)?;
                (Some(ty), 0, WEIGHT_ROWS * columns(ty))
            }
            KernelTest::Product { type_code, rows } => {
                let ty = typed(type_code).filter(|_| rows > 0)?;
                let rows = usize::from(rows);
                (Some(ty), rows * columns(ty), rows * WEIGHT_ROWS)
            }
            KernelTest::Transposed { type_code } => {
                let ty = typed(type_code).filter(|ty| ty.is_float())?;
                (Some(ty), QUERIES * WEIGHT_ROWS, QUERIES * WIDTH)
            }
            KernelTest::Norms | KernelTest::Rope | KernelTest::Activations => {
                (None, 3 * WIDTH, 2 * WIDTH)
            }
            KernelTest::Attention | KernelTest::KvQ8_0 => {
                (None, (QUERIES + 2 * POSITIONS) * HEAD_DIM, QUERIES * HEAD_DIM)
            }
            KernelTest::LatentAttention => (None, (QUERIES + LATENTS) * HEAD_DIM, QUERIES * RANK),
            KernelTest::Recurrences => (None, (7 + HEAD_DIM) * HEAD_DIM, (4 + HEAD_DIM) * HEAD_DIM),
            KernelTest::Gradients => (None, WEIGHT_ROWS * (QUERIES + RANK), QUERIES * RANK),
            KernelTest::Allocators => (None, 0, 6),
            KernelTest::Gemm { type_code, layout, shape, .. } => {
                let [m, n, k] = shape.map(usize::from);
                let is_valid = |ty: &WeightType| match layout {
                    // Rows that share their scales are one tile's worth at most.
                    GemmLayout::Nt => {
                        k.is_multiple_of(ty.block_weights())
                            && (ty.rows_per_scale() == 1 || n <= ty.rows_per_scale())
                    }
                    GemmLayout::Nn => ty.is_float(),
                    _ => *ty == WeightType::F32,
                };
                shape.iter().all(|side| (1..=MAX_SIDE).contains(side)).then_some(())?;
                (Some(typed(type_code).filter(is_valid)?), m * k, m * n)
            }
        };
        let [data, scales] = ty.map_or([0; 2], |ty| {
            let [rows, columns] = stored_shape(test, ty);
            [ty.row_bytes(columns), ty.row_scale_bytes(columns)].map(|row| rows * row)
        });
        // The "weights" of a Tn GEMM are activations, which are aligned.
        let start = usize::from(!matches!(test, KernelTest::Gemm { layout: GemmLayout::Tn, .. }));
        let after = |end: usize, floats: usize| {
            end.next_multiple_of(ALIGN)..end.next_multiple_of(ALIGN) + 4 * floats
        };
        let weights = [start..start + data, start + data..start + data + scales];
        let inputs = after(weights[1].end, inputs);
        let outputs = after(inputs.end, outputs);
        Some(Self { ty: ty.unwrap_or(WeightType::F32), weights, inputs, outputs })
    }
}

/// Whether this image has the test's kernels.
pub(crate) fn is_in_image(test: KernelTest) -> bool {
    has_operations(test) && test.weight_type().is_none_or(WeightType::is_in_image)
}

const fn has_operations(test: KernelTest) -> bool {
    test.operations().intersects(OPERATIONS)
}

/// Runs a test with the calling core in `sram`, which is aligned to 4 bytes at least.
///
/// # Panics
/// If this build lacks the test's kernels.
pub fn run(
    kernels: Kernels,
    test: KernelTest,
    layout: &OperandLayout,
    sram: &mut [u8],
) -> Result<(), OutOfSram> {
    let wanted = layout.outputs.end;
    let free = sram.len();
    let (operands, scratch) =
        sram.split_at_mut_checked(wanted).ok_or(OutOfSram { wanted, free })?;
    let (given, out) = operands.split_at_mut(layout.outputs.start);
    let x: &[f32] = bytemuck::cast_slice(&given[layout.inputs.clone()]);
    let out: &mut [f32] = bytemuck::cast_slice_mut(out);
    let [data, scales] = layout.weights.clone().map(|bytes| &given[bytes]);
    let ty = layout.ty;
    let high_water = Cell::new(0);
    let [weight_rows, columns] = stored_shape(test, ty);
    let w = WeightTile { ty, rows: weight_rows, columns, data, scales };
    let stack = &mut Stack::new(scratch, &high_water);
    const TRANSPOSED: KernelTest = KernelTest::Transposed { type_code: 0 };
    match test {
        KernelTest::Decode { .. } => kernels.decode(w, out),
        KernelTest::Product { .. } | KernelTest::Gemm { layout: GemmLayout::Nt, .. } => {
            gemm(kernels, w, x, out, stack)?
        }
        KernelTest::Gemm { layout, shape, .. } if const { has_operations(TRANSPOSED) } => {
            let [m, n, k] = shape.map(usize::from);
            let x = if layout == GemmLayout::Tn { transpose(x, m, stack)? } else { x };
            out.fill(0.0);
            kernels.accumulate_transposed(ty, data, ty.row_bytes(n), x, k, Shape { m, n, k }, out);
        }
        KernelTest::Transposed { .. } if const { has_operations(TRANSPOSED) } => {
            let shape = Shape { m: QUERIES, n: WIDTH, k: w.rows };
            let stride = ty.row_bytes(WIDTH);
            out.fill(1.0);
            kernels.accumulate_transposed(ty, data, stride, x, w.rows, shape, out);
        }
        KernelTest::Norms | KernelTest::Rope | KernelTest::Activations => {
            rows(kernels, test, x, out)
        }
        KernelTest::Attention if const { has_operations(KernelTest::Attention) } => {
            attention(kernels, KvType::F16, x, out, stack)?
        }
        KernelTest::KvQ8_0 if const { has_operations(KernelTest::KvQ8_0) } => {
            attention(kernels, KvType::Q8_0, x, out, stack)?
        }
        KernelTest::LatentAttention if const { has_operations(KernelTest::LatentAttention) } => {
            latent_attention(kernels, x, out, stack)?
        }
        KernelTest::Recurrences if const { has_operations(KernelTest::Recurrences) } => {
            recurrences(kernels, x, out)
        }
        KernelTest::Gradients if const { has_operations(KernelTest::Gradients) } => {
            gradients(kernels, x, out, stack)?
        }
        KernelTest::Allocators => allocators(out, stack.alloc(16 * ALIGN)?)?,
        _ => panic!("this build lacks the kernels of that test"),
    }
    Ok(())
}

fn gemm(
    kernels: Kernels,
    w: WeightTile,
    x: &[f32],
    out: &mut [f32],
    stack: &mut Stack,
) -> Result<(), OutOfSram> {
    let (packing, packed) = pack(kernels, w.ty, w.columns, x, stack)?;
    kernels.matmul(w, packing, packed, out, stack);
    Ok(())
}

fn transpose<'a>(x: &[f32], width: usize, stack: &mut Stack<'a>) -> Result<&'a [f32], OutOfSram> {
    let height = x.len() / width;
    let transposed = stack.alloc(x.len())?;
    for (at, &value) in x.iter().enumerate() {
        transposed[at % width * height + at / width] = value;
    }
    Ok(transposed)
}

fn pack<'a>(
    kernels: Kernels,
    ty: WeightType,
    columns: usize,
    x: &[f32],
    stack: &mut Stack<'a>,
) -> Result<(Packing, &'a [u8]), OutOfSram> {
    let format = ty.activation_format();
    let rows = x.len() / columns;
    let packed = stack.alloc(rows * format.packed_row_bytes(columns))?;
    let packing = kernels.packing(format, columns, rows, stack.free_bytes());
    for (row, to) in x.chunks(columns).zip(packed.chunks_mut(packing.row_bytes())) {
        kernels.pack(packing, row, to);
    }
    Ok((packing, packed))
}

/// Changes two copies of the first input row, each with its own kernel.
fn rows(kernels: Kernels, test: KernelTest, x: &[f32], out: &mut [f32]) {
    let [row, second, third] = [0, 1, 2].map(|index| &x[index * WIDTH..][..WIDTH]);
    out.chunks_mut(WIDTH).for_each(|out| out.copy_from_slice(row));
    let (one, other) = out.split_at_mut(WIDTH);
    match test {
        KernelTest::Norms => {
            kernels.rms_norm(one, second, 1e-5);
            kernels.layer_norm(other, second, third, 1e-5);
        }
        KernelTest::Rope => {
            kernels.rope(one, &second[..WIDTH / 2], &third[..WIDTH / 2], false);
            kernels.rope(other, &second[..WIDTH / 2], &third[..WIDTH / 2], true);
        }
        _ => {
            kernels.gate(Activation::Silu, one, second);
            kernels.scale(one, 0.75);
            kernels.activate(Activation::GeluTanh, other);
            kernels.add_scaled(other, third, 0.25);
            kernels.activate(Activation::Sigmoid, &mut other[WIDTH / 2..]);
        }
    }
}

/// The last few positions attend to a sliding window that spans two blocks.
fn attention(
    kernels: Kernels,
    ty: KvType,
    x: &[f32],
    out: &mut [f32],
    stack: &mut Stack,
) -> Result<(), OutOfSram> {
    let (queries, keys_and_values) = x.split_at(QUERIES * HEAD_DIM);
    let block_bytes = ty.head_block_bytes(HEAD_DIM);
    let cache = stack.alloc::<u8>(2 * block_bytes)?;
    // No query may see the positions that stay NaN.
    cache.fill(0xff);
    for (position, pair) in keys_and_values.chunks(2 * HEAD_DIM).enumerate() {
        let block = &mut cache[position / KV_BLOCK_POSITIONS * block_bytes..][..block_bytes];
        kernels.store_kv_as(
            ty,
            block,
            position % KV_BLOCK_POSITIONS,
            &pair[..HEAD_DIM],
            &pair[HEAD_DIM..],
        );
    }
    let blocks = [0, 1].map(|block| KvBlock {
        first_position: (block * KV_BLOCK_POSITIONS) as u32,
        bytes: &cache[block * block_bytes..][..block_bytes],
    });
    let visible: [_; QUERIES] =
        core::array::from_fn(|query| query as u32..(POSITIONS - QUERIES + query + 1) as u32);
    let mut state = [Softmax::EMPTY; QUERIES];
    out.fill(0.0);
    kernels.attend_as(ty, HEAD_DIM, 0.2, queries, &visible, &blocks, out, &mut state);
    for (out, state) in out.chunks_mut(HEAD_DIM).zip(state) {
        kernels.scale(out, state.sum.recip());
    }
    Ok(())
}

fn latent_attention(
    kernels: Kernels,
    x: &[f32],
    sums: &mut [f32],
    stack: &mut Stack,
) -> Result<(), OutOfSram> {
    let (queries, latents) = x.split_at(QUERIES * HEAD_DIM);
    let block = stack.alloc(2 * latents.len())?;
    kernels.store_latent(block, latents);
    let (packing, packed) = pack(kernels, WeightType::F16, HEAD_DIM, queries, stack)?;
    let states = &mut [Softmax::EMPTY; QUERIES];
    sums.fill(0.0);
    kernels.attend_latent(
        &mut LatentQueries { packing, packed, scale: 0.2, states, sums },
        block,
        stack,
    )
}

/// The outputs start as the first inputs: a row, two rows of history, a spare row, and a state.
fn recurrences(kernels: Kernels, x: &[f32], out: &mut [f32]) {
    let (start, rest) = x.split_at(out.len());
    out.copy_from_slice(start);
    let (row, out) = out.split_at_mut(HEAD_DIM);
    let (history, out) = out.split_at_mut(2 * HEAD_DIM);
    let (recalled, state) = out.split_at_mut(HEAD_DIM);
    kernels.convolve(row, history, rest);
    let [query, key, value] = [0, 1, 2].map(|index| &rest[index * HEAD_DIM..][..HEAD_DIM]);
    kernels.delta_rule(Delta { query, key, value, decay: 0.9, strength: 0.6 }, state, recalled);
}

/// A GEMM of two factors, whose first three rows then pass through the gate.
fn gradients(
    kernels: Kernels,
    x: &[f32],
    out: &mut [f32],
    stack: &mut Stack,
) -> Result<(), OutOfSram> {
    let shape = Shape { m: QUERIES, n: RANK, k: WEIGHT_ROWS };
    let (a, b) = x.split_at(shape.k * shape.m);
    let [a, b] = [(a, shape.m), (b, shape.n)].map(|(values, width)| Factor {
        ty: WeightType::F32,
        bytes: bytemuck::cast_slice(values),
        stride: 4 * width,
    });
    out.fill(0.0);
    kernels.gemm_accumulate((a, Orientation::Transposed), b, shape, (out, None), stack)?;
    let (gate, rest) = out.split_at_mut(RANK);
    let (up, rest) = rest.split_at_mut(RANK);
    kernels.gate_gradient(gate, up, &mut rest[..RANK], 0.5);
    Ok(())
}

/// Fills a stack and a pool until they refuse, and reports their counts.
fn allocators(out: &mut [f32], memory: &mut [u8]) -> Result<(), OutOfSram> {
    let high_water = Cell::new(0);
    let mut stack = Stack::new(memory, &high_water);
    let mut frame = stack.frame();
    let taken = (0..100).take_while(|_| frame.alloc::<u8>(3 * ALIGN - 1).is_ok()).count();
    let peak = high_water.get();
    let freed = stack.free_bytes();
    let mut pool = Pool::<3>::new(&mut stack, ALIGN + 1)?;
    let first = pool.alloc()?;
    let others = (0..100).take_while(|_| pool.alloc().is_ok()).count();
    pool.free(first);
    pool.alloc()?;
    let counts = [taken, peak, freed, others, pool.high_water(), stack.free_bytes()];
    out.copy_from_slice(&counts.map(|count| count as f32));
    Ok(())
}
