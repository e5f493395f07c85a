//! Gathers records into a log, and settles what only all of them together can tell.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::names::{Field, ROLES, Role, letters};
use super::options::LogOptions;
use super::record::{Cell, EXPECTED, Record};
use super::requests::Log;
use super::time::{Clock, Kind, TimeName, TimeUnit};

const OR_IGNORE: &str = "or leave the times out with --ignore-times";
/// The tokens of a block in published traces and in servers, the commonest first.
const BLOCK_SIZES: [u32; 12] = [512, 16, 64, 256, 128, 32, 1024, 2048, 4096, 8, 4, 1];
/// Memory is checked each time that the columns have grown by about this much.
const CHECKED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Builder {
    options: LogOptions,
    log: Log,
    records: usize,
    /// Records that failed, have an empty prompt or have no `usage`.
    passed_over: usize,
    /// The first record without a length. Beside `usage` records that is some other event.
    first_without_length: Option<usize>,
    has_nested_lengths: bool,
    last_message: Option<u64>,
    /// The first name that each role had.
    names: [Option<String>; ROLES],
    clock: Clock,
    /// How the first request gave its time.
    time: Option<(Field, Kind)>,
    unchecked_bytes: usize,
    /// Its times are those of a sweep, which waits for each request before the next.
    pub is_sweep: bool,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish().max(1)
}

