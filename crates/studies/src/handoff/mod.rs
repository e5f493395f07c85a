//! A real handoff: one side prefills a prompt and streams its cache, and the other decodes.

mod cache;
mod decode;
mod options;
mod prefill;
mod text;

use std::path::PathBuf;
use std::process::Command;

use kvferry_host as host;
use kvferry_results::handoff::HandoffResult;
use kvferry_transfer::Codebook;
pub use options::Handoff;
pub use prefill::serve_parent;

use self::cache::Cache;
use self::decode::Receiver;
use crate::codec::check_weights;
use crate::fidelity::Sample;
use crate::prompt::Prompter;
use crate::runner::{Runner, Work};
use crate::text::FORCED_TOKENS;
use crate::{Event, Listener, Result};

impl Handoff {
    /// Gives a result for each text and codec. `prefill` starts a process that calls
    /// [`serve_parent`], and only the native runner uses one.
    pub fn run(
        &self,
        runner: &dyn Runner,
        prefill: Option<Command>,
        listener: Listener<'_>,
    ) -> Result<Vec<HandoffResult>> {
        let (model, ctx) = (runner.describe(), self.ctx);
        let prompter = Prompter::new(runner, &self.reading, listener)?;
        let read = |text| Sample::read(text, &prompter, ctx, model.max_positions);
        let texts = self.texts.iter().map(read).collect::<Result<Vec<_>>>()?;
        let layout = Cache::layout(&runner.cache_parts()?, ctx)?;
        self.codecs.iter().try_for_each(|it| layout.check_codec(&it.codec))?;
        let codebook = self.codebook.as_ref().map(Codebook::open).transpose()?;
        let logits = 3 * size_of::<f32>() * FORCED_TOKENS * model.vocab_size;
        let needed = (runner.memory(Work::Decode(ctx + FORCED_TOKENS)))
            .saturating_add(runner.memory(Work::Prefill(ctx)))
            .saturating_add((2 * layout.pool_bytes(0) + logits) as u64);
        host::check_memory(needed, "lower --ctx, use a smaller model")?;

        self.check_weights(codebook.as_ref(), &runner.load(listener)?, listener)?;
        let mut decoder = runner.decoder()?;
        let mut receiver = Receiver::start(self, runner, codebook, prefill)?;
        let mut results = Vec::new();
        for (done, text) in texts.iter().enumerate() {
            let progress =
                |share| listener(Event::Progress((done as f64 + share) / texts.len() as f64));
            results.extend(self.hand_off(text, runner, &mut *decoder, &mut receiver, &progress)?);
        }
        Ok(results)
    }

    /// Refuses a codebook or a profile of other weights, and says so if that cannot be told.
    fn check_weights(
        &self,
        codebook: Option<&Codebook>,
        files: &[PathBuf],
        listener: Listener<'_>,
    ) -> Result<()> {
        let note = |note: &str| listener(Event::Note(note));
        if files.is_empty() {
            if codebook.is_some() || self.codecs.iter().any(|it| it.weights.is_some()) {
                note(
                    "the model's weights are in no files, so a codebook or a profile may be another model's",
                );
            }
            return Ok(());
        }
        match codebook.map(Codebook::weights) {
            Some("") => {
                note("the codebook does not name its weights, so it may be another model's")
            }
            Some(theirs) => check_weights("codebook", theirs, files)?,
            None => {}
        }
        for codec in &self.codecs {
            codec.check_weights(files)?.into_iter().for_each(note);
        }
        Ok(())
    }
}
