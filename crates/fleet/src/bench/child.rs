//! The sending process of a sweep within one host.

use std::process::Command;

use super::error::{Error, Result};
use super::{Access, Codebook, Listener};
use kvferry_host::child::{Child, Parent};

/// Starts a process that runs [`serve_parent`], under the secret in `access` and with a pool of at
/// most `room` bytes. Returns it with its address.
pub(super) fn start_sender(
    command: Command,
    access: &Access,
    room: u64,
) -> Result<(Child, String)> {
    let mut child = Child::start(command).map_err(Error::Spawn)?;
    let address = child.send(&(&access.secret, room)).and_then(|()| child.receive());
    Ok((child, address.map_err(Error::Spawn)?))
}

/// The whole life of the process that [`Sender::Process`](super::Sender::Process) starts.
pub fn serve_parent(mut access: Access, codebook: Option<Codebook>) -> Result<()> {
    let parent = Parent::attach();
    let (secret, room) = parent.receive().map_err(Error::Spawn)?;
    access.secret = secret;
    let listener = Listener::bind("127.0.0.1:0", access, room, codebook)?;
    parent.send(&listener.address()).map_err(Error::Spawn)?;
    // The parent hears of a failed sweep itself, and tells the user.
    listener.serve(|_| ())
}
