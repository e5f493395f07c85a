//! The environment variables of the hub's own client, with its precedence.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use ureq::Proxy;

pub(super) struct Settings {
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) proxy: Option<Proxy>,
    /// How long the hub may take to describe a file.
    pub(super) metadata_timeout: Duration,
    /// How long it may take to start sending one.
    pub(super) download_timeout: Duration,
}

impl Settings {
    pub(super) fn from_environment() -> Self {
        Self {
            proxy: Proxy::try_from_env(),
            ..Self::from_variables(|name| std::env::var(name).ok())
        }
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&str]| {
            names.iter().find_map(|name| lookup(name).filter(|value| !value.trim().is_empty()))
        };
        let user_home = std::env::home_dir().unwrap_or_default();
        let path = |names: &[&str]| {
            first(names).map(|path| match path.strip_prefix("~/") {
                Some(rest) => user_home.join(rest),
                None => PathBuf::from(path),
            })
        };
        let flag = |names: &[&str]| {
            first(names)
                .is_some_and(|on| matches!(&*on.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let timeout = |name: &str| {
            let seconds = first(&[name]).and_then(|seconds| seconds.parse().ok());
            Duration::from_secs(seconds.unwrap_or(10).clamp(1, 3600))
        };

        let home = path(&["HF_HOME"]).unwrap_or_else(|| {
            path(&["XDG_CACHE_HOME"]).unwrap_or(user_home.join(".cache")).join("huggingface")
        });
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"))).ok()
        });
        let endpoint = first(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            token: token
                .map(|token| token.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty() && !flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxy: None,
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

/// Leaves the token out.
impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Settings").field("cache", &self.cache).finish_non_exhaustive()
    }
}
