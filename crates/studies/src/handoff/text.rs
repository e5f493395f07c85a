//! One text through every codec. That takes three prefills, however many codecs there are.

use kvferry_model::{Decoder, Model};
use kvferry_results::handoff::{HANDOFF_FORMAT_VERSION, HandoffResult};
use kvferry_transfer::Codec;

use super::decode::Receiver;
use super::{Handoff, forward_options};
use crate::fidelity::{self, Passage};
use kvferry_host as host;

use crate::Result;
use crate::text::FORCED_TOKENS;

impl Handoff {
    pub(super) fn hand_off(
        &self,
        text: &Passage,
        model: &Model,
        decoder: &mut Decoder<'_>,
        receiver: &mut Receiver,
        progress: &dyn Fn(f64),
    ) -> Result<Vec<HandoffResult>> {
        let (config, options) = (model.config(), forward_options(self.precision)?);
        let (prompt, forced) = text.tokens.split_at(self.ctx);
        let codecs = Vec::from_iter(self.codecs.iter().map(|it| &it.codec));
        let layers = config.layers.len() as f64;
        let progress = |pass: u8| {
            move |layer: usize| progress((f64::from(pass) + layer as f64 / layers) / 3.0)
        };

        model.prefill_cache(prompt, &options, |layer, cache| {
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
            let fidelity = fidelity::compare(&exact, &decoder.forward(forced)?, config.vocab_size)?;
            let transfer_alone_s = (alone.queue + alone.wire + alone.completion).as_secs_f64();
            let exposed_transfer_s = (last.landed_s - last.ready_s).max(0.0);
            let hidden_share = (1.0 - exposed_transfer_s / transfer_alone_s).max(0.0);
            let if_streamed = |figure| if results.is_empty() { figure } else { f64::NAN };
            results.push(HandoffResult {
                format_version: HANDOFF_FORMAT_VERSION,
                model: self.model.clone(),
                machine: host::describe(),
                text: text.name.clone(),
                ctx: self.ctx as u64,
                precision: options.context.arithmetic_name().into(),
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
