//! Arm's Scalable Matrix Extension (SME) as a matrix engine, at any streaming vector length.
//!
//! With `lanes` words in a streaming vector, the ZA array is four tiles of `lanes` by `lanes` words.
//! Both micro-kernels compute up to `lanes` rows of activations by up to `2 * lanes` weight rows:
//!
//! | tile | holds |
//! |---|---|
//! | `za0`, `za1` | the sums of outer products: the left and the right half of the block |
//! | `za2`, `za3` | activations, written by rows and read by columns, which transposes them |
//!
//! So activations are read in place, and only weights are packed: into a panel of [`LINES`] lines,
//! each with one word for every weight row. A panel serves all rows of activations, and the result
//! carries the sums from one panel to the next along K. It lies on the stack, so the engine runs in
//! any scratch that the cores' kernels do.
//!
//! It needs SME 1 and nothing optional. Streaming mode never outlasts a block of assembly, so no
//! compiled code runs in it, and `FEAT_SME_FA64` is not needed.

/// `asm!` in streaming mode, with ZA and all vectors zero, and `p0` all true. The code may use `w12`,
/// the index of tile slices, and any vector or predicate: a change of mode clears them all anyway.
macro_rules! streaming_asm {
    ($code:literal, $($operands:tt)*) => {
        core::arch::asm!(
            ".arch armv9-a+sme", "smstart", "ptrue p0.b", $code, "smstop", $($operands)*
            out("x12") _,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
            out("v6") _, out("v7") _, out("v8") _, out("v9") _, out("v10") _, out("v11") _,
            out("v12") _, out("v13") _, out("v14") _, out("v15") _, out("v16") _, out("v17") _,
            out("v18") _, out("v19") _, out("v20") _, out("v21") _, out("v22") _, out("v23") _,
            out("v24") _, out("v25") _, out("v26") _, out("v27") _, out("v28") _, out("v29") _,
            out("v30") _, out("v31") _, out("p0") _, out("p1") _, out("p2") _, out("p3") _,
            out("p4") _, out("p5") _, out("p6") _, out("p7") _, out("p8") _, out("p9") _,
            out("p10") _, out("p11") _, out("p12") _, out("p13") _, out("p14") _, out("p15") _,
            out("ffr") _,
            options(nostack),
        )
    };
}

mod bf16;
mod quantized;

use core::arch::asm;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::task::Poll;

use forebay_shared::weight::{ActivationFormat, WeightType};

use crate::matrix_engine::{
    EngineCapabilities, GemmDescriptor, GemmLayout, GemmTicket, HardwareFault, MatrixEngine,
    Operand, WeightTypes,
};

/// Lines in a panel: what a block of 256 weights takes in the largest form, that of Q2_K.
const LINES: usize = 96;

/// The most weight rows in a panel: two vectors of 512 bits.
const MAX_WIDTH: usize = 32;

/// 12 KiB, from the start of a cache line.
#[repr(align(64))]
struct Panel([u32; LINES * MAX_WIDTH]);

/// Fewer rows of activations do not repay storing the unpacked weights.
const MIN_ROWS: u32 = 4;
/// `start` does a whole tile at once, and the heartbeat stands still meanwhile.
const MAX_M: u32 = 128;
const MAX_N: u32 = 64;

/// `CPACR_EL1.SMEN`: SME instructions do not trap.
const SME_ON: usize = 0b11 << 24;

/// `SMCR_EL1` with the longest vectors that the core has, and `FA64` off.
const LONGEST_VECTORS: usize = 0xf;

/// The SME unit of each core, for a port that runs at EL1.
///
/// A port calls [`enable`](Self::enable) in [`Port::init`](crate::bare::Port::init), and returns
/// [`engine`](Self::engine) from [`Port::matrix_engine`](crate::bare::Port::matrix_engine). All cores
/// must have the same streaming vector length, and 96 KiB of stack.
#[derive(Debug)]
pub struct Sme(());

impl Sme {
    /// Turns SME on for the calling core, if it has it. EL3, or a hypervisor, must not trap it.
    pub fn enable() {
        if !is_implemented() {
            return;
        }
        // SAFETY: the core has these registers, and no compiled code depends on these fields.
        unsafe {
            asm!(
                ".arch armv9-a+sme",
                "msr cpacr_el1, {access}",
                "isb",
                "msr smcr_el1, {control}",
                "isb",
                "smstop",
                access = in(reg) access_control() | SME_ON,
                control = in(reg) LONGEST_VECTORS,
                clobber_abi("C"),
                options(nomem, nostack),
            );
        }
    }

    /// The engine, if the calling core has SME and has enabled it.
    pub fn engine() -> Option<&'static dyn MatrixEngine> {
        (is_implemented() && access_control() & SME_ON == SME_ON).then_some(&Self(()))
    }

    /// Words in a streaming vector.
    fn lanes(&self) -> usize {
        let bytes: usize;
        // SAFETY: `self` proves the instruction, which only reads the length.
        unsafe {
            asm!(".arch armv9-a+sme", "rdsvl {}, #1", out(reg) bytes, options(nomem, nostack))
        };
        bytes / 4
    }

    /// Weight rows in a panel.
    fn width(&self) -> usize {
        MAX_WIDTH.min(2 * self.lanes())
    }
}

