//! A peer's layout, control frames and slice headers.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| kvferry_transfer::fuzzing::feed(input));
