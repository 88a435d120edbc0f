//! Counts the blocks and sections that the packer looks at, so that tests can bound its growth
//! without a clock. Outside them it does nothing.

#[cfg(test)]
thread_local! {
    pub(super) static VISITS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[cfg(test)]
pub(super) fn count(visits: usize) {
    VISITS.set(VISITS.get() + visits);
}

#[cfg(not(test))]
pub(super) fn count(_: usize) {}
