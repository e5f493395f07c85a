//! What the fields of a log mean. Only a name's letters count, in any case.

use super::time::{TimeName, TimeUnit};

/// What a field tells of a request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The tokens of the whole prompt.
    Prompt,
    /// The same, but without those of the two cache fields below, if it has them.
    Input,
    /// Cached tokens that are counted apart from `Input`.
    CacheRead,
    /// New tokens that are counted apart from `Input`.
    CacheWrite,
    /// The cached ones among the prompt's tokens.
    Cached,
    /// The whole prompt as a client counted it, which serves where the server's count is missing.
    ClientCount,
    Output,
    Time,
    Conversation,
    Blocks,
    Error,
    /// The id of an agent's message, which its transcript repeats for each part of the answer.
    Message,
}

pub(super) const ROLES: usize = Role::Message as usize + 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Field {
    pub role: Role,
    /// Of two fields with one role, the lower rank counts.
    pub rank: usize,
    /// What a time's name says about it.
    pub time: TimeName,
}

/// The best first: when it arrived, when it was sent, and when anything happened to it.
const TIMES: [&[&str]; 4] = [
    &["arrivedat", "arrivaltime", "arrivaltimestamp", "arrival", "receivedat"],
    &[
        "requeststarttime",
        "requeststart",
        "starttime",
        "starttimestamp",
        "startedat",
        "start",
        "sendtime",
        "sentat",
        "requesttimestamp",
        "rxtstart",
    ],
    &["timestamp", "ts", "datetime", "createdat", "createtime", "created"],
    &["time", "t", "date"],
];

/// In lower case, with only the letters.
pub(super) fn letters<'a>(name: &str, buffer: &'a mut [u8; 48]) -> &'a str {
    let letters = name.chars().map(|it| if it == 'µ' { 'u' } else { it.to_ascii_lowercase() });
    let letters = letters.filter(char::is_ascii_lowercase);
    let length = buffer.iter_mut().zip(letters).map(|(place, it)| *place = it as u8).count();
    str::from_utf8(&buffer[..length]).unwrap_or_default()
}

/// The meaning of a column, whose name may be a path such as `usage.prompt_tokens`.
pub(super) fn column(name: &str) -> Option<Field> {
    let last = name.trim_end_matches(".value").rsplit('.').next().unwrap_or(name);
    [name, last].into_iter().find_map(|it| field(it, letters(it, &mut [0; 48])))
}

/// `letters` are those of `name`.
pub(super) fn field(name: &str, letters: &str) -> Option<Field> {
    let (role, rank) = match letters {
        "prompttokens"
        | "prompttokencount"
        | "numprompttokens"
        | "promptlen"
        | "promptlens"
        | "promptlength"
        | "promptsize"
        | "promptevalcount"
        | "contexttokens"
        | "requesttokens"
        | "numprefilltokens"
        | "inputtokensest"
        | "usageprompttokens"
        | "genaiusageinputtokens"
        | "genaiusageprompttokens" => (Role::Prompt, 0),
        "inputtokens" | "inputtokencount" | "numinputtokens" | "numberinputtokens" | "inputlen"
        | "inputlens" | "inputlength" => (Role::Input, 0),
        "cachereadinputtokens"
        | "cachereadinputtokencount"
        | "cachereadtokens"
        | "prefixlen"
        | "prefixlength"
        | "prefixtokens" => (Role::CacheRead, 0),
        "cachecreationinputtokens"
        | "cachecreationtokens"
        | "cachewriteinputtokens"
        | "cachewriteinputtokencount"
        | "cachewritetokens" => (Role::CacheWrite, 0),
        "cachedtokens"
        | "numcachedtokens"
        | "cachedinputtokens"
        | "cachedprompttokens"
        | "inputcachedtokens"
        | "promptcachehittokens"
        | "cachedcontenttokencount"
        | "cacheread"
        | "usagepromptcachereadtokens"
        | "genaiusagecachereadinputtokens" => (Role::Cached, 0),
        // It is part of `gen_ai.usage.input_tokens`, and its last word must not pass for those.
        "genaiusagecachecreationinputtokens" => (Role::CacheWrite, 0),
        "inputsequencelength" | "isl" => (Role::ClientCount, 0),
        "outputtokens"
        | "outputlen"
        | "outputlens"
        | "outputlength"
        | "outputsequencelength"
        | "completiontokens"
        | "generatedtokens"
        | "responsetokens"
        | "candidatestokencount"
        | "numdecodetokens"
        | "osl" => (Role::Output, 0),
        // aiperf's `conversation_id` names a script, which many sessions may play.
        "xcorrelationid" => (Role::Conversation, 0),
        "conversationid" | "conversation" | "convid" | "threadid" => (Role::Conversation, 1),
        "sessionid" | "session" => (Role::Conversation, 2),
        "hashids" | "blockhashes" => (Role::Blocks, 0),
        "error" | "errors" => (Role::Error, 0),
        _ => return time(name, letters),
    };
    Some(Field { role, rank, time: TimeName::Other })
}

fn time(name: &str, letters: &str) -> Option<Field> {
    // `time_s` and `timeS` are in seconds, and `times` are just many.
    let ends = |letter| name.strip_suffix(letter).and_then(|it| it.chars().next_back());
    let is_plural =
        ends('s').is_some_and(char::is_alphabetic) || ends('S').is_some_and(char::is_uppercase);
    let mut stems = (0..).zip(TIMES).flat_map(|(rank, it)| it.iter().map(move |it| (rank, it)));
    stems.find_map(|(rank, stem)| {
        let rest = letters.strip_prefix(stem)?;
        let rest = if rest == "s" && is_plural { "" } else { rest };
        let time = match rest.trim_start_matches("unix").trim_start_matches("epoch") {
            "" | "utc" | "iso" if rank < 2 => TimeName::Arrival,
            "" | "utc" | "iso" => TimeName::Other,
            unit => TimeName::WithUnit(unit.parse::<TimeUnit>().ok()?),
        };
        Some(Field { role: Role::Time, rank, time })
    })
}

/// Whether an object under this key holds fields of the request around it.
pub(super) fn is_part_of_a_request(letters: &str) -> bool {
    [
        "usage",
        "usagemetadata",
        "lasttokenusage",
        "tokens",
        "prompttokensdetails",
        "inputtokensdetails",
        "inputtokendetails",
        "metrics",
        "metadata",
        "metainfo",
        "meta",
        "info",
        "attributes",
        "message",
        "request",
        "response",
        "body",
        "result",
        "payload",
    ]
    .contains(&letters)
}

/// Whether a list under this key holds requests, or objects with such lists.
pub(super) fn holds_requests(letters: &str) -> bool {
    ["rows", "requests", "records", "benchmarks", "successful", "incomplete"].contains(&letters)
}
