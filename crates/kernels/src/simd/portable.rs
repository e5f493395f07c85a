//! Plain arrays, which the compiler turns into NEON or SSE2.

use super::Simd;

const LANES: usize = 4;
type V = [f32; LANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

#[inline(always)]
fn each(lane: impl Fn(usize) -> f32) -> V {
    [lane(0), lane(1), lane(2), lane(3)]
}

impl Simd for Portable {
    type V = V;
    const LANES: usize = LANES;
    // AArch64 has 32 vector registers; assume 16 elsewhere.
    const VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
    #[inline(always)]
    fn splat(self, x: f32) -> V {
        [x; LANES]
    }
    #[inline(always)]
    fn load(self, from: &[f32]) -> V {
        *from.first_chunk().expect("a whole vector")
    }
    #[inline(always)]
    fn store(self, to: &mut [f32], v: V) {
        to[..LANES].copy_from_slice(&v);
    }
    #[inline(always)]
    fn prefetch(self, _: *const f32) {}
    #[inline(always)]
    fn add(self, a: V, b: V) -> V {
        each(|i| a[i] + b[i])
    }
    #[inline(always)]
    fn sub(self, a: V, b: V) -> V {
        each(|i| a[i] - b[i])
    }
    #[inline(always)]
    fn mul(self, a: V, b: V) -> V {
        each(|i| a[i] * b[i])
    }
    #[inline(always)]
    fn div(self, a: V, b: V) -> V {
        each(|i| a[i] / b[i])
    }
    #[inline(always)]
    fn mul_add(self, a: V, b: V, c: V) -> V {
        // Without the instruction, `f32::mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            each(|i| a[i].mul_add(b[i], c[i]))
        } else {
            each(|i| a[i] * b[i] + c[i])
        }
    }
    #[inline(always)]
    fn max(self, a: V, b: V) -> V {
        each(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }
    #[inline(always)]
    fn min(self, a: V, b: V) -> V {
        each(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }
    #[inline(always)]
    fn select(self, test: V, yes: V, no: V) -> V {
        each(|i| if test[i] > 0.0 { yes[i] } else { no[i] })
    }
    #[inline(always)]
    fn interleave(self, a: V, b: V) -> [V; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }
    #[inline(always)]
    fn low_bits_to_exponent(self, v: V) -> V {
        each(|i| f32::from_bits(v[i].to_bits() << 23))
    }
    #[inline(always)]
    fn int_to_float(self, v: V) -> V {
        each(|i| v[i].to_bits() as i32 as f32)
    }
    #[inline(always)]
    fn join_halves(self, low: V, high: V) -> V {
        each(|i| f32::from_bits(low[i].to_bits() & 0xffff | high[i].to_bits() << 16))
    }
    #[inline(always)]
    fn dot_pairs(self, a: V, b: V, sum: V) -> V {
        each(|i| {
            let (a, b) = (a[i].to_bits() as i32, b[i].to_bits() as i32);
            let pair =
                (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16));
            f32::from_bits(sum[i].to_bits().wrapping_add_signed(pair))
        })
    }
}
