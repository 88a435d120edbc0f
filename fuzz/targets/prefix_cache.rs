//! Feeds [`forebay_fuzz::prefix_cache`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::prefix_cache(input);
});
