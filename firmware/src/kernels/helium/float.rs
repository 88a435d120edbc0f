//! The Helium GEMMs of F32, F16 and BF16 weights. Vector arithmetic flushes subnormal floats to zero.
//!
//! A step takes 16 bytes of a row. Eight narrow weights widen to the even ones in `q4` and the odd
//! ones in `q5`, and `vld2` splits their activations alike, into `q6` and `q7`. Four F32 weights
//! need only `q4` and `q6`.
//!
//! **Order of summation** for weights stored `[N, K]`. A lane starts from zero and takes in its even
//! and then its odd term of each step. The output is `(lane 0 + lane 1) + (lane 2 + lane 3)`. The
//! shape of a block has no part in that. Weights stored `[K, N]` have one output in each lane.

use forebay_shared::weight::WeightType;

use super::Helium;
use crate::image::{has_float_kernels, not_in_image};
use crate::kernels::{Shape, Strided, WeightTile};

const F32: u32 = WeightType::F32 as u32;
const F16: u32 = WeightType::F16 as u32;
const BF16: u32 = WeightType::Bf16 as u32;

const VECTOR_BYTES: usize = 16;

/// Weights in a step.
const fn step(ty: u32) -> usize {
    if ty == F32 { 4 } else { 8 }
}

/// Calls the instance of a function for a floating-point weight type of this image.
macro_rules! for_type {
    ($ty:expr, $function:ident $arguments:tt) => {
        match $ty {
            WeightType::F32 if const { has_float_kernels(WeightType::F32) } => {
                $function::<F32> $arguments
            }
            WeightType::F16 if const { has_float_kernels(WeightType::F16) } => {
                $function::<F16> $arguments
            }
            WeightType::Bf16 if const { has_float_kernels(WeightType::Bf16) } => {
                $function::<BF16> $arguments
            }
            _ => not_in_image(),
        }
    };
}

impl Helium {
    /// The dot product of every row of `x`, `x_stride` floats apart, with every row of `w`. Rows of
    /// `x` are padded to a multiple of 8, with anything.
    pub fn multiply(self, w: WeightTile, x: &[f32], x_stride: usize, out: &mut [f32]) {
        let shape = Shape { m: out.len() / w.rows, n: w.rows, k: w.columns };
        let row_bytes = w.ty.row_bytes(w.columns);
        let weights = Strided::new(w.data, row_bytes, shape.n, row_bytes);
        let x = Strided::new(x, x_stride, shape.m, shape.k.next_multiple_of(8));
        // SAFETY: the token proves the instructions, and the views their sizes.
        unsafe { for_type!(w.ty, multiply(weights, x, shape, out.as_mut_ptr())) }
    }

    /// As [`Kernels::accumulate_transposed`](crate::kernels::Kernels::accumulate_transposed).
    pub fn accumulate(
        self,
        ty: WeightType,
        w: Strided<u8>,
        x: Strided<f32>,
        shape: Shape,
        acc: &mut [f32],
    ) {
        for_type!(ty, accumulate(self, w, x, shape, acc));
    }

    /// The same for the KV cache, which an image takes whatever its weight types are.
    pub fn accumulate_f16(self, w: Strided<u8>, x: Strided<f32>, shape: Shape, acc: &mut [f32]) {
        accumulate::<F16>(self, w, x, shape, acc);
    }
}

/// Widens the raw weights in `q4`.
macro_rules! widen {
    () => {
        ".if {TYPE} == {F16}
            vcvtt.f32.f16 q5, q4
            vcvtb.f32.f16 q4, q4
        .elseif {TYPE} != {F32}
            vshllt.u16 q5, q4, #16
            vshllb.u16 q4, q4, #16
        .endif"
    };
}

