//! The four studies, for a model that Python has loaded. `kvferry/_studies.py` documents them.

use std::path::{Path, PathBuf};

use kvferry_files::{WriteError, check_writable, write_atomically, write_json};
use kvferry_results::handoff_set::HandoffSet;
use kvferry_studies::calibrate::Calibrate;
use kvferry_studies::codec::NamedCodec;
use kvferry_studies::handoff::Handoff;
use kvferry_studies::profile::{ProfileJob, ProfileOptions};
use kvferry_studies::sparse::Sparse;
use kvferry_studies::{Error, Event, TextOptions, TextSource};
use pyo3::exceptions::{PyOSError, PyUserWarning};
use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;

use crate::errors::invalid;
use crate::transformers::{Transformers, to_python};

/// A result as JSON, with any failure to write it.
type Written = (String, Option<PyErr>);

#[derive(FromPyObject)]
enum Text {
    Plain(String),
    Tokens(Vec<u32>),
}

impl From<Text> for TextSource {
    fn from(text: Text) -> Self {
        match text {
            Text::Plain(text) => Self::Given(text),
            Text::Tokens(ids) => Self::Tokens(ids),
        }
    }
}

fn unwritable(error: WriteError) -> PyErr {
    PyOSError::new_err(error.to_string())
}

fn refusal(error: Error) -> PyErr {
    if matches!(error, Error::Runner(_)) {
        return to_python(error);
    }
    invalid(with_keywords(&error.to_string()))
}

/// The messages are the command's, whose flags are keywords here.
fn with_keywords(text: &str) -> String {
    let keyword =
        |word: &str| word.strip_prefix("--").map_or(word.into(), |it| it.replace('-', "_"));
    Vec::from_iter(text.split(' ').map(keyword)).join(" ")
}

fn warn(event: Event<'_>) {
    if let Event::Note(note) = event {
        let note = std::ffi::CString::new(with_keywords(note)).unwrap_or_default();
        let _ = Python::attach(|py| PyErr::warn(py, &py.get_type::<PyUserWarning>(), &note, 2));
    }
}

/// Checks the outputs, and then runs the study without the GIL.
fn run<T: Send>(
    runner: Bound<'_, PyAny>,
    outputs: &[Option<&Path>],
    study: impl FnOnce(Transformers) -> Result<T, Error> + Send,
) -> PyResult<T> {
    outputs.iter().flatten().try_for_each(|path| check_writable(path)).map_err(unwritable)?;
    let (py, object) = (runner.py(), runner.unbind());
    py.detach(|| study(Transformers::new(object)?)).map_err(refusal)
}

fn written(result: &impl Serialize, out: Option<PathBuf>) -> PyResult<Written> {
    let failure = out.and_then(|path| write_json(&path, result).err());
    Ok((serde_json::to_string(result).map_err(invalid)?, failure.map(unwritable)))
}

#[pyfunction]
pub(crate) fn profile(
    runner: Bound<'_, PyAny>,
    text: Bound<'_, PyAny>,
    ctx: usize,
    queries: usize,
    out: Option<PathBuf>,
    rows: Option<PathBuf>,
) -> PyResult<Written> {
    let mut options = ProfileOptions::new(vec![text.extract::<Text>()?.into()], ctx);
    options.queries = queries;
    let profile = run(runner, &[out.as_deref(), rows.as_deref()], |runner| {
        ProfileJob::prepare(Box::new(runner), options, &warn)?.run_on_this_thread(&warn)
    })?;
    let (json, failure) = written(&profile.summary, out)?;
    let rows = rows.and_then(|path| write_atomically(&path, |out| profile.write_rows(out)).err());
    Ok((json, failure.or(rows.map(unwritable))))
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct SparseOptions {
    text: Text,
    ctx: usize,
    policy: Vec<String>,
    keep: Vec<f64>,
    page_tokens: Vec<usize>,
    dense_layers: Vec<usize>,
    max_kl: f64,
    codes: bool,
}

#[pyfunction]
pub(crate) fn sparse(
    runner: Bound<'_, PyAny>,
    options: SparseOptions,
    out: Option<PathBuf>,
) -> PyResult<Written> {
    let SparseOptions { text, ctx, policy, keep, page_tokens, dense_layers, max_kl, codes } =
        options;
    let policies = policy.iter().map(|it| it.parse()).collect::<Result<_, _>>().map_err(invalid)?;
    let (text, reading) = (text.into(), TextOptions::default());
    let job = Sparse {
        text,
        reading,
        ctx,
        policies,
        shares: keep,
        page_tokens,
        dense_layers,
        max_kl,
        codes,
    };
    written(&run(runner, &[out.as_deref()], |runner| job.run(&runner, &warn))?, out)
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct HandoffOptions {
    texts: Vec<Text>,
    ctx: usize,
    codec: Vec<String>,
    codebook: Option<PathBuf>,
    profile: Option<PathBuf>,
    max_kl: f64,
}

#[pyfunction]
pub(crate) fn handoff(
    runner: Bound<'_, PyAny>,
    options: HandoffOptions,
    out: Option<PathBuf>,
) -> PyResult<Written> {
    let HandoffOptions { texts, ctx, codec, codebook, profile, max_kl } = options;
    let codecs =
        NamedCodec::list(&codec, profile.as_deref(), codebook.is_some()).map_err(invalid)?;
    let (texts, reading) = (texts.into_iter().map(Into::into).collect(), TextOptions::default());
    let job = Handoff { texts, reading, ctx, codecs, codebook };
    let runs = run(runner, &[out.as_deref()], |runner| job.run(&runner, None, &warn))?;
    match &runs[..] {
        [only] => written(only, out),
        _ => written(&HandoffSet::new(runs, max_kl), out),
    }
}

#[pyfunction]
pub(crate) fn calibrate(
    runner: Bound<'_, PyAny>,
    texts: Vec<String>,
    max_kl: Option<f64>,
    tensor_parallel: usize,
    out: PathBuf,
) -> PyResult<Written> {
    let (texts, reading) =
        (texts.into_iter().map(TextSource::Given).collect(), TextOptions::default());
    let job = Calibrate { texts, reading, max_kl, tensor_parallel };
    let made = run(runner, &[Some(&out)], |runner| job.run(&runner, &warn))?;
    write_atomically(&out, |file| file.write_all(&made.file)).map_err(unwritable)?;
    let figures = json!({
        "ratio": made.facts.ratio,
        "mean_kl": made.facts.mean_kl,
        "kl_deviation": made.spread.deviation,
        "worst_kl": made.spread.worst,
        "int4_kl": made.int4_kl,
    });
    written(&figures, None)
}
