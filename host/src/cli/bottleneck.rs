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
