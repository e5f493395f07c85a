//! The one inner loop under every matrix product: a tile of sums held in registers.

use crate::format::Format;
use crate::simd::{MAX_VECTORS, Simd};

/// Rows of a full tile. With `Simd::VECTORS` across, it leaves just enough registers for operands.
pub(crate) const ROWS: usize = 6;

/// Multiplies `R` rows of words, `stride` apart in `rows`, by `panel`, laid out `[word][PANEL]`.
///
/// Only the first `S::VECTORS` vectors of each row of the result mean anything.
#[inline(always)]
pub(crate) fn multiply<S: Simd, F: Format, const R: usize>(
    s: S,
    rows: &[f32],
    stride: usize,
    panel: &[f32],
) -> [[S::V; MAX_VECTORS]; R] {
    multiply_while::<S, F, R>(s, rows, stride, panel, || ())
}

/// [`multiply`], calling `meanwhile` once a step. Prefetches issued there cost nothing, whereas a
/// burst of them between tiles stalls until there is room for so many misses.
#[inline(always)]
pub(crate) fn multiply_while<S: Simd, F: Format, const R: usize>(
    s: S,
    rows: &[f32],
    stride: usize,
    panel: &[f32],
    mut meanwhile: impl FnMut(),
) -> [[S::V; MAX_VECTORS]; R] {
    let depth = panel.len() / S::PANEL;
    assert!(stride <= rows.len() && (R - 1) * stride + depth <= rows.len());
    let mut sums = [[s.splat(0.0); MAX_VECTORS]; R];
    let unroll = unroll::<S, F>();
    let steps = panel.chunks_exact(unroll * S::PANEL);
    let rest = steps.remainder().chunks_exact(S::PANEL);
    for (step, words) in steps.enumerate() {
        meanwhile();
        for i in 0..unroll {
            // SAFETY: the word is below `depth`, which the assertion covers.
            unsafe {
                add_word::<S, F, R>(
                    s,
                    rows,
                    stride,
                    step * unroll + i,
                    &words[i * S::PANEL..],
                    &mut sums,
                )
            };
        }
    }
    for (word, columns) in (depth / unroll * unroll..).zip(rest) {
        // SAFETY: the word is below `depth`, which the assertion covers.
        unsafe { add_word::<S, F, R>(s, rows, stride, word, columns, &mut sums) };
    }
    sums
}

/// Words in one step of the loop. Narrow vectors are bound by the instructions around the
/// arithmetic, so they gain from unrolling; the integer ones have no register to spare for it.
pub(crate) const fn unroll<S: Simd, F: Format>() -> usize {
    if S::LANES == 8 && !F::SCALED { 4 } else { 1 }
}

/// # Safety
/// `(R - 1) * stride + word < rows.len()`.
#[inline(always)]
unsafe fn add_word<S: Simd, F: Format, const R: usize>(
    s: S,
    rows: &[f32],
    stride: usize,
    word: usize,
    columns: &[f32],
    sums: &mut [[S::V; MAX_VECTORS]; R],
) {
    let mut right = [s.splat(0.0); MAX_VECTORS];
    for v in 0..S::VECTORS {
        right[v] = s.load(&columns[v * S::LANES..]);
    }
    for r in 0..R {
        // SAFETY: `r < R`, so the caller's promise covers the index.
        let left = s.splat(unsafe { *rows.get_unchecked(r * stride + word) });
        for v in 0..S::VECTORS {
            sums[r][v] = F::accumulate(s, left, right[v], sums[r][v]);
        }
    }
}
