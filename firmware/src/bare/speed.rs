//! Times the core at boot, so that no timeout has to know its clock, its wait states, or whether its
//! floats are software.

use core::hint::black_box;

use super::Port;
use crate::MAX_TILE_MULTIPLY_ADDS;

const SAMPLE_MULTIPLY_ADDS: usize = 256;
const ROUNDS_IN_TILE: u32 = (MAX_TILE_MULTIPLY_ADDS / SAMPLE_MULTIPLY_ADDS) as u32;

/// A sample lasts so long, so that a slow counter does not pass for a slow core.
const MIN_TICKS: u64 = 8;

/// For what a kernel does beside its arithmetic.
const MARGIN: u64 = 2;

/// As [`Board::timeout_seconds`](crate::Board::timeout_seconds).
pub(super) fn timeout_seconds<P: Port>() -> u32 {
    let sample = |_| {
        let start = P::ticks();
        let mut rounds = 0;
        loop {
            black_box((0..SAMPLE_MULTIPLY_ADDS).fold(0.0f32, |sum, _| black_box(sum) * 0.93 + 0.7));
            rounds += 1;
            let ticks = P::ticks() - start;
            if ticks >= MIN_TICKS || rounds == ROUNDS_IN_TILE {
                // The counter may have been just short of one more tick.
                return ticks.saturating_add(1).saturating_mul((ROUNDS_IN_TILE / rounds).into());
            }
        }
    };
    // The first sample fills the caches.
    let ticks = (0..3).map(sample).fold(u64::MAX, u64::min);
    let seconds = ticks.saturating_mul(MARGIN).div_ceil(P::MAP.ticks_per_second);
    seconds.try_into().unwrap_or(u32::MAX)
}
