//! Waiting without holding the GIL.

use std::{
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    time::{Duration, Instant},
};

use kvferry_transfer::Error;
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::errors::{invalid, raise};

/// How soon a wait notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// This much memory is allocated or registered in about that time.
const QUICK_BYTES: usize = 32 << 20;

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds == f64::INFINITY {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(format!("{seconds} is not a valid number of seconds")))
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

/// Runs work whose time grows with `bytes` of memory. If that may be long it gets a thread, and
/// after Ctrl-C its result is dropped there.
pub(crate) fn interruptible_if_large<T: Send + 'static>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    if bytes <= QUICK_BYTES {
        return Ok(py.detach(work));
    }
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("kvferry-setup".into())
        .spawn(move || _ = sender.send(work()))?;
    let receiver = Mutex::new(receiver);
    let next =
        |time| Some(receiver.lock().recv_timeout(time)).filter(|it| !matches!(it, Err(Timeout)));
    wait(py, None, next)?
        .and_then(Result::ok)
        .ok_or_else(|| PyRuntimeError::new_err("the work panicked"))
}

/// One of the engine's handles. Its drop waits for the engine's threads, so it lets go of the GIL.
pub(crate) struct Handle<T: Send> {
    value: Option<T>,
    process: u32,
}

impl<T: Send> From<T> for Handle<T> {
    fn from(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }
}

impl<T: Send> Handle<T> {
    /// In a forked child the handle is inert, and some of its calls have no way to say so.
    pub fn get(&self) -> PyResult<&T> {
        let ours = self.value.as_ref().filter(|_| self.process == std::process::id());
        ours.ok_or_else(|| raise(Error::Forked))
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
