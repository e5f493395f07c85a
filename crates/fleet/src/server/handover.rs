//! One request to a prefill and a decode server, sent as their router would send it.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use kvferry_results::transfer::TransferRow;
use kvferry_results::{Content, Document};
use kvferry_transfer::Ticket;
use serde_json::{Value, json};

use super::{Framework, Result, Server};

pub(crate) struct Handover {
    /// Decode's.
    pub answer: Value,
    /// Absent unless kvferry has moved the cache.
    pub row: Option<TransferRow>,
    /// When prefill answered, where decode is asked only after that.
    pub prefilled: Option<Instant>,
}

/// Of ids that every vocabulary has, clear of the usual special ones.
pub(crate) fn random_prompt(tokens: u32) -> Vec<u32> {
    let bytes = std::iter::repeat_with(|| u128::from(Ticket::random()).to_le_bytes()).flatten();
    bytes.take(tokens as usize).map(|byte| 32 + u32::from(byte) % 192).collect()
}

impl Server {
    /// Has this server prefill a prompt, and `decode` continue it greedily.
    pub fn hand_over(&self, decode: &Self, prompt: &[u32], new_tokens: u32) -> Result<Handover> {
        if self.framework == Framework::Sglang {
            let answer = self.ask_both(decode, prompt, new_tokens)?;
            let row = parse_row(&answer["meta_info"]["kvferry_timing"][0]);
            return Ok(Handover { answer, row, prefilled: None });
        }
        let ask =
            json!({"do_remote_decode": true, "do_remote_prefill": false, "kvferry_in_turn": true});
        let mut answer = self.complete(prompt, 1, json!({"kv_transfer_params": ask}))?;
        let (mut handed, prefilled) = (answer["kv_transfer_params"].take(), Some(Instant::now()));
        if !handed.is_object() {
            return Err(self.fault("offered no cache; start it with --kv-transfer-config"));
        }
        handed["kvferry_timing"] = true.into();
        let answer = decode.complete(prompt, new_tokens, json!({"kv_transfer_params": handed}))?;
        let row = parse_row(&answer["kv_transfer_params"]["kvferry_timing"]);
        Ok(Handover { answer, row, prefilled })
    }

    /// Asks vLLM. `body` has any further fields. Several new tokens come with their ids and
    /// log-probabilities.
    pub fn complete(&self, prompt: &[u32], new_tokens: u32, mut body: Value) -> Result<Value> {
        (body["model"], body["prompt"]) = (json!(self.model), json!(prompt));
        (body["max_tokens"], body["temperature"]) = (new_tokens.into(), 0.into());
        if new_tokens > 1 {
            (body["ignore_eos"], body["logprobs"]) = (true.into(), 0.into());
            body["return_token_ids"] = true.into();
        }
        self.json("/v1/completions", Some(&body))
    }

    fn ask_both(&self, decode: &Self, prompt: &[u32], new_tokens: u32) -> Result<Value> {
        for (server, role) in [(self, "prefill"), (decode, "decode")] {
            let flag = |name| server.flags[format!("disaggregation_{name}")].as_str();
            if (flag("mode"), flag("transfer_backend")) != (Some(role), Some("kvferry")) {
                return Err(server.fault(&format!(
                    "is no {role} server with kvferry; start it with --disaggregation-mode {role} \
                     --disaggregation-transfer-backend kvferry"
                )));
            }
        }
        let uri = self.url.parse::<ureq::http::Uri>().ok();
        let body = json!({
            "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": true,
                "custom_params": {"kvferry_timing": true},
            },
            "return_logprob": new_tokens > 1,
            "bootstrap_host": uri.as_ref().and_then(|it| it.host()),
            "bootstrap_port": self.flags["disaggregation_bootstrap_port"],
            "bootstrap_room": u128::from(Ticket::random()) as u64 >> 1,
        });
        // When one refuses, the other waits for it, so neither thread is joined.
        let (answered, answers) = mpsc::channel();
        for (is_decode, server) in [(false, self), (true, decode)] {
            let (asked, body, answered) = (server.clone(), body.clone(), answered.clone());
            let ask =
                move || answered.send((is_decode, asked.json("/generate", Some(&body)))).is_ok();
            let started = thread::Builder::new().spawn(ask);
            started.map_err(|cause| server.fault(&format!("cannot be asked: {cause}")))?;
        }
        drop(answered);
        for (is_decode, answer) in answers {
            if is_decode {
                return answer;
            }
            answer?;
        }
        Err(decode.fault("did not answer"))
    }
}

fn parse_row(row: &Value) -> Option<TransferRow> {
    match Document::parse("", row.to_string().into()).ok()?.content {
        Content::Transfer(mut result) => result.rows.pop(),
        _ => None,
    }
}
