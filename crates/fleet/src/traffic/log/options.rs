//! What the user may have to say about a log.

use super::time::TimeUnit;

/// What a log may leave unclear.
#[derive(Debug, Clone, Copy, Default)]
pub struct LogOptions {
    /// Read no times.
    pub ignore_times: bool,
    /// That of times which are plain numbers.
    pub time_unit: Option<TimeUnit>,
    /// The times will be scaled to a rate, so their unit does not matter.
    pub is_scaled: bool,
    /// The tokens that one of `hash_ids` stands for.
    pub block_tokens: Option<u32>,
}
