//! A running vLLM or SGLang server, as a client sees it.

mod handover;

use std::time::Duration;

pub(crate) use handover::{Handover, random_prompt};
use serde_json::Value;

const CONNECT_TIME: Duration = Duration::from_secs(10);
pub(crate) const REQUEST_TIME: Duration = Duration::from_secs(3600);

/// Why a server cannot be used. It names the server.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ServerError(pub(crate) String);

type Result<T> = std::result::Result<T, ServerError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framework {
    Vllm,
    Sglang,
}

impl Framework {
    pub fn name(self) -> &'static str {
        if self == Self::Vllm { "vLLM" } else { "SGLang" }
    }
}

#[derive(Clone)]
pub(crate) struct Server {
    agent: ureq::Agent,
    api_key: Option<String>,
    pub url: String,
    pub framework: Framework,
    pub model: String,
    /// The longest prompt that leaves it room to answer.
    pub most_tokens: u64,
    /// What SGLang says of its flags.
    pub flags: Value,
}

/// One line of a server's `/metrics`.
pub(crate) struct Sample {
    labels: String,
    pub value: f64,
}

impl Sample {
    /// For labels whose values have no quotes.
    pub fn label(&self, name: &str) -> &str {
        let after = self.labels.split_once(&format!(",{name}=\"")).map_or("", |it| it.1);
        after.split('"').next().unwrap_or_default()
    }
}

impl Server {
    /// `url` is its root.
    pub fn find(url: &str, api_key: Option<&str>) -> Result<Self> {
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let settings =
            settings.timeout_connect(Some(CONNECT_TIME)).timeout_global(Some(REQUEST_TIME));
        let root = url.trim().trim_end_matches('/').trim_end_matches("/v1");
        let mut server = Self {
            agent: settings.build().into(),
            api_key: api_key.map(Into::into),
            url: if root.contains("://") { root.into() } else { format!("http://{root}") },
            framework: Framework::Vllm,
            model: String::new(),
            most_tokens: 0,
            flags: Value::Null,
        };
        let listing = server.json("/v1/models", None)?;
        let first = &listing["data"][0];
        let found = first["id"].as_str().zip(first["max_model_len"].as_u64());
        let (model, context) =
            found.ok_or_else(|| server.fault("lists no model as vLLM and SGLang do"))?;
        (server.model, server.most_tokens) = (model.into(), context.saturating_sub(1));
        if first["owned_by"] == "sglang" {
            (server.framework, server.flags) =
                (Framework::Sglang, server.json("/server_info", None)?);
            let limit = server.flags["max_req_input_len"].as_u64().unwrap_or(context);
            server.most_tokens = server.most_tokens.min(limit.saturating_sub(1));
        }
        Ok(server)
    }

    /// Refuses a server of another framework.
    pub fn check_pairs_with(&self, other: &Self) -> Result<()> {
        if self.framework == other.framework {
            return Ok(());
        }
        let (ours, theirs) = (self.framework.name(), other.framework.name());
        Err(self.fault(&format!("runs {ours}, and {} runs {theirs}; run one on both", other.url)))
    }

    /// The series of each metric, whose name follows the framework's prefix.
    pub fn metrics<const N: usize>(&self, names: [&str; N]) -> Result<[Vec<Sample>; N]> {
        let text = self.call("/metrics", None)?;
        Ok(names.map(|name| {
            let start = format!("{}:{name}{{", self.framework.name().to_lowercase());
            let sample = |line: &str| {
                let (labels, value) = line.strip_prefix(&start)?.rsplit_once(' ')?;
                Some(Sample { labels: format!(",{labels}"), value: value.parse().ok()? })
            };
            text.lines().filter_map(sample).collect()
        }))
    }

    pub fn json(&self, path: &str, body: Option<&Value>) -> Result<Value> {
        let answer = serde_json::from_str(&self.call(path, body)?).ok().filter(Value::is_object);
        answer.ok_or_else(|| self.fault(&format!("answered {path} with no JSON object")))
    }

    fn call(&self, path: &str, body: Option<&Value>) -> Result<String> {
        let mut request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}{path}", self.url))
            .header("Content-Type", "application/json");
        if let Some(key) = &self.api_key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        let exchange = || {
            let mut answer =
                self.agent.run(request.body(body.map(Value::to_string).unwrap_or_default())?)?;
            Ok::<_, ureq::Error>((answer.status(), answer.body_mut().read_to_string()?))
        };
        match exchange() {
            Ok((status, text)) if status.is_success() => Ok(text),
            Ok((status, text)) => {
                Err(self.fault(&format!("answered {path} with {status}: {text:.700}")))
            }
            Err(error) => Err(self.fault(&format!("cannot be reached ({error}); is it up?"))),
        }
    }

    pub fn fault(&self, what: &str) -> ServerError {
        ServerError(format!("{} {what}", self.url))
    }
}
