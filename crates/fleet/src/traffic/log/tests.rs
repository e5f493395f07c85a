use super::*;

fn parse(text: &str) -> Result<Log, String> {
    Log::parse(text.as_bytes(), LogOptions::default())
}

/// Each request's milliseconds and tokens.
fn requests(log: Result<Log, String>) -> Vec<(u64, u64)> {
    log.unwrap().requests().map(|it| ((it.at_s * 1e3).round() as u64, it.tokens)).collect()
}

#[test]
fn every_form_of_a_log_gives_the_same_requests() {
    for text in [
        "{\"timestamp\":0,\"input_length\":8,\"hash_ids\":[1]}\r\n\r\n{\"timestamp\":1500,\"input_length\":20}",
        r#"[{"prompt_tokens": 20.0, "t_ms": 1507}, {"prompt_tokens": "8", "t_ms": 7}, {"prompt_tokens": 0}]"#,
        "{\n\"rows\": [{\"input_tokens_est\": 8, \"rx_t_start_unix\": 1700000000, \"x\": NaN},\n\
         {\"input_tokens_est\": 20, \"rx_t_start_unix\": 1700000001.5}]}",
        r#"{"date": "20250101-120000", "total_input_tokens": 28, "input_lens": [8, 5, 20],
            "start_times": [812.25, 0.0, 813.75], "errors": ["", "timeout", ""], "itls": [[1], [], []]}"#,
        r#"{"metadata": {"request_start_ns": 1700000000000000000}, "metrics": {"input_sequence_length": {"value": 8, "unit": "tokens"}}, "error": null}
           {"metadata": {"request_start_ns": 1700000001000000000}, "metrics": {}, "error": {"code": 500}}
           {"metadata": {"request_start_ns": 1700000001500000000}, "metrics": {"input_sequence_length": {"value": 11}, "usage_prompt_tokens": {"value": 20}}}"#,
        r#"{"metadata": {}, "benchmarks": [{"start_time": 1.0, "metrics": {"prompt_token_count": {"successful": {"mean": 14}}},
            "requests": {"successful": [{"prompt_tokens": 20, "request_start_time": 1700000001.5, "info": {"error": null}}],
            "errored": [{"prompt_tokens": 3}], "incomplete": [{"prompt_tokens": 8, "request_start_time": 1700000000.0}], "total": null}}]}"#,
        r#"{"type": "user", "timestamp": "2024-02-29T23:59:58Z", "message": {"role": "user"}}
           {"timestamp": "2024-02-29T23:59:59Z", "message": {"id": "a", "usage": {"input_tokens": 8}}}
           {"timestamp": "2024-02-29T23:59:59.7Z", "message": {"id": "a", "usage": {"input_tokens": 8}}}
           {"timestamp": "2024-03-01T01:00:00.5+01:00", "message": {"id": "b", "usage": {"input_tokens": 20}}}"#,
        "\u{FEFF}TIMESTAMP,ContextTokens\r\n2023-11-16 18:17:03.9799600,8\r\n\r\n,\r\n\"2023-11-16 18:17:05,48\", 20 \r\n",
        "sep=;\nTimestamp;Request tokens\n0,5;8\nTimestamp;Request tokens\n2;20",
        "Our traffic, by request\r\rcreated\tusage.prompt_tokens\r1700000000000\t8\r1700000001500\t20",
        "Time (µs),input_len\n0,8\n1.5e6,2.0E+01",
        "arrived_at,num_prefill_tokens\n0.0,8\n1.5,20",
        "time,input_len\n16/Nov/2023:18:17:03 +0000,8\n16/Nov/2023:19:17:04.5 +0100,20",
        "date,input_len\n11/16/2023 12:59:59 PM,8\n11/16/2023 1:00:00.5 PM,20",
        "date;input_len\n01.02.2023 18:17;8\n01.02.2023 18:17:01,5;20",
    ] {
        assert_eq!(requests(parse(text)), [(0, 8), (1500, 20)], "{text}");
    }
    let utf16 = Vec::from_iter("\u{FEFF}input_len\n8".encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(requests(Log::parse(&utf16[..], LogOptions::default())), [(0, 8)]);
}

#[test]
fn each_api_gives_the_whole_prompt_and_its_cached_part() {
    for text in [
        r#"{"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 70}}}"#,
        r#"{"response": {"body": {"usage": {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 9}}}}}"#,
        r#"{"input_tokens": 2, "cache_creation_input_tokens": 28, "cache_read_input_tokens": 70}"#,
        r#"{"usage": {"inputTokens": 2, "cacheWriteInputTokens": 28, "cacheReadInputTokens": 70}}"#,
        r#"{"usage": {"prompt_tokens": 100, "cache_creation_input_tokens": 28, "cache_read_input_tokens": 70}}"#,
        r#"{"usage": {"prompt_tokens": 100, "prompt_cache_hit_tokens": 70, "prompt_cache_miss_tokens": 30}}"#,
        r#"{"usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 70}}"#,
        "gen_ai.usage.input_tokens,gen_ai.usage.cache_read.input_tokens,gen_ai.usage.cache_creation.input_tokens\n100,70,5",
        "prefix_len,input_len\n70,30",
    ] {
        let log = parse(text).unwrap();
        let request = log.requests().next().unwrap();
        assert_eq!((request.tokens, request.cached), (100, Some(70)), "{text}");
    }
}

