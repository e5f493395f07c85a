//! The flags of every command that runs a model.

use std::sync::OnceLock;

use kvferry_studies::runner::{self, Kind, Loader, Runner, Settings};
use kvferry_studies::{Listener, Precision, TextSource};

use crate::failure::Failure;

/// Set where this program runs inside Python.
pub(crate) static TRANSFORMERS: OnceLock<Loader> = OnceLock::new();

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct RunnerFlags {
    /// What runs the model [default: native where that can, else transformers]
    #[arg(long, value_enum, ignore_case = true)]
    runner: Option<RunnerFlag>,
    /// Where the model runs. A GPU needs transformers
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    device: DeviceFlag,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum RunnerFlag {
    /// kvferry's own forward pass
    Native,
    /// The Python library, for any architecture
    Transformers,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum DeviceFlag {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum PrecisionFlag {
    /// Native: 16 bits where this CPU is faster with them. On a GPU: the checkpoint's. Else f32
    Auto,
    /// 32-bit floats throughout
    F32,
    /// 16 bits. The native pass uses scaled integers, which round less than bf16
    Bf16,
}

impl RunnerFlags {
    /// Without a precision it is f32 on a CPU, and the checkpoint's on a GPU.
    pub fn settings(
        &self,
        model: &str,
        precision: Option<PrecisionFlag>,
    ) -> Result<Settings, Failure> {
        let cuda = self.device == DeviceFlag::Cuda;
        if cuda && self.runner == Some(RunnerFlag::Native) {
            return Err(Failure::usage(
                "the native pass runs only on a CPU; leave out --runner or --device",
            ));
        }
        let runner = self.runner.map(|flag| match flag {
            RunnerFlag::Native => Kind::Native,
            RunnerFlag::Transformers => Kind::Transformers,
        });
        let precision = match precision {
            None if cuda => Precision::Auto,
            None | Some(PrecisionFlag::F32) => Precision::F32,
            Some(PrecisionFlag::Auto) => Precision::Auto,
            Some(PrecisionFlag::Bf16) => Precision::Bf16,
        };
        Ok(Settings { runner, cuda, ..Settings::new(model, precision) })
    }
}

/// Loading may take minutes, so a text that is not there is refused first.
pub(super) fn open(
    settings: &Settings,
    texts: &[TextSource],
    listener: Listener<'_>,
) -> kvferry_studies::Result<Box<dyn Runner>> {
    texts.iter().try_for_each(TextSource::check)?;
    runner::open(settings, TRANSFORMERS.get().copied(), listener)
}
