//! The standard locks, without poisoning.
//!
//! A worker's panic fails its requests and the engine goes on, so a poisoned lock is no news. These
//! locks keep no process-wide table of waiters, which a forked child would inherit half changed.

use std::{
    sync::{MutexGuard, PoisonError, RwLockReadGuard, RwLockWriteGuard},
    time::{Duration, Instant},
};

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
pub(crate) struct RwLock<T>(std::sync::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self(std::sync::RwLock::new(value))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that threads can wait on.
#[derive(Debug, Default)]
pub(crate) struct Watch<T> {
    state: Mutex<Watched<T>>,
    changed: std::sync::Condvar,
}

#[derive(Debug, Default)]
struct Watched<T> {
    value: T,
    /// Counted, since a notification is a system call even if nobody waits.
    sleepers: usize,
}

impl<T> Watch<T> {
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.state.lock();
        let (answer, sleepers) = (change(&mut state.value), state.sleepers);
        drop(state);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        answer
    }

    /// Reads or changes the value without waking anyone.
    pub fn update_quietly<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut self.state.lock().value)
    }

    /// Waits until `ready` gives an answer, or `timeout` has passed. `Duration::MAX` is for ever.
    pub fn wait<R>(
        &self,
        timeout: Duration,
        mut ready: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let (mut state, mut began) = (self.state.lock(), None);
        loop {
            if let Some(answer) = ready(&mut state.value) {
                return Some(answer);
            }
            let left = timeout.saturating_sub(began.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                return None;
            }
            state.sleepers += 1;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
    }
}
