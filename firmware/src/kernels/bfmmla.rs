//! GEMM of BF16 weights with BF16 activations on Arm's matrix instruction.
//!
//! `BFMMLA` adds the product of two 2x4 matrices to a 2x2 one. Rows are read in place, eight terms
//! at a time, and two rows are zipped into two such matrices, so nothing is packed into panels.
//!
//! **Order of summation.** An output has one accumulator: it starts from zero and takes in its
//! terms four at a time, in order. The row that it shares an instruction with has no part in it.

use core::arch::aarch64::*;
use core::arch::asm;
use core::array::from_fn;

use half::bf16;

use super::WeightTile;
use super::compact::{COMPACT, across};

/// The bytes of a row in one vector.
const K_BYTES: usize = 16;

/// Proof that the CPU has the BF16 instructions.
#[derive(Clone, Copy, Debug)]
pub struct Bfmmla(());

impl Bfmmla {
    /// The token, if this CPU has the instructions. macOS traps a read of the ID register, and
    /// answers through `sysctl`.
    #[cfg(target_os = "macos")]
    pub fn detect() -> Option<Self> {
        extern crate std;
        std::arch::is_aarch64_feature_detected!("bf16").then_some(Self(()))
    }

    /// The token, if this CPU has the instructions.
    #[cfg(not(target_os = "macos"))]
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

    /// The dot product of every packed row, `row_bytes` apart, with every row of `w`.
    pub fn multiply(self, w: WeightTile, packed: &[u8], row_bytes: usize, out: &mut [f32]) {
        let width = 2 * w.columns;
        let x = Rows { bytes: packed, count: out.len() / w.rows, stride: row_bytes, width };
        let w = Rows { bytes: w.data, count: w.rows, stride: width, width };
        // SAFETY: the token proves that the CPU has the instructions.
        unsafe {
            match x.count {
                ..=2 => blocks::<1, 4>(x, w, out),
                3..=4 if !COMPACT => blocks::<2, 4>(x, w, out),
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

type Pairs<T, const N: usize> = [[T; 2]; N];

impl Rows<'_> {
    /// The starts of `N` pairs of rows from `first` on, and what follows their whole vectors, padded
    /// with zeros. At the edge the last row repeats.
    fn pairs<const N: usize>(self, first: usize) -> (Pairs<*const u8, N>, Pairs<[u8; K_BYTES], N>) {
        let mut starts = [[self.bytes.as_ptr(); 2]; N];
        let mut ends = [[[0; K_BYTES]; 2]; N];
        for at in 0..2 * N {
            let row = &self.bytes[(first + at).min(self.count - 1) * self.stride..][..self.width];
            starts[at / 2][at % 2] = row.as_ptr();
            if let rest @ [_, ..] = row.as_chunks::<K_BYTES>().1 {
                ends[at / 2][at % 2][..rest.len()].copy_from_slice(rest);
            }
        }
        (starts, ends)
    }
}

/// Works in blocks of `M` pairs of activation rows by `N` pairs of weight rows. At 4 by 4, the sums
/// take half of the registers and the zipped activations a quarter.
#[target_feature(enable = "neon,bf16")]
fn blocks<const M: usize, const N: usize>(x: Rows, w: Rows, out: &mut [f32]) {
    let whole = w.width / K_BYTES * K_BYTES;
    for n in (0..w.count).step_by(2 * N) {
        let (weights, last_weights) = w.pairs::<N>(n);
        for m in (0..x.count).step_by(2 * M) {
            let (activations, last_activations) = x.pairs::<M>(m);
            let mut sums: [[float32x4_t; N]; M] = bytemuck::Zeroable::zeroed();
            let mut at = 0;
            while at < whole {
                // SAFETY: every row has `width` bytes, of which this vector is within `whole`.
                unsafe { multiply_add(&mut sums, &activations, &weights, at) };
                at += K_BYTES;
            }
            if whole < w.width {
                let x = starts(&last_activations);
                let w = starts(&last_weights);
                // SAFETY: each padded end is one vector.
                unsafe { multiply_add(&mut sums, &x, &w, 0) };
            }
            // Only this copy is indexed by variables, so the sums can stay in registers.
            let mut results: [[[f32; 4]; N]; M] = bytemuck::Zeroable::zeroed();
            across!(i in M {
                across!(j in N {
                    results[i][j] = bytemuck::cast(sums[i][j]);
                });
            });
            for i in 0..(x.count - m).min(2 * M) {
                let out = &mut out[(m + i) * w.count + n..][..(w.count - n).min(2 * N)];
                for j in 0..out.len() {
                    out[j] = results[i / 2][j / 2][i % 2 * 2 + j % 2];
                }
            }
        }
    }
}

fn starts<const N: usize>(ends: &Pairs<[u8; K_BYTES], N>) -> Pairs<*const u8, N> {
    from_fn(|pair| [ends[pair][0].as_ptr(), ends[pair][1].as_ptr()])
}

/// # Safety
/// The CPU has the instructions, and each row has a vector at `at`.
#[inline(always)]
unsafe fn multiply_add<const M: usize, const N: usize>(
    sums: &mut [[float32x4_t; N]; M],
    x: &Pairs<*const u8, M>,
    w: &Pairs<*const u8, N>,
    at: usize,
) {
    let mut activations: [[uint64x2_t; 2]; M] = bytemuck::Zeroable::zeroed();
    // SAFETY: the caller vouches for the instructions and the rows.
    unsafe {
        across!(i in M {
            activations[i] = zip(x[i], at);
        });
        across!(j in N {
            let [early, late] = zip(w[j], at);
            across!(i in M {
                asm!(
                    ".arch_extension bf16",
                    "bfmmla {sum:v}.4s, {x_early:v}.8h, {early:v}.8h",
                    "bfmmla {sum:v}.4s, {x_late:v}.8h, {late:v}.8h",
                    sum = inout(vreg) sums[i][j], early = in(vreg) early, late = in(vreg) late,
                    x_early = in(vreg) activations[i][0], x_late = in(vreg) activations[i][1],
                    options(pure, nomem, nostack, preserves_flags),
                );
            });
        });
    }
}

/// The two 2x4 matrices of a vector.
///
/// # Safety
/// Both rows have a vector at `at`.
#[inline(always)]
unsafe fn zip([upper, lower]: [*const u8; 2], at: usize) -> [uint64x2_t; 2] {
    // SAFETY: the target has NEON, and the caller vouches for the rows.
    unsafe {
        let upper = vreinterpretq_u64_u8(vld1q_u8(upper.add(at)));
        let lower = vreinterpretq_u64_u8(vld1q_u8(lower.add(at)));
        [vzip1q_u64(upper, lower), vzip2q_u64(upper, lower)]
    }
}
