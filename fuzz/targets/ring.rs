//! Feeds [`forebay_fuzz::ring`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::ring(input);
});
