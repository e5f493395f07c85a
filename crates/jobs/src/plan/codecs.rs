//! A codec's ratio on a model's pages, and its speed on one core of this machine.

use std::time::Instant;

use kvferry_codecs::calibrated::{Block, Chain, Rows};
use kvferry_codecs::{Codebook, Codec, Content, Piece};
use kvferry_kernels::on_this_thread;

use crate::bench::fill_with_pattern;

/// Beyond a core's own caches, and still quick.
const SAMPLE_BYTES: usize = 8 << 20;
const ROUNDS: usize = 3;
const BLOCK_TOKENS: u32 = 256;
const TIMED_LAYERS: usize = 8;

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

/// The ratio is the one that calibration measured. The speed is timed on the first layers.
pub(super) fn measure_calibrated(codebook: &Codebook) -> Cost {
    let facts = codebook.facts();
    let (tokens, heads) = (BLOCK_TOKENS..2 * BLOCK_TOKENS, 0..facts.kv_heads as u32);
    let rows = Rows::zeros(tokens.len() * heads.len() * facts.head_dim);
    let block =
        Block { tokens, heads, prompt_tokens: u32::MAX, written: u32::MAX, step: facts.step };
    let (mut sender, mut receiver, mut seconds) =
        (Chain::default(), Chain::default(), f64::INFINITY);
    for (index, layer) in facts.layers.iter().enumerate().take(TIMED_LAYERS) {
        let coder = codebook.layer(layer.index).expect("a codebook has the layers that it lists");
        let (began, mut coded) = (Instant::now(), Vec::new());
        on_this_thread(|| sender.encode(coder, &block, &rows, &mut coded));
        let encoding = began.elapsed();
        on_this_thread(|| receiver.decode(coder, &block, &coded)).expect("it was just encoded");
        // A layer that follows none makes one product less, and stands in only if all are such.
        if layer.after.is_some()
            || (seconds.is_infinite() && index + 1 == facts.layers.len().min(TIMED_LAYERS))
        {
            seconds = seconds.min(encoding.max(began.elapsed() - encoding).as_secs_f64());
        }
    }
    Cost { ratio: facts.ratio, bytes_per_s: (4 * rows.keys.len()) as f64 / seconds }
}
