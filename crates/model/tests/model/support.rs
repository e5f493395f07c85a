//! What the tests share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use kvferry_kernels::{Context, Precision};
use kvferry_model::{
    AttentionInputs, Decoder, Error, LayerCache, Model, Observer, Options, Result, Resume, Source,
    Timing,
};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};

pub fn source(folder: &Path) -> Result<Source> {
    Source::resolve(folder.to_str().unwrap())
}

pub fn open(folder: &Path) -> Result<Model> {
    Model::open(&source(folder)?, &mut |_| {})
}

pub fn options(precision: Precision, chunk: usize) -> Options {
    Options { context: Context::new(precision).unwrap(), chunk, nf4: false }
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

pub fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &[&str]) {
    let Err(error) = outcome else { panic!("accepted, but should have said {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub fn caches(model: &Model, tokens: &[u32], options: &Options) -> Vec<LayerCache> {
    let mut caches = Vec::new();
    let keep = |layer, cache| {
        assert_eq!(layer, caches.len());
        caches.push(cache);
        Ok::<_, Error>(())
    };
    model.prefill_cache(tokens, options, keep).unwrap();
    caches
}

/// Restores `caches`, last layer first, and returns the logits of `tokens`, fed `step` at a time.
pub fn decode(
    decoder: &mut Decoder<'_>,
    caches: &[LayerCache],
    tokens: &[u32],
    step: usize,
) -> Vec<f32> {
    for (layer, cache) in caches.iter().enumerate().rev() {
        decoder.restore(layer, cache).unwrap();
    }
    tokens.chunks(step).flat_map(|tokens| decoder.forward(tokens).unwrap()).collect()
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && !a.is_empty(), "{} values against {}", a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[derive(Debug, PartialEq)]
pub struct Layer {
    pub index: usize,
    pub window: Option<usize>,
    pub keys: Vec<f32>,
    pub queries: Vec<f32>,
}

/// Keeps all that a prefill shows.
#[derive(Debug, Default)]
pub struct Recording {
    pub layers: Vec<Layer>,
    pub shares: Vec<f64>,
    pub stops: Vec<Resume>,
}

impl Recording {
    pub fn of(
        model: &Model,
        tokens: &[u32],
        positions: &[usize],
        options: &Options,
    ) -> Result<Self> {
        let mut this = Self::default();
        model.prefill(tokens, positions, options, None, &mut this)?;
        Ok(this)
    }
}

impl Observer for Recording {
    type Error = Error;

    fn attention(&mut self, inputs: AttentionInputs<'_>) -> Result<()> {
        let (keys, queries) = (inputs.keys.to_vec(), inputs.queries.to_vec());
        self.layers.push(Layer { index: inputs.layer, window: inputs.window, keys, queries });
        Ok(())
    }

    fn progress(&mut self, _layer: usize, share: f64) -> Result<()> {
        self.shares.push(share);
        Ok(())
    }

    fn layer_done(&mut self, next_layer: usize, hidden: &[f32], _: Timing) -> Result<()> {
        self.stops.push(Resume { next_layer, hidden: hidden.to_vec() });
        Ok(())
    }
}

/// The folder that `tests/reference/SCRIPT` fills. Importing torch is slow, so the script runs
/// once for all tests, and again only when it or the environment's versions change.
pub fn python_output(script: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let (installer, path) =
        (root.join(".ci/reference-env"), root.join("tests/reference").join(script));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(script).with_extension("");
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();

    let (stamp, inputs) =
        (folder.join("inputs"), [&installer, &path].map(|file| fs::read(file).unwrap()));
    if fs::read(&stamp).ok() != Some(inputs.concat()) {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        let python = Path::new(run(&mut Command::new(installer)).trim()).join("bin/python");
        run(Command::new(python).arg(path).arg(&folder));
        fs::write(stamp, inputs.concat()).unwrap();
    }
    folder
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
