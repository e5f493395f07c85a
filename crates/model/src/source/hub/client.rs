//! The requests to the hub.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oxiri::{Iri, IriRef};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::write_error;
use super::settings::Settings;
use crate::{Error, Result};

const MOST_REDIRECTS: usize = 10;
/// Statuses that say "try again", and the seconds to wait before each try unless the answer says.
const BUSY: [u16; 5] = [429, 500, 502, 503, 504];
const BACKOFF_S: [u64; 5] = [0, 1, 2, 4, 8];
const LONGEST_WAIT_S: u64 = 60;

#[derive(Debug)]
pub(super) struct Client {
    repository: String,
    settings: Settings,
    agent: Agent,
}

pub(super) enum Lookup {
    Found(Remote),
    /// A proxy or a mirror may answer 404 for a file that exists. Only the hub's code is certain.
    Missing {
        is_certain: bool,
    },
}

/// What the hub says of a file before it is downloaded.
pub(super) struct Remote {
    url: String,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

/// Safe as one part of a path or of a URL.
pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Client {
    pub fn new(repository: &str, settings: Settings) -> Self {
        #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes of C to every build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kvferry/", env!("CARGO_PKG_VERSION")))
            .proxy(settings.proxy.clone())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)));
        Self { repository: repository.into(), settings, agent: agent.build().into() }
    }

    pub fn look_up(&self, revision: &str, file: &str, retries: bool) -> Result<Lookup> {
        let Settings { endpoint, metadata_timeout, .. } = &self.settings;
        let url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.repository);
        let head = |url: &str| {
            self.agent.head(url).config().timeout_global(Some(*metadata_timeout)).build()
        };
        // The redirect to the storage servers carries the description. Others do not.
        let response = self.follow(&url, head, retries, |it| description(it).is_some())?;
        let status = response.status();
        if status == 404 {
            let is_certain = header(&response, "x-error-code") == Some("EntryNotFound");
            return Ok(Lookup::Missing { is_certain });
        } else if !status.is_success() && !status.is_redirection() {
            return Err(self.refusal(&response));
        }
        let (commit, etag) = description(&response).ok_or_else(|| self.not_a_hub())?;
        let length = header(&response, "content-length").filter(|_| status.is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|it| it.parse().ok());
        Ok(Lookup::Found(Remote { url, commit: commit.into(), etag: etag.into(), size }))
    }

    /// Completes `partial`, for as long as each attempt gets further than the last.
    pub fn download(
        &self,
        remote: &Remote,
        partial: &mut File,
        path: &Path,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let length = |partial: &File| partial.metadata().map_or(0, |metadata| metadata.len());
        loop {
            let before = length(partial);
            let outcome = self.download_rest(remote, before, partial, path, report);
            let after = length(partial);
            match outcome {
                Err(Error::Hub(_))
                    if remote.size.is_some_and(|it| before < after && after < it) => {}
                Ok(()) if remote.size.is_some_and(|size| size != after) => {
                    let cause = format!("{after} bytes came, which is not the announced size");
                    return Err(Error::Hub(cause));
                }
                outcome => return outcome,
            }
        }
    }

    fn download_rest(
        &self,
        remote: &Remote,
        mut done: u64,
        partial: &mut File,
        path: &Path,
        report: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let patience = Some(self.settings.download_timeout);
        let get = |url: &str| {
            let request = self.agent.get(url).config().timeout_per_read(patience).build();
            match remote.size.is_some_and(|size| (1..size).contains(&done)) {
                true => request.header("range", format!("bytes={done}-")),
                false => request,
            }
        };
        let response = self.follow(&remote.url, get, true, |_| false)?;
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

    /// Follows redirects until there is none, or `is_final` accepts one.
    fn follow(
        &self,
        url: &str,
        request: impl Fn(&str) -> RequestBuilder<WithoutBody>,
        retries: bool,
        is_final: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let hub = Iri::parse_unchecked(url);
        let mut url = Iri::parse_unchecked(url.to_owned());
        for _ in 0..=MOST_REDIRECTS {
            // The token is for the hub alone.
            let is_hub = (url.scheme(), url.authority()) == (hub.scheme(), hub.authority());
            let token = self.settings.token.as_deref().filter(|_| is_hub);
            let response = self.send(|| request(url.as_str()), token, retries)?;
            match header(&response, "location") {
                Some(next) if response.status().is_redirection() && !is_final(&response) => {
                    url = url.resolve_unchecked(&IriRef::parse_unchecked(next));
                }
                _ => return Ok(response),
            }
        }
        Err(self.not_a_hub())
    }

    fn send(
        &self,
        request: impl Fn() -> RequestBuilder<WithoutBody>,
        token: Option<&str>,
        retries: bool,
    ) -> Result<Response<Body>> {
        let mut pauses = BACKOFF_S.into_iter().filter(|_| retries);
        loop {
            let mut request = request();
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|cause| {
                Error::Hub(format!(
                    "the hub at {} cannot be reached ({cause}); check the network, HTTPS_PROXY and \
                     SSL_CERT_FILE, or give a local folder",
                    self.settings.endpoint
                ))
            })?;
            let asked = header(&response, "retry-after").and_then(|it| it.parse().ok());
            match pauses.next().map(|usual| asked.unwrap_or(usual)) {
                Some(pause @ ..=LONGEST_WAIT_S) if BUSY.contains(&response.status().as_u16()) => {
                    std::thread::sleep(Duration::from_secs(pause));
                }
                _ => return Ok(response),
            }
        }
    }

    fn not_a_hub(&self) -> Error {
        Error::Hub(format!(
            "the server at {} does not answer as a model hub; check HF_ENDPOINT and any proxy",
            self.settings.endpoint
        ))
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (status, page) =
            (response.status(), format!("{}/{}", self.settings.endpoint, self.repository));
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

/// The file's commit and entity tag.
fn description(response: &Response<Body>) -> Option<(&str, &str)> {
    let named = |name| {
        let value = header(response, name)?.trim_start_matches("W/").trim_matches('"');
        is_plain_name(value).then_some(value)
    };
    named("x-repo-commit").zip(named("x-linked-etag").or(named("etag")))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
