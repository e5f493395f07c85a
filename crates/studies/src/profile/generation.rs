//! The model's own answer to a prompt, and how its queries attend.

use kvferry_results::profile::Generated;
use kvferry_stats::METRICS;

use super::aggregate::table;
use super::layer::LayerResult;
use crate::Error;
use crate::fidelity::likeliest;
use crate::runner::Runner;

/// Decodes greedily, up to `most` tokens or through the first of `ends`.
pub(super) fn answer(
    runner: &dyn Runner,
    prompt: &[u32],
    (most, ends): (usize, &[u32]),
    progress: impl Fn(f64) + Sync,
) -> Result<Vec<u32>, Error> {
    let (mut decoder, layers) = (runner.decoder()?, runner.cache_parts()?.len());
    let (&last, before) = prompt.split_last().expect("a prompt has tokens");
    runner.prefill(before, &mut |(layer, cache)| {
        progress(layer as f64 / layers as f64);
        decoder.restore(layer, &cache)
    })?;
    let mut answer = Vec::new();
    while answer.len() < most && answer.last().is_none_or(|it| !ends.contains(it)) {
        answer.push(likeliest(&decoder.forward(&[*answer.last().unwrap_or(&last)])?) as u32);
    }
    Ok(answer)
}

/// The layers' last two further lists are the prompt's end and the answer.
pub(super) fn summarise(
    texts: &[Vec<LayerResult>],
    tokens: usize,
    first_answer: String,
) -> Generated {
    let [prompt_end, overall] = [2, 1].map(|from_end| {
        let rows = texts.iter().flatten().flat_map(|it| &it.further[it.further.len() - from_end]);
        table(METRICS, &Vec::from_iter(rows), |row| row.values())
    });
    Generated { tokens, first_answer, overall, prompt_end }
}
