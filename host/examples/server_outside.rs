//! The server's modules, compiled outside the `forebay` crate. It has nothing to run: it builds only
//! for as long as the server uses nothing but the library's public interface.

#![allow(dead_code, unused_imports, reason = "only `forebay serve` starts the server")]

// In the server's modules, `crate::` is this.
use forebay::*;

#[path = "../src/server/mod.rs"]
mod server;
