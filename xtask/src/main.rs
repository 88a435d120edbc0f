//! Builds, flashes, tests and benchmarks Forebay.

fn main() {}
