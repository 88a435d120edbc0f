//! The two limits of the roofline: how fast the cores read memory, and how fast they multiply and
//! add.

use std::hint::black_box;

use forebay_firmware::kernels::Isa;

use crate::memory::Buffer;
use crate::timer::Timer;

/// Far more than a last-level cache.
const BYTES: usize = 512 << 20;

/// Bytes a second, read in the best of several ways: some CPUs want many streams on each core, and
/// others one with prefetches far ahead.
pub fn bandwidth(timer: Timer) -> f64 {
    let memory = Buffer::new(BYTES, &[1; 4096]);
    let lines: &[[u64; 8]] = memory.values();
    let per_thread = lines.len() / timer.threads;
    let readers = [
        read::<1, 32, true>,
        read::<1, 128, true>,
        read::<1, 128, false>,
        read::<8, 16, false>,
        read::<8, 0, false>,
    ];
    let timer = Timer { length: timer.length / readers.len() as u32, ..timer };
    let seconds = readers.map(|read| {
        timer.median(|thread| move |_: &_| read(&lines[thread * per_thread..][..per_thread]))
    });
    BYTES as f64 / seconds.into_iter().fold(f64::INFINITY, f64::min)
}

/// Reads `STREAMS` parts side by side, with prefetches `AHEAD` lines in front of each, into the
/// first-level cache if `CLOSE`.
fn read<const STREAMS: usize, const AHEAD: usize, const CLOSE: bool>(lines: &[[u64; 8]]) {
    // Streams a power of two apart would compete for the same sets of the cache.
    let length = (lines.len() / STREAMS - 67) | 1;
    let streams: [_; STREAMS] = std::array::from_fn(|i| &lines[i * length..][..length]);
    let mut sum = 0;
    for line in 0..length {
        for stream in streams {
            #[cfg(target_arch = "x86_64")]
            if AHEAD > 0 {
                use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
                let upcoming = stream.as_ptr().wrapping_add(line + AHEAD);
                // SAFETY: every x86-64 has SSE, and a prefetch takes any address.
                unsafe {
                    if CLOSE {
                        _mm_prefetch::<_MM_HINT_T0>(upcoming.cast())
                    } else {
                        _mm_prefetch::<_MM_HINT_T1>(upcoming.cast())
                    }
                }
            }
            // One word brings its whole cache line.
            sum ^= stream[line][0];
        }
    }
    black_box(sum);
}

/// FP32 operations a second, on the vectors of `isa`.
pub fn peak(timer: Timer, isa: Isa) -> f64 {
    const ROUNDS: usize = 1 << 20;
    /// Enough independent sums to fill the pipelines, and few enough for the registers.
    const SUMS: usize = 12;

    #[inline(always)]
    fn multiply_add<const LANES: usize>() {
        let mut sums = black_box([[1.0f32; LANES]; SUMS]);
        let factor = black_box(0.5);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = sum.map(|lane| lane.mul_add(factor, factor));
            }
        }
        black_box(sums);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn avx2() {
        multiply_add::<8>();
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    fn avx512() {
        multiply_add::<16>();
    }

    let (lanes, pass): (usize, unsafe fn()) = match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => (8, avx2),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Vnni | Isa::Avx512Bf16 => (16, avx512),
        _ => (4, multiply_add::<4>),
    };
    // SAFETY: `isa` is that of kernels which this CPU can run.
    let seconds = timer.median(|_| |_: &_| unsafe { pass() });
    (2 * lanes * SUMS * ROUNDS * timer.threads) as f64 / seconds
}
