//! Products of BF16 weights with BF16 activations on Arm's matrix instruction.
//!
//! `BFMMLA` adds the product of two 2x4 matrices to a 2x2 one. Rows are read in place, eight terms
//! at a time, and two rows are zipped into two such matrices, so nothing is packed into panels.
//!
//! **Order of summation.** An output is one chain: it starts from zero and takes in its terms four
//! at a time, in order. The row that it shares an instruction with has no part in it.

use core::arch::aarch64::*;
use core::arch::asm;
use core::array::from_fn;

use half::bf16;

use super::WeightTile;

/// The bytes of a row in one step.
const STEP: usize = 16;

/// Proof that the CPU has the BF16 instructions.
#[derive(Clone, Copy, Debug)]
pub struct Bfmmla(());

impl Bfmmla {
    /// The token, if this CPU has the instructions.
    pub fn detect() -> Option<Self> {
        if cfg!(target_feature = "bf16") || !cfg!(any(target_os = "linux", target_os = "none")) {
            return cfg!(target_feature = "bf16").then_some(Self(()));
        }
        let features: u64;
        // SAFETY: bare metal may read this register, and Linux emulates the read since version 4.11.
        unsafe { asm!("mrs {}, ID_AA64ISAR1_EL1", out(reg) features, options(nomem, nostack)) };
        (features >> 44 & 0xf != 0).then_some(Self(()))
    }

    /// Rounds `row` into the start of `out`.
    pub fn pack(self, row: &[f32], out: &mut [u8]) {
        for (to, &x) in out.as_chunks_mut().0[..row.len()].iter_mut().zip(row) {
            *to = bf16::from_f32(x).to_le_bytes();
        }
    }

    /// The product of every packed row, `row_bytes` apart, with every row of `w`.
    pub fn multiply(self, w: WeightTile, packed: &[u8], row_bytes: usize, out: &mut [f32]) {
        let width = 2 * w.columns;
        let x = Rows { bytes: packed, count: out.len() / w.rows, stride: row_bytes, width };
        let w = Rows { bytes: w.data, count: w.rows, stride: width, width };
        // SAFETY: the token proves that the CPU has the instructions.
        unsafe {
            match x.count {
                ..=2 => blocks::<1, 4>(x, w, out),
                3..=4 => blocks::<2, 4>(x, w, out),
                _ => blocks::<4, 4>(x, w, out),
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    count: usize,
    stride: usize,
    width: usize,
}

impl<'a> Rows<'a> {
    /// `N` pairs of rows from `first` on. At the edge the last row repeats.
    fn pairs<const N: usize>(self, first: usize) -> [[&'a [u8]; 2]; N] {
        let row = |at: usize| &self.bytes[at.min(self.count - 1) * self.stride..][..self.width];
        from_fn(|pair| [row(first + 2 * pair), row(first + 2 * pair + 1)])
    }
}

/// Works in blocks of `M` pairs of activation rows by `N` pairs of weight rows. At 4 by 4, the sums
/// take half of the registers and the zipped activations a quarter.
#[target_feature(enable = "neon,bf16")]
fn blocks<const M: usize, const N: usize>(x: Rows, w: Rows, out: &mut [f32]) {
    let whole = w.width / STEP * STEP;
    for n in (0..w.count).step_by(2 * N) {
        let weights = w.pairs::<N>(n);
        for m in (0..x.count).step_by(2 * M) {
            let activations = x.pairs::<M>(m);
            let mut sums = [[vdupq_n_f32(0.0); N]; M];
            for at in (0..whole).step_by(STEP) {
                // SAFETY: every row has `width` bytes, of which this step is within `whole`.
                let read = |row: &[u8]| unsafe { vld1q_u8(row.as_ptr().add(at)) };
                step(&mut sums, &activations, &weights, read);
            }
            if whole < w.width {
                step(&mut sums, &activations, &weights, |row| padded(&row[whole..]));
            }
            let sums: [[[f32; 4]; N]; M] = sums.map(|sums| sums.map(bytemuck::cast));
            for i in 0..(x.count - m).min(2 * M) {
                for j in 0..(w.count - n).min(2 * N) {
                    out[(m + i) * w.count + n + j] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                }
            }
        }
    }
}

#[inline(never)]
fn padded(rest: &[u8]) -> uint8x16_t {
    let mut bytes = [0; STEP];
    bytes[..rest.len()].copy_from_slice(rest);
    bytemuck::cast(bytes)
}

#[inline]
#[target_feature(enable = "neon,bf16")]
fn step<const M: usize, const N: usize>(
    sums: &mut [[float32x4_t; N]; M],
    x: &[[&[u8]; 2]; M],
    w: &[[&[u8]; 2]; N],
    read: impl Fn(&[u8]) -> uint8x16_t,
) {
    let zip = |[upper, lower]: [&[u8]; 2]| {
        let (upper, lower) = (vreinterpretq_u64_u8(read(upper)), vreinterpretq_u64_u8(read(lower)));
        [vzip1q_u64(upper, lower), vzip2q_u64(upper, lower)]
    };
    let mut activations = [[vdupq_n_u64(0); 2]; M];
    for i in 0..M {
        activations[i] = zip(x[i]);
    }
    for j in 0..N {
        let weights = zip(w[j]);
        for half in 0..2 {
            for i in 0..M {
                // SAFETY: the feature is enabled, and the instruction touches only these registers.
                unsafe {
                    asm!(
                        "bfmmla {:v}.4s, {:v}.8h, {:v}.8h",
                        inout(vreg) sums[i][j], in(vreg) activations[i][half], in(vreg) weights[half],
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
            }
        }
    }
}
