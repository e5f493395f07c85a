//! Progress of long work, on stderr: a bar on a terminal, and a line now and then in a log.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use kvferry_report::printable;

use crate::output;

/// The bar's resolution.
const STEPS: u64 = 10_000;
/// A log gets its first line after this long. Later lines come more rarely, up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Shows how far one piece of work is and how long is left. The bar goes when this is dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    state: Mutex<State>,
}

struct State {
    label: String,
    /// When the first report came and its share. Work resumed from a checkpoint starts above zero.
    origin: Option<(Instant, f64)>,
    next_line: Duration,
}

impl Progress {
    /// Starts showing work called `label`, such as "Profiling".
    pub(crate) fn new(label: &str) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {msg}")
            .expect("the template is well formed")
            .progress_chars("=> ");
        let label = printable(label).into_owned();
        let bar = ProgressBar::new(STEPS)
            .with_style(style)
            .with_prefix(label.clone())
            .with_finish(ProgressFinish::AndClear);
        Self { bar, state: Mutex::new(State { label, origin: None, next_line: FIRST_PAUSE }) }
    }

    /// Reports that `share` of the work, from 0 to 1, is done. Report once as the work begins.
    pub(crate) fn set(&self, share: f64) {
        let share = share.clamp(0.0, 1.0);
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (began, first_share) = *state.origin.get_or_insert_with(|| (Instant::now(), share));
        let elapsed = began.elapsed();
        if !self.bar.is_hidden() {
            self.bar.set_position((share * STEPS as f64) as u64);
            self.bar.set_message(status(first_share, share, elapsed));
        } else if elapsed >= state.next_line {
            state.next_line = elapsed + elapsed.min(LONGEST_PAUSE);
            output::tell(format_args!("{}: {}", state.label, status(first_share, share, elapsed)));
        }
    }

    /// Writes a line to stderr without tearing the bar.
    pub(crate) fn tell(&self, message: impl std::fmt::Display) {
        self.bar.suspend(|| output::tell(message));
    }
}

fn status(first_share: f64, share: f64, elapsed: Duration) -> String {
    let percent = (share * 100.0).floor();
    let seconds_left = elapsed.as_secs_f64() * (1.0 - share) / (share - first_share);
    match Duration::try_from_secs_f64(seconds_left) {
        Ok(left) if share < 1.0 => format!("{percent}%, about {} left", HumanDuration(left)),
        _ => format!("{percent}%"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_counts_only_the_work_of_this_run() {
        let ten_seconds = Duration::from_secs(10);
        assert_eq!(status(0.0, 0.25, ten_seconds), "25%, about 30 seconds left");
        assert_eq!(status(0.5, 0.75, ten_seconds), "75%, about 10 seconds left");
        assert_eq!(status(0.5, 0.5, ten_seconds), "50%");
    }
}
