//! Text in the encodings that editors and shells save.

/// The bytes are not text in an encoding that can be told for certain.
#[derive(Debug, thiserror::Error)]
#[error(
    "line {line} is not valid {encoding}; save the file as UTF-8, or copy it again if it is truncated"
)]
pub struct EncodingError {
    encoding: &'static str,
    line: usize,
}

/// Decodes UTF-8 or UTF-16, and drops a byte-order mark. Line ends stay as they are.
///
/// UTF-16 without a mark is recognised by the zero byte in its first character.
pub fn decode_text(mut bytes: Vec<u8>) -> Result<String, EncodingError> {
    match bytes.as_slice() {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            Err(EncodingError { encoding: "UTF-8 or UTF-16", line: 1 })
        }
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [1..=0xff, 0, ..] => decode_utf16(&bytes, u16::from_le_bytes),
        [0, 1..=0xff, ..] => decode_utf16(&bytes, u16::from_be_bytes),
        _ => {
            if bytes.starts_with("\u{feff}".as_bytes()) {
                bytes.drain(..3);
            }
            String::from_utf8(bytes).map_err(|error| {
                invalid_after(&error.as_bytes()[..error.utf8_error().valid_up_to()], "UTF-8")
            })
        }
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, EncodingError> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        let c = decoded.map_err(|_| invalid_after(text.as_bytes(), "UTF-16"))?;
        text.push(c);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(invalid_after(text.as_bytes(), "UTF-16")) }
}

fn invalid_after(valid: &[u8], encoding: &'static str) -> EncodingError {
    EncodingError { encoding, line: 1 + valid.iter().filter(|&&byte| byte == b'\n').count() }
}
