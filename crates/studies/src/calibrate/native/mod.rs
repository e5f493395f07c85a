//! Calibration with kvferry's own forward pass, which holds one layer at a time.

mod divergence;
mod passes;

use kvferry_kernels::{Context, Precision};
use kvferry_model::{Config, Model, Options, Source};

use self::passes::Passes;
use super::fitting::Fitting;
use super::passages::Passages;
use super::{Calibration, MOST_TOKENS, Shape, built_in_text};
use kvferry_host as host;

use crate::text::Prompter;
use crate::{Event, Listener, Result, TextOptions, TextSource};

/// Of the whole job's time.
const FIRST_PASS: f64 = 0.45;

/// What to fit.
#[derive(Debug, Clone)]
pub struct Calibrate {
    /// A hub name or a folder.
    pub model: String,
    /// If there are none, the built-in mix is used.
    pub texts: Vec<TextSource>,
    /// How to read them.
    pub reading: TextOptions,
    /// The most mean KL on held-out passages, in nats; positive.
    pub max_kl: Option<f64>,
    /// The codebook serves this degree, and those that divide it.
    pub tensor_parallel: usize,
}

impl Calibrate {
    /// Runs it on the current rayon pool.
    pub fn run(&self, listener: Listener<'_>) -> Result<Calibration> {
        let source = Source::resolve(&self.model)?;
        let (config, prompter) =
            (source.config()?, Prompter::new(&source, &self.reading, listener)?);
        let shape =
            Shape { heads: config.heads, kv_heads: config.kv_heads, head_dim: config.head_dim };
        let flops = config.prefill_flops(2048).iter().sum::<f64>()
            / 2048.0
            / config.kv_layers().len() as f64;
        let group_heads = shape.group_heads(flops, self.tensor_parallel)?;
        let mut ids = Vec::new();
        for text in &self.texts {
            ids.extend(prompter.first_tokens(text, MOST_TOKENS / self.texts.len())?);
        }
        if self.texts.is_empty() {
            ids = prompter.tokenizer.first_tokens(built_in_text(), MOST_TOKENS)?;
        }
        let passages = &Passages::cut(&ids, config.max_positions(), listener)?;
        let context = Context::new(Precision::F32)?;
        let options = Options { context, chunk: passages.tokens, nf4: false };
        let needed = memory(&config, passages, group_heads, &options);
        host::check_memory(needed, "give less text, raise --tensor-parallel")?;

        let model = &Model::open(&source, &mut |download| listener(Event::Download(download)))?;
        let passes = Passes { model, options, shape, passages };
        // The first pass gains two sequences with each layer.
        let gains = passes.probe(|share| listener(Event::Progress(FIRST_PASS * share * share)))?;
        let mut fitting = Fitting::new(shape, passages, group_heads, self.max_kl);
        let progress = |share| listener(Event::Progress(FIRST_PASS + (1.0 - FIRST_PASS) * share));
        let outcome = passes.fit_and_try(&mut fitting, &gains, progress)?;
        fitting.finish(&outcome, self.model.clone(), kvferry_model::fingerprint(model.files())?)
    }
}

/// In bytes: one layer, the LM head, the sequences, and the codebook twice.
fn memory(config: &Config, passages: &Passages, group_heads: usize, options: &Options) -> u64 {
    let (width, layers) = (2 * config.kv_heads * config.head_dim, config.layers.len());
    let codebook = layers * 3 * width * 2 * group_heads * config.head_dim;
    let sequences = passages.fitted.len() * (config.hidden_size + 4 * width)
        + passages.held_out.len() * 20 * width
        + layers * config.hidden_size;
    let head = config.vocab_size * (2 * config.hidden_size + 512);
    config.prefill_memory(passages.tokens, options)
        + 4 * (codebook + head + passages.tokens * sequences) as u64
}
