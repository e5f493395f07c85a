//! Matrix transposition in registers. Strided loops would compile to gathers, which are slow.

use crate::simd::{MAX_LANES, Simd};

/// Sets `to[column * to_stride + row]` to `from[row * from_stride + column]`.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(
    s: S,
    [rows, columns]: [usize; 2],
    (from, from_stride): (&[f32], usize),
    (to, to_stride): (&mut [f32], usize),
) {
    s.enter(
        #[inline(always)]
        || {
            for row in (0..rows).step_by(S::LANES) {
                for column in (0..columns).step_by(S::LANES) {
                    let from = &from[row * from_stride + column..];
                    let to = &mut to[column * to_stride + row..];
                    let (height, width) = (rows - row, columns - column);
                    if height >= S::LANES && width >= S::LANES {
                        square(s, from, from_stride, to, to_stride);
                        continue;
                    }
                    for r in 0..height.min(S::LANES) {
                        for c in 0..width.min(S::LANES) {
                            to[c * to_stride + r] = from[r * from_stride + c];
                        }
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn square<S: Simd>(s: S, from: &[f32], from_stride: usize, to: &mut [f32], to_stride: usize) {
    let mut rows = [s.splat(0.0); MAX_LANES];
    for i in 0..S::LANES {
        rows[i] = s.load(&from[i * from_stride..]);
    }
    // Each perfect shuffle rotates the bits of an element's index by one.
    for _ in 0..S::LANES.ilog2() {
        let before = rows;
        for i in 0..S::LANES / 2 {
            [rows[2 * i], rows[2 * i + 1]] = s.interleave(before[i], before[i + S::LANES / 2]);
        }
    }
    for i in 0..S::LANES {
        s.store(&mut to[i * to_stride..], rows[i]);
    }
}
