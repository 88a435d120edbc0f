//! GEMM of quantized weights on `SMOPA`, the outer product of signed bytes.
//!
//! The integer sums of each group of weights are exact in ZA. Vector instructions then scale them
//! into accumulators, with the roundings of [`WeightRun::accumulate`].
//!
//! **Each row of activations takes two lanes**, and only the even slices of ZA are read. QEMU 7.2
//! gets the 32-bit `SMOPA` wrong: it leaves odd slices alone, and takes the odd columns of an even
//! slice from the next lane. With equal lanes, it and the architecture agree. That doubles the outer
//! products, which are a tenth of the loop's instructions.
//!
//! [`WeightRun::accumulate`]: crate::matrix_engine::WeightRun::accumulate

use core::mem::offset_of;

use super::{Block, Gemm, LINES, pieces};
use crate::kernels::WeightTile;
use crate::kernels::quant::WideUnpacker;
use crate::matrix_engine::{ActivationRun, RUN, RunForm};

const RUN_BYTES: usize = size_of::<ActivationRun>();

/// The most rows in a block. Their accumulators take half of the vector registers.
const MAX_ROWS: usize = 8;

pub(super) fn multiply(gemm: &mut Gemm, w: WeightTile) {
    let kernel = match RunForm::of(w.ty) {
        RunForm { groups: 1, has_minimum: false } => micro_kernel::<1, false>,
        RunForm { groups: 1, has_minimum: true } => micro_kernel::<1, true>,
        RunForm { has_minimum: false, .. } => micro_kernel::<2, false>,
        RunForm { has_minimum: true, .. } => micro_kernel::<2, true>,
    };
    let unpacker = WideUnpacker::new(w);
    let block_runs = w.ty.block_weights() / RUN;
    let depth = LINES / unpacker.lines_per_run() / block_runs * block_runs;
    let height = MAX_ROWS.min(gemm.lanes / 2);
    for columns in pieces(w.rows, gemm.width) {
        for runs in pieces(w.columns / RUN, depth) {
            unpacker.unpack(columns.clone(), runs.clone(), gemm.panel, gemm.width);
            let x_bytes = runs.start * RUN_BYTES..runs.end * RUN_BYTES;
            // SAFETY: SME is on, and the panel and the block's rows hold these runs.
            let kernel = |block: &Block| unsafe { kernel(block, runs.len()) };
            gemm.for_each_block(height, columns.clone(), x_bytes, kernel);
        }
    }
}

