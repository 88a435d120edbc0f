//! The calls to the operating system that the standard library does not make.

#[cfg(feature = "hub")]
pub(crate) mod page_cache;
