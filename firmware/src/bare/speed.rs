//! Times the core at boot, so that no timeout has to know its clock, its wait states, or whether its
//! floats are software.

use core::hint::black_box;

use super::Port;
use crate::MAX_TILE_MULTIPLY_ADDS;

const SAMPLE_MULTIPLY_ADDS: usize = 256;

/// For what a kernel does beside its arithmetic.
const MARGIN: u64 = 2;

/// As [`Board::timeout_seconds`](crate::Board::timeout_seconds).
pub(super) fn timeout_seconds<P: Port>() -> u32 {
    let sample = |_| {
        let start = P::ticks();
        black_box((0..SAMPLE_MULTIPLY_ADDS).fold(0.0f32, |sum, _| black_box(sum) * 0.93 + 0.7));
        P::ticks() - start
    };
    // The first sample fills the caches. A slow counter may have been just short of one more tick.
    let ticks = (0..3).map(sample).fold(u64::MAX, u64::min).saturating_add(1);
    let samples = MARGIN * (MAX_TILE_MULTIPLY_ADDS / SAMPLE_MULTIPLY_ADDS) as u64;
    let seconds = ticks.saturating_mul(samples).div_ceil(P::MAP.ticks_per_second);
    seconds.try_into().unwrap_or(u32::MAX)
}
