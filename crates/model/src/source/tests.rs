//! The hub client against a stand-in hub on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::checkpoint::Checkpoint;

const NAME: &str = "team/model";
const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";
const CONTENT: &str = "0123456789abcdefghij";
const TINY_CONFIG: &str = r#"{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 2,
    "intermediate_size": 2, "num_attention_heads": 1, "vocab_size": 2}"#;

#[derive(Default)]
struct Behaviour {
    commit: &'static str,
    /// Answers everything with this status and these headers.
    refusal: Option<&'static str>,
    token: Option<&'static str>,
    /// Closes the connection after this many bytes of the weights.
    cut_after: Option<usize>,
    /// Keeps it open instead, and sends no more.
    stalls: bool,
    /// The storage server refuses, though the hub has described the file.
    storage_refuses: bool,
    /// Answers this many of every three requests with 429.
    throttles: usize,
    /// The method and path of each request.
    log: Vec<String>,
}

impl Behaviour {
    fn answer(&mut self, method: &str, path: &str, headers: &BTreeMap<String, String>) -> String {
        self.log.push(format!("{method} {path}"));
        let reply = |head: &str, body: &str, sent: usize| {
            let length = body.len();
            let body = if method == "GET" { &body[..sent.min(length)] } else { "" };
            format!(
                "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
            )
        };
        let Self { commit, .. } = *self;
        let bearer = headers.get("authorization").and_then(|value| value.strip_prefix("Bearer "));
        if let Some(refusal) = self.refusal {
            return reply(refusal, "", 0);
        }
        let asked = self.log.iter().filter(|it| !it.ends_with("/storage")).count();
        if path != "/storage" && (asked - 1) % 3 < self.throttles {
            return reply("429 Too Many Requests\r\nretry-after: 0", "", 0);
        }
        if path == "/storage" {
            return match self.storage_refuses {
                true => reply("403 Forbidden", "expired", usize::MAX),
                false => reply("200 OK", CONTENT, self.cut_after.unwrap_or(usize::MAX)),
            };
        }
        if self.token.is_some() && bearer != self.token {
            return reply("401 Unauthorized\r\nx-error-code: GatedRepo", "", 0);
        }
        if let Some(rest) = path.strip_prefix("/old/name") {
            return reply(&format!("307 Moved\r\nlocation: /{NAME}{rest}"), "", 0);
        }
        match path.rsplit('/').next() {
            Some("config.json") if headers.contains_key("if-none-match") => {
                reply("304 Not Modified", "", 0)
            }
            Some("config.json") => {
                let head = format!("200 OK\r\nx-repo-commit: {commit}\r\netag: W/\"c0f\"");
                reply(&head, TINY_CONFIG, usize::MAX)
            }
            Some(WEIGHTS) => {
                let head = format!(
                    "302 Found\r\nlocation: http://{}/storage\r\nx-repo-commit: {commit}\r\nx-linked-etag: \
                     \"beef\"\r\nx-linked-size: {}\r\naccept-ranges: bytes",
                    headers["host"],
                    CONTENT.len()
                );
                reply(&head, "", 0)
            }
            _ => reply(&format!("404 Not Found\r\nx-repo-commit: {commit}"), "", 0),
        }
    }
}

struct Hub {
    endpoint: String,
    behaviour: Arc<Mutex<Behaviour>>,
    home: TempDir,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let behaviour = Arc::new(Mutex::new(Behaviour { commit: FIRST, ..Behaviour::default() }));
        let shared = behaviour.clone();
        std::thread::spawn(move || {
            listener.incoming().take(100).for_each(|stream| serve(&stream.unwrap(), &shared));
        });
        Self { endpoint, behaviour, home: tempfile::tempdir().unwrap() }
    }

    fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.behaviour.lock().unwrap()
    }

    fn resolve(&self, name: &str, variables: &[(&str, &str)]) -> Result<Source> {
        let token = variables.iter().find(|it| it.0 == "HF_TOKEN").map_or("none", |it| it.1);
        let client = hf_hub::HFClient::builder()
            .endpoint(&self.endpoint)
            .cache_dir(self.home.path().join("hub"))
            .token(token)
            .retry_base_delay(Duration::from_millis(1));
        Source::resolve_with(name, || Ok(Settings { client, ..settings(variables)? }))
    }

    fn weights(&self, variables: &[(&str, &str)]) -> Result<String> {
        let files = self.resolve(NAME, variables)?.weights(&mut |_| {})?;
        Ok(fs::read_to_string(&files[0]).unwrap())
    }

    fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.behaviour().log)
    }
}

