//! The sweep through running vLLM servers. Each request takes the two steps that a router takes.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use kvferry_results::transfer::{TransferResult, TransferRow};
use kvferry_results::{Content, Document};
use kvferry_transfer::Ticket;
use serde_json::{Value, json};

use super::Sweep;
use super::error::{Error, Result, require};
use super::load::ScheduledRequest;
use kvferry_host as host;

const CONNECT_TIME: Duration = Duration::from_secs(10);
const REQUEST_TIME: Duration = Duration::from_secs(3600);
/// Further requests of a load wait here, on their own time.
const MAX_OPEN: usize = 256;
const NIXL_METRICS: [&str; 2] =
    ["vllm:nixl_xfer_time_seconds_sum", "vllm:nixl_bytes_transferred_sum"];

/// Prefill servers and a decode server, with kvferry's connector or NixlConnector.
pub struct Servers {
    prefill: Vec<Server>,
    decode: Server,
}

struct Server {
    agent: ureq::Agent,
    url: String,
    api_key: Option<String>,
    model: String,
    context: u64,
}

impl Servers {
    /// Asks each for their model and its context. Each URL is a server's root.
    pub fn find(prefill: &[String], decode: &str, api_key: Option<&str>) -> Result<Self> {
        Ok(Self {
            prefill: prefill.iter().map(|it| Server::find(it, api_key)).collect::<Result<_>>()?,
            decode: Server::find(decode, api_key)?,
        })
    }

    /// The longest prompt that leaves every server room for one more token.
    pub fn most_tokens(&self) -> u64 {
        self.prefill
            .iter()
            .map(|it| it.context)
            .fold(self.decode.context, u64::min)
            .saturating_sub(1)
    }

    /// Runs the sizes, repeats and gap of `sweep`, or its load. `progress` is told the share that is
    /// done.
    pub fn run(&self, sweep: &Sweep, progress: &dyn Fn(f64)) -> Result<TransferResult> {
        let most = self.most_tokens();
        require(
            u64::from(sweep.sizes(self.prefill.len())?.largest_tokens) <= most,
            format_args!("these servers take prompts of at most {most} tokens; lower --tokens"),
        )?;
        let mut notes =
            vec!["Measured through vLLM, on random prompts that share no prefix.".into()];
        let (rows, load) = match &sweep.load {
            None => (self.in_turn(sweep, progress)?, None),
            Some(load) => {
                let schedule = load.schedule()?;
                let rows = self.on_schedule(&schedule, progress)?;
                let took = Vec::from_iter(rows.iter().filter_map(|row| row.ttft_s));
                let (load, said) = load.describe(&schedule, &took);
                notes.extend(said);
                notes.push(format!(
                    "That time is `ttft_s`; `rx_total_s` is the connector's part of it. Prefill \
                     servers: {}.",
                    self.prefill.len()
                ));
                (rows, Some(load))
            }
        };
        if rows[0].transport.as_deref() == Some("nixl") {
            notes.push(
                "NixlConnector reports one time, so its overhead is in the wire time.".into(),
            );
        }
        let (machine, model) = (Some(host::describe()), Some(self.decode.model.clone()));
        Ok(TransferResult { machine, model, load, notes, ..TransferResult::new(rows) })
    }

    fn in_turn(&self, sweep: &Sweep, progress: &dyn Fn(f64)) -> Result<Vec<TransferRow>> {
        let (mut done, whole) = (0.0, sweep.requests().map(f64::from).sum::<f64>());
        let mut rows = Vec::new();
        for tokens in sweep.requests() {
            if !rows.is_empty() {
                thread::sleep(sweep.gap);
            }
            rows.push(self.request(&self.prefill[0], tokens, None)?);
            done += f64::from(tokens);
            progress(done / whole);
        }
        Ok(rows)
    }

    /// Each open request has a thread.
    fn on_schedule(
        &self,
        schedule: &[ScheduledRequest],
        progress: &dyn Fn(f64),
    ) -> Result<Vec<TransferRow>> {
        if self.decode.nixl_totals()?.is_some() {
            return Err(self.decode.fault(
                "runs NixlConnector, whose totals cannot be split among requests that overlap; \
                 leave out --rate",
            ));
        }
        let mut rows = vec![TransferRow::default(); schedule.len()];
        let ((done, results), clock) = (mpsc::channel::<(usize, Result<_>)>(), Instant::now());
        let (mut started, mut ended) = (0, 0);
        thread::scope(|scope| {
            while ended < schedule.len() {
                let next = schedule.get(started).filter(|_| started - ended < MAX_OPEN);
                let pause = next.map_or(REQUEST_TIME, |it| it.at.saturating_sub(clock.elapsed()));
                if let Ok((index, row)) = results.recv_timeout(pause) {
                    rows[index] = row?;
                    ended += 1;
                    progress(ended as f64 / schedule.len() as f64);
                } else if let Some(&ScheduledRequest { at, tokens, sender }) = next {
                    let (prefill, done) = (&self.prefill[sender % self.prefill.len()], &done);
                    let request = move || {
                        done.send((started, self.request(prefill, tokens, Some(clock + at))))
                            .is_ok()
                    };
                    thread::Builder::new().spawn_scoped(scope, request).map_err(|cause| {
                        Error::Server(format!("cannot start a thread for a request: {cause}"))
                    })?;
                    started += 1;
                }
            }
            Ok(rows)
        })
    }

