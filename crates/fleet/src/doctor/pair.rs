//! Whether a running prefill and decode server are fit to take traffic.

use serde::Serialize;
use serde_json::{Value, json};

use super::Check;
use crate::ServerError;
use crate::server::{Framework, Handover, Sample, Server, random_prompt};

const PROMPT_TOKENS: u64 = 512;
const NEW_TOKENS: u32 = 8;
/// The first also makes the link, so it is not timed.
const REQUESTS: usize = 4;
/// Nats between two log-probabilities. Another batch's rounding stays below the first.
const EXACT_LIMIT: f64 = 0.3;
const LOSSY_LIMIT: f64 = 1.5;

/// The settings that must be equal, as `kvferry_info` names them, each with the remedy.
const SHARED_SETTINGS: [(&str, &str); 5] = [
    ("protocol", "run one release of kvferry on both servers"),
    ("secret", "give both servers the same KVFERRY_SECRET"),
    ("tls", "give both servers the three tls_ settings, or neither"),
    ("model_id", "give both servers the same model_id, or neither"),
    ("local_prefill_tokens", "give both servers the same local_prefill_tokens"),
];
/// For each reason of a failure that decode counts.
const REMEDIES: [(&str, &str); 5] = [
    ("mismatch", "serve the same weights and config on both; decode's log names what differs"),
    ("unauthorized", "give both servers the same KVFERRY_SECRET"),
    (
        "bad_parameters",
        "give both servers the same KVFERRY_SECRET, and list prefill's network if you set prefill_networks",
    ),
    ("unreachable", "set prefill's host to an address that decode can reach, and open its ports"),
    ("other_prompt", "serve the same model, with the same flags for its cache, on both"),
];

/// What was found of a pair.
#[derive(Debug, Serialize)]
pub struct PairDiagnosis {
    /// The findings.
    pub checks: Vec<Check>,
    /// False if any has a remedy.
    pub fit: bool,
}

/// Sends a few prompts across. Each URL is a server's root.
pub fn diagnose_pair(
    prefill: &str,
    decode: &str,
    api_key: Option<&str>,
) -> Result<PairDiagnosis, ServerError> {
    let (prefill, decode) = (Server::find(prefill, api_key)?, Server::find(decode, api_key)?);
    prefill.check_pairs_with(&decode)?;
    let mut checks =
        vec![passed("servers", format!("{} with {}", decode.framework.name(), decode.model))];
    let info =
        |server: &Server| server.metrics(["kvferry_info"]).ok().and_then(|[mut it]| it.pop());
    let infos = info(&prefill).zip(info(&decode));
    checks.extend(match &infos {
        Some((ours, theirs)) => compare_settings(ours, theirs),
        None => {
            vec![passed("settings", "not compared, since a server's /metrics does not show them")]
        }
    });
    let before = failures(&decode);
    match send_prompts(&prefill, &decode) {
        Ok(handovers) => {
            checks.extend(describe_transfers(
                &handovers,
                infos.as_ref().map(|it| it.1.label("codec")),
            ));
            checks.push(check_answer(&prefill, &decode, &handovers[REQUESTS - 1])?);
        }
        Err(error) => {
            let counted =
                failures(&decode).into_iter().zip(before).position(|(now, old)| now > old);
            let fix = counted.map_or("see the message, and decode's log", |at| REMEDIES[at].1);
            checks.push(failed("cache", format!("did not move: {error}"), fix));
        }
    }
    Ok(PairDiagnosis { fit: checks.iter().all(|it| it.fix.is_none()), checks })
}

fn passed(name: &'static str, found: impl Into<String>) -> Check {
    Check { name, found: found.into(), fix: None }
}

fn failed(name: &'static str, found: String, fix: &str) -> Check {
    Check { name, found, fix: Some(fix.into()) }
}

fn compare_settings(prefill: &Sample, decode: &Sample) -> Vec<Check> {
    let both = |name| (prefill.label(name), decode.label(name));
    let differ = |name, fix| {
        let (ours, theirs) = both(name);
        failed("settings", format!("{name} is {ours:?} on prefill, and {theirs:?} on decode"), fix)
    };
    let unequal = SHARED_SETTINGS.into_iter().filter(|it| both(it.0).0 != both(it.0).1);
    let mut checks = Vec::from_iter(unequal.map(|(name, fix)| differ(name, fix)));
    if both("stream") == ("false", "true") {
        checks.push(differ("stream", "set stream on prefill, which decides it"));
    }
    let (codecs, codebooks) = (both("codec"), both("codebook"));
    if codecs.0 != "raw" && codecs.0 != codecs.1 {
        checks.push(differ("codec", "set the codec on decode, which chooses it"));
    }
    if codebooks.0 != codebooks.1
        && (codecs.1 == "calibrated" || ![codebooks.0, codebooks.1].contains(&""))
    {
        checks.push(differ("codebook", "give both servers the same codebook"));
    }
    if checks.is_empty() { vec![passed("settings", "agree")] } else { checks }
}

/// How often decode has counted each reason in [`REMEDIES`].
fn failures(decode: &Server) -> [f64; REMEDIES.len()] {
    // It shows a request a step after its answer.
    std::thread::sleep(std::time::Duration::from_millis(300));
    let [counted] = decode.metrics(["kvferry_requests_total"]).unwrap_or_default();
    REMEDIES.map(|(reason, _)| {
        counted.iter().filter(|it| it.label("reason") == reason).map(|it| it.value).sum()
    })
}

