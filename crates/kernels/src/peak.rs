//! The most arithmetic this CPU can do, as a yardstick for benchmarks.

use std::hint::black_box;
use std::time::Instant;

use crate::Context;
use crate::dispatch::dispatch;
use crate::format::Format;
use crate::simd::Simd;

/// Independent sums: enough to hide the latency of every multiply-add unit.
const CHAINS: usize = 12;
const STEPS: usize = 10_000_000;

impl Context {
    /// Operations a second (a multiply-add is two) of a register-only loop in this context's
    /// arithmetic, on every thread of the pool at once. Takes some tens of milliseconds.
    pub fn measure_peak(self) -> f64 {
        let start = Instant::now();
        let operations = rayon::broadcast(|_| dispatch!(self, |s, F| spin::<_, F>(s)));
        operations.iter().sum::<f64>() / start.elapsed().as_secs_f64()
    }
}

#[inline(always)]
fn spin<S: Simd, F: Format>(s: S) -> f64 {
    let factor = s.splat(black_box(0.0));
    let mut sums = black_box([factor; CHAINS]);
    for _ in 0..STEPS {
        for sum in &mut sums {
            // Depending on the sum stops the compiler from hoisting the product.
            *sum = F::accumulate(s, *sum, factor, *sum);
        }
    }
    black_box(sums);
    (2 * F::PER_WORD * S::LANES * CHAINS) as f64 * STEPS as f64
}
