//! Text in the encodings that editors and shells save.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{DecoderResult, Encoding, UTF_8};

/// The bytes are not UTF-8 or UTF-16 text.
#[derive(Debug, thiserror::Error)]
#[error(
    "line {line} is not valid {encoding} text, so the file has another encoding, holds binary data \
     or is truncated; unpack it, or save it as UTF-8 (UTF-16 needs a byte-order mark)"
)]
pub struct EncodingError {
    encoding: &'static str,
    line: usize,
}

/// Decodes as the byte-order mark says, and otherwise as UTF-8. Line ends stay as they are.
pub fn decode_text(bytes: &[u8]) -> Result<String, EncodingError> {
    decode_prefix(bytes, true)
}

/// As [`decode_text`], for the start of a file. Unless that `is_whole`, it may end in mid-character.
pub fn decode_prefix(bytes: &[u8], is_whole: bool) -> Result<String, EncodingError> {
    let (encoding, mark_bytes) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.expect("a slice is far smaller than usize::MAX"));
    let (outcome, _) =
        decoder.decode_to_string_without_replacement(&bytes[mark_bytes..], &mut text, is_whole);
    // Binary data, UTF-32 and unmarked UTF-16 can decode without an error, but then hold NULs.
    match text.find('\0').or((outcome != DecoderResult::InputEmpty).then_some(text.len())) {
        None => Ok(text),
        Some(at) => {
            let line = 1 + text[..at].matches('\n').count();
            Err(EncodingError { encoding: encoding.name(), line })
        }
    }
}

/// Reads and decodes a file. One over `limit_mib` is refused, with `remedy` as the advice.
pub fn read_text(path: &Path, limit_mib: u64, remedy: &str) -> io::Result<String> {
    let (file, limit) = (File::open(path)?, limit_mib << 20);
    let length = file.metadata()?.len();
    let mut bytes = Vec::new();
    if length <= limit {
        bytes.try_reserve_exact(length as usize)?;
        // A pipe has no length to check beforehand.
        if file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit {
            return decode_text(&bytes).map_err(io::Error::other);
        }
    }
    let limit = match limit_mib % 1024 {
        0 => format!("{} GiB", limit_mib / 1024),
        _ => format!("{limit_mib} MiB"),
    };
    Err(io::Error::other(format!("it is larger than {limit}; {remedy}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn every_way_of_saving_gives_the_same_text(
            text in "[a-z]{40}[a-zé漢😀 \n]{0,15}",
            mark in prop::sample::select(vec!["", "\u{FEFF}"]),
            cut in 60..200usize,
        ) {
            let saved = format!("\u{FEFF}{text}");
            let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [little, big, format!("{mark}{text}").into_bytes()] {
                prop_assert_eq!(&decode_text(&bytes).unwrap(), &text);
                let start = decode_prefix(&bytes[..cut.min(bytes.len())], false).unwrap();
                prop_assert!(start.len() >= 29 && text.starts_with(&start));
            }
        }
    }

    #[test]
    fn other_encodings_and_binary_data_are_refused_with_the_line() {
        for (bytes, place) in [
            (&b"one\ncaf\xE9 two"[..], "line 2 is not valid UTF-8"),
            (b"cut in mid-\xE6\xBC", "line 1 is not valid UTF-8"),
            (b"\xFF\xFEa\0\x01\xD8b\0", "line 1 is not valid UTF-16"),
            (b"\xFF\xFE\0\0a\0\0\0", "line 1 is not valid UTF-16"),
            (b"{\0}\0", "line 1 is not valid UTF-8"),
            (b"\0{\0}", "line 1 is not valid UTF-8"),
            (b"\x1F\x8B\x08\0\0\x55\x44\x33\x22", "line 1 is not valid UTF-8"),
        ] {
            assert!(decode_text(bytes).unwrap_err().to_string().starts_with(place), "{bytes:?}");
        }
    }
}
