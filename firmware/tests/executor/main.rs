//! The executor on a one-core board, with programs written by hand and a scripted host.

mod aliasing;
mod bench;
mod branches;
mod image;
mod released;
mod training;
mod units;
