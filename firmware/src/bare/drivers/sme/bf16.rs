//! GEMM of BF16 weights on `BFMOPA`, the outer product of pairs of BF16 into FP32.
//!
//! A line of the panel holds one pair of each weight row. Activations are rounded to the nearest
//! BF16 on their way into ZA.
//!
//! **Order of summation.** An output has one accumulator: it starts from zero and takes in its
//! terms two at a time, in order. The vector length and the tile have no part in that.

use super::{Block, Gemm, LINES, pieces};
use crate::kernels::WeightTile;

pub(super) fn multiply(gemm: &mut Gemm, w: WeightTile) {
    let stride = 2 * w.columns;
    assert!(w.data.len() >= w.rows * stride);
    for columns in pieces(w.rows, gemm.width) {
        for terms in pieces(w.columns, 2 * LINES) {
            for half in pieces(columns.len(), gemm.lanes) {
                let from = &w.data[(columns.start + half.start) * stride + 2 * terms.start..];
                let to = &mut gemm.panel[half.start..];
                // SAFETY: SME is on, the weights hold these terms, and the panel has a line for each
                // pair of them.
                unsafe { pack(from, stride, half.len(), terms.len(), to, 4 * gemm.width) };
            }
            // SAFETY: SME is on, and the panel and the block's rows hold these terms.
            let kernel = |block: &Block| unsafe { micro_kernel(block, terms.len()) };
            gemm.for_each_block(
                gemm.lanes,
                columns.clone(),
                4 * terms.start..4 * terms.end,
                kernel,
            );
        }
    }
}

/// Transposes `terms` weights of each of `rows` rows into lines, through `za0`. A zero completes an
/// odd last pair.
///
/// # Safety
/// SME is on. Neither count is 0, `rows` fit a vector, and both slices hold what the counts say.
unsafe fn pack(
    weights: &[u8],
    stride: usize,
    rows: usize,
    terms: usize,
    lines: &mut [u32],
    line_bytes: usize,
) {
    // SAFETY: the caller vouches for the operands, and predicates keep to their ends.
    unsafe {
        streaming_asm!(
            r"
            whilelo p1.s, xzr, {rows}
        2:  whilelo p2.h, {k}, {terms}                  // For each vector of terms:
            mov     {w_row}, {w}
            mov     w12, #0
        3:  ld1h    {{z0.h}}, p2/z, [{w_row}, {k}, lsl #1]
            mova    za0h.s[w12, 0], p0/m, z0.s          // in by rows,
            add     {w_row}, {w_row}, {stride}
            add     w12, w12, #1
            cmp     x12, {rows}
            b.lo    3b

            cntp    {pairs}, p0, p2.s
            mov     w12, #0
        4:  mova    z0.s, p0/m, za0v.s[w12, 0]          // and out by columns.
            st1w    {{z0.s}}, p1, [{line}]
            add     {line}, {line}, {line_bytes}
            add     w12, w12, #1
            cmp     x12, {pairs}
            b.lo    4b

            inch    {k}
            cmp     {k}, {terms}
            b.lo    2b
            ",
            w = in(reg) weights.as_ptr(),
            stride = in(reg) stride,
            rows = in(reg) rows,
            terms = in(reg) terms,
            line = inout(reg) lines.as_mut_ptr() => _,
            line_bytes = in(reg) line_bytes,
            k = inout(reg) 0usize => _,
            w_row = out(reg) _,
            pairs = out(reg) _,
        );
    }
}

/// | predicates | select |
/// |---|---|
/// | `p1`, `p2` | the columns of the left and the right half of the block |
/// | `p3`, `p4` | the terms in two vectors of FP32, which round to one of BF16 |
/// | `p5`; `p6`, `p7` | both halves of the pair of each row; of each column |
///
/// # Safety
/// SME is on. The panel and each row of activations hold `terms` terms, which is not 0.
unsafe fn micro_kernel(block: &Block, terms: usize) {
    // SAFETY: the caller vouches for the operands, and predicates keep to their ends.
    unsafe {
        streaming_asm!(
            r"
            cntw    {lanes}
            whilelo p1.s, xzr, {columns}
            whilelo p2.s, {lanes}, {columns}
            trn1    p6.h, p1.h, p1.h
            trn1    p7.h, p2.h, p2.h
            whilelo p5.s, xzr, {rows}
            trn1    p5.h, p5.h, p5.h
            cbz     {resumes}, 3f

            mov     {row}, {out}                        // Resume the sums of earlier panels.
            mov     w12, #0
        2:  ld1w    {{za0h.s[w12, 0]}}, p1/z, [{row}]
            ld1w    {{za1h.s[w12, 0]}}, p2/z, [{row}, {lanes}, lsl #2]
            add     {row}, {row}, {out_stride}
            add     w12, w12, #1
            cmp     x12, {rows}
            b.lo    2b

        3:  whilelt p3.s, xzr, {left}                   // For each vector of pairs:
            whilelt p4.s, {lanes}, {left}
            mov     {row}, {x}
            mov     w12, #0
        4:  ld1w    {{z0.s}}, p3/z, [{row}]             // round each row into `za2`,
            ld1w    {{z1.s}}, p4/z, [{row}, #1, mul vl]
            bfcvt   z0.h, p0/m, z0.s
            bfcvt   z1.h, p0/m, z1.s
            uzp1    z0.h, z0.h, z1.h
            mova    za2h.s[w12, 0], p0/m, z0.s
            add     {row}, {row}, {x_stride}
            add     w12, w12, #1
            cmp     x12, {rows}
            b.lo    4b

            whilelt p3.h, xzr, {left}
            cntp    {pairs}, p0, p3.s
            mov     w12, #0
        5:  mova    z0.s, p0/m, za2v.s[w12, 0]          // and multiply each column by a line.
            ld1w    {{z1.s}}, p1/z, [{line}]
            ld1w    {{z2.s}}, p2/z, [{line}, #1, mul vl]
            bfmopa  za0.s, p5/m, p6/m, z0.h, z1.h
            bfmopa  za1.s, p5/m, p7/m, z0.h, z2.h
            add     {line}, {line}, {line_bytes}
            add     w12, w12, #1
            cmp     x12, {pairs}
            b.lo    5b

            addvl   {x}, {x}, #2
            subs    {left}, {left}, {lanes}, lsl #1
            b.gt    3b

            mov     w12, #0
        6:  st1w    {{za0h.s[w12, 0]}}, p1, [{out}]
            st1w    {{za1h.s[w12, 0]}}, p2, [{out}, {lanes}, lsl #2]
            add     {out}, {out}, {out_stride}
            add     w12, w12, #1
            cmp     x12, {rows}
            b.lo    6b
            ",
            x = inout(reg) block.x => _,
            x_stride = in(reg) block.x_stride,
            line = inout(reg) block.panel => _,
            line_bytes = in(reg) block.line_bytes,
            out = inout(reg) block.out => _,
            out_stride = in(reg) block.out_stride,
            rows = in(reg) block.rows,
            columns = in(reg) block.columns,
            resumes = in(reg) usize::from(block.resumes),
            left = inout(reg) terms => _,
            lanes = out(reg) _,
            row = out(reg) _,
            pairs = out(reg) _,
        );
    }
}
