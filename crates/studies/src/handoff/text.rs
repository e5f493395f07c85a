//! One text through every codec. That takes three prefills, however many codecs there are.

use kvferry_results::handoff::{HANDOFF_FORMAT_VERSION, HandoffResult};
use kvferry_transfer::Codec;

use super::Handoff;
use super::decode::Receiver;
use crate::Result;
use crate::fidelity::{self, Sample};
use crate::runner::{Decoder, Passage, Runner};
use crate::text::FORCED_TOKENS;

impl Handoff {
    pub(super) fn hand_off(
        &self,
        text: &Sample,
        runner: &dyn Runner,
        decoder: &mut dyn Decoder,
        receiver: &mut Receiver<'_>,
        progress: &(dyn Fn(f64) + Sync),
    ) -> Result<Vec<HandoffResult>> {
        let (model, Passage { prompt, following: forced }) = (runner.describe(), &text.passage);
        let codecs = Vec::from_iter(self.codecs.iter().map(|it| &it.codec));
        let layers = runner.cache_parts()?.len() as f64;
        let progress = |pass: u8| {
            move |layer: usize| progress((f64::from(pass) + layer as f64 / layers) / 3.0)
        };

        runner.prefill(prompt, &mut |(layer, cache)| {
            progress(0)(layer);
            decoder.restore(layer, &cache)
        })?;
        let exact = decoder.forward(forced)?;

        let mut stream = receiver.stream(prompt, codecs[0], codecs.len(), decoder, &progress(1))?;
        decoder.forward(&forced[..1])?;
        let ttft_s = stream.began.elapsed().as_secs_f64();
        let last = stream.layers.last().expect("a model has layers").clone();
        let mut results = Vec::new();
        for codec in &codecs {
            let alone = receiver.pull_again(&mut stream, codec)?;
            receiver.restore_all(decoder)?;
            let fidelity = fidelity::compare(&exact, &decoder.forward(forced)?, model.vocab_size)?;
            let transfer_alone_s = (alone.queue + alone.wire + alone.completion).as_secs_f64();
            let exposed_transfer_s = (last.landed_s - last.ready_s).max(0.0);
            let hidden_share = (1.0 - exposed_transfer_s / transfer_alone_s).max(0.0);
            let if_streamed = |figure| if results.is_empty() { figure } else { f64::NAN };
            results.push(HandoffResult {
                format_version: HANDOFF_FORMAT_VERSION,
                model: model.name.clone(),
                machine: model.machine(),
                text: text.name.clone(),
                ctx: self.ctx as u64,
                precision: model.precision.clone(),
                codec: codec.to_string(),
                raw_bytes: alone.bytes,
                bytes: alone.wire_bytes,
                ttft_s: if_streamed(ttft_s),
                prefill_s: last.ready_s,
                exposed_transfer_s: if_streamed(exposed_transfer_s),
                transfer_alone_s,
                hidden_share: if_streamed(hidden_share),
                forced_tokens: FORCED_TOKENS as u64,
                mean_kl: fidelity.mean_kl,
                max_kl: fidelity.max_kl,
                top1_agreement: fidelity.top1_agreement,
                logits_identical: fidelity.identical,
                retrieval: None,
                layers: std::mem::take(&mut stream.layers),
            });
        }

        let Some(needles) = &text.needles else { return Ok(results) };
        let mut stream =
            receiver.stream(&needles.prompt, &Codec::Raw, codecs.len(), decoder, &progress(2))?;
        let raw = needles.answers(&decoder.forward(&needles.questions())?);
        for (codec, result) in codecs.iter().zip(&mut results) {
            receiver.pull_again(&mut stream, codec)?;
            receiver.restore_all(decoder)?;
            result.retrieval = Some(
                needles.score(&raw, &needles.answers(&decoder.forward(&needles.questions())?)),
            );
        }
        Ok(results)
    }
}