/// Reads `ID_AA64PFR1_EL1.SME`.
fn is_implemented() -> bool {
    let features: usize;
    // SAFETY: EL1 may read this register.
    unsafe { asm!("mrs {}, id_aa64pfr1_el1", out(reg) features, options(nomem, nostack)) };
    features >> 24 & 0xf != 0
}

fn access_control() -> usize {
    let access;
    // SAFETY: EL1 may read this register.
    unsafe { asm!("mrs {}, cpacr_el1", out(reg) access, options(nomem, nostack)) };
    access
}

// SAFETY: `start` does the whole GEMM on the calling core, within the descriptor's memory.
unsafe impl MatrixEngine for Sme {
    fn capabilities(&self) -> EngineCapabilities {
        let quantized = WeightTypes::with_format(ActivationFormat::Block32);
        let types = quantized.union(WeightTypes::of(&[WeightType::Bf16]));
        let mut engine = EngineCapabilities::new("sme").with_types(GemmLayout::Nt, types);
        engine.queues = u32::MAX;
        engine.min_rows = MIN_ROWS;
        engine.max_m = MAX_M;
        engine.max_n = MAX_N;
        engine.m_multiple = self.lanes() as u32;
        engine.n_multiple = self.width() as u32;
        engine.flags |= EngineCapabilities::READS_HBM;
        engine
    }

    unsafe fn start(
        &self,
        _queue: usize,
        mut descriptor: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault> {
        let weights = descriptor.weight_tile();
        let rows = descriptor.shape.m;
        let activations = descriptor.activations;
        let (out, _) = descriptor.out_and_workspace();
        // Cleared in place: in a build for size, a value would be made and then copied.
        let mut panel = MaybeUninit::<Panel>::uninit();
        // SAFETY: zeros are words.
        let panel = unsafe {
            panel.as_mut_ptr().write_bytes(0, 1);
            panel.assume_init_mut()
        };
        assert!(out.len() == rows * weights.rows);
        let gemm = &mut Gemm {
            lanes: self.lanes(),
            width: self.width(),
            panel: &mut panel.0,
            activations,
            rows,
            out,
            out_stride: weights.rows,
        };
        match weights.ty {
            WeightType::Bf16 => bf16::multiply(gemm, weights),
            _ => quantized::multiply(gemm, weights),
        }
        Ok(GemmTicket::default())
    }

    fn poll(&self, _queue: usize, _ticket: GemmTicket) -> Poll<Result<(), HardwareFault>> {
        Poll::Ready(Ok(()))
    }

    fn reset(&self, _queue: usize) {}
}

/// All of a GEMM but its weights. Holding one proves that SME is on.
struct Gemm<'a> {
    lanes: usize,
    width: usize,
    /// [`LINES`] lines of `width` words.
    panel: &'a mut [u32],
    activations: Operand<'a>,
    /// Rows of activations.
    rows: usize,
    out: &'a mut [f32],
    out_stride: usize,
}

/// One call of a micro-kernel. Strides are in bytes.
struct Block {
    x: *const u8,
    x_stride: usize,
    panel: *const u32,
    line_bytes: usize,
    out: *mut f32,
    out_stride: usize,
    /// From 1 to `lanes`.
    rows: usize,
    /// From 1 to the panel's width.
    columns: usize,
    /// Whether `out` holds the sums of earlier panels.
    resumes: bool,
}

impl Gemm<'_> {
    /// Calls `kernel` for each `height` rows of activations. The panel holds the weight rows
    /// `columns`, as far as they meet `x_bytes` of a row of activations.
    #[inline(always)]
    fn for_each_block(
        &mut self,
        height: usize,
        columns: Range<usize>,
        x_bytes: Range<usize>,
        kernel: impl Fn(&Block),
    ) {
        assert!(
            columns.end <= self.out_stride
                && x_bytes.end <= self.activations.row(self.rows - 1).len()
        );
        let x_stride = self.activations.stride();
        for rows in pieces(self.rows, height) {
            kernel(&Block {
                x: self.activations.as_ptr().wrapping_add(rows.start * x_stride + x_bytes.start),
                x_stride,
                panel: self.panel.as_ptr(),
                line_bytes: 4 * self.width,
                out: self.out[rows.start * self.out_stride + columns.start..].as_mut_ptr(),
                out_stride: 4 * self.out_stride,
                rows: rows.len(),
                columns: columns.len(),
                resumes: x_bytes.start > 0,
            });
        }
    }
}

/// Cuts `0..end` into ranges of `size`, of which the last may be shorter.
fn pieces(end: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..end).step_by(size).map(move |start| start..end.min(start + size))
}
