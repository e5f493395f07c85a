//! Times the calibrated codec between two engines in this process, in Llama-3-8B's shape.

use std::time::{Duration, Instant};

use kvferry_codecs::calibrated::samples;
use kvferry_transfer::{Codec, Config, Engine, PagedCache, Pages, Pool, Pull, Ticket};
use rustix::time::{ClockId, clock_gettime};

use crate::{cache::pattern, driver};

/// The GB/s of bf16 that it must keep up with, and what each side may spend on that.
const PREFILL_RATE: f64 = 5.0;
const MOST_CORES: f64 = 2.0;
const MOST_GPU_SHARE: f64 = 0.05;
/// With it the benchmark's values shrink about as much as a real cache.
const STEP: f32 = 2.5;

/// `alone` is the time of the busy stream's kernel with nothing beside it.
pub fn report(is_real: bool, rounds: usize, alone: Duration) -> String {
    let (shape @ [layers, heads, _, head_dim], pages) =
        if is_real { ([32, 8, 4, 128], 512) } else { ([2, 2, 1, 16], 16) };
    let layout = PagedCache::new(layers as u32, heads as u32, 2 * head_dim, pages)
        .layout("benchmark", "bf16")
        .unwrap();
    let mut config = Config::default();
    (config.same_host, config.codebook) = (false, Some(samples::codebook(shape, STEP)));
    let pools = [0; 2].map(|_| Pool::cuda(0, layout.pool_bytes(0)).unwrap());
    pools[0].write(0, &pattern(0..pools[0].size())).unwrap();
    let [sender, receiver] =
        pools.map(|pool| Engine::new(config.clone(), layout.clone(), [pool]).unwrap());
    let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
    let pull = || {
        let offer = sender.offer(Ticket::random(), [Pages::new(0..pages)]).unwrap();
        let pull = Pull::new([Pages::new((0..pages).rev())]).codec(Codec::Calibrated);
        peer.pull(offer.ticket(), pull).unwrap().wait().unwrap()
    };
    let first = pull();
    let ratio = first.bytes as f64 / first.wire_bytes as f64;
    // GB/s, and the cores that both sides take.
    let flat_out = || {
        let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (began, used) = (Instant::now(), cpu());
        let bytes: u64 = (0..rounds).map(|_| pull().bytes).sum();
        let seconds = began.elapsed().as_secs_f64();
        (bytes as f64 / seconds / 1e9, (cpu() - used).as_secs_f64() / seconds)
    };
    let ((rate, cores), ((busy_rate, _), beside)) =
        (flat_out(), driver::beside_busy_stream(flat_out));
    let cores = cores / 2.0 * PREFILL_RATE / rate;
    let share = (1.0 - alone.div_duration_f64(beside)) / 2.0 * PREFILL_RATE / busy_rate;
    let is_met = busy_rate >= PREFILL_RATE && cores <= MOST_CORES && share <= MOST_GPU_SHARE;
    format!(
        "## The calibrated codec\n\nWith both sides on this GPU and a seeded codebook, {rounds} pulls are {ratio:.1} times smaller \
         and move {rate:.1} GB/s of bf16, or {busy_rate:.1} beside a busy compute stream. Scaled to {PREFILL_RATE} GB/s, a side takes \
         {cores:.1} cores and {:.1}% of the GPU's time{}.",
        100.0 * share,
        if is_met { "" } else { ": missed" }
    )
}
