//! Bytes as editors save them, to text with `\n` line ends.

use kvferry_results::decode_text;

use super::Problem;

/// Decodes UTF-8 or UTF-16. Unless the bytes are `whole`, they may end inside a character.
pub(super) fn decode(bytes: &[u8], whole: bool) -> Result<String, Problem> {
    let without_last =
        |count: usize| decode_text(bytes[..bytes.len().saturating_sub(count)].into());
    let mut decoded = without_last(0);
    if !whole {
        decoded = (1..4).fold(decoded, |decoded, count| decoded.or_else(|_| without_last(count)));
    }
    match decoded {
        Ok(text) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        Err(cause) if !bytes.windows(2).any(|pair| pair == [0, 0]) => Err(cause.into()),
        _ => Err(Problem::Binary),
    }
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
            line_end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
            mark in prop::sample::select(vec!["", "\u{FEFF}"]),
            cut in 60..200usize,
        ) {
            let saved = format!("{mark}{}", text.replace('\n', line_end));
            let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [little, big, saved.into_bytes()] {
                prop_assert_eq!(&decode(&bytes, true).unwrap(), &text);
                let start = decode(&bytes[..cut.min(bytes.len())], false).unwrap();
                prop_assert!(start.len() >= 29 && text.starts_with(&start));
            }
        }
    }

    #[test]
    fn other_encodings_and_binary_data_are_refused() {
        let refusal = |bytes: &[u8]| decode(bytes, true).unwrap_err().to_string();
        assert!(refusal(b"one\ncaf\xE9 two").starts_with("line 2 is not valid UTF-8"));
        assert!(refusal(b"\xFF\xFEa\0\x01\xD8b\0").starts_with("line 1 is not valid UTF-16"));
        assert!(refusal(b"\x1F\x8B\x08\0\0\x55\x44\x33\x22").contains("binary data"));
    }
}