/// | registers | hold |
/// |---|---|
/// | `z10` to `z17`, `z20` to `z27` | each row's accumulators, left and right |
/// | `z4`, `z5`; `z6`, `z7` | the weights' scales; their minimums |
/// | `za2`, `za3` | the first and the second half of a run's levels: 4 words fit any vector |
/// | `p1`, `p2` | the columns of the left and the right half of the block |
/// | `p3` | 4 words while there is a run to load, and then none |
///
/// Row `r` has slice `2 * r` of every tile. Loops over rows are unrolled, and end at the first bit
/// that is clear in `live`.
///
/// # Safety
/// SME is on, and the block has at most [`MAX_ROWS`] rows and one for every two lanes. The panel and
/// each row of activations hold `runs` runs, which is not 0.
unsafe fn micro_kernel<const GROUPS: usize, const MINIMUM: bool>(block: &Block, runs: usize) {
    const { assert!(offset_of!(ActivationRun, levels) == 0) };
    // SAFETY: the caller vouches for the operands, and predicates keep to the block's columns.
    unsafe {
        streaming_asm!(
            r"
        .macro scale_row r, half                        // Adds a group's terms to row `r`.
          .if \r > 0
            tbz     {live}, #\r, 5f
            add     {row}, {row}, {x_stride}
          .endif
          .if \r > 0 && \r % 2 == 0                     // An immediate reaches 4 slices.
            mov     w12, #2 * \r
          .endif
            ld1rw   {{z3.s}}, p0/z, [{row}, #{SCALE}]
            mova    z0.s, p0/m, za0h.s[w12, #2 * \r % 4]
            mova    z1.s, p0/m, za1h.s[w12, #2 * \r % 4]
            scvtf   z0.s, p0/m, z0.s
            scvtf   z1.s, p0/m, z1.s
            fmul    z8.s, z4.s, z3.s
            fmul    z9.s, z5.s, z3.s
            fmla    z1\r\().s, p0/m, z0.s, z8.s         // sum += dot * (both scales)
            fmla    z2\r\().s, p0/m, z1.s, z9.s
          .if {MINIMUM}
            ld1rw   {{z3.s}}, p0/z, [{row}, #{FIRST_SUM} + 4 * (\half - 2)]
            fmla    z1\r\().s, p0/m, z6.s, z3.s         // sum += minimum * scaled sum
            fmla    z2\r\().s, p0/m, z7.s, z3.s
          .endif
          .if {GROUPS} == 1 || \half == 2               // The next run replaces what is used up.
            ld1w    {{za2h.s[w12, #2 * \r % 4]}}, p3/z, [{row}, {next_low}, lsl #2]
          .endif
          .if \half == 3
            ld1w    {{za3h.s[w12, #2 * \r % 4]}}, p3/z, [{row}, {next_high}, lsl #2]
          .endif
        .endm

            cntw    {row}
            whilelo p1.s, xzr, {columns}
            whilelo p2.s, {row}, {columns}
            ptrue   p3.s, vl4

            cbz     {resumes}, 2f                       // Resume the sums of earlier panels.
            mov     {row}, {out}
        .irp r, 0, 1, 2, 3, 4, 5, 6, 7
            tbz     {live}, #\r, 2f
            ld1w    {{z1\r\().s}}, p1/z, [{row}]
            ld1w    {{z2\r\().s}}, p2/z, [{row}, #1, mul vl]
            add     {row}, {row}, {out_stride}
        .endr

        2:  mov     {row}, {x}                          // Load the first run of each row.
        .irp r, 0, 1, 2, 3, 4, 5, 6, 7
            tbz     {live}, #\r, 3f
            mov     w12, #2 * \r
            ld1w    {{za2h.s[w12, 0]}}, p3/z, [{row}]
            ld1w    {{za3h.s[w12, 0]}}, p3/z, [{row}, {high}, lsl #2]
            add     {row}, {row}, {x_stride}
        .endr

        3:  subs    {runs}, {runs}, #1                  // For each run,
            b.ne    4f
            pfalse  p3.b
        4:
        .irp half, 2, 3                                 // and the tile of each half of it:
            mov     w12, #0
          .irp word, 0, 1, 2, 3
            mova    z0.s, p0/m, za\half\()v.s[w12, \word]
            trn1    z0.s, z0.s, z0.s
            ld1w    {{z1.s}}, p1/z, [{line}]
            ld1w    {{z2.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            smopa   za0.s, p0/m, p0/m, z0.b, z1.b
            smopa   za1.s, p0/m, p0/m, z0.b, z2.b
          .endr

          .if {GROUPS} == 2 || \half == 3               // A group ends here.
            ld1w    {{z4.s}}, p1/z, [{line}]
            ld1w    {{z5.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            .if {MINIMUM}
            ld1w    {{z6.s}}, p1/z, [{line}]
            ld1w    {{z7.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            .endif
            mov     {row}, {x}

            .irp r, 0, 1, 2, 3, 4, 5, 6, 7
            scale_row \r, \half
            .endr
        5:  zero    {{za0.s, za1.s}}
          .endif
        .endr
            add     {x}, {x}, #{RUN_BYTES}
            cbnz    {runs}, 3b

        .irp r, 0, 1, 2, 3, 4, 5, 6, 7
            tbz     {live}, #\r, 6f
            st1w    {{z1\r\().s}}, p1, [{out}]
            st1w    {{z2\r\().s}}, p2, [{out}, #1, mul vl]
            add     {out}, {out}, {out_stride}
        .endr
        6:
        .purgem scale_row
            ",
            x = inout(reg) block.x => _,
            x_stride = in(reg) block.x_stride,
            line = inout(reg) block.panel => _,
            line_bytes = in(reg) block.line_bytes,
            out = inout(reg) block.out => _,
            out_stride = in(reg) block.out_stride,
            live = in(reg) (1usize << block.rows) - 1,
            columns = in(reg) block.columns,
            resumes = in(reg) usize::from(block.resumes),
            runs = inout(reg) runs => _,
            row = out(reg) _,
            // A load of a tile slice takes its offset in words, and only from a register.
            high = in(reg) RUN / 2 / 4,
            next_low = in(reg) RUN_BYTES / 4,
            next_high = in(reg) (RUN_BYTES + RUN / 2) / 4,
            GROUPS = const GROUPS,
            MINIMUM = const MINIMUM as u8,
            RUN_BYTES = const RUN_BYTES,
            SCALE = const offset_of!(ActivationRun, scale),
            // A lone group ends with the second half, and takes the third sum: the whole run's.
            FIRST_SUM = const offset_of!(ActivationRun, scaled_sums) + 4 * (2 - GROUPS),
        );
    }
}
