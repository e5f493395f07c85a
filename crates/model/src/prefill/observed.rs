//! The prefill of a profile: it shows each attention layer's keys and some of its queries.

use super::{Stream, Timing};
use crate::blocks::{Angles, gather};
use crate::checkpoint::all_finite;
use crate::{Error, LayerKind, Model, Options, Result};

/// One attention layer's keys and sampled queries, after their norm and RoPE and not yet scaled.
#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs<'a> {
    /// The model's own index of the layer.
    pub layer: usize,
    /// With a sliding window, a query sees only this many keys, its own among them.
    pub window: Option<usize>,
    /// `[tokens, kv_heads, head_dim]`.
    pub keys: &'a [f32],
    /// `[positions, heads, head_dim]`, in the order in which the positions were asked for.
    pub queries: &'a [f32],
}

/// Follows a prefill. An error from any method ends it.
pub trait Observer {
    /// What the observer, or the prefill, fails with.
    type Error: From<Error>;

    /// Called once for each attention layer, in order.
    fn attention(&mut self, inputs: AttentionInputs<'_>) -> Result<(), Self::Error>;

    /// Called at the start and after each chunk, with the share of all FLOPs that is done.
    /// A resumed prefill starts above zero.
    fn progress(&mut self, _layer: usize, _share: f64) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Called after each layer but the last with what a [`Resume`] needs, and this run's times.
    fn layer_done(
        &mut self,
        _next_layer: usize,
        _hidden: &[f32],
        _so_far: Timing,
    ) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// Where an earlier prefill of the same tokens stopped: the arguments of
/// [`Observer::layer_done`].
#[derive(Clone, Debug)]
pub struct Resume {
    /// The first layer still to run.
    pub next_layer: usize,
    /// Its input, `[tokens, hidden_size]`.
    pub hidden: Vec<f32>,
}

struct Progress<'a, O: ?Sized> {
    observer: &'a mut O,
    layer: usize,
    done: f64,
    total: f64,
}

impl<O: Observer + ?Sized> Progress<'_, O> {
    fn add(&mut self, flops: f64) -> Result<(), O::Error> {
        self.done += flops;
        self.observer.progress(self.layer, (self.done / self.total).min(1.0))
    }
}

impl Model {
    /// Runs `tokens` up to the last attention layer's keys, and shows `observer` each attention
    /// layer's keys and its queries at `positions`.
    pub fn prefill<O: Observer + ?Sized>(
        &self,
        tokens: &[u32],
        positions: &[usize],
        options: &Options,
        resume: Option<Resume>,
        observer: &mut O,
    ) -> Result<Timing, O::Error> {
        self.check_request(tokens.len(), positions, resume.as_ref())?;
        let (first, last) =
            (resume.as_ref().map_or(0, |at| at.next_layer), self.config.last_kv_layer());
        let mut stream = Stream::new(self, tokens, resume.map(|at| at.hidden), options)?;
        let flops = self.config.prefill_flops(tokens.len());
        let mut progress =
            Progress { observer, layer: first, done: 0.0, total: flops.iter().sum() };
        progress.add(flops[..first].iter().sum())?;

        let mut sample = Sample {
            positions,
            keys: Vec::with_capacity(tokens.len() * self.config.kv_width()),
            queries: vec![0.0; positions.len() * self.config.query_width()],
        };
        for layer in first..=last {
            progress.layer = layer;
            if let LayerKind::Attention { window } = self.config.layers[layer] {
                if layer < last {
                    sample.attend(&mut stream, window, &mut progress)?;
                } else {
                    sample.project(&mut stream, window, &mut progress)?;
                }
                progress.observer.attention(sample.inputs(layer, window)?)?;
            } else {
                stream.delta_net(layer, |flops| progress.add(flops))?;
            }
            if layer < last {
                stream.feed_forward(layer, |flops| progress.add(flops))?;
                progress.observer.layer_done(layer + 1, &stream.hidden, stream.timing())?;
            }
        }
        Ok(stream.timing())
    }

    fn check_request(
        &self,
        tokens: usize,
        positions: &[usize],
        resume: Option<&Resume>,
    ) -> Result<()> {
        if let Some(position) = positions.iter().find(|&&position| position >= tokens) {
            return Err(Error::Input(format!("position {position} is past the {tokens} tokens")));
        }
        if resume.is_some_and(|Resume { next_layer, hidden }| {
            *next_layer > self.config.last_kv_layer()
                || hidden.len() != tokens * self.config.hidden_size
        }) {
            return Err(Error::Input("the saved state is of another model or prompt".to_owned()));
        }
        Ok(())
    }
}

/// Collects one layer's [`AttentionInputs`].
struct Sample<'a> {
    positions: &'a [usize],
    keys: Vec<f32>,
    queries: Vec<f32>,
}

impl Sample<'_> {
    /// Runs the whole attention block.
    fn attend<O: Observer + ?Sized>(
        &mut self,
        stream: &mut Stream<'_>,
        window: Option<usize>,
        progress: &mut Progress<'_, O>,
    ) -> Result<(), O::Error> {
        let (config, width) = (stream.config, stream.config.query_width());
        let mut block = stream.load_attention(progress.layer, window)?;
        self.keys.clear();
        stream.for_each_chunk(|chunk, hidden, angles, scratch| {
            let projected = block.forward(hidden, angles, scratch);
            self.keys.extend_from_slice(projected.keys);
            for (position, query) in self.positions.iter().zip(self.queries.chunks_exact_mut(width))
            {
                if chunk.contains(position) {
                    query.copy_from_slice(
                        &projected.queries[(position - chunk.start) * width..][..width],
                    );
                }
            }
            progress.add(config.mixer_flops(progress.layer, chunk))
        })
    }

    /// Computes the keys and the sampled queries, and nothing else.
    fn project<O: Observer + ?Sized>(
        &mut self,
        stream: &mut Stream<'_>,
        window: Option<usize>,
        progress: &mut Progress<'_, O>,
    ) -> Result<(), O::Error> {
        let (config, block) = (stream.config, stream.load_attention(progress.layer, window)?);
        if !self.positions.is_empty() {
            let positions = self.positions.iter().copied();
            let mut rows = vec![0.0; positions.len() * config.hidden_size];
            gather(&stream.hidden, positions.clone(), config.hidden_size, &mut rows);
            let angles = Angles::new(&config.rope, positions);
            self.queries = block.queries(&rows, &angles, &mut stream.scratch);
        }
        self.keys.clear();
        stream.for_each_chunk(|chunk, hidden, angles, scratch| {
            self.keys.extend_from_slice(block.keys(hidden, angles, false, scratch).keys);
            progress.add(config.key_flops(chunk.len()))
        })
    }

    fn inputs(&self, layer: usize, window: Option<usize>) -> Result<AttentionInputs<'_>> {
        if !all_finite(&self.keys) || !all_finite(&self.queries) {
            return Err(Error::Malformed(format!(
                "the activations overflowed by layer {layer}; the weights are probably damaged"
            )));
        }
        Ok(AttentionInputs { layer, window, keys: &self.keys, queries: &self.queries })
    }
}
