//! A repository's files on the hub, all at one commit, through the hub's own client.

use std::error::Error as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientBuilder, HFError, HFRepositorySync, HFResult, RepoTypeModel};

use crate::{Error, Result};

const CONFIG: &str = "config.json";
const UNREACHABLE: &str = "check the network, HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE, or give \
    a local folder";

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// Bytes on disk so far.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

/// The client, which reads most of the hub's variables itself, and those that it does not read.
pub(super) struct Settings {
    pub client: HFClientBuilder,
    pub offline: bool,
    /// How long the hub may take to describe a file.
    pub metadata_timeout: Duration,
    /// How long a download may bring nothing.
    pub download_timeout: Duration,
}

impl Settings {
    pub(super) fn from_environment() -> Result<Self> {
        Self::from_variables(&|name| std::env::var(name).ok())
    }

    pub(super) fn from_variables(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let value =
            |name| lookup(name).map(|it| it.trim().to_lowercase()).filter(|it| !it.is_empty());
        let malformed = |name, expected| {
            Error::Hub(format!("the variable {name} must be {expected}; correct it or unset it"))
        };
        let flag = |name| match value(name).as_deref() {
            Some("1" | "on" | "yes" | "true") => Ok(true),
            Some("0" | "off" | "no" | "false") | None => Ok(false),
            _ => Err(malformed(name, "1 or 0")),
        };
        let timeout = |name| match value(name).map_or(Ok(10.0), |it| it.parse::<f64>()) {
            Ok(seconds @ 0.0..) => Ok(Duration::from_secs_f64(seconds.clamp(1.0, 3600.0))),
            _ => Err(malformed(name, "a number of seconds, such as 30")),
        };
        Ok(Self {
            client: HFClient::builder(),
            offline: flag("HF_HUB_OFFLINE")? || flag("TRANSFORMERS_OFFLINE")?,
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

#[derive(Debug)]
pub(super) struct Repository {
    files: Files,
    metadata_timeout: Duration,
    /// The folder of the commit's files in the cache.
    snapshot: PathBuf,
    /// Why only the cache is used.
    offline_reason: Option<String>,
}

pub(super) fn is_repository_name(name: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_plain)
}

impl Repository {
    /// Finds the newest commit, or the newest cached one if the hub does not serve it.
    pub(super) fn open(name: &str, settings: Settings) -> Result<Self> {
        let Settings { client, offline, metadata_timeout, download_timeout } = settings;
        let http = reqwest::Client::builder().read_timeout(download_timeout);
        let client =
            http.build().map_err(HFError::from).and_then(|it| client.client(it).build_sync());
        let (owner, model) = hf_hub::split_id(name);
        let files = client.map_err(|error| Error::Hub(explain(&error)))?.model(owner, model);
        let cached = files.download_file().filename(CONFIG).local_files_only(true).send();
        let snapshot = cached.map(folder_of).unwrap_or_default();
        let mut this = Self { files, metadata_timeout, snapshot, offline_reason: None };
        let outcome = match offline {
            true => Err(HFError::Other("HF_HUB_OFFLINE forbids a download; unset it".into())),
            false => this.update(),
        };
        match outcome {
            Ok(()) => Ok(this),
            Err(error) if this.snapshot.is_dir() => {
                Ok(Self { offline_reason: Some(explain(&error)), ..this })
            }
            Err(HFError::EntryNotFound { .. }) => Err(Error::NotFound(format!(
                "there is no folder {name:?}, and the hub has no model of that name with a \
                 config.json; check the spelling"
            ))),
            Err(error) => Err(Error::Hub(format!(
                "the model {name:?} is not a folder and not in the cache, and {}",
                explain(&error)
            ))),
        }
    }

    /// A plain download would stay at the cached commit for as long as the config is the same.
    fn update(&mut self) -> HFResult<()> {
        let ask = |files: Files, _| files.get_file_metadata().filepath(CONFIG).send();
        if self.watch(ask, &mut |_, _| {})?.commit_hash != self.commit() {
            self.snapshot = folder_of(self.download(CONFIG, None, &mut |_| {})?);
        }
        Ok(())
    }

    pub(super) fn commit(&self) -> &str {
        self.snapshot.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub(super) fn offline_reason(&self) -> Option<&str> {
        self.offline_reason.as_deref()
    }

    /// The file's place in the cache, or `None` if there is no such file.
    pub(super) fn file(
        &self,
        file: &str,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Option<PathBuf>> {
        let request = self.files.download_file().filename(file).revision(self.commit());
        let found = match request.local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) if self.offline_reason.is_none() => {
                self.download(file, Some(self.commit().into()), progress)
            }
            cached => cached,
        };
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => {
                Err(Error::Hub(format!("the download of {file:?} failed: {}", explain(&error))))
            }
        }
    }

    /// At `commit`, or else at the newest.
    fn download(
        &self,
        file: &str,
        commit: Option<String>,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> HFResult<PathBuf> {
        let (name, mut size) = (file.to_owned(), None);
        let fetch = move |files: Files, events| {
            let request = files.download_file().filename(name).force_download(commit.is_none());
            request.maybe_revision(commit).progress(events).send()
        };
        let path = self.watch(fetch, &mut |done, total| {
            size = size.or(Some(total)).filter(|&size| size > 0);
            progress(Download { file, done, total: size });
        })?;
        // The client stores the body of a refusal as if it were the file, for every later reader.
        let length = path.metadata()?.len();
        if size.is_some_and(|size| size != length) {
            fs::remove_file(path.canonicalize()?)?;
            let cause = format!("{length} bytes came, which is not the announced size; try again");
            return Err(HFError::Other(cause));
        }
        Ok(path)
    }

    /// Runs `request` on a thread, since the client has no timeout for a file's description, and
    /// reports progress only to a callback that may outlive the caller's.
    fn watch<T: Send + 'static>(
        &self,
        request: impl FnOnce(Files, Events) -> HFResult<T> + Send + 'static,
        progress: &mut dyn FnMut(u64, u64),
    ) -> HFResult<T> {
        let (files, (sender, events)) = (self.files.clone(), mpsc::channel());
        let thread = std::thread::Builder::new().spawn(|| request(files, Events(sender)))?;
        match events.recv_timeout(self.metadata_timeout) {
            Err(RecvTimeoutError::Timeout) => {
                let cause = "it gave no answer within HF_HUB_ETAG_TIMEOUT";
                return Err(HFError::Other(format!(
                    "the hub cannot be reached ({cause}); {UNREACHABLE}"
                )));
            }
            first => {
                first.into_iter().chain(events).for_each(|(done, total)| progress(done, total))
            }
        }
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

type Files = HFRepositorySync<RepoTypeModel>;

/// Passes on the bytes that have come, and those that are expected.
struct Events(Sender<(u64, u64)>);

impl ProgressHandler for Events {
    fn on_progress(&self, event: &ProgressEvent) {
        let counts = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                Some((0, *total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.first().map(|file| (file.bytes_completed, file.total_bytes))
            }
            _ => None,
        };
        // Nobody listens after a timeout.
        let _ = counts.map(|counts| self.0.send(counts));
    }
}

fn folder_of(file: PathBuf) -> PathBuf {
    file.parent().map(Path::to_owned).unwrap_or_default()
}

fn explain(error: &HFError) -> String {
    const TOKEN: &str = "set HF_TOKEN to a token that has access";
    match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => {
            match context.error_code.as_deref() {
                Some("GatedRepo") => {
                    format!(
                        "the hub says that it is gated: accept its terms on its page, and {TOKEN}"
                    )
                }
                _ => format!(
                    "the hub refused it ({}), so it is misspelt, private or gated: check the name, \
                     and {TOKEN}",
                    context.status
                ),
            }
        }
        HFError::RateLimited { retry_after: Some(wait), context } => {
            format!("the hub answered {}; try again in {} s", context.status, wait.as_secs())
        }
        HFError::Http { context } | HFError::RateLimited { context, .. } => {
            format!("the hub answered {}; try again later", context.status)
        }
        HFError::Request { source, .. } => {
            let cause = std::iter::successors(source.source(), |&it| it.source()).last();
            let cause = cause.map_or(source.to_string(), ToString::to_string);
            format!("the hub cannot be reached ({cause}); {UNREACHABLE}")
        }
        HFError::MalformedResponse { .. } | HFError::Url(_) => {
            format!(
                "the server does not answer as a model hub ({error}); check HF_ENDPOINT and any proxy"
            )
        }
        HFError::Io(cause) => {
            format!("the model cache cannot be written ({cause}); HF_HOME moves it")
        }
        HFError::CacheLockTimeout { .. } => {
            "another process is downloading it; wait for that".into()
        }
        other => other.to_string(),
    }
}
