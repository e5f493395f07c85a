//! A value that callers can wait on.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Debug, Default)]
pub(crate) struct Watch<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watch<T> {
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.value.lock());
        self.changed.notify_all();
    }

    /// Changes the value without waking anyone.
    pub fn peek<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        look(&mut self.value.lock())
    }

    /// Waits until `ready` gives an answer, or `timeout` has passed. `Duration::MAX` is for ever.
    pub fn wait<R>(
        &self,
        timeout: Duration,
        mut ready: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let deadline = Instant::now().checked_add(timeout);
        let mut value = self.value.lock();
        loop {
            if let Some(answer) = ready(&mut value) {
                return Some(answer);
            }
            match deadline {
                None => self.changed.wait(&mut value),
                Some(deadline) if Instant::now() >= deadline => return None,
                Some(deadline) => drop(self.changed.wait_until(&mut value, deadline)),
            }
        }
    }

    pub fn wait_for_ever<R>(&self, ready: impl FnMut(&mut T) -> Option<R>) -> R {
        self.wait(Duration::MAX, ready).expect("a wait without a deadline ends in an answer")
    }
}