fn serve(mut stream: &TcpStream, behaviour: &Mutex<Behaviour>) {
    let mut lines = BufReader::new(stream).lines().map(|line| line.unwrap());
    let request = lines.next().unwrap();
    let header =
        |line: String| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.to_owned()));
    let (headers, request) =
        (lines.map_while(header).collect(), request.split(' ').collect::<Vec<_>>());
    let answer = behaviour.lock().unwrap().answer(request[0], request[1], &headers);
    stream.write_all(answer.as_bytes()).unwrap();
    if behaviour.lock().unwrap().stalls {
        // Until the client gives up.
        let _ = std::io::copy(&mut stream, &mut std::io::sink());
    }
}

fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::from_variables(&|name| {
        variables.iter().find(|(known, _)| *known == name).map(|&(_, value)| value.into())
    })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn files_land_in_the_usual_layout_and_weights_only_on_demand() {
    let hub = Hub::start();
    let source = hub.resolve(NAME, &[]).unwrap();
    assert_eq!(source.revision(), Some(FIRST));
    assert_eq!(source.config_json().unwrap()["model_type"], "llama");
    assert!(hub.take_log().iter().all(|request| request.ends_with("config.json")));

    let mut last = None;
    let files = source.weights(&mut |now| last = Some((now.done, now.total))).unwrap();
    let folder = hub.home.path().join("hub/models--team--model");
    assert_eq!(files, [folder.join("snapshots").join(FIRST).join(WEIGHTS)]);
    assert_eq!(fs::read_link(&files[0]).unwrap(), Path::new("../../blobs/beef"));
    assert_eq!(fs::read_to_string(&files[0]).unwrap(), CONTENT);
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), FIRST);
    assert_eq!(last, Some((20, Some(20))));
}

#[test]
fn a_second_run_asks_only_for_the_commit() {
    let hub = Hub::start();
    let run = || {
        hub.weights(&[]).unwrap();
        assert_says(hub.resolve(NAME, &[]).unwrap().chat_template(), &["no chat template"]);
        hub.take_log()
    };
    run();
    assert_eq!(run(), ["HEAD /team/model/resolve/main/config.json"; 2]);
}

#[test]
fn a_new_commit_is_seen_though_the_config_is_the_same_and_reuses_unchanged_weights() {
    let hub = Hub::start();
    hub.weights(&[]).unwrap();
    hub.take_log();
    hub.behaviour().commit = SECOND;
    assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
    assert_eq!(hub.resolve(NAME, &[]).unwrap().revision(), Some(SECOND));
    assert!(!hub.take_log().iter().any(|request| request.contains("/storage")));
}

#[test]
fn a_damaged_download_is_replaced_once_the_named_file_is_deleted() {
    let hub = Hub::start();
    let files = hub.resolve(NAME, &[]).unwrap().weights(&mut |_| {}).unwrap();
    fs::write(&files[0], "cut").unwrap();
    let config = Config::from_json(serde_json::from_str(TINY_CONFIG).unwrap()).unwrap();
    let blob = files[0].canonicalize().unwrap();
    assert_says(Checkpoint::open(&files, None, &config), &[&format!("delete {}", blob.display())]);
    fs::remove_file(blob).unwrap();
    assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
}

#[test]
fn a_renamed_repository_is_followed() {
    assert_eq!(Hub::start().resolve("old/name", &[]).unwrap().revision(), Some(FIRST));
}

#[test]
fn offline_uses_the_cache_and_sends_nothing() {
    let (hub, offline) = (Hub::start(), [("HF_HUB_OFFLINE", "True")]);
    assert_says(hub.weights(&offline), &[NAME, "not in the cache", "HF_HUB_OFFLINE"]);
    hub.resolve(NAME, &[]).unwrap();
    assert_says(hub.weights(&offline), &["the cache has no model.safetensors", "HF_HUB_OFFLINE"]);
    hub.weights(&[]).unwrap();
    hub.take_log();
    assert_eq!(hub.weights(&offline).unwrap(), CONTENT);
    assert_eq!(hub.take_log(), [""; 0]);
}

