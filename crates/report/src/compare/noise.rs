//! Whether two samples of times differ by more than two samples of one traffic would.

use kvferry_results::percentiles::percentile;

/// A figure's range reaches this many standard errors each way. Two such ranges of one traffic lie
/// apart about once in 50,000 times, so that a comparison of some dozen figures is still quiet.
const ERRORS: f64 = 3.0;
/// With fewer requests than this, their own order says too little about the noise.
const MANY: usize = 20;
/// Requests are cut into this many stretches, to see whether neighbours are alike.
const STRETCHES: usize = 10;
/// By chance alone, the variance of so few stretches is often this many times too large.
const CHANCE: f64 = 2.0;
/// The standard error of the median of normal noise, in median deviations over the root of the count.
const MEDIAN_ERROR: f64 = 1.858;
/// Stalls that would meet by chance more often than this do not make a change.
const RARE: f64 = 5e-4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Statistic {
    Median,
    /// It shows a change in how many requests stall, which can fall between two percentiles.
    Mean,
    P95,
    P99,
}

/// What the other requests of a series say, where a size has few of its own.
#[derive(Clone, Copy, Default)]
pub(super) struct Background {
    /// In each file, the median deviation of the logarithms of its times.
    pub deviation: [f64; 2],
    pub stall_share: f64,
}

impl Statistic {
    /// Those that `count` requests can give.
    pub(super) fn supported_by(count: usize) -> impl Iterator<Item = Self> {
        let all = [(Self::Median, 1), (Self::Mean, 40), (Self::P95, 40), (Self::P99, 200)];
        all.into_iter().filter(move |it| count >= it.1).map(|it| it.0)
    }

    fn share(self) -> Option<f64> {
        match self {
            Self::Median => Some(0.5),
            Self::Mean => None,
            Self::P95 => Some(0.95),
            Self::P99 => Some(0.99),
        }
    }

    pub(super) fn of(self, values: &[f64]) -> f64 {
        self.share().map_or_else(|| mean(values), |share| percentile(&mut values.to_vec(), share))
    }

    /// Both samples are in the order in which they ran.
    pub(super) fn differs(self, both: [&[f64]; 2], background: Background) -> bool {
        let ranges = if both.iter().all(|values| values.len() >= MANY) {
            // The smaller count serves for both, since a small sample has not seen its own tail.
            let [old, new] = both.map(|values| self.independent(values));
            both.map(|values| self.range(values, old.min(new)))
        } else if may_be_stalls(both, background.stall_share) {
            return false;
        } else {
            [0, 1].map(|side| {
                let error =
                    MEDIAN_ERROR * background.deviation[side] / (both[side].len() as f64).sqrt();
                [-ERRORS, ERRORS].map(|errors| self.of(both[side]) * (errors * error).exp())
            })
        };
        // The margin is for rounding, where times have no noise at all.
        let is_below = |[_, high]: [f64; 2], [low, _]: [f64; 2]| high * (1.0 + 1e-9) < low;
        is_below(ranges[0], ranges[1]) || is_below(ranges[1], ranges[0])
    }

    /// How many independent requests `values` are worth. In a burst or a queue, many are slow for
    /// one reason, and then the stretches differ more than chance would make them.
    fn independent(self, values: &[f64]) -> f64 {
        let figure = self.of(values);
        let scores = match self {
            Self::Mean => values.to_vec(),
            _ => values.iter().map(|&value| f64::from(value > figure)).collect(),
        };
        let stretches = Vec::from_iter(scores.chunks_exact(scores.len() / STRETCHES).map(mean));
        let worth = stretches.len() as f64 * variance(&scores) / variance(&stretches);
        (CHANCE * worth).min(values.len() as f64)
    }

    fn range(self, values: &[f64], count: f64) -> [f64; 2] {
        [-ERRORS, ERRORS].map(|errors| match self.share() {
            None => mean(values) + errors * (variance(values) / count).sqrt(),
            Some(share) => {
                // Wilson's interval for the share of the sample that lies below the true percentile.
                let pull = errors * errors / count;
                let reach = errors * ((share * (1.0 - share) + pull / 4.0) / count).sqrt();
                percentile(&mut values.to_vec(), (share + pull / 2.0 + reach) / (1.0 + pull))
            }
        })
    }
}

/// Whether chance could have put enough stalls into the slower sample to raise its median.
fn may_be_stalls(both: [&[f64]; 2], stall_share: f64) -> bool {
    let [old, new] = both.map(|values| Statistic::Median.of(values));
    let slower = both[usize::from(new > old)];
    let raised = slower.iter().filter(|&&time| time * time > old * new).count();
    // The expected number of sets of that many stalls bounds the chance of one.
    let sets =
        (0..raised).map(|at| (stall_share * (slower.len() - at) as f64 / (at + 1) as f64).ln());
    sets.sum::<f64>() > RARE.ln()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64
}
