//! Feeds [`forebay_fuzz::tool_calls`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::tool_calls(input);
});