#[test]
fn a_failing_hub_falls_back_on_the_cache() {
    let hub = Hub::start();
    hub.weights(&[]).unwrap();
    hub.behaviour().refusal = Some("503 Unavailable\r\nretry-after: 0");
    assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
    assert_says(hub.resolve("team/other", &[]), &["503", "try again"]);
}

#[test]
fn missing_models_and_strange_servers_are_explained() {
    let hub = Hub::start();
    for (refusal, words) in [
        ("404 Not Found", [NAME, "spelling"]),
        ("401 Unauthorized", ["misspelt, private or gated", "HF_TOKEN"]),
        ("200 OK", ["not answer as a model hub", "HF_ENDPOINT"]),
        ("nonsense", ["cannot be reached", "local folder"]),
    ] {
        hub.behaviour().refusal = Some(refusal);
        assert_says(hub.resolve(NAME, &[]), &words);
    }
}

#[test]
fn a_gated_model_needs_the_token() {
    let hub = Hub::start();
    hub.behaviour().token = Some("right");
    assert_says(hub.weights(&[]), &["gated", "accept its terms", "set HF_TOKEN"]);
    assert_eq!(hub.weights(&[("HF_TOKEN", "right")]).unwrap(), CONTENT);
}

#[test]
fn a_download_that_is_cut_stalls_or_is_refused_leaves_no_file_that_looks_whole() {
    for (cut_after, stalls) in [(Some(8), false), (Some(8), true), (None, false)] {
        let (hub, storage_refuses) = (Hub::start(), cut_after.is_none());
        let sound = || Behaviour { commit: FIRST, ..Behaviour::default() };
        *hub.behaviour() = Behaviour { cut_after, stalls, storage_refuses, ..sound() };
        assert_says(hub.weights(&[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]), &["download", WEIGHTS]);
        assert_says(hub.weights(&[("HF_HUB_OFFLINE", "1")]), &["the cache has no"]);
        *hub.behaviour() = sound();
        assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
    }
}

#[test]
fn a_silent_hub_is_given_up() {
    let mut hub = Hub::start();
    hub.weights(&[]).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.endpoint = format!("http://{}", silent.local_addr().unwrap());
    let patience = [("HF_HUB_ETAG_TIMEOUT", "1")];
    assert_eq!(hub.weights(&patience).unwrap(), CONTENT);
    assert_says(
        hub.resolve("team/other", &patience),
        &["cannot be reached", "HF_HUB_ETAG_TIMEOUT"],
    );
}

#[test]
fn an_unwritable_cache_is_named() {
    let hub = Hub::start();
    fs::write(hub.home.path().join("hub"), "a file").unwrap();
    assert_says(hub.resolve(NAME, &[]), &["model cache", "HF_HOME"]);
}

#[test]
fn a_404_that_is_not_the_hubs_own_is_not_remembered() {
    let hub = Hub::start();
    let source = hub.resolve(NAME, &[]).unwrap();
    for refusal in ["404 Not Found", "404 Not Found\r\nx-error-code: RevisionNotFound"] {
        hub.behaviour().refusal = Some(refusal);
        assert_says(source.weights(&mut |_| {}), &["has no"]);
        assert_eq!(hub.resolve(NAME, &[]).unwrap().revision(), Some(FIRST));
    }
    hub.behaviour().refusal = None;
    assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let hub = Hub::start();
    hub.behaviour().throttles = 2;
    assert_eq!(hub.weights(&[]).unwrap(), CONTENT);
    hub.behaviour().throttles = 3;
    assert_says(hub.resolve("team/other", &[]), &["429", "try again in 0 s"]);
}

#[test]
fn a_malformed_variable_is_refused_by_name() {
    let with = |variable| settings(&[variable]);
    for variable in [
        ("HF_HUB_OFFLINE", "ture"),
        ("TRANSFORMERS_OFFLINE", "2"),
        ("HF_HUB_ETAG_TIMEOUT", "10s"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "nan"),
    ] {
        assert_says(with(variable).map(drop), &[variable.0, "unset it"]);
    }
    assert_eq!(with(("HF_HUB_ETAG_TIMEOUT", " 2.5 ")).unwrap().metadata_timeout.as_millis(), 2500);
    assert!(!with(("HF_HUB_OFFLINE", "")).unwrap().offline);
}
