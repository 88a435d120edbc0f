//! The crate's own tests. `host/tests/suite/families.rs` checks each family against transformers.

mod architectures;
mod descriptions;
mod naive;
