//! The environment variables of the hub's own client, with its precedence.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use oxiri::Iri;
use ureq::Proxy;

use crate::{Error, Result};

/// In the HTTP client's order of precedence.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub(crate) struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub proxy: Option<Proxy>,
    /// How long the hub may take to describe a file.
    pub metadata_timeout: Duration,
    /// How long a download may bring nothing.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let settings = Self::from_variables(&|name| std::env::var_os(name))?;
        Ok(Self { proxy: Proxy::try_from_env(), ..settings })
    }

    pub fn from_variables(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(lookup);
        let home = variables.path(&["HF_HOME"]).unwrap_or_else(|| {
            let caches = variables.path(&["XDG_CACHE_HOME"]);
            caches.unwrap_or(user_home().join(".cache")).join("huggingface")
        });
        let offline = variables.flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])?;
        if !offline {
            let expected = "a URL such as http://proxy:3128";
            variables.parse(&PROXY_VARIABLES, expected, |it| Proxy::new(it).ok())?;
        }
        let endpoint =
            variables.parse(&["HF_ENDPOINT"], "a URL that starts with https://", |it| {
                let url = Iri::parse(it).ok()?;
                let is_web = ["http", "https"].contains(&url.scheme()) && url.authority().is_some();
                is_web.then(|| it.trim_end_matches('/').to_owned())
            })?;
        let token = match variables.flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])? || offline {
            true => None,
            false => variables.token(home.join("token"))?,
        };
        let cache = variables.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
        Ok(Self {
            endpoint: endpoint.unwrap_or("https://huggingface.co".into()),
            cache: cache.unwrap_or(home.join("hub")),
            token,
            offline,
            proxy: None,
            metadata_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

/// Each method takes the first of its names that is set and not blank.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn first<'n>(&self, names: &[&'n str]) -> Option<(&'n str, OsString)> {
        let mut set = names.iter().filter_map(|&name| Some((name, self.0(name)?)));
        set.find(|(_, value)| !value.as_encoded_bytes().trim_ascii().is_empty())
    }

    /// The refusal leaves the value out, since it may hold a password.
    fn parse<T>(
        &self,
        names: &[&str],
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some((name, value)) = self.first(names) else { return Ok(None) };
        value.to_str().and_then(|it| parse(it.trim())).map(Some).ok_or_else(|| {
            Error::Hub(format!("the variable {name} must be {expected}; correct it or unset it"))
        })
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = PathBuf::from(self.first(names)?.1);
        Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
    }

    fn flag(&self, names: &[&str]) -> Result<bool> {
        let value = self.parse(names, "1 or 0", |it| match &*it.to_lowercase() {
            "1" | "on" | "yes" | "true" => Some(true),
            "0" | "off" | "no" | "false" => Some(false),
            _ => None,
        })?;
        Ok(value.unwrap_or(false))
    }

    fn timeout(&self, name: &str) -> Result<Duration> {
        let seconds = self.parse(&[name], "a number of seconds, such as 30", |it| {
            it.parse().ok().filter(|seconds| (0.0..f64::INFINITY).contains(seconds))
        })?;
        Ok(Duration::from_secs_f64(seconds.unwrap_or(10.0).clamp(1.0, 3600.0)))
    }

    fn token(&self, usual_file: PathBuf) -> Result<Option<String>> {
        let one_word = |it: &str| it.bytes().all(|it| it.is_ascii_graphic()).then(|| it.to_owned());
        let given = self.parse(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"], "one token", one_word)?;
        let file = self.path(&["HF_TOKEN_PATH"]).unwrap_or(usual_file);
        // In a shared cache the file may be another user's.
        if given.is_some() || std::fs::File::open(&file).is_err() {
            return Ok(given);
        }
        let text = kvferry_files::read_text(&file, 1, "it must hold one token");
        let text = text.map_err(Error::io("read the token in", &file))?;
        let token = one_word(text.trim()).ok_or_else(|| {
            Error::Hub(format!("{} must hold one token; correct it or remove it", file.display()))
        })?;
        Ok(Some(token).filter(|token| !token.is_empty()))
    }
}

/// Leaves the token out.
impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Settings").field("cache", &self.cache).finish_non_exhaustive()
    }
}
