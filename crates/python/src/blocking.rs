//! Waiting without holding the GIL.

use std::{
    cell::Cell,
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

thread_local! {
    static HOLDS_UP_ENGINE: Cell<bool> = const { Cell::new(false) };
}

/// Runs Python while an engine waits for this thread. The cycle collector may then run here, and
/// with it any finaliser. None of those may wait for an engine in turn.
pub(crate) fn while_engine_waits<T>(call: impl FnOnce() -> T) -> T {
    let before = HOLDS_UP_ENGINE.replace(true);
    let answer = call();
    HOLDS_UP_ENGINE.set(before);
    answer
}

pub(crate) fn check_may_wait() -> PyResult<()> {
    if HOLDS_UP_ENGINE.get() {
        return Err(PyRuntimeError::new_err(
            "this code runs on one of kvferry's threads, so it cannot wait for kvferry; wait outside finalisers",
        ));
    }
    Ok(())
}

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
    if let Err(error) = check_may_wait() {
        return wait(Duration::ZERO).map(Some).ok_or(error);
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
pub(crate) struct Handle<T: Send + 'static> {
    value: Option<T>,
    process: u32,
}

impl<T: Send + 'static> From<T> for Handle<T> {
    fn from(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }
}

impl<T: Send + 'static> Handle<T> {
    /// In a forked child the handle is inert, and some of its calls have no way to say so.
    pub fn get(&self) -> PyResult<&T> {
        let ours = self.value.as_ref().filter(|_| self.process == std::process::id());
        ours.ok_or_else(|| raise(Error::Forked))
    }
}

impl<T: Send + 'static> Drop for Handle<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        if HOLDS_UP_ENGINE.get() {
            // Without a thread it is leaked, which is better than a deadlock.
            let value = std::mem::ManuallyDrop::new(value);
            let finish = move || drop(std::mem::ManuallyDrop::into_inner(value));
            let _ = std::thread::Builder::new().name("kvferry-drop".into()).spawn(finish);
        } else {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
