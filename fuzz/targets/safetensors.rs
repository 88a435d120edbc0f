//! Feeds [`forebay_fuzz::safetensors`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::safetensors(input);
});
