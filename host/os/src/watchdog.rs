//! A deadline on the lack of progress, not on the time that work takes.

use std::time::{Duration, Instant};

/// Runs out when a count has stood still for too long while this process was awake to see it.
#[derive(Debug)]
pub struct Watchdog {
    timeout: Duration,
    count: Option<u32>,
    looked: Instant,
    waited: Duration,
}

impl Watchdog {
    /// The longest sleep between two looks.
    pub const TICK: Duration = Duration::from_millis(100);

    pub fn new(timeout: Duration) -> Self {
        Self { timeout, count: None, looked: Instant::now(), waited: Duration::ZERO }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Starts the wait afresh, because the delay is not the watched side's.
    pub fn reset(&mut self) {
        self.waited = Duration::ZERO;
    }

    pub fn has_expired(&mut self, count: u32) -> bool {
        self.look(count, Instant::now())
    }

    /// By how much it had run out at the last look.
    pub fn overdue(&self) -> Option<Duration> {
        self.waited.checked_sub(self.timeout)
    }

    fn look(&mut self, count: u32, now: Instant) -> bool {
        // A longer gap means that we were stopped, or the machine slept. That is nobody's fault.
        self.waited += (now - std::mem::replace(&mut self.looked, now)).min(2 * Self::TICK);
        if self.count.replace(count) != Some(count) {
            self.reset();
        }
        self.waited > self.timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_out_only_while_awake_and_without_progress() {
        let mut watchdog = Watchdog::new(Duration::from_secs(1));
        let mut now = Instant::now();
        let mut look = |count, after| {
            now += after;
            watchdog.look(count, now)
        };
        assert!((0..100).all(|count| !look(count, Watchdog::TICK)));
        assert!(!look(99, Duration::from_secs(3600)));
        assert_eq!((0..100).position(|_| look(99, Watchdog::TICK)), Some(8));
    }
}
