//! Fetches a repository's files from the hub, all at one commit.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Download;
use super::cache::{Cache, write_error};
use super::settings::Settings;
use crate::{Error, Result};

/// The client has no timeout for a stalled body, only for a whole one. So a download that can be
/// resumed is cut off this often, and goes on for as long as each part brings something.
const PART_TIME: Duration = Duration::from_secs(60);

/// A renamed repository redirects within the hub.
const MOST_REDIRECTS: usize = 5;

#[derive(Debug)]
pub(super) struct Repository {
    name: String,
    settings: Settings,
    agent: Agent,
    cache: Cache,
    commit: String,
    /// Why only the cache is used.
    offline_reason: Option<String>,
}

/// What the hub says of a file before it is downloaded.
struct Remote {
    url: String,
    commit: String,
    etag: String,
    size: Option<u64>,
    resumable: bool,
}

pub(super) fn is_repository_name(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_plain_name)
}

/// Safe as one part of a path or of a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Repository {
    /// Finds the newest commit, or the newest cached one if the hub does not serve it.
    pub(super) fn open(name: &str, settings: Settings) -> Result<Self> {
        #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kvferry/", env!("CARGO_PKG_VERSION")))
            .proxy(settings.proxy.clone())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)));
        let mut this = Self {
            name: name.to_owned(),
            cache: Cache::new(&settings.cache, name),
            settings,
            agent: agent.build().into(),
            commit: "main".to_owned(),
            offline_reason: None,
        };
        let newest = match this.settings.offline {
            true => Err(Error::Hub("HF_HUB_OFFLINE forbids a download; unset it".to_owned())),
            false => this.describe("config.json"),
        };
        match (newest, this.cache.newest_commit()) {
            (Ok(Some(config)), _) => {
                this.commit.clone_from(&config.commit);
                this.store("config.json", &config, &mut |_| {})?;
                this.cache.set_newest_commit(&this.commit)?;
            }
            (Ok(None), _) => {
                return Err(Error::NotFound(format!(
                    "there is no folder {name:?}, and the hub has no model of that name with a \
                     config.json; check the spelling"
                )));
            }
            (Err(reason), Some(commit)) => {
                this.commit = commit;
                this.offline_reason = Some(reason.to_string());
            }
            (Err(reason), None) => {
                return Err(Error::Hub(format!(
                    "the model {name:?} is not a folder and not in the cache, and {reason}"
                )));
            }
        }
        Ok(this)
    }

    pub(super) fn commit(&self) -> &str {
        &self.commit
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
        let path = self.cache.snapshot(&self.commit, file);
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.offline_reason.is_some() || self.cache.is_known_absent(&self.commit, file) {
            return Ok(None);
        }
        let Some(remote) = self.describe(file)? else {
            self.cache.note_absent(&self.commit, file);
            return Ok(None);
        };
        self.store(file, &remote, progress)?;
        Ok(Some(path))
    }

    fn describe(&self, file: &str) -> Result<Option<Remote>> {
        let Settings { endpoint, metadata_timeout, .. } = &self.settings;
        let mut url = format!("{endpoint}/{}/resolve/{}/{file}", self.name, self.commit);
        for _ in 0..=MOST_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0);
            let response = self.send(request.timeout_global(Some(*metadata_timeout)).build())?;
            let status = response.status();
            if status == 404 {
                return Ok(None);
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(&response));
            }
            let named = |name| header(&response, name).filter(|value| is_plain_name(value));
            let etag = named("x-linked-etag").or(named("etag"));
            // A redirect to the storage servers carries the description; one within the hub may not.
            if let (Some(commit), Some(etag)) = (named("x-repo-commit"), etag) {
                let length = header(&response, "content-length").filter(|_| status.is_success());
                let size = header(&response, "x-linked-size").or(length);
                return Ok(Some(Remote {
                    url,
                    commit: commit.to_owned(),
                    etag: etag.to_owned(),
                    size: size.and_then(|size| size.parse().ok()),
                    resumable: header(&response, "accept-ranges") == Some("bytes"),
                }));
            }
            let origin: Vec<_> = endpoint.split('/').take(3).collect();
            match header(&response, "location") {
                Some(path) if path.starts_with('/') => url = origin.join("/") + path,
                _ => break,
            }
        }
        Err(Error::Hub(format!(
            "the server at {endpoint} does not answer as a model hub; check HF_ENDPOINT and any proxy"
        )))
    }

    fn store(
        &self,
        file: &str,
        remote: &Remote,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<()> {
        let snapshot = self.cache.snapshot(&self.commit, file);
        if snapshot.is_file() {
            return Ok(());
        }
        self.cache.store(&remote.etag, &snapshot, |partial, path| {
            let mut report = |done| progress(Download { file, done, total: remote.size });
            let length = |partial: &File| partial.metadata().map_or(0, |metadata| metadata.len());
            loop {
                let before = length(partial);
                let outcome = self.download_rest(remote, before, partial, path, &mut report);
                let after = length(partial);
                let cause = match outcome {
                    Ok(()) if remote.size.is_none_or(|size| size == after) => return Ok(()),
                    Ok(()) => format!("{after} bytes came, which is not the announced size"),
                    Err(Error::Hub(_)) if remote.resumable && after > before => continue,
                    Err(Error::Hub(cause)) => cause,
                    Err(other) => return Err(other),
                };
                return Err(Error::Hub(format!(
                    "the download of {file:?} failed: {cause}; a new run resumes it"
                )));
            }
        })
    }

    fn download_rest(
        &self,
        remote: &Remote,
        mut done: u64,
        partial: &mut File,
        path: &Path,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let mut request = self.agent.get(&remote.url);
        if done > 0 && remote.size.is_some_and(|size| done < size) {
            request = request.header("range", format!("bytes={done}-"));
        }
        let request = request
            .config()
            .timeout_recv_response(Some(self.settings.download_timeout))
            .timeout_recv_body(remote.resumable.then_some(PART_TIME));
        let response = self.send(request.build())?;
        match response.status().as_u16() {
            206 => {}
            200 => {
                partial.set_len(0).map_err(write_error(path))?;
                done = 0;
            }
            _ => return Err(self.refusal(&response)),
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        loop {
            report(done);
            match body.read(&mut buffer).map_err(|cause| Error::Hub(cause.to_string()))? {
                0 => return Ok(()),
                count => {
                    partial.write_all(&buffer[..count]).map_err(write_error(path))?;
                    done += count as u64;
                }
            }
        }
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        request.call().map_err(|cause| {
            Error::Hub(format!(
                "the hub at {} cannot be reached ({cause}); check the network, HTTPS_PROXY and \
                 SSL_CERT_FILE, or give a local folder",
                self.settings.endpoint
            ))
        })
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (status, page) =
            (response.status(), format!("{}/{}", self.settings.endpoint, self.name));
        let token = match self.settings.token {
            Some(_) => "check that the token in HF_TOKEN or the token file has access",
            None => "set HF_TOKEN to an access token",
        };
        Error::Hub(match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                format!("the hub says that it is gated: accept its terms at {page}, and {token}")
            }
            (_, 401 | 403) => format!(
                "the hub refused it ({status}), so it is misspelt, private or gated: check \
                 {page}, and {token}"
            ),
            _ => format!("the hub answered {status}; try again later"),
        })
    }
}

/// A header's value, without the quotes of an entity tag.
fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?;
    Some(value.trim_start_matches("W/").trim_matches('"'))
}