impl Builder {
    pub fn new(options: LogOptions) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) -> Result<(), String> {
        self.records += 1;
        self.keep(record).map_err(|problem| format!("request {}: {problem}", self.records))
    }

    fn keep(&mut self, record: &Record) -> Result<(), String> {
        let tokens = if record.has_failed() { None } else { record.tokens()? };
        if tokens.is_none() && !record.has_failed() {
            self.first_without_length.get_or_insert(self.records);
        }
        let message = record.get(Role::Message).map(|cell| hash(&cell.text));
        let repeats = message.is_some() && message == self.last_message;
        let Some(tokens) = tokens.filter(|it| it.whole > 0 && !repeats) else {
            self.passed_over += 1;
            return Ok(());
        };
        self.last_message = message;
        self.has_nested_lengths |= record.is_nested;
        for (name, cell) in self.names.iter_mut().zip(&record.cells) {
            if name.is_none() && cell.field.is_some() {
                *name = Some(format!("{:.60}", cell.name));
            }
        }
        if !self.options.ignore_times {
            self.keep_time(record.get(Role::Time)).map_err(|it| format!("{it}, {OR_IGNORE}"))?;
        }
        let (blocks_before, log) = (self.log.blocks.len(), &mut self.log);
        let row = log.tokens.len();
        log.tokens.push(tokens.whole);
        log.cached.set(row, tokens.cached);
        if let Some(conversation) = record.get(Role::Conversation) {
            log.conversations.set(row, Some(hash(&conversation.text)));
            log.output_tokens.set(row, record.count(Role::Output)?);
        }
        if let Some(list) = record.get(Role::Blocks) {
            log.block_ends.resize(row, blocks_before);
            let ids = list.text.split(|it: char| "[],;|\"'".contains(it) || it.is_whitespace());
            let chained = ids.filter(|id| !id.is_empty()).scan(0, |before, id| {
                *before = hash((*before, id));
                Some(*before)
            });
            log.blocks.extend(chained);
            log.block_ends.push(log.blocks.len());
        }
        self.unchecked_bytes += 8 * (4 + log.blocks.len() - blocks_before);
        if self.unchecked_bytes > CHECKED_BYTES {
            self.unchecked_bytes = 0;
            let room =
                kvferry_host::check_memory(4 * CHECKED_BYTES as u64, "give a part of the log");
            room.map_err(|it| it.to_string())?;
        }
        Ok(())
    }

    fn keep_time(&mut self, cell: Option<&Cell>) -> Result<(), String> {
        let mut time = None;
        if let Some(Cell { field: Some(field), name, text }) = cell {
            let (value, kind) = self.clock.read(text).map_err(|problem| {
                format!("`{name:.60}` is {:?}, which {problem}", format!("{text:.40}"))
            })?;
            self.log.times.push(value);
            time = Some((*field, kind));
        }
        if self.log.tokens.is_empty() {
            self.time = time;
        }
        match (self.time, time) {
            (first, this) if first == this => Ok(()),
            (Some(_), Some(_)) => {
                Err("its time has another form than the first; write all alike".into())
            }
            _ => Err(format!(
                "of this request and the first, only one has a `{}`; give it to all",
                self.name(Role::Time)
            )),
        }
    }

    fn name(&self, role: Role) -> &str {
        self.names[role as usize].as_deref().unwrap_or_default()
    }

    pub fn finish(mut self) -> Result<Log, String> {
        if let Some(number) = self.first_without_length.filter(|_| !self.has_nested_lengths) {
            let mut names =
                [Role::Prompt, Role::Input, Role::ClientCount].map(|it| self.name(it)).into_iter();
            return Err(match names.find(|name| !name.is_empty()) {
                Some(name) => format!("request {number} has no `{name}`; fill it in, or remove it"),
                None => format!("request {number}: {EXPECTED}"),
            });
        }
        if self.log.tokens.is_empty() {
            return Err("it has no request with a prompt".into());
        }
        let named = |roles: &[Role]| {
            let names = roles.iter().filter_map(|&role| self.names[role as usize].as_ref());
            names.map(|name| format!("`{name}`")).collect::<Vec<_>>()
        };
        let whole = named(&[Role::Prompt]).pop();
        let parts = named(&[Role::Input, Role::CacheRead, Role::CacheWrite]);
        let lengths = whole.or(named(&[Role::Input]).pop().map(|_| parts.join(" + ")));
        let lengths = lengths.or(named(&[Role::ClientCount]).pop()).unwrap_or_default();
        let hits = named(&[Role::Cached, Role::CacheRead, Role::Blocks, Role::Conversation]);
        let hits = hits
            .first()
            .map_or("nothing on prefix hits".into(), |it| format!("prefix hits from {it}"));
        let times = self.settle_times()?;
        self.log.block_tokens = self.block_tokens()?;
        let count = self.log.len();
        let mut notes = vec![format!(
            "The log has {count} request{}, with lengths from {lengths}, {times}, and {hits}.",
            if count == 1 { "" } else { "s" }
        )];
        if self.passed_over > 0 {
            notes.push(format!(
                "{} more records are passed over, since they failed, repeat a message or have no prompt.",
                self.passed_over
            ));
        }
        let tied = (1..count).filter(|&at| self.log.time_s(at) == self.log.time_s(at - 1)).count();
        if self.log.has_times() && 2 * tied > count {
            notes.push(format!(
                "{tied} requests have the time of the one before, and arrive together with it. If \
                 the log's clock is coarse, the real bursts were smaller."
            ));
        }
        Ok(Log { notes, ..self.log })
    }

    /// Puts them in seconds and in order, and says how they were read.
    fn settle_times(&mut self) -> Result<String, String> {
        let times = &self.log.times;
        let (least, most) =
            times.iter().fold((f64::MAX, f64::MIN), |(a, b), &it| (a.min(it), b.max(it)));
        // One moment has no gaps to scale.
        let is_moment = least == most && (self.options.is_scaled || times.len() == 1);
        let Some((field, kind)) = self.time.filter(|_| !self.is_sweep && !is_moment) else {
            self.log.times = Vec::new();
            return Ok("no times that are used".into());
        };
        let unit = match kind {
            Kind::Number => {
                self.unit(field.time, least, most).map_err(|it| format!("{it}, {OR_IGNORE}"))?
            }
            _ => None,
        };
        let per_second = unit.map_or(1.0, |it| it.per_second);
        let times = &mut self.log.times;
        times.iter_mut().for_each(|it| *it = (*it - least) / per_second);
        if !times.is_sorted() {
            self.log.order = Vec::from_iter(0..times.len() as u32);
            self.log.order.sort_by(|&a, &b| times[a as usize].total_cmp(&times[b as usize]));
        }
        let unit = unit.map_or(String::new(), |it| format!(" in {}", it.name));
        Ok(format!("times from `{}`{unit}", self.name(Role::Time)))
    }

    /// `None` if it is not known, and does not matter.
    fn unit(&self, named: TimeName, least: f64, most: f64) -> Result<Option<TimeUnit>, String> {
        let (name, times) = (self.name(Role::Time), &self.log.times);
        if let Some(text) = self.clock.doubtful() {
            return Err(format!(
                "`{name}` has {text:?}, whose comma may be a decimal point; write it with a point or without"
            ));
        }
        let since_1970 = TimeUnit::since_1970(least);
        if since_1970 != TimeUnit::since_1970(most) && most > 100.0 * least && since_1970.is_some()
            || least == 0.0 && times.iter().all(|&it| it == 0.0 || it > 1.2e9) && most > 0.0
        {
            return Err(format!(
                "`{name}` runs from {least} to {most}, which is not one clock in one unit; correct those rows"
            ));
        }
        if self.options.time_unit.is_some() {
            return Ok(self.options.time_unit);
        }
        let steps_back = times.windows(2).filter(|pair| pair[1] < pair[0]).count();
        let is_vague = ["time", "t"]
            .contains(&letters(name.split(['_', ' ', '(']).next().unwrap_or(name), &mut [0; 48]));
        if is_vague && since_1970.is_none() && steps_back > 4 + times.len() / 4 {
            return Err(format!(
                "`{name}` is out of order, so it may be a duration; if it is the arrival, give --time-unit"
            ));
        }
        let is = |role, wanted: &str| self.name(role).eq_ignore_ascii_case(wanted);
        let is_whole = times.iter().all(|it| it.fract() == 0.0);
        let is_trace = is(Role::Time, "timestamp") && is(Role::Input, "input_length");
        let has_blocks = !self.log.blocks.is_empty();
        Ok(Some(match (named, since_1970) {
            (TimeName::WithUnit(unit), _) | (_, Some(unit)) => unit,
            (TimeName::Arrival, _) if !is_whole => TimeUnit::SECONDS,
            // Mooncake's traces, and BurstGPT's.
            _ if is_trace && is_whole && (has_blocks || is(Role::Output, "output_length")) => {
                TimeUnit::MILLISECONDS
            }
            _ if is(Role::Time, "timestamp") && is(Role::Prompt, "request tokens") => {
                TimeUnit::SECONDS
            }
            _ if self.options.is_scaled || least == most => return Ok(None),
            _ => {
                return Err(format!(
                    "`{name}` runs from {least} to {most}, which may be seconds or milliseconds; \
                     say which with --time-unit, give --rate"
                ));
            }
        }))
    }

    /// The size by which every prompt has as many blocks as ids. Its last part may have none.
    fn block_tokens(&self) -> Result<u32, String> {
        let fits = |size: u32, partial: bool| {
            self.log.tokens.iter().enumerate().all(|(row, tokens)| {
                let ids = self.log.blocks_of(row).len() as u32;
                ids == 0 || ids == if partial { tokens.div_ceil(size) } else { tokens / size }
            })
        };
        let found = |partial| BLOCK_SIZES.into_iter().find(|&size| fits(size, partial));
        self.options.block_tokens.or_else(|| found(true)).or_else(|| found(false)).ok_or(format!(
            "no usual size of block gives the prompts as many blocks as they have `{}`; give it with --block-tokens",
            self.name(Role::Blocks)
        ))
    }
}
