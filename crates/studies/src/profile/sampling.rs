//! Which queries of a prompt are looked at.

/// How many of the prompt's last queries stand in for the first steps of decoding.
const LAST_QUERIES: usize = 64;

/// The positions of the queries, each list rising.
pub(super) struct Sampling {
    /// Evenly spaced over the prompt after its start. Each gives a row for every head.
    pub spaced: Vec<usize>,
    /// The end of the prompt, for the statistics of pages.
    pub last: Vec<usize>,
    /// Further lists, whose rows are summarised apart.
    pub further: Vec<Vec<usize>>,
    /// All in one, without repeats: what the model is asked for.
    pub all: Vec<usize>,
}

impl Sampling {
    /// Up to `queries` spaced positions: a prompt too short for that many gives each one once.
    pub(super) fn new(ctx: usize, queries: usize) -> Self {
        let first = (ctx / 4).min(1024);
        let span = ctx - 1 - first;
        let spaced = match queries.min(span + 1) {
            1 => vec![ctx - 1],
            queries => (0..queries).map(|i| first + i * span / (queries - 1)).collect(),
        };
        let last: Vec<_> = (ctx.saturating_sub(LAST_QUERIES).max(first)..ctx).collect();
        Self { all: spaced.clone(), spaced, last: last.clone(), further: Vec::new() }
            .including(&last)
    }

    pub(super) fn with_further(mut self, positions: Vec<usize>) -> Self {
        self = self.including(&positions);
        self.further.push(positions);
        self
    }

    fn including(mut self, positions: &[usize]) -> Self {
        self.all.extend(positions);
        self.all.sort_unstable();
        self.all.dedup();
        self
    }

    /// Where a sampled position is in `all`.
    pub(super) fn index_of(&self, position: usize) -> usize {
        self.all.partition_point(|&earlier| earlier < position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_are_evenly_spaced_and_rounded_down() {
        let spaced = Sampling::new(32_768, 64).spaced;
        assert_eq!((&spaced[..4], spaced[63]), ([1024, 1527, 2031, 2535].as_slice(), 32_767));
        assert_eq!(Sampling::new(100, 3).spaced, [25, 62, 99]);
        assert_eq!(Sampling::new(100, 1).spaced, [99]);
    }

    #[test]
    fn a_short_prompt_gives_each_position_once() {
        let sampling = Sampling::new(8, usize::MAX);
        assert_eq!(sampling.spaced, [2, 3, 4, 5, 6, 7]);
        assert_eq!(sampling.all, sampling.spaced);
    }
}
