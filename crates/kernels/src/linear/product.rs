//! The blocked matrix product.
//!
//! A task owns some tokens and some strips. It encodes its tokens once, then streams the weights
//! past them a block at a time, fetching the next block into L2 while it multiplies this one.

use super::pack::{Blocks, Packed, STRIP};
use crate::buffer::{Lookahead, prefetch_all, with_scratch};
use crate::dispatch::dispatch;
use crate::format::Format;
use crate::math::{silu, update};
use crate::parallel;
use crate::simd::Simd;
use crate::tile::{self, ROWS};

/// Tokens in a task. Fewer would read the weights too often; more would not stay in L2.
const TASK_TOKENS: usize = 96;
/// Enough tasks that threads finish together.
const TASKS_PER_THREAD: usize = 6;

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub(super) enum Output<'a> {
    /// Stored, plus a bias.
    Store(Option<&'a [f32]>),
    /// Added to what is there, plus a bias.
    Add(Option<&'a [f32]>),
    /// SiLU of the first half of each strip, times the second half.
    Gated,
}

impl Output<'_> {
    /// Results that one strip gives.
    fn strip_width(self) -> usize {
        if matches!(self, Self::Gated) { STRIP / 2 } else { STRIP }
    }
}

struct Task<'a, 'o> {
    x: &'a [f32],
    first_strip: usize,
    out: &'a mut [&'o mut [f32]],
}

pub(super) fn run(packed: &Packed, x: &[f32], out: &mut [f32], outputs: usize, output: Output<'_>) {
    let tokens = x.len() / packed.inputs;
    assert_eq!((x.len(), out.len()), (tokens * packed.inputs, tokens * outputs), "wrong shape");
    if tokens == 0 {
        return;
    }
    let token_groups = tokens.div_ceil(TASK_TOKENS);
    let task_tokens = tokens.div_ceil(token_groups).next_multiple_of(ROWS);
    let strip_groups = (TASKS_PER_THREAD * crate::parallel::threads()).div_ceil(token_groups);
    let task_strips = outputs.div_ceil(output.strip_width()).div_ceil(strip_groups);

    let mut bands = parallel::column_bands(out, outputs, task_strips * output.strip_width());
    let mut tasks = Vec::new();
    for (index, band) in bands.iter_mut().enumerate() {
        let groups = x.chunks(task_tokens * packed.inputs).zip(band.chunks_mut(task_tokens));
        tasks.extend(groups.map(|(x, out)| Task { x, first_strip: index * task_strips, out }));
    }
    let Blocks { count, depth } = packed.blocks;
    parallel::for_each(tasks.into_iter(), |task| {
        let rows = task.out.len().next_multiple_of(ROWS);
        with_scratch(
            [count * rows * depth, count * rows, rows * STRIP],
            |[words, scales, sums]| {
                dispatch!(packed.ctx, |s, F| multiply_strips::<_, F>(
                    s,
                    packed,
                    task,
                    output,
                    [words, scales, sums]
                ));
            },
        );
    });
}

/// Encodes one tile of tokens into `[block][token][word]`. Tokens past the end of `x` are zero.
#[inline(always)]
fn encode_tile<S: Simd, F: Format>(
    s: S,
    packed: &Packed,
    x: &[f32],
    tile: usize,
    words: &mut [f32],
    scales: &mut [f32],
) {
    let Blocks { count, depth } = packed.blocks;
    let rows = scales.len() / count;
    let mut tokens = x.chunks_exact(packed.inputs);
    for row in tile * ROWS..(tile + 1) * ROWS {
        let mut blocks = tokens.next().unwrap_or_default().chunks(depth * F::PER_WORD);
        for block in 0..count {
            let at = block * rows + row;
            let values = blocks.next().unwrap_or_default();
            scales[at] = F::encode(s, values, &mut words[at * depth..][..depth]);
        }
    }
}

