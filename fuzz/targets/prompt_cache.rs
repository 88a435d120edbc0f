//! Feeds [`forebay_fuzz::prompt_cache`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::prompt_cache(input);
});
