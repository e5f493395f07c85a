//! The studies' runner for `transformers`: calls to a `kvferry._transformers.Runner`.
//!
//! Tensors pass as bytes. Python runs a whole pass at a time, and calls back through [`emit`].

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use kvferry_model::{AttentionInputs, LayerCache, Projections, Resume, Source, Timing};
use kvferry_studies::runner::{
    Attend, CachePart, CacheShape, Decoder, Description, Observed, Passage, ProfileObserver, Rope,
    Runner, Settings, Sink, Tokenizer, Treatment, Work,
};
use kvferry_studies::{Error, Listener, Precision, Result};
use pyo3::{call::PyCallArgs, prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use serde::de::DeserializeOwned;

use crate::errors::invalid;

/// Takes a number and some tensors, and may answer with a tensor.
type Callback<'a> = &'a mut (dyn FnMut(usize, &[PyBackedBytes]) -> Result<Option<Vec<f32>>> + Send);

scoped_tls_hkt::scoped_thread_local!(
    static mut CALLBACK: for<'a> &'a mut (dyn FnMut(usize, &[PyBackedBytes]) -> Result<Option<Vec<f32>>> + Send + 'a)
);

/// Hands tensors to the study whose pass runs on this thread.
#[pyfunction]
pub(crate) fn emit(
    py: Python<'_>,
    number: usize,
    tensors: Vec<PyBackedBytes>,
) -> PyResult<Option<Bound<'_, PyBytes>>> {
    if !CALLBACK.is_set() {
        return Err(invalid("no study is running on this thread"));
    }
    let answer = CALLBACK.with(|callback| py.detach(|| callback(number, &tensors)));
    Ok(answer.map_err(to_python)?.map(|it| PyBytes::new(py, cast_slice(&it))))
}

/// An exception on its way through a study. A refusal reads as any other of the command's.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.to_string().trim_start_matches("ValueError: "))]
struct Raised(PyErr);

fn raised(error: PyErr) -> Error {
    Error::Runner(Box::new(Raised(error)))
}

pub(crate) fn to_python(error: Error) -> PyErr {
    match error {
        Error::Runner(cause) => cause.downcast::<Raised>().map_or_else(invalid, |it| it.0),
        other => invalid(other),
    }
}

fn numbers<T: Pod>(bytes: &PyBackedBytes) -> Vec<T> {
    pod_collect_to_vec(bytes)
}

struct Object(Py<PyAny>);

impl Object {
    fn call<T>(&self, name: &str, args: impl for<'py> PyCallArgs<'py>) -> Result<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        Python::attach(|py| self.0.bind(py).call_method1(name, args)?.extract().map_err(Into::into))
            .map_err(raised)
    }

    fn json<T: DeserializeOwned>(
        &self,
        name: &str,
        args: impl for<'py> PyCallArgs<'py>,
    ) -> Result<T> {
        serde_json::from_str(&self.call::<String>(name, args)?)
            .map_err(|it| Error::Runner(it.into()))
    }

    /// Makes a call, during which [`emit`] leads to `callback`.
    fn pass<T>(
        &self,
        name: &str,
        args: impl for<'py> PyCallArgs<'py>,
        callback: Callback<'_>,
    ) -> Result<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        CALLBACK.set(callback, || self.call(name, args))
    }

    fn share(&self) -> Self {
        Self(Python::attach(|py| self.0.clone_ref(py)))
    }
}

pub(crate) struct Transformers {
    object: Object,
    description: Description,
    source: Option<Source>,
    load: Duration,
}

/// For the command, which names its model.
pub(crate) fn load(settings: &Settings, source: Source) -> Result<Box<dyn Runner>> {
    let (Settings { model, cuda, nf4, chunk, .. }, began) = (settings, Instant::now());
    let dtype = match settings.precision {
        Precision::Auto if *cuda => "auto",
        Precision::Bf16 => "bfloat16",
        _ => "float32",
    };
    let module =
        Python::attach(|py| py.import("kvferry._loading").map(|it| it.into_any().unbind()));
    let object = Object(module.map_err(raised)?).call("load", (model, cuda, dtype, nf4, chunk))?;
    let runner = Transformers::new(object)?;
    Ok(Box::new(Transformers { source: Some(source), load: began.elapsed(), ..runner }))
}

impl Transformers {
    pub fn new(object: Py<PyAny>) -> Result<Self> {
        let object = Object(object);
        Ok(Self {
            description: object.json("describe", ())?,
            object,
            source: None,
            load: Duration::ZERO,
        })
    }

    fn whole_cache(&self, prompt: &[u32]) -> Result<Vec<LayerCache>> {
        let mut caches = Vec::new();
        self.prefill(prompt, &mut |(_, cache)| {
            caches.push(cache);
            Ok(())
        })?;
        Ok(caches)
    }

    fn restore<'a>(&self, caches: impl IntoIterator<Item = &'a LayerCache>) -> Result<()> {
        let mut decoder = self;
        caches
            .into_iter()
            .enumerate()
            .try_for_each(|(part, it)| Decoder::restore(&mut decoder, part, it))
    }

    /// The logits of what follows the restored prompt. `attend` may answer for each layer.
    fn follow(
        &self,
        passage: &Passage,
        mut attend: impl FnMut(usize, [&[f32]; 2], Projections) -> Option<Vec<f32>> + Send,
    ) -> Result<Vec<f32>> {
        let logits =
            self.object.pass("forward", (&passage.following, true), &mut |layer, tensors| {
                let [queries, keys, values, old_keys, old_values] =
                    std::array::from_fn(|at| numbers(&tensors[at]));
                Ok(attend(layer, [&old_keys, &old_values], Projections { queries, keys, values }))
            });
        Ok(numbers(&logits?))
    }

    /// Runs a passage exactly.
    fn exact(&self, passage: &Passage) -> Result<ExactRun> {
        let (parts, caches) = (self.cache_parts()?, self.whole_cache(&passage.prompt)?);
        self.restore(&caches)?;
        let mut observed = Vec::new();
        let logits = self.follow(passage, |layer, _, following| {
            let is_own =
                |it: &CachePart| it.layer == layer && matches!(it.shape, CacheShape::Kv { .. });
            let part = parts.iter().position(is_own)?;
            observed.push((part, Observed { layer, cache: caches[part].clone(), following }));
            None
        })?;
        Ok(ExactRun { caches, observed, logits })
    }
}

