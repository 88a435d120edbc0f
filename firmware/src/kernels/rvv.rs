//! GEMM on RISC-V's vector extension (RVV), version 1.0, for any vector length.
//!
//! Stable Rust has no type for a vector of unknown length, so each loop is one block of assembly.
//!
//! **Order of summation** for weights stored `[N, K]`. Lane `l` starts from zero and takes in term
//! `l` of each vector of the row; one reduction then adds up the lanes. The shape of a block has no
//! part in that, and the vector length has. Weights stored `[K, N]` have one output in each lane.
//!
//! Vectors are pairs of registers: `v0` is the mask, `v2` holds raw weights and `v4` wide ones,
//! activations start at `v8`, and sums at `v16`.

use core::arch::asm;

use forebay_shared::weight::WeightType;

use super::{Shape, Strided, WeightTile};

const F32: u32 = WeightType::F32 as u32;
const F16: u32 = WeightType::F16 as u32;
const BF16: u32 = WeightType::Bf16 as u32;

/// Proof that the hart has the extension.
#[derive(Clone, Copy, Debug)]
pub struct Rvv(());

/// `asm!` with the extension on, and all its registers at the block's disposal.
macro_rules! vector_asm {
    ([$($line:expr),* $(,)?] $($operands:tt)*) => {
        asm!(
            ".option push", ".option arch, +v", $($line,)* ".option pop", $($operands)*
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
            out("v6") _, out("v7") _, out("v8") _, out("v9") _, out("v10") _, out("v11") _,
            out("v12") _, out("v13") _, out("v14") _, out("v15") _, out("v16") _, out("v17") _,
            out("v18") _, out("v19") _, out("v20") _, out("v21") _, out("v22") _, out("v23") _,
            out("v24") _, out("v25") _, out("v26") _, out("v27") _, out("v28") _, out("v29") _,
            out("v30") _, out("v31") _, options(nostack),
        )
    };
}

/// [`vector_asm`] with the operands of [`read_weights`].
macro_rules! weights_asm {
    ($ty:ident, $lines:tt $($operands:tt)*) => {
        vector_asm!(
            $lines $($operands)*
            TYPE = const $ty, F16 = const F16, LOG2_BYTES = const log2_bytes($ty),
            at = out(reg) _, lanes = out(reg) _, bytes = out(reg) _,
            sign_and_value = in(reg) 0x8fff_ffffu32, top_exponent = in(reg) 0x0f80_0000,
            infinity = in(reg) 0x7f80_0000, rebias = in(freg) f32::from_bits((127 + 112) << 23),
        )
    };
}

/// Widens the `lanes` weights at `at` into `v4`. They are loaded as `bytes` bytes, because a hart
/// may trap on a misaligned element. F16 is taken apart by hand, because Zvfh is optional.
macro_rules! read_weights {
    () => {
        "vsetvli zero, {bytes}, e8, m2, ta, ma
        .if {LOG2_BYTES} == 2
            vle8.v v4, ({at})
            vsetvli zero, {lanes}, e32, m2, tu, mu
        .else
            vle8.v v2, ({at})
            vsetvli zero, {lanes}, e32, m2, tu, mu
            vsext.vf2 v4, v2
            .if {TYPE} == {F16}
                vsll.vi v4, v4, 13
                vand.vx v4, v4, {sign_and_value}
                vand.vx v2, v4, {top_exponent}
                vmseq.vx v0, v2, {top_exponent}
                vfmul.vf v4, v4, {rebias}
                vor.vx v4, v4, {infinity}, v0.t
            .else
                vsll.vi v4, v4, 16
            .endif
        .endif"
    };
}

const fn log2_bytes(ty: u32) -> usize {
    if ty == F32 { 2 } else { 1 }
}

/// Calls the instance of a function for a floating-point weight type.
macro_rules! for_type {
    ($ty:expr, $function:ident $arguments:tt) => {
        match $ty {
            WeightType::F32 => $function::<F32> $arguments,
            WeightType::F16 => $function::<F16> $arguments,
            WeightType::Bf16 => $function::<BF16> $arguments,
            other => panic!("{other} is not a floating-point type"),
        }
    };
}

impl Rvv {
    /// The token, if `misa` lists the extension. The start-up code has turned it on.
    pub fn detect() -> Option<Self> {
        let extensions: usize;
        // SAFETY: the bare-metal runtime runs in machine mode, which may read this register.
        unsafe { asm!("csrr {}, misa", out(reg) extensions, options(nomem, nostack)) };
        (extensions >> (b'V' - b'A') & 1 == 1).then_some(Self(()))
    }

