//! The GPU's codecs and checksum against the CPU's.

use kvferry_transfer::*;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::support::*;

const TOKENS: u32 = 96;
const HEADS: u32 = 3;

/// One side's cache: a coded region, and one of exact state beside it.
#[derive(Debug, Clone, Copy)]
struct Shape {
    content: Content,
    cell_bytes: usize,
    page_tokens: u32,
    heads_first: bool,
    /// Where the first region begins.
    offset: usize,
}

impl Shape {
    fn layout(self) -> Layout {
        let Self { page_tokens, offset, .. } = self;
        let region = |name, cell: usize, offset| {
            let (row, column) = (HEADS as usize * cell, page_tokens as usize * cell);
            let (by_token, by_head) = if self.heads_first { (cell, column) } else { (row, cell) };
            let pages =
                Region::new(0, name, cell).pages(TOKENS / page_tokens, page_tokens as usize * row);
            pages.tokens(page_tokens, by_token).heads(0..HEADS, HEADS, by_head).at(0, offset)
        };
        let state = region("state", 3, offset + self.coded_bytes()).holds(Content::Exact);
        Layout::new(
            "model",
            "any",
            [region("kv", self.cell_bytes, offset).holds(self.content), state],
        )
        .unwrap()
    }

    fn coded_bytes(self) -> usize {
        (TOKENS * HEADS) as usize * self.cell_bytes
    }

    fn engine(self, on_gpu: bool, bytes: Option<&[u8]>) -> (Engine, Pool) {
        let (layout, size) = (self.layout(), self.layout().pool_bytes(0));
        let pool = if on_gpu { Pool::cuda(0, size) } else { Pool::private(size) }.unwrap();
        bytes.into_iter().for_each(|bytes| pool.write(0, bytes).unwrap());
        (Engine::new(config(Transport::Tcp), layout, [pool.clone()]).unwrap(), pool)
    }

    fn pages(self, seed: u64, first_token: u32) -> Pages {
        let count = TOKENS / self.page_tokens;
        let ids = shuffled(count, (count - first_token / self.page_tokens) as usize, seed);
        Pages::new(ids).tokens(first_token..TOKENS)
    }

    /// Stretches of ordinary values at all scales, with zeros, outliers and what no codec can hold.
    fn draw_pool(self, rng: &mut SmallRng) -> Vec<u8> {
        let mut bytes = Vec::from_iter((0..self.layout().pool_bytes(0)).map(|_| rng.random()));
        let (dtype, size) = self.content.element();
        for stretch in bytes[self.offset..][..self.coded_bytes()].chunks_mut(self.coded_bytes() / 6)
        {
            let scales: &[i32] = if dtype == "float16" {
                &[-20, 0, 14]
            } else {
                &[-140, -120, -30, 0, 0, 0, 60, 118]
            };
            let (scale, odd_share) = (
                2f64.powi(*scales.choose(rng).unwrap()),
                *[0.0, 1e-4, 0.02, 0.3].choose(rng).unwrap(),
            );
            let odd: &[f64] = [&[0.0, -0.0, 1e-7][..], &[1e-9, 300.0], &[f64::INFINITY, -0.0]]
                .choose(rng)
                .unwrap();
            for place in stretch.chunks_mut(size as usize) {
                let value = if rng.random_bool(odd_share) {
                    *odd.choose(rng).unwrap()
                } else {
                    rng.random_range(-2.0..2.0)
                };
                let value = (value * scale) as f32;
                match dtype {
                    // Two bytes about an E4M3 or an E5M2 value of 1, or strays.
                    _ if self.content == Content::Fp8 => place.fill_with(|| {
                        let spread = if scale > 1.0 { 14 } else { 30 };
                        let usual = rng.random_range(56 - spread..56 + spread)
                            | (rng.random::<u8>() & 0x80);
                        if rng.random_bool(odd_share) { rng.random() } else { usual }
                    }),
                    "float32" => place.copy_from_slice(&value.to_le_bytes()),
                    "float16" => place.copy_from_slice(&half::f16::from_f32(value).to_le_bytes()),
                    _ => place.copy_from_slice(&value.to_le_bytes()[2..]),
                }
            }
        }
        bytes
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_cpu_code_and_sum_alike_in_either_role() {
    use Content::*;
    let contents = [
        Keys,
        Values,
        KeysAndValues,
        Packed,
        Fp8,
        KeysAndValuesF16,
        KeysAndValuesF32,
        KeyColumns,
        KeyColumnsF16,
        KeyColumnsF32,
    ];
    let demand = |head: u32| HeadDemand {
        layer: 0,
        kv_head: head,
        distant_mass: 0.9 / (1 + head * head * 9) as f64,
    };
    let guided = Codec::Guided(Guide::new((0..HEADS).map(demand)));
    let mut shrunk = 0;
    for seed in 0..6 * contents.len() as u64 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let content = contents[seed as usize % contents.len()];
        let moves_whole = content.has_key_columns() || content == Packed;
        let width = *[16, 48, 128, 128, 1024].choose(rng).unwrap();
        let cell_bytes = width * 1024 / content.head_dim(1024);
        let [from, other] = [0; 2].map(|_| Shape {
            content,
            cell_bytes,
            page_tokens: *[1, 3, 16, 16, 32, 48].choose(rng).unwrap(),
            heads_first: moves_whole || rng.random(),
            offset: *[0, 0, 0, 2, 5].choose(rng).unwrap(),
        });
        let (to, first) = if moves_whole { (from, 0) } else { (other, rng.random_range(0..40)) };
        let bytes = from.draw_pool(rng);
        let senders = [false, true].map(|on_gpu| from.engine(on_gpu, Some(&bytes)).0);
        let receivers = [false, true].map(|on_gpu| to.engine(on_gpu, None));
        let links = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(sender, receiver)| {
            let (sender, (receiver, pool)) = (&senders[sender], &receivers[receiver]);
            (sender, receiver.connect(&sender.local_addr().to_string()).unwrap(), pool)
        });
        let codecs = Codec::UNIFORM.into_iter().chain([guided.clone()]);
        for codec in codecs.filter(|codec| from.layout().check_codec(codec).is_ok()) {
            let written = rng.random_range(TOKENS - 47..=TOKENS);
            let results = links.each_ref().map(|(sender, peer, pool)| {
                let mut landed = vec![0; pool.size()];
                pool.write(0, &landed).unwrap();
                let offer =
                    sender.offer(Ticket::random(), [from.pages(1, 0).written(written)]).unwrap();
                let pull = Pull::new([to.pages(2, first)]).codec(codec.clone()).checksum(true);
                let receipt = ended(&peer.pull(offer.ticket(), pull).unwrap());
                let receipt =
                    receipt.unwrap_or_else(|error| panic!("seed {seed}, {codec}: {error}"));
                pool.read(0, &mut landed).unwrap();
                (receipt.wire_bytes, landed, receipt.bytes)
            });
            let alike = results.each_ref().map(|it| *it == results[0]);
            assert_eq!(alike, [true; 4], "seed {seed}, {codec}, from {from:?} to {to:?}");
            shrunk += usize::from(results[0].0 * 10 < results[0].2 * 9);
        }
    }
    assert!(shrunk > 120, "only {shrunk} cases reached a scheme");
}
