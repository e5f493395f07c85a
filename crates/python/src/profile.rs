//! The statistics behind `kvferry.profile`.

use std::path::PathBuf;

use kvferry_files::{write_atomically, write_json};
use kvferry_host as host;
use kvferry_studies::profile::{self as job, AttentionInputs, Heads, RunInfo};
use pyo3::{exceptions::PyOSError, prelude::*};

use crate::errors::invalid;

pub(crate) fn unwritable(error: impl ToString) -> PyErr {
    PyOSError::new_err(error.to_string())
}

#[pyfunction]
pub(crate) fn check_writable(path: PathBuf) -> PyResult<()> {
    kvferry_files::check_writable(&path).map_err(unwritable)
}

#[pyclass(module = "kvferry._native")]
pub(crate) struct Recorder(Option<job::Recorder>);

impl Recorder {
    fn open(&mut self) -> PyResult<&mut job::Recorder> {
        self.0.as_mut().ok_or_else(|| invalid("the profile is finished"))
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(ids: Vec<u32>, queries: usize) -> PyResult<Self> {
        // The messages are the command's, whose flags are keywords here.
        let refuse = |error: kvferry_studies::Error| invalid(error.to_string().replace("--", ""));
        Ok(Self(Some(job::Recorder::new(ids, queries).map_err(refuse)?)))
    }

    fn positions(&mut self) -> PyResult<Vec<usize>> {
        Ok(self.open()?.positions().into())
    }

    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn add(
        &mut self,
        py: Python<'_>,
        layer: usize,
        shape: [usize; 3],
        scale: f64,
        soft_cap: Option<f32>,
        window: Option<usize>,
        keys: &[u8],
        queries: &[u8],
    ) -> PyResult<()> {
        let (recorder, [heads, kv_heads, head_dim]) = (self.open()?, shape);
        let added = py.detach(|| {
            let [keys, queries]: [Vec<f32>; 2] = [keys, queries].map(bytemuck::pod_collect_to_vec);
            let inputs = AttentionInputs { layer, window, keys: &keys, queries: &queries };
            recorder.add(Heads { heads, kv_heads, head_dim, scale, soft_cap }, inputs)
        });
        added.map_err(invalid)
    }

    /// Returns the profile as JSON with any failure to write it, or `None` if no layer was added.
    fn finish(
        &mut self,
        py: Python<'_>,
        run_info: &str,
        out: Option<PathBuf>,
        rows: Option<PathBuf>,
    ) -> PyResult<Option<(String, Option<PyErr>)>> {
        let mut run: RunInfo = serde_json::from_str(run_info).map_err(invalid)?;
        run.machine = format!("{}{}", run.machine, host::describe());
        let recorder = self.0.take();
        py.detach(|| {
            let Some(profile) = recorder.and_then(|it| it.finish(run)) else { return Ok(None) };
            let summary = out.iter().try_for_each(|path| write_json(path, &profile.summary));
            let write_rows = |path: &PathBuf| write_atomically(path, |out| profile.write_rows(out));
            let failure = summary.and(rows.iter().try_for_each(write_rows)).err();
            let json = serde_json::to_string(&profile.summary).map_err(invalid)?;
            Ok(Some((json, failure.map(unwritable))))
        })
    }
}