    /// The dot product of every row of `x`, `x_stride` floats apart, with every row of `w`.
    pub fn multiply(self, w: WeightTile, x: &[f32], x_stride: usize, out: &mut [f32]) {
        let shape = Shape { m: out.len() / w.rows, n: w.rows, k: w.columns };
        let row_bytes = w.ty.row_bytes(w.columns);
        let operands = Operands {
            w: Strided::new(w.data, row_bytes, w.rows, row_bytes),
            x: Strided::new(x, x_stride, shape.m, shape.k),
            shape,
        };
        operands.check(w.rows, row_bytes, out);
        // SAFETY: the token proves the instructions, and `check` the lengths.
        unsafe { for_type!(w.ty, multiply(operands, out.as_mut_ptr())) }
    }

    /// As [`Kernels::accumulate_transposed`](super::Kernels::accumulate_transposed).
    pub fn accumulate(self, ty: WeightType, operands: Operands, acc: &mut [f32]) {
        if !acc.is_empty() && operands.shape.k > 0 {
            operands.check(operands.shape.k, ty.row_bytes(operands.shape.n), acc);
            // SAFETY: the token proves the instructions, and `check` the lengths.
            unsafe { for_type!(ty, accumulate(operands, acc.as_mut_ptr())) }
        }
    }

    /// The exact dot product of 16 bytes, which the shortest vector holds.
    #[inline(always)]
    pub fn dot_bytes(self, a: &[i8; 16], b: &[i8; 16]) -> i32 {
        let dot;
        // SAFETY: the token proves the instructions, which read the two arrays.
        unsafe {
            vector_asm!(
                [
                    "vsetivli zero, 16, e8, m1, ta, ma",
                    "vle8.v v2, ({a})",
                    "vle8.v v3, ({b})",
                    "vmv.v.i v16, 0",
                    "vwmul.vv v4, v2, v3",
                    "vsetivli zero, 16, e16, m2, ta, ma",
                    "vwredsum.vs v16, v4, v16",
                    "vsetivli zero, 1, e32, m1, ta, ma",
                    "vmv.x.s {dot}, v16",
                ]
                a = in(reg) a, b = in(reg) b, dot = lateout(reg) dot,
            );
        }
        dot
    }
}

/// Weights and activations.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub w: Strided<'a, u8>,
    pub x: Strided<'a, f32>,
    pub shape: Shape,
}

impl Operands<'_> {
    fn check(&self, w_rows: usize, w_row_bytes: usize, out: &[f32]) {
        let Shape { m, n, k } = self.shape;
        assert!(m > 0 && n > 0 && k > 0 && m.checked_mul(n) == Some(out.len()));
        assert!(self.w.holds(w_rows, w_row_bytes) && self.x.holds(m, k));
    }
}

/// Defines the GEMM of a block that starts at row `m` of `x` and row `n` of `w`. The first list
/// has a register for each row of `x`. Each row of `w` then pairs those with the registers of its
/// sums.
macro_rules! dot_block {
    ($name:ident, [$($x:literal)*], $([$($sum:literal $of:literal),*])*) => {
        unsafe fn $name<const TYPE: u32>(it: Operands, m: usize, n: usize, out: *mut f32) {
            // SAFETY: the caller vouches for the instructions, and that the block is in the shape.
            unsafe {
                weights_asm!(
                    TYPE,
                    [
                        "vsetvli {lanes}, zero, e32, m2, ta, ma",
                        $($(concat!("vmv.v.i v", $sum, ", 0"),)*)*
                        "2:",
                        "vsetvli {lanes}, {left}, e32, m2, ta, ma",
                        "slli {bytes}, {lanes}, {LOG2_BYTES}",
                        "mv {at}, {x}",
                        $(concat!("vle32.v v", $x, ", ({at})"), "add {at}, {at}, {x_stride}",)*
                        "mv {at}, {w}",
                        $(
                            read_weights!(),
                            $(concat!("vfmacc.vv v", $sum, ", v4, v", $of),)*
                            "add {at}, {at}, {w_stride}",
                        )*
                        "add {w}, {w}, {bytes}",
                        "sub {left}, {left}, {lanes}",
                        "slli {lanes}, {lanes}, 2",
                        "add {x}, {x}, {lanes}",
                        "bnez {left}, 2b",
                        "vsetvli {lanes}, zero, e32, m2, ta, ma",
                        "vmv.s.x v2, zero",
                        $(
                            "mv {at}, {out}",
                            $(
                                concat!("vfredusum.vs v4, v", $sum, ", v2"),
                                "vfmv.f.s {total}, v4",
                                "fsw {total}, ({at})",
                                "add {at}, {at}, {out_stride}",
                            )*
                            "addi {out}, {out}, 4",
                        )*
                    ]
                    w = inout(reg) it.w.as_ptr().add(n * it.w.stride()) => _,
                    x = inout(reg) it.x.as_ptr().add(m * it.x.stride()) => _,
                    out = inout(reg) out.add(m * it.shape.n + n) => _,
                    w_stride = in(reg) it.w.stride(), x_stride = in(reg) 4 * it.x.stride(),
                    out_stride = in(reg) 4 * it.shape.n,
                    left = inout(reg) it.shape.k => _, total = out(freg) _,
                );
            }
        }
    };
}

