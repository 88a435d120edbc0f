//! A watchdog: a timeout on the lack of progress, not on the time that work takes.

use std::time::{Duration, Instant};

/// Expires when a heartbeat count has not changed for too long while this process was awake.
#[derive(Debug)]
pub struct Watchdog {
    timeout: Duration,
    count: Option<u32>,
    checked: Instant,
    waited: Duration,
}

impl Watchdog {
    /// The longest sleep between two checks.
    pub const TICK: Duration = Duration::from_millis(100);

    /// Starts the wait.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, count: None, checked: Instant::now(), waited: Duration::ZERO }
    }

    /// How long the count may stay the same.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Starts the wait afresh, because the delay is not the watched side's.
    pub fn reset(&mut self) {
        self.waited = Duration::ZERO;
    }

    /// Checks the current `count`. One that has changed resets the watchdog.
    pub fn has_expired(&mut self, count: u32) -> bool {
        self.check(count, Instant::now())
    }

    /// By how much it had expired at the last check.
    pub fn overdue(&self) -> Option<Duration> {
        self.waited.checked_sub(self.timeout)
    }

    fn check(&mut self, count: u32, now: Instant) -> bool {
        // A longer gap means that we were stopped, or the machine slept. That is nobody's fault.
        self.waited += (now - std::mem::replace(&mut self.checked, now)).min(2 * Self::TICK);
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
    fn expires_only_while_awake_and_without_progress() {
        let mut watchdog = Watchdog::new(Duration::from_secs(1));
        let mut now = Instant::now();
        let mut check = |count, after| {
            now += after;
            watchdog.check(count, now)
        };
        assert!((0..100).all(|count| !check(count, Watchdog::TICK)));
        assert!(!check(99, Duration::from_secs(3600)));
        assert_eq!((0..100).position(|_| check(99, Watchdog::TICK)), Some(8));
    }
}
