//! The state of an unfinished run, kept in a file so that an interruption loses little.
//!
//! The file is the run's identity, the length of a [`Done`], that value, the residual stream,
//! and a SHA-256 of the last two. Only the build that wrote it reads it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::layer::LayerResult;
use kvferry_host as host;

use crate::{Event, Listener};

/// Saves are this many times rarer than they are long, so a slow disk costs about 2%.
const WORK_PER_SAVE: u32 = 50;

type Hash = [u8; 32];

/// What a run has finished and what that cost, over all its processes.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Done {
    /// The layers of each finished prompt.
    pub texts: Vec<Vec<LayerResult>>,
    /// The layers of the prompt under way.
    pub layers: Vec<LayerResult>,
    /// What the model generated after each prompt so far, if it was asked to.
    pub answers: Vec<Vec<u32>>,
    /// The layer that this prompt enters next.
    pub next_layer: usize,
    pub prefill_s: f64,
    pub load_s: f64,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_resident_bytes: Option<u64>,
}

impl Done {
    /// Raises the peaks to this process's.
    pub(super) fn update_peaks(&mut self) {
        self.peak_allocated_bytes = self.peak_allocated_bytes.max(host::peak_allocated_bytes());
        self.peak_resident_bytes = self.peak_resident_bytes.max(host::peak_resident_bytes());
    }
}

/// Where and how often a run saves its state.
#[derive(Clone, Debug)]
pub struct Resume {
    /// The file. It is removed by [`super::Profile::remove_checkpoint`].
    pub path: PathBuf,
    /// The least work between saves; zero saves after every layer, whatever that costs.
    pub every: Duration,
}

pub(super) struct Checkpoint<'a> {
    resume: &'a Resume,
    identity: Hash,
    listener: Listener<'a>,
    pause: Duration,
    since: Instant,
    /// Whether the file holds this run's state.
    owned: bool,
}

impl<'a> Checkpoint<'a> {
    /// `run` must spell out everything that the results depend on.
    pub(super) fn new(resume: &'a Resume, run: &str, listener: Listener<'a>) -> Self {
        let identity = Sha256::digest(format!("{} {run}", env!("CARGO_PKG_VERSION"))).into();
        let (pause, since) = (resume.every, Instant::now());
        Self { resume, identity, listener, pause, since, owned: false }
    }

    /// The saved state and residual stream, if the file holds this run's and is intact.
    pub(super) fn load(&mut self) -> Option<(Done, Vec<f32>)> {
        let file = File::open(&self.resume.path).ok()?;
        let path = self.resume.path.display();
        let state = self.read(file);
        let note = match &state {
            Ok(Some(_)) => format!("resuming from {path}"),
            Ok(None) => format!("{path} is from another model, text or options; starting afresh"),
            Err(cause) => format!("{path} is damaged ({cause}); starting afresh"),
        };
        (self.listener)(Event::Note(&note));
        self.owned = !matches!(state, Ok(None));
        state.ok()?
    }

    pub(super) fn is_due(&self) -> bool {
        self.since.elapsed() >= self.pause
    }

    /// A failure is only noted: it is no reason to give up the run.
    pub(super) fn save(&mut self, done: &Done, hidden: &[f32]) {
        let began = Instant::now();
        let path = &self.resume.path;
        match kvferry_files::write_atomically(path, |out| self.write(out, done, hidden)) {
            Ok(()) => self.owned = true,
            Err(cause) => (self.listener)(Event::Note(&format!(
                "no checkpoint was saved, so an interruption would lose more work: {cause}"
            ))),
        }
        if !self.resume.every.is_zero() {
            self.pause = self.resume.every.max(began.elapsed() * WORK_PER_SAVE);
        }
        self.since = Instant::now();
    }

    /// The file, if it is this run's to remove.
    pub(super) fn owned_path(&self) -> Option<&Path> {
        self.owned.then_some(&self.resume.path)
    }

    fn write(&self, out: &mut dyn Write, done: &Done, hidden: &[f32]) -> io::Result<()> {
        let done = postcard::to_stdvec(done).map_err(io::Error::other)?;
        let length = (done.len() as u64).to_le_bytes();
        let hidden = bytemuck::cast_slice(hidden);
        let parts: [&[u8]; 5] = [&self.identity, &length, &done, hidden, &checksum(&done, hidden)];
        parts.into_iter().try_for_each(|part| out.write_all(part))
    }

    fn read(&self, mut file: File) -> io::Result<Option<(Done, Vec<f32>)>> {
        let (mut identity, mut length, mut sum) = (Hash::default(), [0; 8], Hash::default());
        file.read_exact(&mut identity)?;
        if identity != self.identity {
            return Ok(None);
        }
        file.read_exact(&mut length)?;
        let (length, framing) = (u64::from_le_bytes(length), 2 * size_of::<Hash>() as u64 + 8);
        let hidden_bytes = (file.metadata()?.len().checked_sub(length.saturating_add(framing)))
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut done = vec![0; length as usize];
        let mut hidden = vec![0.0f32; hidden_bytes as usize / size_of::<f32>()];
        for part in [done.as_mut_slice(), bytemuck::cast_slice_mut(&mut hidden), &mut sum] {
            file.read_exact(part)?;
        }
        if sum != checksum(&done, bytemuck::cast_slice(&hidden)) {
            return Err(io::Error::other("its checksum is wrong"));
        }
        Ok(Some((postcard::from_bytes(&done).map_err(io::Error::other)?, hidden)))
    }
}

fn checksum(done: &[u8], hidden: &[u8]) -> Hash {
    Sha256::new().chain_update(done).chain_update(hidden).finalize().into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_an_intact_file_of_the_same_run_is_taken() {
        let folder = tempfile::tempdir().unwrap();
        let resume = Resume { path: folder.path().join("state"), every: Duration::ZERO };
        let open = |run| Checkpoint::new(&resume, run, &|_| {});
        let done = Done { next_layer: 3, prefill_s: 1.5, ..Done::default() };
        assert_eq!(open("a").load(), None);
        open("a").save(&done, &[1.0, -2.0]);
        assert_eq!(open("a").load(), Some((done, vec![1.0, -2.0])));

        let mut other = open("b");
        assert_eq!((other.load(), other.owned_path()), (None, None));

        let intact = fs::read(&resume.path).unwrap();
        for place in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[place] ^= 0x80;
            for damaged in [&flipped, &intact[..place]] {
                fs::write(&resume.path, damaged).unwrap();
                assert_eq!(open("a").load(), None, "byte {place}");
            }
        }
    }
}