    /// A request of a load counts from when it was `due`.
    fn request(&self, prefill: &Server, tokens: u32, due: Option<Instant>) -> Result<TransferRow> {
        // Ids that every vocabulary has, clear of the usual special ones.
        let random =
            std::iter::repeat_with(|| u128::from(Ticket::random()).to_le_bytes()).flatten();
        let prompt: Vec<_> = random.take(tokens as usize).map(|byte| 32 + byte % 192).collect();
        let nixl_before = if due.is_none() { self.decode.nixl_totals()? } else { None };

        let began = due.unwrap_or_else(Instant::now);
        let ask = json!({"do_remote_decode": true, "do_remote_prefill": false});
        let mut handed = prefill.complete(&prompt, &ask)?["kv_transfer_params"].take();
        let prefill_s = began.elapsed().as_secs_f64();
        if !handed.is_object() {
            return Err(prefill.fault("offered no cache; start it with --kv-transfer-config"));
        }
        handed["kvferry_timing"] = true.into();
        let asked = SystemTime::UNIX_EPOCH.elapsed().ok().map(|since| since.as_secs_f64());
        let answer = self.decode.complete(&prompt, &handed)?;
        let ttft_s = began.elapsed().as_secs_f64();

        let row = match (&answer["kv_transfer_params"]["kvferry_timing"], nixl_before) {
            (row @ Value::Object(_), _) => parse_row(row),
            (_, Some(before)) => self.nixl_row(before)?.map(|row| TransferRow {
                input_tokens_est: tokens.into(),
                rx_t_start_unix: asked,
                req_ids: answer["id"].as_str().map(Into::into).into_iter().collect(),
                ..row
            }),
            _ => None,
        };
        let no_transfer = "reported no transfer; its log says why it computed the prompt itself";
        let row = row.ok_or_else(|| self.decode.fault(no_transfer))?;
        let (prefill_s, transfer_share) = (Some(prefill_s), Some(row.rx_total_s / ttft_s));
        let peer = row.peer.clone().or(due.map(|_| prefill.url.clone()));
        Ok(TransferRow { peer, prefill_s, ttft_s: Some(ttft_s), transfer_share, ..row })
    }

    /// What NixlConnector's metrics gained, which they show a step or so after the transfer.
    fn nixl_row(&self, before: [f64; 2]) -> Result<Option<TransferRow>> {
        for _ in 0..50 {
            if let Some([seconds, bytes]) =
                self.decode.nixl_totals()?.filter(|now| now[1] > before[1])
            {
                return Ok(Some(TransferRow {
                    total_bytes: (bytes - before[1]) as u64,
                    pure_transfer_s: seconds - before[0],
                    rx_total_s: seconds - before[0],
                    transport: Some("nixl".into()),
                    ..TransferRow::default()
                }));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(None)
    }
}

fn parse_row(row: &Value) -> Option<TransferRow> {
    match Document::parse("", row.to_string().into()).ok()?.content {
        Content::Transfer(mut result) => result.rows.pop(),
        _ => None,
    }
}

impl Server {
    fn find(url: &str, api_key: Option<&str>) -> Result<Self> {
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let settings =
            settings.timeout_connect(Some(CONNECT_TIME)).timeout_global(Some(REQUEST_TIME));
        let root = url.trim().trim_end_matches('/').trim_end_matches("/v1");
        let mut server = Self {
            agent: settings.build().into(),
            url: if root.contains("://") { root.into() } else { format!("http://{root}") },
            api_key: api_key.map(Into::into),
            model: String::new(),
            context: 0,
        };
        let listing = server.json("/v1/models", None)?;
        let first = &listing["data"][0];
        let found = first["id"].as_str().zip(first["max_model_len"].as_u64());
        let (model, context) = found.ok_or_else(|| server.fault("lists no model as vLLM does"))?;
        (server.model, server.context) = (model.into(), context);
        Ok(server)
    }

    fn complete(&self, prompt: &[u8], params: &Value) -> Result<Value> {
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 0,
            "kv_transfer_params": params,
        });
        self.json("/v1/completions", Some(&body))
    }

    /// Seconds and bytes so far, if the server runs NixlConnector.
    fn nixl_totals(&self) -> Result<Option<[f64; 2]>> {
        let text = self.call("/metrics", None)?;
        let total = |name| {
            let lines = text.lines().filter(|line| line.starts_with(name));
            lines
                .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
                .reduce(|a, b| a + b)
        };
        Ok(total(NIXL_METRICS[0]).zip(total(NIXL_METRICS[1])).map(Into::into))
    }

    fn json(&self, path: &str, body: Option<&Value>) -> Result<Value> {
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
                Err(self.fault(&format!("answered {path} with {status}: {text:.300}")))
            }
            Err(error) => Err(self.fault(&format!("cannot be reached ({error}); is it up?"))),
        }
    }

    fn fault(&self, what: &str) -> Error {
        Error::Server(format!("{} {what}", self.url))
    }
}
