//! Feeds [`forebay_fuzz::plan`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::plan(input);
});