dot_block!(dot_4_by_2, [8 10 12 14], [16 8, 18 10, 20 12, 22 14] [24 8, 26 10, 28 12, 30 14]);
dot_block!(dot_1_by_2, [8], [16 8][18 8]);
dot_block!(dot_1_by_1, [8], [16 8]);

/// # Safety
/// The hart has the extension, and the operands and `out` have the sizes that the shape gives.
unsafe fn multiply<const TYPE: u32>(operands: Operands, out: *mut f32) {
    let Shape { m: x_rows, n: w_rows, .. } = operands.shape;
    let tall = x_rows / 4 * 4;
    // SAFETY: each block lies within the shape.
    unsafe {
        for n in (0..w_rows - 1).step_by(2) {
            (0..tall).step_by(4).for_each(|m| dot_4_by_2::<TYPE>(operands, m, n, out));
            (tall..x_rows).for_each(|m| dot_1_by_2::<TYPE>(operands, m, n, out));
        }
        if w_rows % 2 == 1 {
            (0..x_rows).for_each(|m| dot_1_by_1::<TYPE>(operands, m, w_rows - 1, out));
        }
    }
}

/// Defines the accumulation into the rows from `m` on, each in one of the listed registers.
macro_rules! accumulate_block {
    ($name:ident, $($sum:literal)*) => {
        unsafe fn $name<const TYPE: u32>(it: Operands, m: usize, acc: *mut f32) {
            // SAFETY: the caller vouches for the instructions, and that the rows are in the shape.
            unsafe {
                let x = it.x.as_ptr().add(m * it.x.stride());
                weights_asm!(
                    TYPE,
                    [
                        "2:",
                        "vsetvli {lanes}, {left}, e32, m2, ta, ma",
                        "slli {bytes}, {lanes}, {LOG2_BYTES}",
                        "mv {row}, {acc}",
                        $(concat!("vle32.v v", $sum, ", ({row})"), "add {row}, {row}, {acc_stride}",)*
                        "mv {at}, {w}",
                        "mv {term}, {x}",
                        "3:",
                        read_weights!(),
                        "mv {row}, {term}",
                        $(
                            "flw {factor}, ({row})",
                            concat!("vfmacc.vf v", $sum, ", {factor}, v4"),
                            "add {row}, {row}, {x_stride}",
                        )*
                        "add {at}, {at}, {w_stride}",
                        "addi {term}, {term}, 4",
                        "bne {term}, {x_end}, 3b",
                        "mv {row}, {acc}",
                        $(concat!("vse32.v v", $sum, ", ({row})"), "add {row}, {row}, {acc_stride}",)*
                        "add {w}, {w}, {bytes}",
                        "sub {left}, {left}, {lanes}",
                        "slli {lanes}, {lanes}, 2",
                        "add {acc}, {acc}, {lanes}",
                        "bnez {left}, 2b",
                    ]
                    w = inout(reg) it.w.as_ptr() => _, w_stride = in(reg) it.w.stride(),
                    x = in(reg) x, x_end = in(reg) x.add(it.shape.k),
                    x_stride = in(reg) 4 * it.x.stride(),
                    acc = inout(reg) acc.add(m * it.shape.n) => _,
                    acc_stride = in(reg) 4 * it.shape.n, left = inout(reg) it.shape.n => _,
                    row = out(reg) _, term = out(reg) _, factor = out(freg) _,
                );
            }
        }
    };
}

accumulate_block!(accumulate_4, 16 18 20 22);
accumulate_block!(accumulate_1, 16);

/// # Safety
/// As for [`multiply`].
unsafe fn accumulate<const TYPE: u32>(operands: Operands, acc: *mut f32) {
    let tall = operands.shape.m / 4 * 4;
    // SAFETY: each block lies within the shape.
    unsafe {
        (0..tall).step_by(4).for_each(|m| accumulate_4::<TYPE>(operands, m, acc));
        (tall..operands.shape.m).for_each(|m| accumulate_1::<TYPE>(operands, m, acc));
    }
}
