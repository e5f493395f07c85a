//! Spreads tasks over the current rayon pool.

use std::cell::Cell;
use std::sync::{Mutex, PoisonError};

/// Values worth waking another thread for, in a kernel that does little with each.
const LIGHT_TASK: usize = 1 << 15;

thread_local! {
    static ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the kernels that `work` calls on this thread, for callers that have threads of their own.
pub fn on_this_thread<T>(work: impl FnOnce() -> T) -> T {
    let before = ALONE.replace(true);
    let answer = work();
    ALONE.set(before);
    answer
}

pub(crate) fn threads() -> usize {
    if ALONE.get() { 1 } else { rayon::current_num_threads() }
}

/// Runs `work` on every task, in order of the queue, on this thread and the pool's others.
///
/// Unlike a parallel iterator's recursive halving, a queue lets callers put long tasks first, and
/// loses at most one task's time to a thread that wakes late or is preempted.
pub(crate) fn for_each<T>(tasks: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let threads = threads().min(tasks.len());
    let queue = Mutex::new(tasks);
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    on_threads(threads, &|| std::iter::from_fn(next).for_each(&work));
}

fn on_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 {
        return work();
    }
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| work()));
        work();
    });
}

/// How many rows of `width` values make one task of a light kernel.
pub(crate) fn light_rows(width: usize) -> usize {
    LIGHT_TASK.div_ceil(width)
}

/// Cuts a row-major matrix into bands of `columns` columns. Each band lists its piece of every row.
pub(crate) fn column_bands(
    matrix: &mut [f32],
    width: usize,
    columns: usize,
) -> Vec<Vec<&mut [f32]>> {
    let rows = matrix.len() / width;
    let mut bands: Vec<_> =
        (0..width.div_ceil(columns)).map(|_| Vec::with_capacity(rows)).collect();
    for row in matrix.chunks_exact_mut(width) {
        for (band, piece) in bands.iter_mut().zip(row.chunks_mut(columns)) {
            band.push(piece);
        }
    }
    bands
}