#[test]
fn a_log_that_is_unclear_is_refused_with_the_place() {
    let durations = String::from_iter((0..40).map(|row| format!("{},8\n", row % 2)));
    for (text, reason) in [
        ("", "empty"),
        ("\u{1f}\0", "unpack"),
        ("input_length\n", "no request"),
        ("a,b\n1,2", "header"),
        ("input_length\n8\n1,024", "request 2"),
        ("id,input_length\n1,8\nTotal,8", "a total"),
        ("input_length;a\n1.000;2", "1.000"),
        ("input_length,prompt_tokens\n1,2", "both"),
        ("prompt_len,prompt_tokens\n1,2", "both"),
        ("prompt_tokens,cached_tokens\n1,2", "`cached_tokens` is above"),
        ("{\"input_length\":8}\n{\"input_length\":-1}", "request 2"),
        ("{\"input_length\":8}\n{\"length\":1}", "request 2 has no `input_length`"),
        ("# mine\n{\"input_length\": 8}", "before its JSON"),
        ("{\"input_length\":8}\n{\"input_le", "line 2"),
        ("[1, 2]", "no object"),
        ("{\"total_input_tokens\": 8}", "--save-detailed"),
        ("{\"input_lens\": [1, 2], \"start_times\": [0.5]}", "`start_times` has fewer"),
        ("{\"input_length\": 9000, \"hash_ids\": [1]}", "--block-tokens"),
        ("timestamps,input_len\n0,8\n50,8", "--time-unit"),
        ("timestamp,input_len\n0,8\n50,8", "`timestamp` runs from 0 to 50"),
        ("timestamp,input_len\n0,8\n1700000000,8", "not one clock"),
        ("timestamp,input_len\n1700000000,8\n1700000000000,8", "not one clock"),
        ("timestamp,input_len\n1700000000,8\n,8", "only one has a `timestamp`"),
        ("timestamp,input_len\n01/02/2024 10:00,8", "day or its month"),
        ("timestamp,input_len\n20/02/24 10:00,8", "neither"),
        ("timestamp,input_len\n2024-01-02,8", "time of day"),
        ("ts,input_len\n2024-01-02 10:00,8\n2024-01-02 10:00Z,8", "another form"),
        ("time_s;input_len\n1;8\n1,500;8", "\"1,500\""),
        (&format!("time_s,input_len\n{durations}"), "duration"),
    ] {
        let problem = parse(text).map(|it| it.notes).unwrap_err();
        assert!(problem.contains(reason), "{text}: {problem}");
    }
}

#[test]
fn options_settle_what_a_log_leaves_open() {
    let read = |options| requests(Log::parse(&b"ts,input_len\n0,8\n50,9"[..], options))[1];
    let usual = LogOptions::default();
    assert_eq!(read(LogOptions { time_unit: "ms".parse().ok(), ..usual }), (50, 9));
    assert_eq!(read(LogOptions { is_scaled: true, ..usual }), (50_000, 9));
    assert_eq!(read(LogOptions { ignore_times: true, ..usual }), (0, 9));
}

#[test]
fn the_size_of_a_block_follows_from_the_prompts() {
    for (ids, size) in [("[1, 2, 3]", 16), ("[1]", 512), ("1 2 3 4 5", 8)] {
        let log = parse(&format!("input_len,hash_ids\n40,\"{ids}\"")).unwrap();
        assert_eq!(log.block_tokens(), size);
    }
}

#[test]
fn a_sweeps_times_are_no_arrivals_but_a_loads_are() {
    let rows = r#""rows": [{"input_tokens_est": 8, "rx_t_start_unix": 1700000000},
        {"input_tokens_est": 8, "rx_t_start_unix": 1700000001}], "summary": {}"#;
    assert!(!parse(&format!("{{{rows}}}")).unwrap().has_times());
    assert!(parse(&format!("{{{rows}, \"load\": {{}}}}")).unwrap().has_times());
}

#[test]
fn a_row_without_end_is_refused_before_it_fills_the_memory() {
    let endless = b"input_len".chain(std::io::repeat(b','));
    assert!(Log::parse(endless, LogOptions::default()).unwrap_err().contains("longer than"));
}
