//! A layer's code under the calibrated codec.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvferry_codecs::calibrated::samples::feed(input);
});
