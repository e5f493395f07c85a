//! `kvferry bench`, run as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use kvferry_codecs::calibrated::samples;
use kvferry_fleet::traffic::{Arrival, Servers, Traffic};
use kvferry_model::{CacheDtype, Source};
use kvferry_transfer::{Config, Engine, PagedCache, Pool};
use serde_json::{Value, json};
use tempfile::TempDir;

const SMALL: &str = "--pool-mib 8 --out out.json";

/// A folder to run in.
struct Place(TempDir);

/// A process that ends with its test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
        command.current_dir(&self.0).env_remove("KVFERRY_SECRET").env_remove("RUST_LOG");
        command.arg("bench").args(flags.split_whitespace());
        command
    }

    fn result_of(&self, command: &mut Command) -> Value {
        let Output { status, stdout, stderr } = command.output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        assert!(!String::from_utf8_lossy(&stderr).contains("WARN"));
        assert!(String::from_utf8(stdout).unwrap().contains("GB/s"));
        serde_json::from_slice(&fs::read(self.0.path().join("out.json")).unwrap()).unwrap()
    }

    fn result(&self, flags: &str) -> Value {
        self.result_of(&mut self.command(&format!("{SMALL} {flags}")))
    }

    fn refuses(&self, flags: &str, status: i32, reason: &str) {
        let output = self.command(flags).output().unwrap();
        let told = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{flags}: {told}");
        assert!(told.contains(reason), "{flags}: {told}");
        assert!(output.stdout.is_empty());
    }

    /// A listener, and the flag that reaches it.
    fn listen(&self, flags: &str) -> (Running, String) {
        let mut command = self.command(&format!("--listen 127.0.0.1:0 {flags}"));
        let mut listener = Running(command.stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(listener.0.stdout.take().unwrap()).lines().next();
        (listener, line.unwrap().unwrap().replace("listening on", "--connect"))
    }

    /// A client whose first request is over, and whose second is an hour away.
    fn idling(&self, flags: &str) -> Running {
        let mut command = self.command(&format!("{SMALL} --tokens 16 --gap 3600 {flags}"));
        command.env("RUST_LOG", "kvferry_fleet=debug").stderr(Stdio::piped());
        let mut client = Running(command.spawn().unwrap());
        let log = BufReader::new(client.0.stderr.as_mut().unwrap());
        assert!(log.lines().any(|line| line.unwrap().contains("checked a request")));
        client
    }
}

fn column(result: &Value, key: &str) -> Vec<Value> {
    result["rows"].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

fn figures(result: &Value, key: &str) -> Vec<f64> {
    column(result, key).iter().map(|figure| figure.as_f64().unwrap()).collect()
}

#[test]
fn every_request_is_a_row_on_each_transport_and_layout() {
    for (transport, layout) in ["tcp", "shm"]
        .iter()
        .flat_map(|transport| ["contiguous", "fragmented"].map(|layout| (*transport, layout)))
    {
        let flags = format!("--transport {transport} --layout {layout} --tokens 160,16 --repeat 2");
        let result = Place::new().result(&flags);
        assert_eq!(column(&result, "input_tokens_est"), [160, 160, 16, 16]);
        assert_eq!(column(&result, "total_bytes"), [160, 160, 16, 16].map(|n| n * 98_304));
        assert_eq!(column(&result, "transport"), [transport; 4]);
        assert_eq!(column(&result, "layout"), [layout; 4]);
        assert_eq!(result["summary"][0]["kv_mib"], 1.5);
        for row in result["rows"].as_array().unwrap() {
            let [total, pure, overhead] = ["rx_total_s", "pure_transfer_s", "rx_overhead_s"]
                .map(|key| row[key].as_f64().unwrap());
            assert!(pure > 0.0 && overhead > 0.0 && total - pure == overhead, "{row}");
        }
    }
}

#[test]
fn odd_shapes_and_partly_filled_pages_move_exactly_their_bytes() {
    for transport in ["tcp --connections 3", "shm", "shm --private-memory"] {
        let sizes = "--bytes-per-token 4106 --tokens 1,17,1001 --repeat 1 --layout fragmented";
        let result = Place::new().result(&format!("{sizes} --checksum --transport {transport}"));
        assert_eq!(column(&result, "total_bytes"), [4106, 17 * 4106, 1001 * 4106]);
    }
}

#[test]
fn a_models_config_is_enough_for_its_shape() {
    let place = Place::new();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 100,
        "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 2,
    });
    place.write("config.json", config.to_string());
    let result = place.result("--model . --tokens 32 --repeat 1");
    assert_eq!(column(&result, "total_bytes"), [32 * 3 * 2 * 2 * 64 * 2]);
}

