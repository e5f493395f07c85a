//! The fitting behind `kvferry.calibrate`.

use std::path::PathBuf;

use kvferry_files::write_atomically;
use kvferry_model::Projections;
use kvferry_studies::calibrate::{
    self as job, AttentionLayer, HostedCalibration, HostedModel, Observed, Rows, Shape,
};
use kvferry_studies::{Error, Event};
use pyo3::{exceptions::PyUserWarning, prelude::*, pybacked::PyBackedBytes, types::PyBytes};

use crate::{errors::invalid, profile::unwritable};

/// A `kvferry._calibrate.Runner`. Tensors pass as the bytes of `f32`.
struct Runner(Py<PyAny>);

struct Failure(PyErr);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        // The messages are the command's, whose flags are keywords here.
        let text = error.to_string().replace("--max-kl", "max_kl");
        Self(invalid(text.replace("--tensor-parallel", "tensor_parallel")))
    }
}

fn floats(bytes: PyBackedBytes) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&bytes)
}

impl Runner {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, Failure> {
        Python::attach(|py| call(self.0.bind(py))).map_err(Failure)
    }
}

impl HostedModel for Runner {
    type Error = Failure;

    fn layer(&mut self, number: usize) -> Result<AttentionLayer, Failure> {
        let (index, scale, window, frequencies, output) =
            self.call(|runner| runner.call_method1("layer", (number,))?.extract())?;
        Ok(AttentionLayer { index, scale, window, frequencies, output: floats(output) })
    }

    fn observe(&mut self, prompt: &[u32], following: &[u32]) -> Result<Vec<Observed>, Failure> {
        let layers: Vec<[PyBackedBytes; 5]> =
            self.call(|runner| runner.call_method1("observe", (prompt, following))?.extract())?;
        let observed = |[old_keys, old_values, queries, keys, values]: [Vec<f32>; 5]| Observed {
            prompt: Rows { keys: old_keys, values: old_values },
            following: Projections { queries, keys, values },
        };
        Ok(layers.into_iter().map(|tensors| observed(tensors.map(floats))).collect())
    }

    fn mean_kl(&mut self, first: usize, caches: &[Rows]) -> Result<f64, Failure> {
        self.call(|runner| {
            let bytes = |half: &Vec<f32>| PyBytes::new(runner.py(), bytemuck::cast_slice(half));
            let caches =
                Vec::from_iter(caches.iter().map(|it| (bytes(&it.keys), bytes(&it.values))));
            runner.call_method1("mean_kl", (first, caches))?.extract()
        })
    }
}

#[pyfunction]
pub(crate) fn calibration_text() -> (&'static str, usize) {
    (job::built_in_text(), job::MOST_TOKENS)
}

/// Returns the ratio and the KL to expect, and `int4`'s KL.
#[pyfunction]
pub(crate) fn calibrate(
    runner: Bound<'_, PyAny>,
    ids: Vec<u32>,
    max_kl: Option<f64>,
    tensor_parallel: usize,
    out: PathBuf,
) -> PyResult<[f64; 3]> {
    let (model, weights, [heads, kv_heads, head_dim], layers, flops, max_positions) =
        runner.call_method0("describe")?.extract()?;
    let shape = Shape { heads, kv_heads, head_dim };
    let job = HostedCalibration {
        model,
        weights,
        shape,
        layers,
        flops,
        max_positions,
        ids,
        max_kl,
        tensor_parallel,
    };
    let listener = |event: Event<'_>| {
        if let Event::Note(note) = event {
            let note = std::ffi::CString::new(note).unwrap_or_default();
            let _ = Python::attach(|py| PyErr::warn(py, &py.get_type::<PyUserWarning>(), &note, 2));
        }
    };
    let (py, mut runner) = (runner.py(), Runner(runner.unbind()));
    py.detach(|| {
        let made = job.run(&mut runner, &listener).map_err(|failure| failure.0)?;
        write_atomically(&out, |file| file.write_all(&made.file)).map_err(unwritable)?;
        Ok([made.facts.ratio, made.facts.mean_kl, made.int4_kl])
    })
}
