//! Times as logs write them: numbers in some unit, or dates.

use std::str::FromStr;
use std::sync::LazyLock;

use chrono::format::{self, Item, Parsed, StrftimeItems};

/// Seconds since 1970 that lie between 2008 and 2096. In any other unit they would not.
const RECENT_S: std::ops::Range<f64> = 1.2e9..4e9;
const UNITS: [TimeUnit; 4] = [
    TimeUnit { name: "seconds", per_second: 1.0 },
    TimeUnit { name: "milliseconds", per_second: 1e3 },
    TimeUnit { name: "microseconds", per_second: 1e6 },
    TimeUnit { name: "nanoseconds", per_second: 1e9 },
];

/// Spaces in these match any number of them.
const DATES: [&str; 9] = [
    "%Y-%m-%d ",
    "%Y-%m-%dT",
    "%Y/%m/%d ",
    "%d.%m.%Y ",
    "%d/%b/%Y:",
    "%a, %d %b %Y ",
    "%d %b %Y ",
    "%m/%d/%Y ",
    "%d/%m/%Y ",
];
/// The last so many of `DATES` can be taken for each other.
const LOOK_ALIKE: usize = 2;
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%I:%M:%S%.f %p", "%H:%M", "%I:%M %p"];
const ZONES: [&str; 4] = ["", " %#z", " UTC", " GMT"];

/// Each way to write a moment, with the index of its date.
static FORMATS: LazyLock<Vec<(usize, Vec<Item<'static>>)>> = LazyLock::new(|| {
    let mut formats = Vec::new();
    for (index, date) in DATES.into_iter().enumerate() {
        for [clock, zone] in CLOCKS.into_iter().flat_map(|clock| ZONES.map(|zone| [clock, zone])) {
            formats.push((
                index,
                [date, clock, zone].into_iter().flat_map(StrftimeItems::new).collect(),
            ));
        }
    }
    formats
});

/// The unit of times that are plain numbers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeUnit {
    pub(super) name: &'static str,
    pub(super) per_second: f64,
}

impl TimeUnit {
    pub(super) const SECONDS: Self = UNITS[0];
    pub(super) const MILLISECONDS: Self = UNITS[1];

    /// The unit in which this is a recent time since 1970.
    pub(super) fn since_1970(number: f64) -> Option<Self> {
        UNITS.into_iter().find(|unit| RECENT_S.contains(&(number / unit.per_second)))
    }
}

impl FromStr for TimeUnit {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "s" | "sec" | "secs" | "seconds" => Ok(UNITS[0]),
            "ms" | "msec" | "millis" | "milliseconds" => Ok(UNITS[1]),
            "us" | "usec" | "micros" | "microseconds" => Ok(UNITS[2]),
            "ns" | "nano" | "nanos" | "nanoseconds" => Ok(UNITS[3]),
            _ => Err("expected s, ms, us or ns"),
        }
    }
}

/// What a time's name says about it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum TimeName {
    WithUnit(TimeUnit),
    /// Such as `arrival_time`, which programs take from a clock in seconds.
    Arrival,
    Other,
}

/// How a time was written. Times of different kinds cannot be compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Number,
    LocalDate,
    ZonedDate,
}

/// Reads the times of one log.
#[derive(Default)]
pub(super) struct Clock {
    /// The index of the format that fitted last.
    format: usize,
    /// A time such as `1,500`, while no other has shown that the comma is a decimal point.
    doubtful: Option<String>,
    has_decimal_commas: bool,
}

impl Clock {
    /// A number as it stands, or a date as seconds since 1970.
    pub fn read(&mut self, text: &str) -> Result<(f64, Kind), &'static str> {
        let pointed =
            text.rsplit_once(',').filter(|it| it.1.starts_with(|it: char| it.is_ascii_digit()));
        let joined = pointed.map(|(whole, fraction)| format!("{whole}.{fraction}"));
        let plain = joined.as_deref().unwrap_or(text);
        if let Some(number) = plain.parse::<f64>().ok().filter(|it| it.abs() < 1e20) {
            if let Some((whole, fraction)) = pointed {
                self.has_decimal_commas |= fraction.len() != 3 || whole == "0" || whole.len() > 3;
                self.doubtful.get_or_insert_with(|| text.into());
            }
            return Ok((number, Kind::Number));
        }
        let mut order = std::iter::once(self.format).chain(0..FORMATS.len());
        let (at, moment) = order.find_map(|at| Some((at, date(plain, at)?))).ok_or(
            "is neither a number nor a date with a time of day; write it as 2024-03-01 09:30:00.5",
        )?;
        self.format = at;
        let alike = |at: &usize| FORMATS[*at].0 >= DATES.len() - LOOK_ALIKE;
        let mut others = (0..FORMATS.len()).filter(alike).filter_map(|at| date(plain, at));
        if alike(&at) && others.any(|it| it != moment) {
            return Err("may have its day or its month first; write the year first");
        }
        Ok(moment)
    }

    /// A time whose comma may stand for a decimal point or between thousands.
    pub fn doubtful(&self) -> Option<&str> {
        self.doubtful.as_deref().filter(|_| !self.has_decimal_commas)
    }
}

fn date(text: &str, format: usize) -> Option<(f64, Kind)> {
    let mut parsed = Parsed::new();
    format::parse(&mut parsed, text, FORMATS[format].1.iter()).ok()?;
    let moment = parsed.to_naive_datetime_with_offset(0).ok()?.and_utc();
    let seconds = moment.timestamp() - i64::from(parsed.offset().unwrap_or(0));
    let kind = if format.is_multiple_of(ZONES.len()) { Kind::LocalDate } else { Kind::ZonedDate };
    // A year of two digits could be any of the three numbers.
    (seconds >= 0)
        .then(|| (seconds as f64 + f64::from(moment.timestamp_subsec_nanos()) / 1e9, kind))
}
