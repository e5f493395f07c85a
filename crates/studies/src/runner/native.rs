//! kvferry's own forward pass. Except in a decoder it holds one layer's weights at a time.

use std::path::PathBuf;
use std::sync::OnceLock;

use kvferry_codecs::calibrated::Rope;
use kvferry_kernels::Context;
use kvferry_model::{
    Config, Head, LayerCache, LayerKind, Model, Options, Resume, Sequence, Source, Timing,
};

use super::{
    Attend, Attention, CachePart, CacheShape, Decoder, Description, Kind, Observed, Passage,
    ProfileObserver, Runner, Settings, Sink, Tokenizer, Treatment, Work,
};
use crate::{Error, Event, Listener, Result};

pub(super) struct Native {
    source: Source,
    config: Config,
    options: Options,
    description: Description,
    model: OnceLock<Model>,
}

impl Native {
    pub fn new(settings: &Settings, source: Source, config: Config) -> Result<Self> {
        let Settings { precision, chunk, nf4, .. } = *settings;
        let Config { heads, kv_heads, head_dim, vocab_size, .. } = config;
        let (context, scale) = (Context::new(precision)?, config.scale());
        let plain = Attention {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            ..Attention::default()
        };
        let attention = config.layers.iter().enumerate().filter_map(|(index, kind)| match *kind {
            LayerKind::Attention { window } => Some(Attention { index, window, ..plain.clone() }),
            LayerKind::DeltaNet => None,
        });
        let description = Description {
            name: settings.model.clone(),
            runner: Kind::Native,
            attention: attention.collect(),
            vocab_size,
            max_positions: config.max_positions(),
            flops: config.prefill_flops(2048).iter().sum::<f64>() / 2048.0,
            chunk,
            precision: context.arithmetic_name().into(),
            weights: if nf4 || config.prequantised { "nf4" } else { "native" }.into(),
            backend: format!("{} kernels", context.isa_name()),
            q_is: config.query_description(),
        };
        let options = Options { context, chunk, nf4 };
        Ok(Self { source, config, options, description, model: OnceLock::new() })
    }

    fn model(&self) -> &Model {
        self.model.get().expect("the weights are loaded before any pass")
    }

    fn start(&self, Passage { prompt, following }: &Passage) -> Result<[Sequence; 2]> {
        Ok([self.model().sequence(prompt, 0)?, self.model().sequence(following, prompt.len())?])
    }

    fn finish(
        &self,
        all: impl IntoIterator<Item = Sequence>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()> {
        let head = Head::load(self.model(), &self.options)?;
        all.into_iter().try_for_each(|sequence| logits(self.model().logits(&head, sequence)))
    }
}

impl Runner for Native {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn cache_parts(&self) -> Result<Vec<CachePart>> {
        let config = &self.config;
        let shape = |layer| match config.layers[layer] {
            LayerKind::DeltaNet => CacheShape::State { lengths: config.cache_lengths(layer, 0) },
            _ => CacheShape::Kv { heads: config.kv_heads, widths: [config.head_dim; 2] },
        };
        Ok((0..config.layers.len()).map(|layer| CachePart { layer, shape: shape(layer) }).collect())
    }

    fn source(&self) -> Option<&Source> {
        Some(&self.source)
    }

    fn tokenizer(&self) -> Result<Box<dyn Tokenizer>> {
        Ok(Box::new(self.source.tokenizer()?))
    }

    fn memory(&self, work: Work) -> u64 {
        let Self { config, options, .. } = self;
        match work {
            Work::Prefill(tokens) => config.prefill_memory(tokens, options),
            Work::Decode(tokens) => config.decoder_memory(tokens, options),
            // The prefill, a second copy of a layer, the LM head, and the sequences.
            Work::Branches(prompt, others) => {
                let floats = (2 * config.vocab_size + others) * config.hidden_size;
                config.prefill_memory(prompt, options)
                    + 2 * config.prefill_memory(0, options)
                    + 4 * floats as u64
            }
        }
    }

    fn device_peaks(&self) -> Result<Option<[u64; 2]>> {
        Ok(None)
    }

    fn load(&self, listener: Listener<'_>) -> Result<Vec<PathBuf>> {
        let model = Model::open(&self.source, &mut |it| listener(Event::Download(it)))?;
        Ok(self.model.get_or_init(|| model).files().into())
    }

