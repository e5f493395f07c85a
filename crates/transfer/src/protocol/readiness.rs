//! Which of an offer's pages are final.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::layout::TokenEnds;

/// The layers below `layers` are final, for the tokens below `ends` or else for all.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Mark {
    pub layers: u32,
    pub ends: Option<TokenEnds>,
}

impl Mark {
    pub const EVERYTHING: Self = Self { layers: u32::MAX, ends: None };

    fn reaches(&self, ends: Option<&TokenEnds>) -> bool {
        let Some(ours) = &self.ends else { return true };
        ends.is_some_and(|ends| ends.iter().all(|(group, end)| ours.get(group) >= Some(end)))
    }

    fn implies(&self, other: &Self) -> bool {
        self.layers >= other.layers && self.reaches(other.ends.as_ref())
    }
}

/// How far a stream has come, as its reader last heard.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[non_exhaustive]
pub struct StreamState {
    /// Where the tokens end that have been added.
    pub tokens: u32,
    /// The layers below this one are ready for all of those.
    pub ready_layers: u32,
    /// Where the tokens end that are ready in every layer.
    pub ready_tokens: u32,
    /// Nothing more will be added, and everything is ready.
    pub finished: bool,
}

/// The marks that no other implies. An offer only grows, so there is at most one for each layer.
#[derive(Debug, Default)]
pub(super) struct Readiness(Vec<Mark>);

impl Readiness {
    /// False if it says nothing new.
    pub fn add(&mut self, mark: &Mark) -> bool {
        let is_news = mark.layers > 0 && !self.0.iter().any(|known| known.implies(mark));
        if is_news {
            self.0.retain(|known| !mark.implies(known));
            self.0.push(mark.clone());
        }
        is_news
    }

    pub fn marks(&self) -> &[Mark] {
        &self.0
    }

    /// For a stream whose pages reach `ends`, in `layers` layers.
    pub fn state(&self, ends: &TokenEnds, layers: u32, finished: bool) -> StreamState {
        let last = |ends: &TokenEnds| ends.values().copied().max().unwrap_or(0);
        let for_all_tokens = self.0.iter().filter(|mark| mark.reaches(Some(ends)));
        let in_all_layers = self.0.iter().filter(|mark| mark.layers >= layers);
        let ready_tokens = in_all_layers.map(|mark| last(mark.ends.as_ref().unwrap_or(ends))).max();
        StreamState {
            tokens: last(ends),
            ready_layers: for_all_tokens.map(|mark| mark.layers.min(layers)).max().unwrap_or(0),
            ready_tokens: ready_tokens.unwrap_or(0),
            finished,
        }
    }
}