#[test]
fn windows_states_and_latents_move_exactly_the_bytes_that_they_keep() {
    let place = Place::new();
    for (mut config, flags) in [
        (json!({"model_type": "gemma4_text", "sliding_window": 21, "global_head_dim": 64}), ""),
        (json!({"model_type": "gemma2", "sliding_window": 21}), "--cache-dtype fp8"),
        (json!({"model_type": "llama4_text", "attention_chunk_size": 30}), "--codec int4"),
        (json!({"model_type": "qwen3_next"}), "--codec int8"),
        (json!({"model_type": "mamba"}), "--transport shm"),
        (json!({"model_type": "deepseek_v32"}), "--codec fp8"),
        (json!({"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 4]}), "--checksum"),
    ] {
        config["num_hidden_layers"] = 4.into();
        place.write("model.json", config.to_string());
        let dtype = if flags.contains("dtype") { CacheDtype::Fp8 } else { CacheDtype::Auto };
        let cache = Source::cache_of(place.0.path().join("model.json").to_str().unwrap(), dtype);
        let cache = cache.unwrap();
        for mode in ["--repeat 2", "--senders 2 --rate 1e6 --requests 9"] {
            let sizes = "--model model.json --tokens 3,50,301 --layout fragmented";
            let result = place.result(&format!("{sizes} {mode} {flags}"));
            let tokens = figures(&result, "input_tokens_est");
            let expected = Vec::from_iter(tokens.iter().map(|&it| cache.bytes(it as u64)));
            assert_eq!(column(&result, "total_bytes"), expected, "{config}");
        }
    }
}

#[test]
fn the_default_sweep_reaches_131072_tokens() {
    let result = Place::new().result("--bytes-per-token 64 --repeat 1");
    let sizes: Vec<u32> = [16].into_iter().chain((0..9).map(|step| 512 << step)).collect();
    assert_eq!(column(&result, "input_tokens_est"), sizes);
}

#[test]
fn requests_are_a_gap_apart() {
    let starts =
        figures(&Place::new().result("--tokens 16 --repeat 3 --gap 0.2"), "rx_t_start_unix");
    assert!(starts.windows(2).all(|pair| pair[1] - pair[0] >= 0.2), "{starts:?}");
}

#[test]
fn the_request_beside_the_sweep_makes_no_row() {
    let result = Place::new().result("--tokens 16 --repeat 40 --beside 256 --layout fragmented");
    assert_eq!(column(&result, "input_tokens_est"), [16; 40]);
    assert!(result["notes"].to_string().contains("during one of 256 tokens"));
}

/// The arrivals that `plan` simulates for the same flags.
fn arrivals(mix: &str, rate: f64, requests: usize, seed: u64, senders: u32) -> Vec<Arrival> {
    let servers = Servers { workers: [senders, 1], ..Servers::default() };
    Traffic { seed, servers, ..Traffic::of_mix(mix.parse().unwrap(), rate) }
        .arrivals(requests)
        .requests
}

#[test]
fn a_load_sends_the_seeded_arrivals_from_each_sender() {
    let expected = arrivals("16:3,200:1", 400.0, 120, 7, 3);
    for flags in ["--transport tcp", "--transport shm", "--codec int8 --layout fragmented"] {
        let load = "--senders 3 --rate 400 --requests 120 --tokens 16:3,200:1 --seed 7";
        let result = Place::new().result(&format!("{load} --bytes-per-token 4096 {flags}"));
        assert_eq!((&result["load"]["senders"], &result["load"]["seed"]), (&3.into(), &7.into()));
        let (rows, starts) =
            (result["rows"].as_array().unwrap(), figures(&result, "rx_t_start_unix"));
        assert_eq!(rows.len(), 120);
        for ((row, start), arrival) in rows.iter().zip(&starts).zip(&expected) {
            assert_eq!(row["total_bytes"], arrival.tokens * 4096);
            assert_eq!(row["peer"], format!("sender {}", arrival.workers[0] + 1));
            assert!((start - starts[0] - (arrival.at_s - expected[0].at_s)).abs() < 1e-5);
        }
    }
}

#[test]
fn an_overload_keeps_to_its_pool_counts_the_wait_and_says_so() {
    // The pool holds one of these at a time, and all arrive at once.
    let result = Place::new().result("--senders 2 --rate 1e9 --requests 600 --tokens 64");
    assert_eq!(result["load"]["overloaded"], true);
    let notes = result["notes"].to_string();
    assert!(notes.contains("Overloaded") && notes.contains("599 requests waited"), "{notes}");
    let (waits, totals) = (figures(&result, "queue_s"), figures(&result, "rx_total_s"));
    assert!(waits[1..].iter().zip(&totals).all(|(wait, before)| wait + 1e-6 > *before));
}

#[test]
fn a_log_is_replayed_at_its_times_without_its_cached_tokens() {
    let place = Place::new();
    place.write(
        "log.csv",
        "time_ms,prompt_tokens,cached_tokens\n1300,90,20\n1000,16,0\n1100,40,40\n",
    );
    for (flags, pace) in [("", 1.0), ("--rate 20", 3.0)] {
        let result = place.result(&format!("--trace log.csv --bytes-per-token 1024 {flags}"));
        assert_eq!(column(&result, "input_tokens_est"), [16, 1, 70]);
        let starts = figures(&result, "rx_t_start_unix");
        for (start, due) in starts.iter().zip([0.0, 0.1, 0.3]) {
            assert!((start - starts[0] - due / pace).abs() < 1e-4, "{starts:?}");
        }
    }
    place.write("log.csv", "prompt_tokens\n16\n");
    place.refuses("--out out.json --trace log.csv", 2, "give --rate");
}

#[test]
fn lossless_shrinks_a_cache_in_fp8() {
    let place = Place::new();
    place.write("config.json", r#"{"model_type": "qwen3", "num_hidden_layers": 2}"#);
    let result = place.result("--model config.json --cache-dtype fp8 --codec lossless --tokens 64");
    let ratio = figures(&result, "total_bytes")[0] / figures(&result, "wire_bytes")[0];
    assert!((1.09..1.14).contains(&ratio), "{ratio}");
}

#[test]
fn a_load_takes_several_listeners_and_several_senders_on_each() {
    let place = Place::new();
    place.write("trace.jsonl", "{\"input_length\": 20}\n{\"input_length\": 50}\n");
    let [(_first, one), (_second, two)] = [(); 2].map(|()| place.listen(""));
    let [a, b] = [&one, &two].map(|flag| flag.strip_prefix("--connect ").unwrap());
    let shared = [format!("{a} #1"), format!("{b} #1"), format!("{a} #2")];
    for (senders, names) in [("", &[a.into(), b.into()][..]), ("--senders 3", &shared)] {
        let load = "--rate 5000 --requests 900 --trace trace.jsonl --bytes-per-token 1024";
        let result = place.result(&format!("{one} {two} {senders} {load}"));
        let expected = arrivals("20,50", 5000.0, 900, 0, names.len() as u32);
        let peers = expected.iter().map(|it| names[it.workers[0] as usize].clone());
        assert_eq!(column(&result, "peer"), Vec::from_iter(peers));
        let tokens = Vec::from_iter(expected.iter().map(|it| it.tokens));
        assert_eq!(column(&result, "input_tokens_est"), tokens);
    }
}

#[test]
fn a_load_fails_when_a_sender_dies() {
    let place = Place::new();
    let (listener, connect) = place.listen("");
    let mut command = place.command(&format!("{SMALL} {connect} --rate 20 --tokens 16"));
    let command = command.env("RUST_LOG", "kvferry_fleet=debug").stderr(Stdio::piped());
    let mut client = Running(command.spawn().unwrap());
    let mut log = BufReader::new(client.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("checked a request")));
    drop(listener);
    assert!(log.any(|line| line.starts_with("error: ")));
    assert_eq!(client.0.wait().unwrap().code(), Some(1));
    assert!(!place.0.path().join("out.json").exists());
}

#[test]
fn bad_requests_are_refused_and_keep_the_old_result() {
    let place = Place::new();
    place.write("out.json", "old");
    place.write("blank", "\r\n");
    for (flags, status, reason) in [
        ("--codec zip", 2, "is not a codec"),
        ("--codec int8 --transport shm", 2, "acts only on tcp"),
        ("--codec int8 --bytes-per-token 100", 1, "multiple of 16"),
        ("--gpu 9999 --tokens 16 --pool-mib 8", 1, "GPU 9999"),
        ("--prefill localhost:1 --decode localhost:1 --codec int8", 2, "cannot be used with"),
        ("--tokens 0", 2, "a request has 1 to"),
        ("--tokens 16,,32", 2, "whole number of tokens"),
        ("--repeat 0", 2, "sizes times repeats"),
        ("--gap=-1", 2, "number of seconds"),
        ("--gap nan", 2, "number of seconds"),
        ("--bytes-per-token 7", 2, "even number"),
        ("--bytes-per-token 8 --model .", 2, "cannot be used with"),
        ("--bytes-per-token 67108864 --tokens 4000000", 1, "MiB of memory"),
        ("--private-memory", 2, "--transport shm"),
        ("--connections 0", 2, "1 to 64 connections"),
        ("--connect 127.0.0.1", 2, "a host and a port"),
        ("--connect 127.0.0.1:0 --secret-file blank", 2, "holds no secret"),
        ("--connect 127.0.0.1:0 --secret-file out.json", 2, "would overwrite it"),
        ("--listen 127.0.0.1:0", 2, "cannot be used with"),
        ("--cache-dtype fp8", 2, "--model"),
        ("--senders 2", 2, "--rate"),
        ("--tokens 16:0.5,32:0.5", 2, "shares need --rate"),
        ("--connect 127.0.0.1:1 --connect 127.0.0.1:2", 2, "as many senders"),
        ("--rate 0", 2, "above 0"),
        ("--rate nan", 2, "above 0"),
        ("--rate 1e-6", 2, "at most a day"),
        ("--rate 1 --repeat 2", 2, "cannot be used with"),
        ("--rate 1 --senders 0", 2, "1 to 64 senders"),
        ("--rate 1 --senders 99999999999", 2, "1 to 64 senders"),
        ("--rate 1 --requests 99999999999", 2, "1 to 1000000 requests"),
        ("--rate 1 --tokens 16:x", 2, "512:0.7"),
        ("--rate 1 --tokens 5000000", 2, "a request has 1 to"),
        ("--rate 1 --trace blank", 1, "blank: it is empty"),
        ("--rate 1 --trace out.json", 2, "would overwrite it"),
    ] {
        place.refuses(&format!("--out out.json {flags}"), status, reason);
    }
    place.refuses("--out out.json/deeper.json", 1, "cannot write");
    place.refuses("--listen 127.0.0.1:0 --tokens 16", 2, "cannot be used with");
    place.refuses("--listen 0.0.0.0:0", 2, "KVFERRY_SECRET");
    assert_eq!(fs::read_to_string(place.0.path().join("out.json")).unwrap(), "old");
}

#[test]
fn the_second_process_ends_when_the_first_is_killed() {
    let mut client = Place::new().idling("");
    // Both processes hold this pipe, so it closes only when both have gone.
    let mut log = client.0.stderr.take().unwrap();
    let began = Instant::now();
    drop(client);
    std::io::copy(&mut log, &mut std::io::sink()).unwrap();
    assert!(began.elapsed() < Duration::from_secs(60));
}

#[test]
fn a_listener_serves_one_client_after_another_whatever_they_do() {
    let place = Place::new();
    let (_listener, connect) = place.listen("");
    let address = connect.strip_prefix("--connect ").unwrap();
    let _silent = TcpStream::connect(address).unwrap();
    TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();

    let killed = place.idling(&connect);
    place.refuses(&format!("{SMALL} --tokens 16 {connect}"), 1, "busy with another client");
    drop(killed);

    for flags in ["--transport shm", "--bytes-per-token 1024"] {
        let result = place.result(&format!("{connect} --tokens 48 {flags}"));
        assert_eq!(figures(&result, "clock_offset_s").len(), 5);
    }
}

#[test]
fn an_engine_is_not_taken_for_a_listener() {
    let layout = PagedCache::new(1, 1, 32, 1).layout("any", "bf16").unwrap();
    let pool = Pool::private(layout.pool_bytes(0)).unwrap();
    let engine = Engine::new(Config::default(), layout, [pool]).unwrap();
    let place = Place::new();
    let flags = format!("{SMALL} --tokens 16 --connect {}", engine.local_addr());
    place.refuses(&flags, 1, "is not a `kvferry bench --listen`");
}

#[test]
fn a_listener_keeps_to_its_largest_pool() {
    let place = Place::new();
    let (_listener, connect) = place.listen("--max-pool-mib 9");
    place.refuses(&format!("{connect} --tokens 16 --pool-mib 10 --out out.json"), 1, "only 9 MiB");
    let result = place.result(&format!("{connect} --tokens 400 --layout fragmented"));
    assert_eq!(column(&result, "total_bytes"), [400 * 98_304; 5]);
    assert!(result["notes"].to_string().contains("above 96 tokens reuse source pages"));
}

#[test]
fn a_listener_with_a_secret_serves_only_those_who_hold_it() {
    let place = Place::new();
    place.write("secret", "\u{feff}open sesame, please\r\n");
    place.write("other", "open barley, please\n");
    let (_listener, connect) = place.listen("--secret-file secret");
    let client = format!("{SMALL} {connect} --tokens 16");
    place.refuses(&client, 1, "secret");
    place.refuses(&format!("{client} --secret-file other"), 1, "secret");
    let result =
        place.result_of(place.command(&client).env("KVFERRY_SECRET", "open sesame, please"));
    assert_eq!(column(&result, "input_tokens_est"), [16; 5]);
    assert!(!result.to_string().contains("sesame"));
}

#[test]
fn tls_needs_a_certificate_from_the_same_authority() {
    let place = Place::new();
    let identity = |name: &str| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        place.write(&format!("{name}.pem"), made.cert.pem());
        place.write(&format!("{name}.key"), made.signing_key.serialize_pem());
        format!("--tls-cert {name}.pem --tls-key {name}.key --tls-ca ours.pem")
    };
    let (ours, foreign) = (identity("ours"), identity("foreign"));
    assert!(place.result(&format!("{ours} --tokens 64"))["notes"].to_string().contains("TLS"));
    place.refuses(&format!("{SMALL} {ours} --transport shm"), 2, "TLS does not cover");

    let (_listener, connect) = place.listen(&ours);
    for flags in ["", &foreign] {
        place.refuses(&format!("{SMALL} {connect} --tokens 16 {flags}"), 1, "cannot open");
    }
    assert_eq!(column(&place.result(&format!("{connect} {ours} --tokens 64")), "layout").len(), 5);
}

#[test]
fn rows_name_their_codec_and_hold_raw_and_wire_bytes() {
    for (codec, ratio) in [("lossless", 1.3), ("FP8", 1.99), ("int8", 1.75), ("int4", 3.0)] {
        let flags = format!("--codec {codec} --tokens 5,160 --repeat 1 --layout fragmented");
        let row = &Place::new().result(&flags)["rows"][1];
        assert_eq!(row["codec"], codec.to_lowercase());
        assert_eq!(row["total_bytes"], 160 * 98_304);
        assert!(160.0 * 98_304.0 / row["wire_bytes"].as_f64().unwrap() >= ratio, "{row}");
    }
}

#[test]
fn the_calibrated_codec_runs_wherever_both_sides_hold_one_codebook() {
    let place = Place::new();
    place.write("ours", samples::file([4, 2, 1, 16], 0.5));
    place.write("other", samples::file([4, 2, 1, 16], 0.25));
    let windowed = json!({
        "model_type": "gemma2", "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 16,
        "sliding_window": 50,
    });
    place.write("config.json", windowed.to_string());
    let (_listener, connect) = place.listen("--codebook ours");
    let codec = "--codec calibrated --codebook ours --tokens 3,700";
    for (flags, cells) in [
        ("--layout fragmented", 4 * 700),
        (&connect, 4 * 700),
        ("--model . --beside 900", 2 * 750),
        ("--senders 2 --rate 1e6 --requests 10", 4 * 700),
    ] {
        let result = place.result(&format!("{codec} {flags}"));
        assert!(result["notes"].to_string().contains("synthetic"));
        let rows = result["rows"].as_array().unwrap();
        let row = rows.iter().find(|row| row["input_tokens_est"] == 700).unwrap();
        assert_eq!(
            (&row["codec"], &row["total_bytes"]),
            (&"calibrated".into(), &(cells * 128).into())
        );
        assert!(row["wire_bytes"].as_u64().unwrap() < cells * 64, "{row}");
    }
    let (_bare, to_bare) = place.listen("");
    for (flags, status, reason) in [
        ("--codec calibrated".into(), 2, "go together"),
        ("--codebook ours".into(), 2, "go together"),
        ("--codec calibrated --codebook config.json".into(), 1, "config.json"),
        (format!("{codec} --bytes-per-token 4096"), 1, "does not fit"),
        (format!("{codec} {to_bare}"), 1, "holds no codebook"),
        (format!("{} {connect}", codec.replace("ours", "other")), 1, "holds another codebook"),
    ] {
        place.refuses(&format!("{SMALL} {flags}"), status, reason);
    }
}

#[test]
fn without_the_library_a_sweep_over_it_says_how_to_get_it() {
    let place = Place::new();
    let mut command = place.command(&format!("{SMALL} --transport ucx --tokens 16"));
    let output = command.env("KVFERRY_UCX_LIB", place.0.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("set KVFERRY_UCX_LIB"));
}

#[test]
#[ignore = "needs UCX"]
fn ucx_carries_a_sweep() {
    let place = Place::new();
    let mut command = place.command(&format!("{SMALL} --transport ucx --tokens 16,200"));
    assert_eq!(place.result_of(command.env("UCX_TLS", "sm"))["rows"][9]["transport"], "ucx");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_carry_a_sweep() {
    for (flags, carrier) in [("shm", "cuda-ipc"), ("tcp", "tcp"), ("tcp --codec int8", "tcp")] {
        let result = Place::new().result(&format!("--gpu 0 --tokens 16,200 --transport {flags}"));
        assert_eq!(result["rows"][9]["transport"], carrier);
    }
}
