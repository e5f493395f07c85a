//! Several codecs, each on several texts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::handoff::{HANDOFF_FORMAT_VERSION, HandoffResult};

/// What `kvferry handoff` writes for more than one codec or text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HandoffSet {
    /// Version of the handoff format.
    pub format_version: u32,
    /// The budget for a codec's `mean_kl`, in nats.
    pub max_kl: f64,
    /// The codec with the fewest bytes within it; null if there is none. Readers compute it again.
    #[serde(skip_deserializing)]
    pub smallest_within_max_kl: Option<String>,
    /// Each codec over all texts. Readers compute it again.
    #[serde(skip_deserializing)]
    pub by_codec: Vec<CodecSummary>,
    /// One for each text and codec. Only the first codec is streamed during the prefill, so the
    /// others' `ttft_s`, `exposed_transfer_s` and `hidden_share` are null, and their `layers` empty.
    pub runs: Vec<HandoffResult>,
}

/// One codec over all texts.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct CodecSummary {
    /// Its name.
    pub codec: String,
    /// How many times smaller it made all the caches together.
    pub ratio: f64,
    /// The mean of the texts' `mean_kl`.
    pub mean_kl: f64,
    /// Their sample standard deviation; null for one text.
    pub kl_deviation: f64,
    /// The largest of them.
    pub worst_kl: f64,
    /// The hidden codes that were found.
    pub found: u64,
    /// Likewise from the raw caches.
    pub found_raw: u64,
}

impl HandoffSet {
    /// Sums the runs up.
    pub fn new(mut runs: Vec<HandoffResult>, max_kl: f64) -> Self {
        runs.iter_mut().for_each(|run| run.codec = run.codec.trim().to_lowercase());
        let mut groups = indexmap::IndexMap::<_, Vec<_>>::new();
        runs.iter().for_each(|run| groups.entry(&run.codec).or_default().push(run));
        let by_codec = Vec::from_iter(groups.values().map(|runs| CodecSummary::of(runs)));
        let within = by_codec.iter().filter(|codec| codec.mean_kl <= max_kl);
        let smallest_within_max_kl =
            within.max_by(|a, b| a.ratio.total_cmp(&b.ratio)).map(|it| it.codec.clone());
        Self {
            format_version: HANDOFF_FORMAT_VERSION,
            max_kl,
            smallest_within_max_kl,
            by_codec,
            runs,
        }
    }
}

impl CodecSummary {
    fn of(runs: &[&HandoffResult]) -> Self {
        let sum = |figure: &dyn Fn(&HandoffResult) -> f64| {
            runs.iter().map(|run| figure(run)).sum::<f64>()
        };
        let (count, tasks) =
            (runs.len() as f64, || runs.iter().filter_map(|run| run.retrieval.as_ref()));
        let mean_kl = sum(&|run| run.mean_kl) / count;
        Self {
            codec: runs[0].codec.clone(),
            ratio: sum(&|run| run.raw_bytes as f64) / sum(&|run| run.bytes as f64),
            mean_kl,
            kl_deviation: (sum(&|run| (run.mean_kl - mean_kl).powi(2)) / (count - 1.0)).sqrt(),
            worst_kl: runs.iter().map(|run| run.mean_kl).fold(f64::NAN, f64::max),
            found: tasks().fold(0, |sum, task| task.found.saturating_add(sum)),
            found_raw: tasks().fold(0, |sum, task| task.found_raw.saturating_add(sum)),
        }
    }
}
