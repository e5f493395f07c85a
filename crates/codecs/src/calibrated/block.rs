//! The tokens that are coded together.

use std::ops::Range;

/// The first tokens draw much of all attention and are unlike any others, so they travel exactly.
pub const SINK_TOKENS: u32 = 4;
/// The prompt's last tokens are read most, and get finer steps.
const RECENT_TOKENS: u32 = 64;
const LATEST_TOKENS: u32 = 16;

/// What one call codes.
#[derive(Debug, Clone)]
pub struct Block {
    /// Their positions in the request; fewer than 65,536.
    pub tokens: Range<u32>,
    /// The model's numbers of the KV heads: whole groups.
    pub heads: Range<u32>,
    /// The length of the whole prompt.
    pub prompt_tokens: u32,
    /// Slots from this position on hold nothing, and arrive with other content.
    pub written: u32,
    /// See [`Facts::step`](super::Facts::step).
    pub step: f32,
}

impl Block {
    /// Each token's step: 0 if it travels exactly, and infinite if it is not written.
    pub fn steps(&self) -> Vec<f32> {
        let step = |position| match self.prompt_tokens.saturating_sub(position) {
            _ if position >= self.written => f32::INFINITY,
            _ if position < SINK_TOKENS => 0.0,
            ..=LATEST_TOKENS => self.step / 8.0,
            from_end if from_end <= RECENT_TOKENS => self.step / 4.0,
            _ => self.step,
        };
        self.tokens.clone().map(step).collect()
    }
}