struct ExactRun {
    caches: Vec<LayerCache>,
    /// Each with the number of its part.
    observed: Vec<(usize, Observed)>,
    logits: Vec<f32>,
}

impl Runner for Transformers {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn cache_parts(&self) -> Result<Vec<CachePart>> {
        self.object.json("cache_parts", ())
    }

    fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }

    /// `tokenizer.json` comes first, so that both runners see the same tokens.
    fn tokenizer(&self) -> Result<Box<dyn Tokenizer>> {
        match self.source.as_ref().map(Source::tokenizer) {
            None | Some(Err(kvferry_model::Error::NotFound(_))) => {
                Ok(Box::new(self.object.share()))
            }
            Some(own) => Ok(Box::new(own?)),
        }
    }

    fn memory(&self, _: Work) -> u64 {
        0
    }

    fn device_peaks(&self) -> Result<Option<[u64; 2]>> {
        self.object.call("device_peaks", ())
    }

    fn load(&self, _: Listener<'_>) -> Result<Vec<PathBuf>> {
        self.object.call("files", ())
    }

    fn identity(&self) -> Option<String> {
        None
    }

    fn observe(
        &self,
        tokens: &[u32],
        positions: &[usize],
        _: Option<Resume>,
        observer: ProfileObserver<'_>,
    ) -> Result<Timing> {
        let began = Instant::now();
        self.object.pass::<Py<PyAny>>("observe", (tokens, positions), &mut |number, tensors| {
            match tensors {
                [keys, queries] => {
                    let window = self.description.layer(number).and_then(|it| it.window);
                    let (keys, queries) = (&numbers(keys), &numbers(queries));
                    observer.attention(AttentionInputs { layer: number, window, keys, queries })?;
                }
                _ => observer.progress(0, number as f64 / tokens.len() as f64)?,
            }
            Ok(None)
        })?;
        Ok(Timing { load: self.load, compute: began.elapsed() })
    }

    fn prefill(&self, prompt: &[u32], ready: Sink<'_, (usize, LayerCache)>) -> Result<()> {
        let parts = self.cache_parts()?;
        let pass = self.object.pass::<Py<PyAny>>("prefill", (prompt,), &mut |part, halves| {
            let cache = match parts[part].shape {
                CacheShape::State { .. } => LayerCache::Recurrent {
                    state: numbers(&halves[0]),
                    convolution: numbers(&halves[1]),
                },
                _ => LayerCache::Kv { keys: numbers(&halves[0]), values: numbers(&halves[1]) },
            };
            ready((part, cache)).map(|()| None)
        });
        pass.map(drop)
    }

    fn decoder(&self) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(self))
    }

    fn survey(&self, passages: &[Passage], visit: Sink<'_, Vec<Observed>>) -> Result<()> {
        let runs = passages.iter().map(|it| Ok(self.exact(it)?.observed.into_iter()));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        std::iter::from_fn(|| runs.iter_mut().map(|it| Some(it.next()?.1)).collect())
            .try_for_each(visit)
    }

    fn vary_cache(
        &self,
        passage: &Passage,
        branches: usize,
        treat: Treatment<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()> {
        let (exact, mut treated) = (self.exact(passage)?, vec![Vec::new(); branches]);
        for (part, observed) in exact.observed {
            treat(&observed).into_iter().for_each(|(branch, it)| treated[branch].push((part, it)));
        }
        logits(exact.logits)?;
        for own in treated {
            let mut caches = Vec::from_iter(&exact.caches);
            own.iter().for_each(|(part, cache)| caches[*part] = cache);
            self.restore(caches)?;
            logits(self.decoder()?.forward(&passage.following)?)?;
        }
        Ok(())
    }

    fn vary_attention(
        &self,
        passage: &Passage,
        branches: usize,
        attend: Attend<'_>,
        logits: Sink<'_, Vec<f32>>,
    ) -> Result<()> {
        let caches = self.whole_cache(&passage.prompt)?;
        (0..branches).try_for_each(|branch| {
            self.restore(&caches)?;
            logits(self.follow(passage, |layer, prompt, new| {
                Some(attend(branch, self.description.layer(layer)?, prompt, &new))
            })?)
        })
    }

    fn rope(&self, layer: usize) -> Result<Option<Rope>> {
        self.object.json("rope", (layer,))
    }

    fn attention_output(&self, layer: usize) -> Result<Vec<f32>> {
        Ok(numbers(&self.object.call("attention_output", (layer,))?))
    }
}

impl Decoder for &Transformers {
    fn restore(&mut self, part: usize, cache: &LayerCache) -> Result<()> {
        let [first, second] = cache.bytes();
        self.object.call::<Py<PyAny>>("restore", (part, first, second)).map(drop)
    }

    fn forward(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(numbers(&self.object.call("forward", (tokens, false))?))
    }
}

impl Tokenizer for Object {
    fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        self.call("first_tokens", (text, count))
    }

    fn start_tokens(&self) -> Result<Vec<u32>> {
        self.call("start_tokens", ())
    }
}
