//! What every kind of result, and every comparison, gives to a report.

use crate::render::csv::Figures;
use crate::view::Section;

/// A JSON object that is built only as it is written.
pub(crate) type JsonObject<'a> = Box<dyn erased_serde::Serialize + 'a>;

/// What was learnt from one result, or from a pair, in each form that a report takes.
pub(crate) trait Analysis {
    /// For people.
    fn section(&self) -> Section;
    /// [`Section::unsampled`], which costs too much to make for a terminal.
    fn unsampled(&self) -> Option<String> {
        None
    }
    /// For scripts.
    fn json(&self) -> JsonObject<'_>;
    /// For spreadsheets: the figures of [`Analysis::json`].
    fn figures(&self, out: &mut Figures);
}

/// The keys of one JSON object, and then those of another.
#[derive(serde::Serialize)]
pub(crate) struct Joined<A, B> {
    #[serde(flatten)]
    first: A,
    #[serde(flatten)]
    second: B,
}

pub(crate) fn joined<A, B>(first: A, second: B) -> Joined<A, B> {
    Joined { first, second }
}
