//! Each codec's speed on one core and its ratio, beside zstd, on pages far beyond the CPU's cache.

use std::time::Instant;

use half::bf16;
use kvferry_codecs::{Codec, Content, Piece};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const POOL_BYTES: usize = 256 << 20;
const ROUNDS: usize = 3;

/// Gigabytes of bf16 a second, in the best round.
fn rate(mut pass: impl FnMut()) -> f64 {
    let round = |_| {
        let began = Instant::now();
        pass();
        POOL_BYTES as f64 / began.elapsed().as_secs_f64() / 1e9
    };
    (0..ROUNDS).map(round).fold(0.0, f64::max)
}

fn print(name: &str, coded_bytes: usize, encode: f64, decode: f64, break_even: f64) {
    let ratio = POOL_BYTES as f64 / coded_bytes as f64;
    println!("| {name} | {ratio:.2}x | {encode:.1} | {decode:.1} | {break_even:.0} |");
}

fn main() {
    let mut rng = SmallRng::seed_from_u64(0);
    let value = |_| bf16::from_f32((0..4).map(|_| rng.random_range(-1f32..1.0)).sum());
    let raw: Vec<u8> = (0..POOL_BYTES / 2).map(value).flat_map(bf16::to_le_bytes).collect();
    let (mut coded, mut back) = (vec![1; POOL_BYTES + POOL_BYTES / 8], raw.clone());
    // The default shape's pages: keys and values in turn, each 16 tokens of 4 heads of 128.
    let pieces = [Content::Keys, Content::Values].map(|content| Piece {
        content,
        layer: 0,
        heads: 0..4,
        tokens: 0..16,
        cell_bytes: 256,
        heads_first: false,
    });
    let size = pieces[0].raw_bytes();

    println!("| Codec | Ratio | Encode, GB/s | Decode, GB/s | Pays below, Gbit/s a core |");
    println!("|---|---|---|---|---|");
    for codec in Codec::UNIFORM {
        let Some(coding) = codec.coding(0..16) else { continue };
        let mut written = 0;
        let encode = rate(|| {
            let pages = raw.chunks(size).zip(pieces.iter().cycle());
            written = pages
                .fold(0, |at, (page, piece)| at + piece.encode(&coding, page, &mut coded[at..]));
        });
        let decode = rate(|| {
            let pages = back.chunks_mut(size).zip(pieces.iter().cycle());
            let read = pages.fold(0, |at, (page, piece)| {
                at + piece.decode(&coded[at..], page).expect("it was just encoded")
            });
            assert_eq!(read, written);
        });
        print(&codec.to_string(), written, encode, decode, 8.0 * encode.min(decode));
    }

    // zstd at its best here: only the exponents are compressed, and splitting them off is not timed.
    let exponent = |bytes: &[u8; 2]| (u16::from_le_bytes(*bytes) >> 7) as u8;
    let exponents: Vec<u8> = raw.as_chunks().0.iter().map(exponent).collect();
    let (mut frames, slice) = (Vec::new(), 512 << 10);
    let encode = rate(|| {
        let compress = |slice| zstd::bulk::compress(slice, 1).expect("zstd takes any bytes");
        frames = exponents.chunks(slice).map(compress).collect();
    });
    let decode = rate(|| {
        for (frame, back) in frames.iter().zip(back.chunks_mut(slice)) {
            zstd::bulk::decompress_to_buffer(frame, back).expect("it was just compressed");
        }
    });
    let bytes = POOL_BYTES / 2 + frames.iter().map(Vec::len).sum::<usize>();
    print("zstd -1 on the exponents", bytes, encode, decode, 8.0 * encode.min(decode));
}
