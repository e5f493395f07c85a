//! A log as JSON: a record on each line, lists of records, or a list for each field.

use std::io::BufRead;

use jiter::{Jiter, JiterError, Peek};

use super::builder::Builder;
use super::names::{self, Field, Role};
use super::record::{EXPECTED, Record, unreadable};
use super::time::TimeName;

/// No known field lies deeper.
const MOST_DEPTH: usize = 8;
const MESSAGE: Field = Field { role: Role::Message, rank: 0, time: TimeName::Other };

enum Fault {
    Syntax(JiterError),
    Content(String),
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self::Content(problem)
    }
}

fn parser(text: &[u8]) -> Jiter<'_> {
    Jiter::new(text).with_allow_inf_nan()
}

/// Holds one line at a time if the first is a whole value, and otherwise the whole text.
pub(super) fn read(mut file: impl BufRead, builder: &mut Builder) -> Result<(), String> {
    let (mut text, mut record, mut is_first) = (Vec::new(), Record::default(), true);
    for line in 0.. {
        text.clear();
        if file.read_until(b'\n', &mut text).map_err(unreadable)? == 0 {
            break;
        }
        if !text.trim_ascii().is_empty()
            && std::mem::take(&mut is_first)
            && parser(&text).next_skip().is_err()
        {
            file.read_to_end(&mut text).map_err(unreadable)?;
        }
        let mut walk = Walk { json: parser(&text), text: &text, builder };
        walk.values(&mut record).map_err(|fault| match fault {
            Fault::Content(problem) => problem,
            Fault::Syntax(error) => {
                let at = walk.json.error_position(error.index);
                let (line, column, cause) = (line + at.line, at.column, error.error_type);
                format!("line {line}, column {column}: this is not valid JSON: {cause}")
            }
        })?;
    }
    Ok(())
}

struct Walk<'a> {
    json: Jiter<'a>,
    text: &'a [u8],
    builder: &'a mut Builder,
}

/// What an object has besides the fields of one request.
#[derive(Default)]
struct Contents {
    has_requests: bool,
    /// Fields that are lists, with their names and where they start.
    columns: Vec<(Field, String, usize)>,
    /// The keys of kvferry's own timings.
    has_summary: bool,
    has_load: bool,
}

impl Walk<'_> {
    fn values(&mut self, record: &mut Record) -> Result<(), Fault> {
        while self.json.finish().is_err() {
            match self.json.peek()? {
                Peek::Array => self.list(record, 0)?,
                peek => self.element(peek, record, 0)?,
            }
        }
        Ok(())
    }

    fn list(&mut self, record: &mut Record, depth: usize) -> Result<(), Fault> {
        let mut next = self.json.known_array()?;
        while let Some(peek) = next {
            self.element(peek, record, depth)?;
            next = self.json.array_step()?;
        }
        Ok(())
    }

    /// A request, or an object that holds many.
    fn element(&mut self, peek: Peek, record: &mut Record, depth: usize) -> Result<(), Fault> {
        if peek != Peek::Object {
            self.json.known_skip(peek)?;
            return Err(format!("it has a value that is no object, but {EXPECTED}").into());
        }
        record.clear();
        let mut contents = Contents::default();
        self.object(record, &mut contents, "", depth)?;
        self.builder.is_sweep |=
            contents.has_requests && contents.has_summary && !contents.has_load;
        if contents.columns.iter().any(|it| [Role::Prompt, Role::Input].contains(&it.0.role)) {
            self.columns(&contents.columns, record)
        } else if contents.has_requests {
            Ok(())
        } else {
            Ok(self.builder.add(record)?)
        }
    }

    /// `within` is the key under which the object lies.
    fn object(
        &mut self,
        record: &mut Record,
        contents: &mut Contents,
        within: &str,
        depth: usize,
    ) -> Result<(), Fault> {
        let (mut name, mut buffer) = (String::new(), [0; 48]);
        let mut key = self.json.known_object()?;
        while let Some(next) = key {
            next.clone_into(&mut name);
            let (letters, peek) = (names::letters(&name, &mut buffer), self.json.peek()?);
            contents.has_summary |= letters == "summary";
            contents.has_load |= letters == "load" && peek == Peek::Object;
            let field = if (within, letters) == ("message", "id") {
                Some(MESSAGE)
            } else {
                names::field(&name, letters)
            };
            match (field, peek) {
                (Some(field), Peek::Array) if field.role != Role::Blocks => {
                    if within.is_empty() && contents.columns.len() < names::ROLES {
                        contents.columns.push((field, name.clone(), self.json.current_index()));
                    }
                    self.json.known_skip(peek)?;
                }
                (Some(field), _) => set(&mut self.json, peek, record, field, &name)?,
                (None, Peek::Object)
                    if depth < MOST_DEPTH
                        && (names::is_part_of_a_request(letters) || letters == "requests") =>
                {
                    record.is_nested = true;
                    self.object(record, contents, letters, depth + 1)?;
                }
                (None, Peek::Array)
                    if depth < MOST_DEPTH
                        && names::holds_requests(letters)
                        && ["", "requests"].contains(&within) =>
                {
                    contents.has_requests = true;
                    self.list(&mut Record::default(), depth + 1)?;
                }
                (None, _) => self.json.known_skip(peek)?,
            }
            key = self.json.next_key()?;
        }
        Ok(())
    }

    /// As `vllm bench serve` writes them: the nth entry of each list belongs to the nth request.
    fn columns(
        &mut self,
        columns: &[(Field, String, usize)],
        record: &mut Record,
    ) -> Result<(), Fault> {
        let mut lists = Vec::new();
        for (field, name, start) in columns {
            let mut json = parser(&self.text[*start..]);
            lists.push((*field, name, json.next_array()?, json));
        }
        // An empty list says nothing.
        lists.retain(|it| it.2.is_some());
        while lists.iter().any(|it| it.2.is_some()) {
            record.clear();
            for (field, name, next, json) in &mut lists {
                let peek = next.ok_or_else(|| {
                    format!("`{name:.60}` has fewer entries than the other lists")
                })?;
                set(json, peek, record, *field, name)?;
                *next = json.array_step()?;
            }
            self.builder.add(record)?;
        }
        Ok(())
    }
}

/// Reads one value. aiperf wraps each in an object, beside its unit.
fn set(
    json: &mut Jiter,
    peek: Peek,
    record: &mut Record,
    field: Field,
    name: &str,
) -> Result<(), JiterError> {
    if peek == Peek::String {
        record.set(field, name, json.known_str()?);
    } else if peek == Peek::Object && field.role != Role::Error {
        let mut key = json.known_object()?.map(|key| ["value", "id"].contains(&key));
        while let Some(is_value) = key {
            match json.peek()? {
                peek if is_value && peek != Peek::Object => set(json, peek, record, field, name)?,
                peek => json.known_skip(peek)?,
            }
            key = json.next_key()?.map(|key| ["value", "id"].contains(&key));
        }
    } else {
        let start = json.current_index();
        json.known_skip(peek)?;
        record.set(field, name, &String::from_utf8_lossy(json.slice_to_current(start)));
    }
    Ok(())
}
