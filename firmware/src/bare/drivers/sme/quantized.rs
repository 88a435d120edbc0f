//! GEMM of quantized weights on `SMOPA`, the outer product of signed bytes.
//!
//! The integer sums of each group of weights are exact in ZA. Vector instructions then scale them
//! into the result, with the roundings of [`WeightRun::accumulate`].
//!
//! [`WeightRun::accumulate`]: crate::matrix_engine::WeightRun::accumulate

use core::mem::offset_of;

use super::{Block, Gemm, LINES, pieces};
use crate::kernels::WeightTile;
use crate::kernels::quant::WideUnpacker;
use crate::matrix_engine::{ActivationRun, RUN, RunForm};

const RUN_BYTES: usize = size_of::<ActivationRun>();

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
    for columns in pieces(w.rows, gemm.width) {
        for runs in pieces(w.columns / RUN, depth) {
            unpacker.unpack(columns.clone(), runs.clone(), gemm.panel, gemm.width);
            let x_bytes = runs.start * RUN_BYTES..runs.end * RUN_BYTES;
            // SAFETY: SME is on, and the panel and the block's rows hold these runs.
            let kernel = |block: &Block| unsafe { kernel(block, runs.len()) };
            gemm.for_each_block(columns.clone(), x_bytes, kernel);
        }
    }
}

/// | registers | hold |
/// |---|---|
/// | `za2`, `za3` | the first and the second half of a run's levels: 4 words fit any vector |
/// | `p1`, `p2` | the columns of the left and the right half of the block |
/// | `p3`, `p4` | the same, once the result holds sums; until then its loads give zeros |
/// | `p5` | 4 words while there is a run to load, and then none |
/// | `z4`, `z5`; `z6`, `z7` | the weights' scales; their minimums |
///
/// Rows go from the last to the first, so that one register is both slice index and counter.
///
/// # Safety
/// SME is on. The panel and each row of activations hold `runs` runs, which is not 0.
unsafe fn micro_kernel<const GROUPS: usize, const MINIMUM: bool>(block: &Block, runs: usize) {
    const { assert!(offset_of!(ActivationRun, levels) == 0) };
    let last_row = block.rows - 1;
    // SAFETY: the caller vouches for the operands, and predicates keep to the block's columns.
    unsafe {
        streaming_asm!(
            r"
            cntw    {x_row}
            whilelo p1.s, xzr, {columns}
            whilelo p2.s, {x_row}, {columns}
            whilelo p3.s, xzr, {started}
            whilelo p4.s, {x_row}, {started}
            ptrue   p5.s, vl4

            mov     {x_row}, {x}                        // Load the first run of each row.
            mov     w12, {last_row:w}
        2:  ld1w    {{za2h.s[w12, 0]}}, p5/z, [{x_row}]
            ld1w    {{za3h.s[w12, 0]}}, p5/z, [{x_row}, {high}, lsl #2]
            sub     {x_row}, {x_row}, {x_stride}
            subs    w12, w12, #1
            b.ge    2b

        3:  subs    {runs}, {runs}, #1                  // For each run:
            b.ne    4f
            pfalse  p5.b
        4:
        .irp tile, 2, 3                                 // For each half of it:
            mov     w12, #0
          .irp word, 0, 1, 2, 3
            mova    z0.s, p0/m, za\tile\()v.s[w12, \word]
            ld1w    {{z1.s}}, p1/z, [{line}]
            ld1w    {{z2.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            smopa   za0.s, p0/m, p0/m, z0.b, z1.b
            smopa   za1.s, p0/m, p0/m, z0.b, z2.b
          .endr

          .if {GROUPS} == 2 || \tile == 3               // A group ends here.
            ld1w    {{z4.s}}, p1/z, [{line}]
            ld1w    {{z5.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            .if {MINIMUM}
            ld1w    {{z6.s}}, p1/z, [{line}]
            ld1w    {{z7.s}}, p2/z, [{line}, #1, mul vl]
            add     {line}, {line}, {line_bytes}
            .endif
            mov     {x_row}, {x}
            mov     {out_row}, {out}
            mov     w12, {last_row:w}

        5:  ld1rw   {{z3.s}}, p0/z, [{x_row}, #{SCALE}] // For each row:
            ld1w    {{z20.s}}, p3/z, [{out_row}]
            ld1w    {{z21.s}}, p4/z, [{out_row}, #1, mul vl]
            mova    z16.s, p0/m, za0h.s[w12, 0]
            mova    z17.s, p0/m, za1h.s[w12, 0]
            scvtf   z16.s, p0/m, z16.s
            scvtf   z17.s, p0/m, z17.s
            fmul    z18.s, z4.s, z3.s
            fmul    z19.s, z5.s, z3.s
            fmla    z20.s, p0/m, z16.s, z18.s           // sum += dot * (both scales)
            fmla    z21.s, p0/m, z17.s, z19.s
            .if {MINIMUM}
            ld1rw   {{z3.s}}, p0/z, [{x_row}, #{FIRST_SUM} + 4 * (\tile - 2)]
            fmla    z20.s, p0/m, z6.s, z3.s             // sum += minimum * scaled sum
            fmla    z21.s, p0/m, z7.s, z3.s
            .endif
            st1w    {{z20.s}}, p1, [{out_row}]
            st1w    {{z21.s}}, p2, [{out_row}, #1, mul vl]
            .if {GROUPS} == 1 || \tile == 2             // The next run replaces what is used up.
            ld1w    {{za2h.s[w12, 0]}}, p5/z, [{x_row}, {next_low}, lsl #2]
            .endif
            .if \tile == 3
            ld1w    {{za3h.s[w12, 0]}}, p5/z, [{x_row}, {next_high}, lsl #2]
            .endif
            sub     {x_row}, {x_row}, {x_stride}
            sub     {out_row}, {out_row}, {out_stride}
            subs    w12, w12, #1
            b.ge    5b

            zero    {{za0.s, za1.s}}
            mov     p3.b, p1.b
            mov     p4.b, p2.b
          .endif
        .endr
            add     {x}, {x}, #{RUN_BYTES}
            cbnz    {runs}, 3b
            ",
            x = inout(reg) block.x.add(last_row * block.x_stride) => _,
            x_stride = in(reg) block.x_stride,
            line = inout(reg) block.panel => _,
            line_bytes = in(reg) block.line_bytes,
            out = in(reg) block.out.byte_add(last_row * block.out_stride),
            out_stride = in(reg) block.out_stride,
            last_row = in(reg) last_row,
            columns = in(reg) block.columns,
            started = in(reg) block.started,
            runs = inout(reg) runs => _,
            x_row = out(reg) _,
            out_row = out(reg) _,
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
