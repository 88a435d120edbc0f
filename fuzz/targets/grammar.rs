//! Feeds [`forebay_fuzz::grammar`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::grammar(input);
});
