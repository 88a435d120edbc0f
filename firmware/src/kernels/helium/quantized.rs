//! The Helium GEMMs of block-quantized weights, with the bits of `WeightRun::accumulate`.
//!
//! A run is unpacked once, in vectors, for up to four rows of activations, and `vmlav` gives each
//! exact dot product. The scalar unit scales and adds those, because vector arithmetic would flush
//! subnormals to zero. `quant/reference.rs` describes the formats.
//!
//! | registers | hold |
//! |---|---|
//! | `r0` to `r3`, `s0` to `s3` | each row's next activations, and its sum |
//! | `q2`, `q3` | the two halves of a run's levels |
//! | `s4`, `s5`; `s30`, `s31` | the scale of each group; its minimum |
//! | `s28`, `s29` | the factors of a block's scales and of its minimums |
//! | `q6` | the mask of a level's bits |
//! | `r12`, `s6`, `s7`, `q4`, `q5` | anything, for a few instructions |

use core::mem::offset_of;

use forebay_shared::weight::WeightType;

use super::Helium;
use crate::kernels::quant::{self, ActivationRun, E2M1_DOUBLED, IQ4_LEVELS, RUN, RunForm};
use crate::kernels::{Strided, WeightTile};

/// A row of weights, and one or four rows of activations.
#[derive(Clone, Copy)]
struct Rows {
    w: *const u8,
    /// At least one.
    blocks: usize,
    x: *const ActivationRun,
    /// Runs from one row of activations to the next.
    x_stride: usize,
    out: *mut f32,
    /// Floats from the output of one row of activations to the next.
    out_stride: usize,
}

/// Writes their dot products. It needs the extension, and rows that are all there.
type RowKernel = unsafe fn(&Rows);

impl Helium {
    /// The dot product of every packed row, `row_bytes` apart, with every row of `w`.
    pub fn multiply_quantized(
        self,
        w: WeightTile,
        packed: &[u8],
        row_bytes: usize,
        out: &mut [f32],
    ) {
        let Some([one_row, four_rows]) = row_kernels(w.ty) else {
            return quant::reference(w, packed, row_bytes, out, |a, b| self.dot_bytes(a, b));
        };
        let x_rows = out.len() / w.rows;
        let blocks = w.columns / w.ty.block_weights();
        let w_bytes = w.ty.row_bytes(w.columns);
        let weights = Strided::new(w.data, w_bytes, w.rows, w_bytes);
        let x_stride = row_bytes / size_of::<ActivationRun>();
        let packed: &[ActivationRun] = bytemuck::cast_slice(packed);
        let x = Strided::new(packed, x_stride, x_rows, w.columns / RUN);
        assert!(blocks > 0);

        let mut m = 0;
        while m < x_rows {
            let is_tall = m + 4 <= x_rows;
            let kernel = if is_tall { four_rows } else { one_row };
            let mut rows = Rows {
                w: weights.as_ptr(),
                blocks,
                x: x.as_ptr().wrapping_add(m * x_stride),
                x_stride,
                out: out[m * w.rows..].as_mut_ptr(),
                out_stride: w.rows,
            };
            for _ in 0..w.rows {
                // SAFETY: the token proves the instructions, and the views that the rows are whole.
                unsafe { kernel(&rows) };
                rows.w = rows.w.wrapping_add(w_bytes);
                rows.out = rows.out.wrapping_add(1);
            }
            m += if is_tall { 4 } else { 1 };
        }
    }

    /// The exact dot product of 16 bytes.
    #[inline(always)]
    fn dot_bytes(self, a: &[i8; 16], b: &[i8; 16]) -> i32 {
        let dot;
        // SAFETY: the token proves the instructions, which read the two arrays.
        unsafe {
            helium_asm!(
                ["vldrb.u8 q2, [{a}]", "vldrb.u8 q3, [{b}]", "vmlav.s8 r12, q2, q3"]
                a = in(reg) a, b = in(reg) b, lateout("r12") dot,
            );
        }
        dot
    }
}

