//! What bound a run, judged by what its board waited for.

use std::fmt;
use std::time::Duration;

use forebay_driver::engine::Totals;

/// A board that waits for pages for more than this share of its time is bound by them.
const BOUND_BY_PAGES: f64 = 0.25;

/// The shares of a board's time in which it waited.
#[derive(Clone, Copy, Debug)]
pub(super) struct WaitShares {
    pub pages: f64,
    pub dma: f64,
    pub engine: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Bottleneck {
    Cores,
    Disk,
    Host,
    Dma,
    Engine,
}

impl WaitShares {
    pub fn between(before: &Totals, after: &Totals) -> Self {
        let seconds =
            |part: fn(&Totals) -> Duration| part(after).saturating_sub(part(before)).as_secs_f64();
        let running = seconds(|totals| totals.running);
        let share = |part| if running > 0.0 { seconds(part) / running } else { 0.0 };
        Self {
            pages: share(|totals| totals.stalled),
            dma: share(|totals| totals.dma_wait),
            engine: share(|totals| totals.engine_wait),
        }
    }

    /// The DMA or the matrix engine binds if it takes more of the time than anything else.
    pub fn bottleneck(self, pages_come_from_disk: bool) -> Bottleneck {
        let Self { pages, dma, engine } = self;
        let cores = 1.0 - pages - dma - engine;
        if dma.max(engine) > pages.max(cores) {
            return if dma > engine { Bottleneck::Dma } else { Bottleneck::Engine };
        }
        match pages {
            ..BOUND_BY_PAGES => Bottleneck::Cores,
            _ if pages_come_from_disk => Bottleneck::Disk,
            _ => Bottleneck::Host,
        }
    }
}

/// What a decoded token took, on average.
#[derive(Clone, Copy, Debug)]
pub(super) struct TokenTime {
    pub seconds: f64,
    /// For its bytes to come from the disk, while the cores work.
    pub reading_seconds: f64,
    /// Of `seconds`, in which the cores waited for pages.
    pub stalled_share: f64,
}

impl TokenTime {
    /// Tokens a second, if each read for `saved_seconds` less.
    pub fn speed_reading_less(self, saved_seconds: f64) -> f64 {
        // The disk is timed over fewer steps than the tokens are, and may have been slower in those.
        let reading = self.reading_seconds.min(self.seconds) - saved_seconds;
        reading.max(self.seconds * (1.0 - self.stalled_share)).recip()
    }
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cores => "cores",
            Self::Disk => "disk",
            Self::Host => "host",
            Self::Dma => "DMA",
            Self::Engine => "matrix engine",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_less_is_never_slower_and_ends_at_the_speed_of_the_cores() {
        for reading_seconds in [0.5, 4.0] {
            let token = TokenTime { seconds: 0.5, reading_seconds, stalled_share: 0.75 };
            assert_eq!([0.0, 0.25, 0.5].map(|it| token.speed_reading_less(it)), [2.0, 4.0, 8.0]);
        }
    }

    #[test]
    fn a_board_is_bound_by_what_it_mostly_waits_for() {
        let before = Totals::default();
        for ([pages, dma, engine], from_disk, expected) in [
            ([0, 0, 0], true, "cores"),
            ([10, 30, 10], true, "cores"),
            ([0, 60, 0], true, "dma"),
            ([30, 50, 10], true, "dma"),
            ([0, 20, 45], false, "engine"),
            ([30, 0, 0], true, "disk"),
            ([50, 40, 0], false, "host"),
        ] {
            let mut after = before;
            after.running = Duration::from_secs(100);
            after.stalled = Duration::from_secs(pages);
            after.dma_wait = Duration::from_secs(dma);
            after.engine_wait = Duration::from_secs(engine);
            let found = WaitShares::between(&before, &after).bottleneck(from_disk);
            assert_eq!(serde_json::json!(found), expected, "{after:?}");
        }
    }
}
