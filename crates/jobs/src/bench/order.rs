//! What a client orders from a listener, and how: one message each way, on a call to its port.

use std::thread;
use std::time::{Duration, Instant};

use kvferry_transfer::{Call, Cause, Error as EngineError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Access;
use super::error::{Error, Result};

/// Covers the messages, the pools' content and the order of pages. Peers must agree on it.
pub(super) const PURPOSE: &str = "version 2 of bench (run the same release on both hosts)";
/// How long a message may take.
pub(super) const MESSAGE_TIME: Duration = Duration::from_secs(10);
/// How long a listener may take to start, or to see that its last client has gone.
const CHANGEOVER: Duration = Duration::from_secs(3);

/// The listener's answer.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Ready { pages: u32, machine: String },
    Refused(String),
}

/// Calls a listener, allowing for a changeover.
pub(super) fn dial(access: &Access, address: &str) -> Result<Call> {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        let passing = match Call::dial(&access.config(None), address, PURPOSE) {
            Ok(Some(call)) => return Ok(call),
            Ok(None) => Error::Busy(address.into()),
            Err(EngineError::Mismatch { .. }) => return Err(Error::OtherRelease(address.into())),
            Err(error) if found_port_closed(&error) => error.into(),
            Err(error) => return Err(error.into()),
        };
        if began.elapsed() + pause > CHANGEOVER {
            return Err(passing);
        }
        thread::sleep(pause);
        pause *= 2;
    }
}

fn found_port_closed(error: &EngineError) -> bool {
    error.root_cause() == Cause::Os(std::io::ErrorKind::ConnectionRefused)
}

pub(super) fn send(call: &mut Call, message: &impl Serialize) -> Result<()> {
    let message = postcard::to_stdvec(message).expect("every list in a message knows its length");
    call.send(message, MESSAGE_TIME).map_err(Error::SetUp)
}

pub(super) fn receive<T: DeserializeOwned>(call: &mut Call, patience: Duration) -> Result<T> {
    let message = call.receive(patience).map_err(Error::SetUp)?;
    postcard::from_bytes(&message).map_err(|_| Error::OtherSide("sent an unreadable message"))
}
