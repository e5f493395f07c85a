//! The known fields of one record, still as text, and the tokens that they add up to.

use super::names::{Field, ROLES, Role};

pub(super) const EXPECTED: &str = "a request needs `input_length`, `input_tokens`, `prompt_tokens` \
    or the like. `vllm bench serve` writes them with --save-detailed, aiperf in \
    profile_export.jsonl, and guidellm in its JSON report";

pub(super) fn unreadable(cause: std::io::Error) -> String {
    format!("cannot read it: {cause}")
}

#[derive(Default)]
pub(super) struct Cell {
    /// `None` while the record has no such cell. The strings are kept for their room.
    pub field: Option<Field>,
    pub name: String,
    pub text: String,
}

#[derive(Default)]
pub(super) struct Record {
    /// By role.
    pub cells: [Cell; ROLES],
    /// The name of a second field that gives another length.
    clash: Option<(Role, String)>,
    /// Whether it has an object such as `usage`.
    pub is_nested: bool,
}

/// A prompt's tokens, and the cached ones among them if the record tells.
pub(super) struct Tokens {
    pub whole: u32,
    pub cached: Option<u32>,
}

impl Record {
    pub fn clear(&mut self) {
        self.cells.iter_mut().for_each(|cell| cell.field = None);
        (self.clash, self.is_nested) = (None, false);
    }

    pub fn set(&mut self, field: Field, name: &str, text: &str) {
        let (cell, text) = (&mut self.cells[field.role as usize], text.trim());
        if ["", "null", "NaN", "nan", "None", "NULL", "NA", "N/A", "-"].contains(&text) {
            return;
        }
        if cell.field.is_none_or(|it| field.rank < it.rank) {
            cell.field = Some(field);
            name.clone_into(&mut cell.name);
            text.clone_into(&mut cell.text);
        } else if [Role::Prompt, Role::Input].contains(&field.role) && cell.text != text {
            self.clash = Some((field.role, name.into()));
        }
    }

    pub fn get(&self, role: Role) -> Option<&Cell> {
        Some(&self.cells[role as usize]).filter(|cell| cell.field.is_some())
    }

    pub fn has_failed(&self) -> bool {
        let is_fine = |text: &str| ["0", "false", "no", "ok"].contains(&&*text.to_lowercase());
        self.get(Role::Error).is_some_and(|cell| !is_fine(&cell.text))
    }

    /// `512.0` and `5.12e2` are counts. `1.000` may be a thousand.
    pub fn count(&self, role: Role) -> Result<Option<u32>, String> {
        let count = |Cell { name, text, .. }: &Cell| {
            let scaled = || {
                text.parse::<f64>()
                    .ok()
                    .filter(|it| text.contains(['e', 'E']) && f64::from(*it as u32) == *it)
            };
            let plain = text.strip_suffix(".0").unwrap_or(text).parse().ok();
            plain.or_else(|| scaled().map(|it| it as u32)).ok_or_else(|| {
                format!(
                    "`{name:.60}` is {:?}, which is not a whole number of tokens in digits alone",
                    format!("{text:.40}")
                )
            })
        };
        self.get(role).map(count).transpose()
    }

    /// `None` if no field gives a length.
    pub fn tokens(&self) -> Result<Option<Tokens>, String> {
        let name = |role: Role| format!("`{:.60}`", self.cells[role as usize].name);
        let both = |a, b| Err(format!("{a} and {b} both give a length, and differ; remove one"));
        if let Some((role, other)) = &self.clash {
            return both(name(*role), format!("`{other:.60}`"));
        }
        let (read, input) = (self.count(Role::CacheRead)?, self.count(Role::Input)?);
        let apart = read.unwrap_or(0).saturating_add(self.count(Role::CacheWrite)?.unwrap_or(0));
        let within = self.count(Role::Cached)?;
        let cached = within.max(read);
        let whole = match (self.count(Role::Prompt)?, input, self.count(Role::ClientCount)?) {
            (Some(whole), Some(it), _) if whole != it && whole != it.saturating_add(apart) => {
                return both(name(Role::Prompt), name(Role::Input));
            }
            (Some(whole), ..) => whole,
            // An API that counts cached tokens within the input counts written ones so too.
            (None, Some(input), _) if read.is_none() && within.is_some() => input,
            (None, Some(input), _) => input.saturating_add(apart),
            (None, None, Some(counted)) => counted.max(cached.unwrap_or(0)),
            (None, None, None) => return Ok(None),
        };
        if cached > Some(whole) {
            let role = if cached == within { Role::Cached } else { Role::CacheRead };
            return Err(format!(
                "{} is above the prompt's {whole} tokens. If it is counted apart from them, name \
                 the two fields `prefix_len` and `input_len`",
                name(role)
            ));
        }
        Ok(Some(Tokens { whole, cached }))
    }
}
