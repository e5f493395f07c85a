//! Fits the calibrated codec to a model, with forward passes only.
//!
//! Noise in each layer's cache shows what an error there costs. Each layer's transforms are then
//! fitted in turn. Other passages choose the step, and yet others measure the result.

mod caches;
mod divergence;
mod fitting;
mod gains;
mod passages;
mod passes;
mod sensitivity;
mod shape;
mod transforms;
mod trial;

use kvferry_codecs::calibrated::Facts;
use kvferry_kernels::{Context, Precision};
pub use trial::KlSpread;

use self::fitting::Fitting;
use self::passages::{BUILT_IN_TEXT, MOST_FOLLOWING_TOKENS, MOST_TOKENS, Passages};
use self::passes::Passes;
use self::sensitivity::Attention;
use self::shape::Shape;
use self::trial::STEPS;
use crate::prompt::Prompter;
use crate::runner::{Runner, Work};
use crate::{Event, Listener, Result, TextOptions, TextSource};

/// The share of the whole job's time at which each of the four passes starts.
const PASS_STARTS: [f64; 5] = [0.0, 0.3, 0.65, 0.88, 1.0];

/// What to fit.
#[derive(Debug, Clone)]
pub struct Calibrate {
    /// If there are none, the built-in mix is used.
    pub texts: Vec<TextSource>,
    /// How to read them.
    pub reading: TextOptions,
    /// The most mean KL on the passages that choose the step, in nats; positive.
    pub max_kl: Option<f64>,
    /// The codebook serves this degree, and those that divide it.
    pub tensor_parallel: usize,
}

/// A finished codebook.
#[derive(Debug, Clone)]
pub struct Calibration {
    /// What goes into the file.
    pub file: Vec<u8>,
    /// What the file says of itself.
    pub facts: Facts,
    /// How the measured passages' KLs lie around the facts' mean.
    pub spread: KlSpread,
    /// The mean KL of `int4` on the same passages.
    pub int4_kl: f64,
    /// Tokens in each passage's prompt.
    pub passage_tokens: usize,
    /// How many passages it was fitted to, how many chose its step, and how many measured it.
    pub passages: [usize; 3],
}

impl Calibrate {
    /// Runs it on the current rayon pool.
    pub fn run(&self, runner: &dyn Runner, listener: Listener<'_>) -> Result<Calibration> {
        let model = runner.describe();
        let (shape, layers) = Shape::of(model, &runner.cache_parts()?)?;
        let group_heads =
            shape.group_heads(model.flops / layers.len() as f64, self.tensor_parallel)?;
        let passages = self.passages(runner, listener)?;
        let needed = memory(runner, shape, layers.len(), &passages, group_heads);
        kvferry_host::check_memory(needed, "give less text, raise --tensor-parallel")?;

        let (files, context) = (runner.load(listener)?, Context::new(Precision::F32)?);
        let mut passes = Passes { runner, context, shape, layers: Default::default() };
        let mut unknown = Vec::new();
        for layer in layers {
            let (rope, output) = (runner.rope(layer.index)?, runner.attention_output(layer.index)?);
            unknown.extend(rope.is_none().then_some(layer.index));
            let attention =
                Attention::new(layer, rope.unwrap_or_default(), output, context, passages.tokens);
            passes.layers.insert(layer.index, attention);
        }
        if !unknown.is_empty() {
            listener(Event::Note(&format!(
                "the layers {unknown:?} rotate their keys in an unknown way, which costs bytes but no fidelity"
            )));
        }
        let progress = |pass: usize| {
            let (start, end) = (PASS_STARTS[pass], PASS_STARTS[pass + 1]);
            move |share: f64| listener(Event::Progress(start + (end - start) * share))
        };

        let gains = passes.probe(&passages.probed(), &progress(0))?;
        let mut fitting = Fitting::new(shape, &passages, group_heads, self.max_kl);
        let codec = passes.fit(&passages.fitted, &mut fitting, &gains, &progress(1))?;
        let tuned = passes.try_steps(&passages.tuning, &codec, &STEPS, &progress(2))?;
        let step =
            self.max_kl.map_or_else(|| tuned.default_step(), |limit| tuned.step_within(limit))?;
        let measured = passes.try_steps(&passages.measured, &codec, &[step], &progress(3))?;
        drop(codec);

        let weights =
            if files.is_empty() { String::new() } else { kvferry_model::fingerprint(&files)? };
        let (facts, file) = fitting.finish(measured.point(0), model.name.clone(), weights);
        Ok(Calibration {
            file,
            facts,
            spread: measured.spread(0),
            int4_kl: measured.int4_kl(),
            passage_tokens: passages.tokens,
            passages: [&passages.fitted, &passages.tuning, &passages.measured].map(Vec::len),
        })
    }

    fn passages(&self, runner: &dyn Runner, listener: Listener<'_>) -> Result<Passages> {
        let (prompter, mut ids) = (Prompter::new(runner, &self.reading, listener)?, Vec::new());
        for text in &self.texts {
            ids.extend(prompter.first_tokens(text, MOST_TOKENS / self.texts.len())?);
        }
        if self.texts.is_empty() {
            ids = prompter.tokenizer.first_tokens(BUILT_IN_TEXT, MOST_TOKENS)?;
        }
        Passages::cut(&ids, &prompter.tokenizer.start_tokens()?, runner.describe(), listener)
    }
}

/// In bytes: the runner's, one layer's rows of all passages, four runs' logits, and the codebook
/// both as it is stored and as it is used.
fn memory(
    runner: &dyn Runner,
    shape: Shape,
    layers: usize,
    passages: &Passages,
    group_heads: usize,
) -> u64 {
    let (width, tokens) = (2 * shape.kv_heads * shape.head_dim, passages.tokens);
    let codebook = 5 * layers * width * 2 * group_heads * shape.head_dim;
    let rows = tokens * width * (6 * passages.fitted.len() + 6 * STEPS.len());
    let floats = codebook + rows + 4 * MOST_FOLLOWING_TOKENS * runner.describe().vocab_size;
    runner.memory(Work::Branches(tokens, tokens * (passages.fitted.len() + layers)))
        + 4 * floats as u64
}