fn send_prompts(
    prefill: &Server,
    decode: &Server,
) -> Result<Vec<(Vec<u32>, Handover)>, ServerError> {
    let room =
        prefill.most_tokens.min(decode.most_tokens).saturating_sub(u64::from(NEW_TOKENS) + 1);
    let send = |_| {
        let prompt = random_prompt(room.clamp(1, PROMPT_TOKENS) as u32);
        let handover = prefill.hand_over(decode, &prompt, NEW_TOKENS)?;
        match &handover.row {
            Some(_) => Ok((prompt, handover)),
            None => Err(decode.fault("computed the prompt itself, or does not run kvferry")),
        }
    };
    (0..REQUESTS).map(send).collect()
}

fn describe_transfers(
    handovers: &[(Vec<u32>, Handover)],
    wanted_codec: Option<&str>,
) -> [Check; 2] {
    let mut rows = Vec::from_iter(handovers[1..].iter().filter_map(|it| it.1.row.as_ref()));
    let delay =
        |row: &kvferry_results::transfer::TransferRow| row.exposed_s.unwrap_or(row.rx_total_s);
    rows.sort_by(|a, b| delay(a).total_cmp(&delay(b)));
    let row = rows[rows.len() / 2];
    let (transport, codec) =
        (row.transport.as_deref().unwrap_or_default(), row.codec.as_deref().unwrap_or("raw"));
    let unused = wanted_codec
        .filter(|it| *it != codec)
        .map(|it| format!(" ({it} acts only between hosts, or without same_host)"));
    let moved =
        format!("moved over {transport}, with the {codec} codec{}", unused.unwrap_or_default());
    let [least, middle, most] = [rows[0], row, rows[rows.len() - 1]].map(|it| 1e3 * delay(it));
    // A cache that leaves during prefill is on the wire for as long as prefill takes.
    let rate = handovers[0].1.prefilled.is_some().then(|| {
        format!(", at {:.2} GB/s on the wire", row.total_bytes as f64 / row.pure_transfer_s / 1e9)
    });
    let speed = format!(
        "{:.1} MB landed {middle:.1} ms after prefill ({least:.1} to {most:.1} in {} requests){}",
        row.total_bytes as f64 / 1e6,
        rows.len(),
        rate.unwrap_or_default()
    );
    [passed("cache", moved), passed("speed", speed)]
}

/// Has a server score the same tokens without a transfer. Two unrelated answers would not do: each
/// one's likeliest token can be equally likely.
fn check_answer(
    prefill: &Server,
    decode: &Server,
    (prompt, handover): &(Vec<u32>, Handover),
) -> Result<Check, ServerError> {
    let is_vllm = decode.framework == Framework::Vllm;
    let got = match is_vllm {
        true => vllm_tokens(&handover.answer),
        false => sglang_tokens(&handover.answer["meta_info"]["output_token_logprobs"]),
    };
    let whole = Vec::from_iter(prompt.iter().copied().chain(got.iter().map(|it| it.0 as u32)));
    let salt = kvferry_transfer::Ticket::random().to_string();
    let (own, scorer, whose): (Vec<f64>, _, _) = if is_vllm {
        let here = json!({"kvferry_compute_here": true});
        let alone = json!({"cache_salt": salt, "kv_transfer_params": here, "prompt_logprobs": 0});
        let scored = &decode.complete(&whole, 1, alone)?["choices"][0]["prompt_logprobs"];
        let of = |at: usize| scored[at][whole[at].to_string()]["logprob"].as_f64();
        ((prompt.len()..whole.len()).map_while(of).collect(), decode, "decode's")
    } else {
        // SGLang's decode server cannot compute a prompt.
        let alone = json!({
            "input_ids": whole, "sampling_params": {"max_new_tokens": 1}, "cache_salt": salt,
            "return_logprob": true, "logprob_start_len": prompt.len() - 1,
        });
        let scored = prefill.json("/generate", Some(&alone))?;
        let scored = sglang_tokens(&scored["meta_info"]["input_token_logprobs"]);
        (scored.iter().map(|it| it.1).collect(), prefill, "prefill's")
    };
    let gaps = got.iter().zip(&own).map(|(got, own)| (got.1 - own).abs());
    let gap = gaps.reduce(f64::max).filter(|_| own.len() == got.len());
    let gap = gap.ok_or_else(|| scorer.fault("gave no log-probabilities"))?;
    let codec = handover.row.as_ref().and_then(|it| it.codec.as_deref()).unwrap_or("raw");
    let is_exact = ["raw", "lossless"].contains(&codec);
    let found = format!(
        "the log-probabilities of {} tokens differ from {whose} own by up to {gap:.3}",
        got.len()
    );
    Ok(match is_exact {
        true if gap > EXACT_LIMIT => {
            failed("answer", found, "serve the same weights on both, and remove model_id")
        }
        false if gap > LOSSY_LIMIT => {
            failed("answer", found, "choose a codec that loses less: see `kvferry handoff`")
        }
        _ => passed("answer", found),
    })
}

/// Each new token, with its log-probability.
fn vllm_tokens(answer: &Value) -> Vec<(u64, f64)> {
    let choice = &answer["choices"][0];
    let token = |at: usize| {
        choice["token_ids"][at].as_u64().zip(choice["logprobs"]["token_logprobs"][at].as_f64())
    };
    (0..).map_while(token).collect()
}

/// The first of a prompt's entries has no probability.
fn sglang_tokens(entries: &Value) -> Vec<(u64, f64)> {
    entries
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| it[1].as_u64().zip(it[0].as_f64()))
        .collect()
}
