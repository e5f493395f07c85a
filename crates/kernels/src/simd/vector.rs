//! The vector interface that each instruction set implements.

/// The most lanes in any vector.
pub(crate) const MAX_LANES: usize = 16;

/// The most vectors across any register tile.
pub(crate) const MAX_VECTORS: usize = 4;

/// Vector operations. A value of an implementing type proves that the CPU has its instructions.
///
/// Lanes are 32-bit words typed as `f32`. The integer operations reinterpret their bits.
pub(crate) trait Simd: Copy {
    type V: Copy;
    const LANES: usize;
    /// Vectors across a register tile.
    const VECTORS: usize;
    /// Columns of a register tile.
    const PANEL: usize = Self::LANES * Self::VECTORS;

    /// Calls `kernel` with this instruction set enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::V;
    /// Reads the first `LANES` values.
    fn load(self, from: &[f32]) -> Self::V;
    /// Writes the first `LANES` values.
    fn store(self, to: &mut [f32], v: Self::V);
    /// Hints that the cache line at `at` is needed soon. Any address is allowed.
    fn prefetch(self, at: *const f32);

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The larger one; `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The smaller one; `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;

    /// `yes` where `test` is positive, `no` where it is negative.
    fn select(self, test: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    /// The lanes of `a` and `b` in turn, starting with `a`.
    fn interleave(self, a: Self::V, b: Self::V) -> [Self::V; 2];

    /// Moves the low nine bits of each word into the sign and exponent fields.
    fn low_bits_to_exponent(self, v: Self::V) -> Self::V;
    /// Converts `i32` words to floats.
    fn int_to_float(self, v: Self::V) -> Self::V;
    /// Joins the low 16 bits of `low` and of `high` into one word.
    fn join_halves(self, low: Self::V, high: Self::V) -> Self::V;
    /// Adds the dot product of each word's two `i16` to the `i32` in `sum`, wrapping.
    fn dot_pairs(self, a: Self::V, b: Self::V, sum: Self::V) -> Self::V;

    /// Reads up to `LANES` values; missing lanes hold `fill`.
    #[inline(always)]
    fn load_or(self, from: &[f32], fill: f32) -> Self::V {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut lanes = [fill; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    fn store_some(self, to: &mut [f32], v: Self::V) {
        if to.len() >= Self::LANES {
            return self.store(to, v);
        }
        to.copy_from_slice(&self.lanes(v)[..to.len()]);
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self, v: Self::V) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, v);
        lanes
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self, v: Self::V) -> f32 {
        let mut lanes = self.lanes(v);
        let mut half = Self::LANES / 2;
        while half > 0 {
            for i in 0..half {
                lanes[i] += lanes[i + half];
            }
            half /= 2;
        }
        lanes[0]
    }
}
