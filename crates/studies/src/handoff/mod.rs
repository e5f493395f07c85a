//! A real handoff: one process prefills a prompt and streams its cache, and this one decodes.

mod cache;
mod decode;
mod options;
mod prefill;
mod text;

use std::process::Command;

use kvferry_model::{Decoder, Model, Source};
use kvferry_results::handoff::HandoffResult;
use kvferry_transfer::Codebook;
pub use prefill::serve_parent;

use self::cache::Cache;
use self::decode::Receiver;
use crate::codec::check_weights;
use crate::fidelity::Passage;
use kvferry_host as host;
pub use options::Handoff;
use options::forward_options;

use crate::text::{FORCED_TOKENS, Prompter};
use crate::{Event, Listener, Result};

impl Handoff {
    /// Gives a result for each text and codec. `prefill` starts a process that calls
    /// [`serve_parent`].
    pub fn run(&self, prefill: Command, listener: Listener<'_>) -> Result<Vec<HandoffResult>> {
        let (source, options) = (Source::resolve(&self.model)?, forward_options(self.precision)?);
        let (config, ctx) = (source.config()?, self.ctx);
        let prompter = Prompter::new(&source, &self.reading, listener)?;
        let texts = self
            .texts
            .iter()
            .map(|text| Passage::read(text, &prompter, ctx, config.max_positions()));
        let (texts, wanted) = (texts.collect::<Result<Vec<_>>>()?, ctx + FORCED_TOKENS);
        let layout = Cache::layout(&config, ctx)?;
        self.codecs.iter().try_for_each(|it| layout.check_codec(&it.codec))?;
        let codebook = self.codebook.as_ref().map(Codebook::open).transpose()?;
        let logits = 3 * size_of::<f32>() * FORCED_TOKENS * config.vocab_size;
        let needed = (config.decoder_memory(wanted, &options))
            .saturating_add(config.prefill_memory(ctx, &options))
            .saturating_add((2 * layout.pool_bytes(0) + logits) as u64);
        host::check_memory(needed, "lower --ctx, use a smaller model")?;

        let model = Model::open(&source, &mut |download| listener(Event::Download(download)))?;
        match codebook.as_ref().map(Codebook::weights) {
            Some("") => listener(Event::Note(
                "the codebook does not name its weights, so it may be another model's",
            )),
            theirs => {
                theirs.map_or(Ok(()), |theirs| check_weights("codebook", theirs, model.files()))?
            }
        }
        for codec in &self.codecs {
            codec
                .check_weights(model.files())?
                .into_iter()
                .for_each(|note| listener(Event::Note(note)));
        }
        let mut decoder = Decoder::load(&model, &options)?;
        let mut receiver = Receiver::start(self, &config, codebook, prefill)?;
        let mut results = Vec::new();
        for (done, text) in texts.iter().enumerate() {
            let progress =
                |share| listener(Event::Progress((done as f64 + share) / texts.len() as f64));
            results.extend(self.hand_off(text, &model, &mut decoder, &mut receiver, &progress)?);
        }
        Ok(results)
    }
}
