//! Codes hidden in a prompt, and asked for after it.

use kvferry_results::handoff::Retrieval;

use super::logits::{likeliest, log_softmax};
use crate::Result;
use crate::runner::Tokenizer;

const CODES: [(&str, &str); 8] = [
    ("lighthouse", "48213"),
    ("orchard", "90576"),
    ("violin", "31749"),
    ("glacier", "65082"),
    ("compass", "27934"),
    ("bakery", "73651"),
    ("falcon", "14860"),
    ("tunnel", "59427"),
];
/// The needles take at most this part of the prompt.
const SPACING: usize = 3;

pub(crate) struct Needles {
    /// As long as the prompt that it was made from.
    pub prompt: Vec<u32>,
    needles: Vec<Needle>,
}

/// One sentence, of which `answer` is the code.
struct Needle {
    tokens: Vec<u32>,
    answer: std::ops::Range<usize>,
}

/// Whether greedy decoding gives a code, and its log-probability.
pub(crate) type Answer = (bool, f64);

impl Needles {
    /// Writes as many as fit over evenly spaced parts of `prompt`. `room` tokens may follow it.
    pub fn hide(prompt: &[u32], tokenizer: &dyn Tokenizer, room: usize) -> Result<Option<Self>> {
        let encode = |text: &str| tokenizer.first_tokens(text, 256);
        let (mut needles, mut used) = (Vec::new(), 0);
        for (name, code) in CODES {
            let question = encode(&format!("\nThe secret code of the {name} is"))?;
            let answer = encode(&format!(" {code}"))?;
            let place = question.len()..question.len() + answer.len();
            let tokens = [question, answer, encode(".\n")?].concat();
            used += tokens.len();
            if used <= room.min(prompt.len() / SPACING) && place.start > 0 && !place.is_empty() {
                needles.push(Needle { tokens, answer: place });
            }
        }
        let mut prompt = prompt.to_vec();
        for (index, needle) in needles.iter().enumerate() {
            let start = prompt.len() * (2 * index + 1) / (2 * needles.len() + 1);
            prompt[start..].iter_mut().zip(&needle.tokens).for_each(|(old, &new)| *old = new);
        }
        Ok((!needles.is_empty()).then_some(Self { prompt, needles }))
    }

    /// What follows the prompt. It asks for the last code first, so that copying what came next in
    /// the prompt is no help.
    pub fn questions(&self) -> Vec<u32> {
        self.needles.iter().rev().flat_map(|needle| needle.tokens.clone()).collect()
    }

    /// From the logits after each token of [`Self::questions`].
    pub fn answers(&self, logits: &[f32]) -> Vec<Answer> {
        let mut rows = logits.chunks(logits.len() / self.questions().len());
        let answer = |Needle { tokens, answer }: &Needle| {
            let rows: Vec<_> = rows.by_ref().take(tokens.len()).collect();
            let steps =
                rows[answer.start - 1..].iter().zip(&tokens[answer.clone()]).map(|(row, &id)| {
                    (
                        likeliest(row) == id as usize,
                        log_softmax(row).nth(id as usize).unwrap_or(f64::NAN),
                    )
                });
            steps.fold((true, 0.0), |all, step| (all.0 && step.0, all.1 + step.1))
        };
        self.needles.iter().rev().map(answer).collect()
    }

    pub fn score(&self, raw: &[Answer], coded: &[Answer]) -> Retrieval {
        let found = |answers: &[Answer]| answers.iter().filter(|answer| answer.0).count() as u64;
        let mean = |answers: &[Answer]| kvferry_stats::mean(answers.iter().map(|answer| answer.1));
        Retrieval {
            needles: self.needles.len() as u64,
            found: found(coded),
            found_raw: found(raw),
            mean_logprob: mean(coded),
            mean_logprob_raw: mean(raw),
        }
    }
}
