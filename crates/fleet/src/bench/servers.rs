//! The sweep through running servers.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use kvferry_results::transfer::{TransferResult, TransferRow};

use super::Sweep;
use super::error::{Result, require};
use super::load::ScheduledRequest;
use crate::server::{Framework, Handover, REQUEST_TIME, Server, random_prompt};
use kvferry_host as host;

/// Further requests of a load wait here, on their own time.
const MAX_OPEN: usize = 256;

/// Prefill servers and a decode server, with kvferry's connector or NixlConnector.
pub struct Servers {
    prefill: Vec<Server>,
    decode: Server,
}

impl Servers {
    /// Asks each for their model and its context. Each URL is a server's root.
    pub fn find(prefill: &[String], decode: &str, api_key: Option<&str>) -> Result<Self> {
        let (decode, mut found) = (Server::find(decode, api_key)?, Vec::new());
        for url in prefill {
            found.push(Server::find(url, api_key)?);
            found.iter().try_for_each(|it| it.check_pairs_with(&decode))?;
        }
        Ok(Self { prefill: found, decode })
    }

    /// The longest prompt that leaves every server room for one more token.
    pub fn most_tokens(&self) -> u64 {
        self.prefill.iter().map(|it| it.most_tokens).fold(self.decode.most_tokens, u64::min)
    }

    /// Runs the sizes, repeats and gap of `sweep`, or its load. `progress` is told the share that is
    /// done.
    pub fn run(&self, sweep: &Sweep, progress: &dyn Fn(f64)) -> Result<TransferResult> {
        let most = self.most_tokens();
        require(
            u64::from(sweep.sizes(self.prefill.len())?.largest_tokens) <= most,
            format_args!("these servers take prompts of at most {most} tokens; lower --tokens"),
        )?;
        let framework = self.decode.framework.name();
        let mut notes =
            vec![format!("Measured through {framework}, on random prompts that share no prefix.")];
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
        if self.nixl_totals()?.is_some() {
            return Err(self
                .decode
                .fault(
                    "runs NixlConnector, whose totals cannot be split among requests that overlap; \
                 leave out --rate",
                )
                .into());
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
                    thread::Builder::new()
                        .spawn_scoped(scope, request)
                        .map_err(|cause| prefill.fault(&format!("cannot be asked: {cause}")))?;
                    started += 1;
                }
            }
            Ok(rows)
        })
    }

    /// A request of a load counts from when it was `due`.
    fn request(&self, prefill: &Server, tokens: u32, due: Option<Instant>) -> Result<TransferRow> {
        let prompt = random_prompt(tokens);
        let nixl_before = if due.is_none() { self.nixl_totals()? } else { None };

        let began = due.unwrap_or_else(Instant::now);
        let Handover { answer, row, prefilled } = prefill.hand_over(&self.decode, &prompt, 1)?;
        let ttft_s = began.elapsed().as_secs_f64();
        let asked = prefilled
            .and_then(|at| SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_sub(at.elapsed()));

        let row = match (row, nixl_before) {
            (Some(row), _) => Some(row),
            (_, Some(before)) => self.nixl_row(before)?.map(|row| TransferRow {
                input_tokens_est: tokens.into(),
                rx_t_start_unix: asked.map(|since| since.as_secs_f64()),
                req_ids: answer["id"].as_str().map(Into::into).into_iter().collect(),
                ..row
            }),
            _ => None,
        };
        let no_transfer = "reported no transfer; its log says why it computed the prompt itself";
        let row = row.ok_or_else(|| self.decode.fault(no_transfer))?;
        // Where both servers are asked at once, the load waits for prefill.
        let prefill_s = prefilled.map(|at| (at - began).as_secs_f64()).or(row.hidden_s);
        let exposed_s = row.exposed_s.filter(|_| prefilled.is_none()).unwrap_or(row.rx_total_s);
        let transfer_share = Some(exposed_s / ttft_s);
        let peer = row.peer.clone().or(due.map(|_| prefill.url.clone()));
        Ok(TransferRow { peer, prefill_s, ttft_s: Some(ttft_s), transfer_share, ..row })
    }

    /// Seconds and bytes so far, if decode runs NixlConnector.
    fn nixl_totals(&self) -> Result<Option<[f64; 2]>> {
        if self.decode.framework != Framework::Vllm {
            return Ok(None);
        }
        let series =
            self.decode.metrics(["nixl_xfer_time_seconds_sum", "nixl_bytes_transferred_sum"])?;
        Ok((!series[0].is_empty()).then(|| series.map(|it| it.iter().map(|it| it.value).sum())))
    }

    /// What NixlConnector's metrics gained, which they show a step or so after the transfer.
    fn nixl_row(&self, before: [f64; 2]) -> Result<Option<TransferRow>> {
        for _ in 0..50 {
            if let Some([seconds, bytes]) = self.nixl_totals()?.filter(|now| now[1] > before[1]) {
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
