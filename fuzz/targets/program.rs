//! Feeds [`forebay_fuzz::program`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = forebay_fuzz::program(input));