#[inline(always)]
fn multiply_strips<S: Simd, F: Format>(
    s: S,
    packed: &Packed,
    task: Task<'_, '_>,
    output: Output<'_>,
    [words, scales, sums]: [&mut [f32]; 3],
) {
    let Blocks { count, depth } = packed.blocks;
    let (block_len, width) = (packed.blocks.packed_len(), output.strip_width());
    let tiles = sums.len() / (ROWS * STRIP);
    let tile_steps = STRIP / S::PANEL * depth / tile::unroll::<S, F>();
    let mut raw_tiles = task.x.chunks(ROWS * packed.inputs).peekable();
    for (strip, first) in (0..task.out[0].len()).step_by(width).enumerate() {
        let strip = task.first_strip + strip;
        for block in 0..count {
            let (weights, later) =
                packed.words[(strip * count + block) * block_len..].split_at(block_len);
            let mut next = Lookahead::new(&later[..block_len.min(later.len())], tiles * tile_steps);
            for (tile, sums) in sums.chunks_exact_mut(ROWS * STRIP).enumerate() {
                if block + 1 == count {
                    for out in task.out[tile * ROWS..].iter().take(ROWS) {
                        prefetch_all(s, &out[first..out.len().min(first + width)]);
                    }
                }
                // Tokens are encoded on the first pass over them, which hides the wait for the next ones.
                if let Some(x) = raw_tiles.next() {
                    encode_tile::<S, F>(s, packed, x, tile, words, scales);
                }
                let at = (block * tiles + tile) * ROWS;
                let tokens = [&words[at * depth..][..ROWS * depth], &scales[at..][..ROWS]];
                if let Some(upcoming) = raw_tiles.peek() {
                    let mut upcoming = Lookahead::new(upcoming, tile_steps);
                    multiply_block::<S, F, _>(
                        s,
                        tokens,
                        weights,
                        block == 0,
                        sums,
                        [&mut next, &mut upcoming],
                    );
                } else {
                    multiply_block::<S, F, _>(s, tokens, weights, block == 0, sums, [&mut next]);
                }
                if block + 1 == count {
                    for (out, sums) in
                        task.out[tile * ROWS..].iter_mut().zip(sums.chunks_exact(STRIP))
                    {
                        let end = out.len().min(first + width);
                        finish(s, output, strip, sums, &mut out[first..end]);
                    }
                }
            }
        }
    }
}

/// Adds one tile of tokens times one block of a strip to `sums`, or starts them if `first`.
#[inline(always)]
fn multiply_block<S: Simd, F: Format, const N: usize>(
    s: S,
    [words, scales]: [&[f32]; 2],
    weights: &[f32],
    first: bool,
    sums: &mut [f32],
    mut lookaheads: [&mut Lookahead; N],
) {
    let depth = words.len() / ROWS;
    let (column_scales, panels) = weights.split_at(STRIP);
    for index in 0..STRIP / S::PANEL {
        let panel = &panels[index * depth * S::PANEL..][..depth * S::PANEL];
        let products = tile::multiply_while::<S, F, ROWS>(
            s,
            words,
            depth,
            panel,
            #[inline(always)]
            || {
                for i in 0..N {
                    lookaheads[i].step(s);
                }
            },
        );
        for row in 0..ROWS {
            for v in 0..S::VECTORS {
                let column = index * S::PANEL + v * S::LANES;
                let sum = &mut sums[row * STRIP + column..];
                let mut value = F::to_float(s, products[row][v]);
                if F::SCALED {
                    value =
                        s.mul(s.mul(value, s.load(&column_scales[column..])), s.splat(scales[row]));
                }
                s.store(sum, if first { value } else { s.add(value, s.load(sum)) });
            }
        }
    }
}

/// Writes one token's sums for one strip.
#[inline(always)]
fn finish<S: Simd>(s: S, output: Output<'_>, strip: usize, sums: &[f32], out: &mut [f32]) {
    match output {
        Output::Store(_) => update(
            s,
            out,
            sums,
            #[inline(always)]
            |_, sum| sum,
        ),
        Output::Add(_) => update(
            s,
            out,
            sums,
            #[inline(always)]
            |old, sum| s.add(old, sum),
        ),
        Output::Gated => {
            for (v, out) in out.chunks_mut(S::LANES).enumerate() {
                let (gate, up) = (&sums[v * S::LANES..], &sums[STRIP / 2 + v * S::LANES..]);
                s.store_some(out, s.mul(silu(s, s.load(gate)), s.load(up)));
            }
        }
    }
    if let Output::Store(Some(bias)) | Output::Add(Some(bias)) = output {
        update(
            s,
            out,
            &bias[strip * STRIP..],
            #[inline(always)]
            |sum, bias| s.add(sum, bias),
        );
    }
}
