//! A real handoff: one process prefills a prompt and streams its cache, and this one decodes.

mod cache;
mod decode;
mod fidelity;
mod prefill;
mod retrieval;

use std::io;
use std::process::Command;

use kvferry_kernels::{Context, Precision};
use kvferry_model::{Decoder, Model, Source};
use kvferry_results::handoff::{HANDOFF_FORMAT_VERSION, HandoffResult};
use kvferry_transfer::Codec;
pub use prefill::serve_parent;

use self::cache::Cache;
use self::decode::Receiver;
use self::retrieval::Needles;
use crate::host::{self, MIB};
use crate::profile::{Event, Listener, ProfileError, ProfileOptions, TextSource, first_tokens};

/// The tokens after the prompt on which fidelity is measured.
const FORCED_TOKENS: usize = 64;

/// Why a handoff was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum HandoffError {
    #[error(transparent)]
    Input(#[from] ProfileError),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(transparent)]
    Engine(#[from] kvferry_transfer::Error),
    #[error(
        "{text} has {tokens} tokens, too short for --ctx {ctx} and the {FORCED_TOKENS} that are \
         decoded after it; use a longer text or a lower --ctx"
    )]
    ShortText { text: String, tokens: usize, ctx: usize },
    #[error(
        "--ctx {ctx} and the {FORCED_TOKENS} tokens after it are beyond the {limit} positions of \
         this model; lower --ctx"
    )]
    BeyondModel { ctx: usize, limit: usize },
    #[error(
        "this handoff needs about {0} MiB of memory, more than is available; lower --ctx, or use a \
         smaller model"
    )]
    Memory(u64),
    #[error("the prefill process failed: {0}")]
    Prefill(#[from] io::Error),
    #[error("the logits hold NaN or infinity; the weights are probably damaged")]
    NotFinite,
}

type Result<T> = std::result::Result<T, HandoffError>;

/// What to hand off.
#[derive(Debug, Clone)]
pub struct Handoff {
    /// A hub name or a folder.
    pub model: String,
    /// The prompt, and what follows it.
    pub text: TextSource,
    /// Tokens in the prompt; at least 1.
    pub ctx: usize,
    /// What the cache goes through.
    pub codec: Codec,
    /// The arithmetic of both processes.
    pub precision: Precision,
}

fn forward_options(precision: Precision) -> Result<kvferry_model::Options> {
    let context = Context::new(precision).map_err(ProfileError::from)?;
    Ok(kvferry_model::Options { context, chunk: ProfileOptions::CHUNK, nf4: false })
}

impl Handoff {
    /// Runs it. `prefill` starts a process that calls [`serve_parent`].
    pub fn run(&self, prefill: Command, listener: Listener<'_>) -> Result<HandoffResult> {
        let Self { ctx, ref codec, .. } = *self;
        let (source, options) = (Source::resolve(&self.model)?, forward_options(self.precision)?);
        let (config, tokenizer) = (source.config()?, source.tokenizer()?);
        let (wanted, limit) = (ctx.saturating_add(FORCED_TOKENS), config.max_positions());
        if wanted > limit {
            return Err(HandoffError::BeyondModel { ctx, limit });
        }
        let tokens = first_tokens(&self.text, &tokenizer, wanted)?;
        if tokens.len() < wanted {
            return Err(HandoffError::ShortText {
                text: self.text.name(),
                tokens: tokens.len(),
                ctx,
            });
        }
        let (prompt, forced) = tokens.split_at(ctx);
        let needles = Needles::hide(prompt, &tokenizer, limit - ctx)?;
        let layout = Cache::layout(&config, ctx)?;
        layout.check_codec(codec)?;
        let logits = 3 * size_of::<f32>() * FORCED_TOKENS * config.vocab_size;
        let needed = (config.decoder_memory(wanted, &options))
            .saturating_add(config.prefill_memory(ctx, &options))
            .saturating_add((2 * layout.pool_bytes(0) + logits) as u64);
        if host::available_bytes().is_some_and(|available| needed > available) {
            return Err(HandoffError::Memory(needed.div_ceil(MIB)));
        }

        let model = Model::open(&source, &mut |download| listener(Event::Download(download)))?;
        let mut decoder = Decoder::load(&model, &options)?;
        let mut receiver = Receiver::start(self, &config, prefill)?;
        // Three prefills take nearly all the time.
        let progress = |pass: usize| {
            let layers = config.layers.len() as f64;
            move |layer: usize| {
                listener(Event::Progress((pass as f64 + layer as f64 / layers) / 3.0))
            }
        };

        let mut stream = receiver.stream(prompt, codec, &mut decoder, &progress(0))?;
        let mut ours = decoder.forward(&forced[..1])?;
        let ttft_s = stream.began.elapsed().as_secs_f64();
        ours.extend(decoder.forward(&forced[1..])?);
        let alone = receiver.pull_again(&mut stream, codec)?;

        model.prefill_cache(prompt, &options, |layer, cache| {
            progress(1)(layer);
            decoder.restore(layer, &cache)
        })?;
        let exact = [decoder.forward(&forced[..1])?, decoder.forward(&forced[1..])?].concat();
        let fidelity = fidelity::compare(&exact, &ours, config.vocab_size)?;

        let mut retrieval = None;
        if let Some(needles) = needles {
            let mut stream = receiver.stream(&needles.prompt, codec, &mut decoder, &progress(2))?;
            let coded = needles.ask(&mut decoder)?;
            receiver.pull_again(&mut stream, &Codec::Raw)?;
            receiver.restore_all(&mut decoder)?;
            retrieval = Some(needles.score(&needles.ask(&mut decoder)?, &coded));
        }

        let transfer_alone_s = (alone.queue + alone.wire + alone.completion).as_secs_f64();
        let last = stream.layers.last().expect("a model has layers");
        let exposed_transfer_s = (last.landed_s - last.ready_s).max(0.0);
        Ok(HandoffResult {
            format_version: HANDOFF_FORMAT_VERSION,
            model: self.model.clone(),
            machine: host::describe(),
            text: self.text.name(),
            ctx: ctx as u64,
            precision: options.context.arithmetic_name().into(),
            codec: codec.to_string(),
            raw_bytes: alone.bytes,
            bytes: alone.wire_bytes,
            ttft_s,
            prefill_s: last.ready_s,
            exposed_transfer_s,
            transfer_alone_s,
            hidden_share: (1.0 - exposed_transfer_s / transfer_alone_s).max(0.0),
            forced_tokens: FORCED_TOKENS as u64,
            mean_kl: fidelity.mean_kl,
            max_kl: fidelity.max_kl,
            top1_agreement: fidelity.top1_agreement,
            logits_identical: fidelity.identical,
            retrieval,
            layers: stream.layers,
        })
    }
}
