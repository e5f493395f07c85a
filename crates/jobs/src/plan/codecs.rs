//! A codec's ratio on a model's pages, and its speed on one core of this machine.

use std::time::Instant;

use kvferry_codecs::{Codec, Content, Piece};

use crate::bench::fill_with_pattern;

/// Beyond a core's own caches, and still quick.
const SAMPLE_BYTES: usize = 8 << 20;
const ROUNDS: usize = 3;

pub(super) struct Cost {
    pub ratio: f64,
    /// Of raw bytes, at the slower end.
    pub bytes_per_s: f64,
}

/// `None` if the codec cannot act on such cells.
pub(super) fn measure(codec: &Codec, content: Content, cell_bytes: usize) -> Option<Cost> {
    let Some(coding) = codec.coding(0..16) else {
        return Some(Cost { ratio: 1.0, bytes_per_s: f64::INFINITY });
    };
    if coding.objection(content, cell_bytes as u64).is_some() {
        return None;
    }
    let piece =
        Piece { content, layer: 0, heads: 0..1, tokens: 0..16, cell_bytes, heads_first: true };
    let (size, room) = (piece.raw_bytes(), piece.most_coded_bytes());
    let pages = SAMPLE_BYTES / size;
    let (mut raw, mut coded) = (vec![0; pages * size], vec![0; pages * room]);
    fill_with_pattern(&mut raw, 0);
    let (mut written, mut seconds) = (0, f64::INFINITY);
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let pairs = raw.chunks(size).zip(coded.chunks_mut(room));
        written = pairs.map(|(raw, coded)| piece.encode(&coding, raw, coded)).sum();
        let encoding = began.elapsed();
        for (raw, coded) in raw.chunks_mut(size).zip(coded.chunks(room)) {
            piece.decode(coded, raw).expect("it was just encoded");
        }
        seconds = seconds.min(encoding.max(began.elapsed() - encoding).as_secs_f64());
    }
    let bytes = raw.len() as f64;
    Some(Cost { ratio: bytes / written as f64, bytes_per_s: bytes / seconds })
}