/// Adds the dot product in `r12` to the sum of `\row`, as group `$group`, whose activations have the
/// sum `$span`. `s6` holds their scale.
macro_rules! add_group {
    (scale $scale:literal, minimum $minimum:literal, span $span:literal) => {
        concat!(
            "vmul.f32 s7, ",
            $scale,
            r", s6
            vmov s16, r12
            vcvt.f32.s32 s16, s16
            vfma.f32 s\row, s16, s7
            .if {HAS_MINIMUM}
                vldr s7, [r\row, #{SCALED_SUMS} + 4 * ",
            $span,
            r" - {X_BYTES}]
                vfma.f32 s\row, ",
            $minimum,
            ", s7
            .endif"
        )
    };
}

/// Defines [`row_kernels`] from a table. A row has a type, the bits of its raw levels, a constant
/// for the register `{constant}`, and the lines that unpack run `\run` of the block at `{w}`.
macro_rules! row_kernels {
    ($($ty:ident, $bits:literal, $constant:expr, [$($unpack:expr),* $(,)?];)*) => {
        /// The kernels for one row and for four, if the type has its own.
        fn row_kernels(ty: WeightType) -> Option<[RowKernel; 2]> {
            match ty {
                $(WeightType::$ty if const { WeightType::$ty.is_in_image() } => {
                    unsafe fn kernel<const ROWS: usize>(it: &Rows) {
                        const TYPE: WeightType = WeightType::$ty;
                        // SAFETY: the caller vouches for the instructions and for `ROWS` rows.
                        unsafe {
                            helium_asm!(
                                [
                                    "@ {constant} and {spare} are for the unpacker.",
                                    "vmov.i32 q0, #0",
                                    "vmov.i8 q6, #(1 << {BITS}) - 1",
                                    "dls lr, lr",
                                    "2:",
                                    ".irp run, 0, 1, 2, 3, 4, 5, 6, 7",
                                    r".if \run < {RUNS}",
                                    $($unpack,)*
                                    ".irp row, 0, 1, 2, 3",
                                    r".if \row < {ROWS}",
                                        r"vldrb.u8 q4, [r\row], #{X_BYTES}",
                                        "vmlav.s8 r12, q2, q4",
                                        r"vldrb.u8 q5, [r\row, #16 - {X_BYTES}]",
                                        r"vldr s6, [r\row, #{SCALE} - {X_BYTES}]",
                                        ".if {GROUPS} == 1",
                                            "vmlava.s8 r12, q3, q5",
                                            add_group!(scale "s4", minimum "s30", span 2),
                                        ".else",
                                            add_group!(scale "s4", minimum "s30", span 0),
                                            "vmlav.s8 r12, q3, q5",
                                            add_group!(scale "s5", minimum "s31", span 1),
                                        ".endif",
                                    ".endif",
                                    ".endr",
                                    ".endif",
                                    ".endr",
                                    "add {w}, {w}, #{BLOCK_BYTES}",
                                    "le lr, 2b",
                                    ".irp row, 0, 1, 2, 3",
                                    r".if \row < {ROWS}",
                                        r"vstr s\row, [{out}]",
                                        "add {out}, {out}, {out_stride}, lsl #2",
                                    ".endif",
                                    ".endr",
                                ]
                                ROWS = const ROWS, BITS = const $bits,
                                RUNS = const TYPE.block_weights() / RUN,
                                BLOCK_BYTES = const TYPE.block_bytes(),
                                GROUPS = const RunForm::of(TYPE).groups,
                                HAS_MINIMUM = const RunForm::of(TYPE).has_minimum as u8,
                                X_BYTES = const size_of::<ActivationRun>(),
                                SCALE = const offset_of!(ActivationRun, scale),
                                SCALED_SUMS = const offset_of!(ActivationRun, scaled_sums),
                                w = inout(reg) it.w => _,
                                out = inout(reg) it.out => _, out_stride = in(reg) it.out_stride,
                                constant = in(reg) $constant, spare = out(reg) _,
                                inout("r0") it.x => _,
                                inout("r1") it.x.wrapping_add(it.x_stride) => _,
                                inout("r2") it.x.wrapping_add(2 * it.x_stride) => _,
                                inout("r3") it.x.wrapping_add(3 * it.x_stride) => _,
                                inout("lr") it.blocks => _, out("r12") _,
                            );
                        }
                    }
                    Some([kernel::<1>, kernel::<4>])
                })*
                _ => None,
            }
        }
    };
}

/// Widens the F16 at an offset, or the pair there, into scalar registers. A block of several runs
/// does so only once.
macro_rules! factors {
    ($at:literal, $first:literal $(, $second:literal)?) => {
        concat!(
            r".if \run == 0
            ", factors!(load $($second)?), " r12, [{w}, #", $at, "]
            vmov s6, r12
            vcvtb.f32.f16 ", $first, ", s6
            ", $("vcvtt.f32.f16 ", $second, ", s6",)? "
            .endif"
        )
    };
    (load) => { "ldrh" };
    (load $second:literal) => { "ldr" };
}

/// Sets a scale or a minimum to a block's factor times the integer in `r12`. `vnmul` negates it.
macro_rules! scaled {
    ($multiply:literal, $to:literal, $factor:literal) => {
        concat!(
            "vmov s6, r12
            vcvt.f32.s32 s6, s6
            ",
            $multiply,
            ".f32 ",
            $to,
            ", ",
            $factor,
            ", s6"
        )
    };
}

/// Splits the 16 bytes at an offset into their low and their high nibbles.
macro_rules! nibbles {
    ($at:literal, $low:literal, $high:literal) => {
        concat!(
            "add r12, {w}, #",
            $at,
            "
            vldrb.u8 ",
            $high,
            ", [r12]
            vand ",
            $low,
            ", ",
            $high,
            ", q6
            vshr.u8 ",
            $high,
            ", ",
            $high,
            ", #4"
        )
    };
}

/// The levels that the nibbles at an offset pick from the table at `{constant}`.
macro_rules! look_up {
    ($at:literal) => {
        concat!(
            nibbles!($at, "q4", "q5"),
            "
            vldrb.u8 q2, [{constant}, q4]
            vldrb.u8 q3, [{constant}, q5]"
        )
    };
}

/// Adds `{constant}` to the levels whose bit is set in `r12`: 16 bits are a predicate of 16 bytes.
macro_rules! add_where_set {
    () => {
        "vmsr p0, r12
        vpst
        vaddt.i8 q2, q2, {constant}
        lsr r12, r12, #16
        vmsr p0, r12
        vpst
        vaddt.i8 q3, q3, {constant}"
    };
}

/// Reads a plane of 32 bytes at an offset, each shifted right.
macro_rules! plane {
    ($low:literal, $high:literal, $at:literal, $shift:literal) => {
        concat!(
            "add r12, {w}, #",
            $at,
            "
            vldrb.u8 ",
            $low,
            ", [r12]
            vldrb.u8 ",
            $high,
            ", [r12, #16]
            .if ",
            $shift,
            "
                vshr.u8 ",
            $low,
            ", ",
            $low,
            ", #",
            $shift,
            "
                vshr.u8 ",
            $high,
            ", ",
            $high,
            ", #",
            $shift,
            "
            .endif"
        )
    };
}

/// Puts another plane's fields above the low bits of the levels.
macro_rules! top_bits {
    (above $bits:literal, $at:literal, $shift:literal) => {
        concat!(
            plane!("q4", "q5", $at, $shift),
            "
            vsli.8 q2, q4, #",
            $bits,
            "
            vsli.8 q3, q5, #",
            $bits
        )
    };
}

/// Applies an instruction with this last operand to all the levels.
macro_rules! each_level {
    ($instruction:literal, $operand:literal) => {
        concat!($instruction, " q2, q2, ", $operand, "\n", $instruction, " q3, q3, ", $operand)
    };
}

/// Reads an integer into `r12` whose low nibble and top 2 bits lie apart, each at an offset and a
/// shift.
macro_rules! six_bits {
    ($low:literal, $low_shift:literal, $high:literal, $high_shift:literal) => {
        concat!(
            "ldrb r12, [{w}, #",
            $low,
            "]
            ubfx r12, r12, #",
            $low_shift,
            ", #4
            ldrb {spare}, [{w}, #",
            $high,
            "]
            ubfx {spare}, {spare}, #",
            $high_shift,
            ", #2
            orr r12, r12, {spare}, lsl #4"
        )
    };
}

/// The scale and the minimum of a run of Q4_K or Q5_K.
macro_rules! k_scales {
    () => {
        concat!(
            factors!(0, "s28", "s29"),
            r"
            .irp which, 0, 1
            .if \run < 4
                ldrb r12, [{w}, #4 + 4 * \which + \run]
                and r12, r12, #63
            .else
                ",
            six_bits!(r"8 + \run", r"4 * \which", r"4 * \which + \run", "6"),
            r"
            .endif
            .if \which == 0
                ",
            scaled!("vmul", "s4", "s28"),
            "
            .else
                ",
            scaled!("vnmul", "s30", "s29"),
            "
            .endif
            .endr"
        )
    };
}

row_kernels! {
    Q8_0, 8, 0, [factors!(0, "s4"), "vldrb.u8 q2, [{w}, #2]", "vldrb.u8 q3, [{w}, #18]"];
    Q4_0, 4, 8, [factors!(0, "s4"), nibbles!(2, "q2", "q3"), each_level!("vsub.i8", "{constant}")];
    Q4_1, 4, 0, [factors!(0, "s4", "s30"), nibbles!(4, "q2", "q3")];
    // With its offset of 16, a level is its nibble if the fifth bit is set, and otherwise 16 less.
    Q5_0, 4, -16, [
        factors!(0, "s4"), nibbles!(6, "q2", "q3"),
        "ldr r12, [{w}, #2]", "mvn r12, r12", add_where_set!(),
    ];
    Q5_1, 4, 16, [
        factors!(0, "s4", "s30"), nibbles!(8, "q2", "q3"),
        "ldr r12, [{w}, #4]", add_where_set!(),
    ];
    Iq4Nl, 4, &IQ4_LEVELS, [factors!(0, "s4"), look_up!(2)];
    // Half of the two smallest scales is subnormal.
    Mxfp4, 4, &E2M1_DOUBLED, [
        "ldrb r12, [{w}]", "cmp r12, #2", "ittee hs",
        "subhs r12, r12, #1", "lslhs r12, r12, #23",
        "addlo r12, r12, #1", "lsllo r12, r12, #21",
        "vmov s4, r12", look_up!(1),
    ];
    Q2K, 2, 0, [
        factors!(80, "s28", "s29"),
        r"ldrh {spare}, [{w}, #2 * \run]",
        "ubfx r12, {spare}, #0, #4", scaled!("vmul", "s4", "s28"),
        "ubfx r12, {spare}, #4, #4", scaled!("vnmul", "s30", "s29"),
        "ubfx r12, {spare}, #8, #4", scaled!("vmul", "s5", "s28"),
        "ubfx r12, {spare}, #12, #4", scaled!("vnmul", "s31", "s29"),
        plane!("q2", "q3", r"16 + \run / 4 * 32", r"\run % 4 * 2"), each_level!("vand", "q6"),
    ];
    Q3K, 3, 4, [
        factors!(108, "s28"),
        six_bits!(r"96 + \run % 4 * 2", r"\run / 4 * 4", r"104 + \run % 2 * 2", r"\run / 2 * 2"),
        "sub r12, r12, #32", scaled!("vmul", "s4", "s28"),
        six_bits!(r"97 + \run % 4 * 2", r"\run / 4 * 4", r"105 + \run % 2 * 2", r"\run / 2 * 2"),
        "sub r12, r12, #32", scaled!("vmul", "s5", "s28"),
        plane!("q2", "q3", r"32 + \run / 4 * 32", r"\run % 4 * 2"), top_bits!(above 2, "0", r"\run"),
        each_level!("vand", "q6"), each_level!("vsub.i8", "{constant}"),
    ];
    Q4K, 4, 0, [
        k_scales!(),
        plane!("q2", "q3", r"16 + \run / 2 * 32", r"\run % 2 * 4"),
        r".if \run % 2 == 0", each_level!("vand", "q6"), ".endif",
    ];
    Q5K, 5, 0, [
        k_scales!(),
        plane!("q2", "q3", r"48 + \run / 2 * 32", r"\run % 2 * 4"), top_bits!(above 4, "16", r"\run"),
        each_level!("vand", "q6"),
    ];
    Q6K, 6, 32, [
        factors!(208, "s28"),
        r"ldrsb r12, [{w}, #192 + 2 * \run]", scaled!("vmul", "s4", "s28"),
        r"ldrsb r12, [{w}, #193 + 2 * \run]", scaled!("vmul", "s5", "s28"),
        plane!("q2", "q3", r"\run / 4 * 64 + \run % 2 * 32", r"\run / 2 % 2 * 4"),
        top_bits!(above 4, r"128 + \run / 4 * 32", r"\run % 4 * 2"),
        each_level!("vand", "q6"), each_level!("vsub.i8", "{constant}"),
    ];
    Iq4Xs, 4, &IQ4_LEVELS, [
        factors!(0, "s28"),
        six_bits!(r"4 + \run / 2", r"\run % 2 * 4", r"2 + \run / 4", r"\run % 4 * 2"),
        "sub r12, r12, #32", scaled!("vmul", "s4", "s28"),
        look_up!(r"8 + 16 * \run"),
    ];
}
