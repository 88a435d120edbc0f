//! Feeds [`forebay_fuzz::flash`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::flash(input);
});
