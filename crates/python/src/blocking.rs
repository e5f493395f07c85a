//! Waiting without holding the GIL.

use std::{
    ops::Deref,
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::errors::invalid;

/// How soon a wait notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds == f64::INFINITY {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(format!("{seconds} is no time in seconds")))
}

/// Calls `wait` with short timeouts until it answers, or `timeout` has passed.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wait: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let (timeout, began) = (timeout.map_or(Ok(Duration::MAX), duration)?, Instant::now());
    if timeout.is_zero() {
        // A poll takes far less time than getting the GIL back can.
        return Ok(wait(timeout));
    }
    loop {
        let left = timeout.saturating_sub(began.elapsed());
        let answer = py.detach(|| wait(left.min(SIGNAL_INTERVAL)));
        if answer.is_some() || left <= SIGNAL_INTERVAL {
            return Ok(answer);
        }
        py.check_signals()?;
    }
}

/// A value whose drop waits for the engine's threads.
pub(crate) struct Detached<T: Send>(Option<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