    fn identity(&self) -> Option<String> {
        let Options { context, chunk, nf4 } = self.options;
        Some(format!("{:?}", (self.model().identity(), context.arithmetic_name(), chunk, nf4)))
    }

    fn observe(
        &self,
        tokens: &[u32],
        positions: &[usize],
        resume: Option<Resume>,
        observer: ProfileObserver<'_>,
    ) -> Result<Timing> {
        self.model().prefill(tokens, positions, &self.options, resume, observer)
    }

    fn prefill(&self, prompt: &[u32], ready: Sink<'_, (usize, LayerCache)>) -> Result<()> {
        self.model().prefill_cache(prompt, &self.options, |layer, it| ready((layer, it))).map(drop)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(kvferry_model::Decoder::load(self.model(), &self.options)?))
    }

    fn survey(&self, passages: &[Passage], visit: Sink<'_, Vec<Observed>>) -> Result<()> {
        let mut runs = passages.iter().map(|it| self.start(it)).collect::<Result<Vec<_>>>()?;
        for layer in 0..self.config.layers.len() {
            let mut weights = self.model().load_layer(layer, &self.options)?;
            let observed = Vec::from_iter(runs.iter_mut().filter_map(|[prompt, following]| {
                let cache = weights.prefill(prompt);
                Some(Observed { layer, following: weights.resume(&cache, following)?, cache })
            }));
            if !observed.is_empty() {
                visit(observed)?;
            }
        }
        Ok(())
    }

    fn vary_cache(
        &self,
        passage: &Passage,
        branches: usize,
        treat: Treatment<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()> {
        // A branch costs nothing until it parts from the exact run.
        let ([mut prompt, mut exact], mut parted) = (self.start(passage)?, vec![None; branches]);
        for layer in 0..self.config.layers.len() {
            let mut weights = self.model().load_layer(layer, &self.options)?;
            let (cache, before) = (weights.prefill(&mut prompt), exact.clone());
            let treated = weights.resume(&cache, &mut exact).map_or_else(Vec::new, |following| {
                treat(&Observed { layer, cache: cache.clone(), following })
            });
            for (branch, sequence) in parted.iter_mut().enumerate() {
                if let Some((_, own)) = treated.iter().find(|it| it.0 == branch) {
                    weights.resume(own, sequence.get_or_insert_with(|| before.clone()));
                } else if let Some(sequence) = sequence {
                    weights.resume(&cache, sequence);
                }
            }
        }
        let all = [None].into_iter().chain(parted);
        self.finish(all.map(|it| it.unwrap_or_else(|| exact.clone())), logits)
    }

    fn vary_attention(
        &self,
        passage: &Passage,
        branches: usize,
        attend: Attend<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()> {
        let (model, Passage { prompt, following }) = (self.model(), passage);
        let mut sequences = vec![model.sequence(following, prompt.len())?; branches];
        model.prefill_cache(prompt, &self.options, |index, cache| {
            let mut weights = model.load_layer(index, &self.options)?;
            let (LayerCache::Kv { keys, values }, Some(layer)) =
                (&cache, self.description.layer(index))
            else {
                sequences.iter_mut().for_each(|it| drop(weights.resume(&cache, it)));
                return Ok(());
            };
            let [keys, values] =
                [keys, values].map(|half| Vec::from_iter(half.iter().map(|it| it.to_f32())));
            for (branch, sequence) in sequences.iter_mut().enumerate() {
                weights.resume_with(sequence, |new, mixed| {
                    mixed.copy_from_slice(&attend(branch, layer, [&keys, &values], new));
                });
            }
            Ok::<_, Error>(())
        })?;
        self.finish(sequences, logits)
    }

    fn rope(&self, _layer: usize) -> Result<Option<Rope>> {
        Ok(Some(Rope { frequencies: self.config.rope_frequencies().into(), ..Rope::default() }))
    }

    fn attention_output(&self, layer: usize) -> Result<Vec<f32>> {
        Ok(self.model().attention_output(layer)?)
    }
}

impl Decoder for kvferry_model::Decoder<'_> {
    fn restore(&mut self, part: usize, cache: &LayerCache) -> Result<()> {
        Ok(self.restore(part, cache)?)
    }

    fn forward(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.forward(tokens)?)
    }
}

impl Tokenizer for kvferry_model::Tokenizer {
    fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        Ok(self.first_tokens(text, count)?)
    }

    fn start_tokens(&self) -> Result<Vec<u32>> {
        Ok(self.start_tokens()?)
    }
}
