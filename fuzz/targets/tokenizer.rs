//! Feeds [`forebay_fuzz::tokenizer`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::tokenizer(input);
});