/// Reads a step of the weights at `$at`. The last step of a ragged row reads only its `bytes`.
macro_rules! read_weights {
    ($at:literal) => {
        concat!(
            r".if \ragged
                vctp.8 {bytes}
                vpst
                vldrbt.u8 q4, [",
            $at,
            r"]
            .else
                vldrb.u8 q4, [",
            $at,
            r"], #16
            .endif
            ",
            widen!()
        )
    };
}

/// Reads a step of the activations at `$at`.
macro_rules! read_activations {
    ($at:literal) => {
        concat!(
            ".if {TYPE} == {F32}
                vldrw.u32 q6, [",
            $at,
            "], #16
            .else
                vld20.32 {{q6, q7}}, [",
            $at,
            "]
                vld21.32 {{q6, q7}}, [",
            $at,
            "]!
            .endif"
        )
    };
}

/// Adds a step's terms in two vectors to the sums of `\row`. Only `$lanes` of a ragged step count.
macro_rules! multiply_add {
    ($w:literal, $x:literal, $lanes:literal) => {
        concat!(
            r".if \ragged
                vctp.32 ",
            $lanes,
            r"
                vpst
                vfmat.f32 q\row, ",
            $w,
            ", ",
            $x,
            r"
            .else
                vfma.f32 q\row, ",
            $w,
            ", ",
            $x,
            r"
            .endif"
        )
    };
}

/// Adds up the lanes of a vector of sums, and stores that at the next output.
macro_rules! store_total {
    ($a:literal, $b:literal, $c:literal, $d:literal) => {
        concat!(
            "vadd.f32 s16, ",
            $a,
            ", ",
            $b,
            "
            vadd.f32 s17, ",
            $c,
            ", ",
            $d,
            "
            vadd.f32 s16, s16, s17
            vstr s16, [{out}]
            add {out}, {out}, {out_stride}, lsl #2"
        )
    };
}

/// Writes the dot products of `one` row of an operand with `ROWS` rows of the other, `stride` bytes
/// apart, to `out`, `out_stride` floats apart. Those rows are the weights if `BY_WEIGHTS`.
///
/// # Safety
/// The core has the extension. Rows of weights hold `k`, rows of activations whole steps, and the
/// outputs are writable.
#[inline(always)]
unsafe fn dots<const TYPE: u32, const ROWS: usize, const BY_WEIGHTS: bool>(
    one: *const u8,
    (first, stride): (*const u8, usize),
    k: usize,
    (out, out_stride): (*mut f32, usize),
) {
    let left = k % step(TYPE);
    // SAFETY: the caller vouches for the instructions and for all that they touch.
    unsafe {
        helium_asm!(
            [
                ".irp row, 0, 1, 2, 3",
                r"vmov.i32 q\row, #0",
                ".endr",
                ".irp ragged, 0, 1",
                r".if \ragged",
                    "cmp {bytes}, #0",
                    "beq 4f",
                ".else",
                    "wls lr, lr, 3f",
                    "2:",
                ".endif",
                ".if {BY_WEIGHTS}", read_activations!("{one}"), ".else", read_weights!("{one}"), ".endif",
                ".irp row, 0, 1, 2, 3",
                r".if \row < {ROWS}",
                    ".if {BY_WEIGHTS}", read_weights!(r"r\row"), ".else", read_activations!(r"r\row"), ".endif",
                    multiply_add!("q4", "q6", "{evens}"),
                    ".if {TYPE} != {F32}", multiply_add!("q5", "q7", "{odds}"), ".endif",
                ".endif",
                ".endr",
                r".if !\ragged",
                    "le lr, 2b",
                    "3:",
                ".endif",
                ".endr",
                "4:",
                store_total!("s0", "s1", "s2", "s3"),
                ".if {ROWS} == 4",
                    store_total!("s4", "s5", "s6", "s7"),
                    store_total!("s8", "s9", "s10", "s11"),
                    store_total!("s12", "s13", "s14", "s15"),
                ".endif",
            ]
            TYPE = const TYPE, F16 = const F16, F32 = const F32,
            ROWS = const ROWS, BY_WEIGHTS = const BY_WEIGHTS as u8,
            one = inout(reg) one => _,
            bytes = in(reg) left * (VECTOR_BYTES / step(TYPE)),
            evens = in(reg) if TYPE == F32 { left } else { left - left / 2 },
            odds = in(reg) left / 2,
            out = inout(reg) out => _, out_stride = in(reg) out_stride,
            inout("r0") first => _,
            inout("r1") first.wrapping_add(stride) => _,
            inout("r2") first.wrapping_add(2 * stride) => _,
            inout("r3") first.wrapping_add(3 * stride) => _,
            inout("lr") k / step(TYPE) => _,
        );
    }
}

/// Blocks of 4 x 1 outputs, and of 1 x 4 for the rows of `x` that are left over.
///
/// # Safety
/// The core has the extension, and the operands and `out` have the shape, with `x` padded to whole
/// steps.
unsafe fn multiply<const TYPE: u32>(w: Strided<u8>, x: Strided<f32>, shape: Shape, out: *mut f32) {
    let Shape { m: x_rows, n: w_rows, k } = shape;
    let mut m = 0;
    while m < x_rows {
        let is_tall = m + 4 <= x_rows;
        let mut n = 0;
        while n < w_rows {
            // SAFETY: each block lies within the shape.
            unsafe {
                let w_row = w.as_ptr().add(n * w.stride());
                let x_row = x.as_ptr().add(m * x.stride()).cast::<u8>();
                let out = out.add(m * w_rows + n);
                if is_tall {
                    dots::<TYPE, 4, false>(w_row, (x_row, 4 * x.stride()), k, (out, w_rows));
                    n += 1;
                } else if n + 4 <= w_rows {
                    dots::<TYPE, 4, true>(x_row, (w_row, w.stride()), k, (out, 1));
                    n += 4;
                } else {
                    dots::<TYPE, 1, true>(x_row, (w_row, 0), k, (out, 1));
                    n += 1;
                }
            }
        }
        m += if is_tall { 4 } else { 1 };
    }
}

/// Calls `$each!` for each row of a strip, with the registers of its even and its odd sums.
macro_rules! for_rows {
    ($each:ident $(, $argument:literal)?) => {
        concat!(
            $each!("r0", "q0", "q1" $(, $argument)?),
            "\n.if {ROWS} == 3\n",
            $each!("r1", "q2", "q3" $(, $argument)?),
            "\n",
            $each!("r2", "q6", "q7" $(, $argument)?),
            "\n.endif",
        )
    };
}

/// Gathers or scatters a row's sums, and moves `acc` to the next row. Unlike `vld2` and `vst2`,
/// these can stop at any column: `q4` and `q5` hold the lanes' columns.
macro_rules! move_sums {
    ($x:literal, $even:literal, $odd:literal, $instruction:literal) => {
        concat!(
            "vpt.s32 lt, q4, {columns}
            ",
            $instruction,
            " ",
            $even,
            ", [{acc}, q4, uxtw #2]
            .if {TYPE} != {F32}
                vpt.s32 lt, q5, {columns}
                ",
            $instruction,
            " ",
            $odd,
            ", [{acc}, q5, uxtw #2]
            .endif
            add {acc}, {acc}, {acc_stride}"
        )
    };
}

/// Sets `q4` and `q5` to the columns of the even and the odd sums.
macro_rules! number_columns {
    () => {
        "mov r12, #0
        vidup.u32 q4, r12, #{SPACING}
        mov r12, #1
        vadd.i32 q5, q4, r12"
    };
}

/// Adds the widened weights, times a row's next activation, to its sums.
macro_rules! add_scaled {
    ($x:literal, $even:literal, $odd:literal) => {
        concat!(
            "ldr r12, [",
            $x,
            "], #4
            vfma.f32 ",
            $even,
            ", q4, r12
            .if {TYPE} != {F32}
                vfma.f32 ",
            $odd,
            ", q5, r12
            .endif"
        )
    };
}

/// Keeps a step of columns from `n` on, of `ROWS` rows from `m` on, in registers for all of `k`.
///
/// # Safety
/// The core has the extension. The operands and `acc` have the shape, whose `k` is not 0, and those
/// rows and column `n` lie within it.
#[inline(always)]
unsafe fn strip<const TYPE: u32, const ROWS: usize>(
    w: Strided<u8>,
    x: Strided<f32>,
    shape: Shape,
    [m, n]: [usize; 2],
    acc: *mut f32,
) {
    let weight_bytes = VECTOR_BYTES / step(TYPE);
    let x_row = |row: usize| x.as_ptr().wrapping_add((m + row) * x.stride());
    // SAFETY: the caller vouches for the instructions. Predicates keep them within the shape.
    unsafe {
        helium_asm!(
            [
                number_columns!(),
                for_rows!(move_sums, "vldrwt.u32"),
                "lsl r12, {columns}, #{LOG2_BYTES}",
                "vctp.8 r12",
                "dls lr, lr",
                "2:",
                "vpst",
                "vldrbt.u8 q4, [{w}]",
                "add {w}, {w}, {w_stride}",
                widen!(),
                for_rows!(add_scaled),
                "le lr, 2b",
                ".rept {ROWS}", "sub {acc}, {acc}, {acc_stride}", ".endr",
                number_columns!(),
                for_rows!(move_sums, "vstrwt.32"),
            ]
            TYPE = const TYPE, F16 = const F16, F32 = const F32, ROWS = const ROWS,
            SPACING = const step(TYPE) / 4,
            LOG2_BYTES = const (VECTOR_BYTES / step(TYPE)).ilog2(),
            w = inout(reg) w.as_ptr().add(n * weight_bytes) => _,
            w_stride = in(reg) w.stride(),
            acc = inout(reg) acc.add(m * shape.n + n) => _,
            acc_stride = in(reg) 4 * shape.n,
            columns = in(reg) shape.n - n,
            inout("r0") x_row(0) => _, inout("r1") x_row(1) => _, inout("r2") x_row(2) => _,
            inout("lr") shape.k => _, out("r12") _,
        );
    }
}

/// Strips of three rows, and of one for those that are left over.
fn accumulate<const TYPE: u32>(
    _: Helium,
    w: Strided<u8>,
    x: Strided<f32>,
    shape: Shape,
    acc: &mut [f32],
) {
    assert!(shape.m.checked_mul(shape.n) == Some(acc.len()));
    if acc.is_empty() || shape.k == 0 {
        return;
    }
    assert!(w.holds(shape.k, shape.n * (VECTOR_BYTES / step(TYPE))) && x.holds(shape.m, shape.k));
    let acc = acc.as_mut_ptr();
    let mut m = 0;
    while m < shape.m {
        let is_tall = m + 3 <= shape.m;
        let mut n = 0;
        while n < shape.n {
            // SAFETY: the token proves the instructions, and the assertions the sizes. The strip starts
            // within the shape, and has no more rows than are left.
            unsafe {
                if is_tall {
                    strip::<TYPE, 3>(w, x, shape, [m, n], acc);
                } else {
                    strip::<TYPE, 1>(w, x, shape, [m, n], acc);
                }
            }
            n += step(TYPE);
        }
        m += if is_tall { 3 } else { 1 };
    }
}
