//! The sending process of a sweep within one host.

use std::process::Command;

use kvferry_transfer::Ticket;

use super::error::{Error, Result};
use super::{Access, Listener};
use crate::child::{Child, Parent};

/// Starts a process that runs [`serve_parent`], and returns it with its address. Puts a fresh
/// secret in `access` that keeps other local users out.
pub(super) fn start_sender(command: Command, access: &mut Access) -> Result<(Child, String)> {
    let secret = Ticket::random().to_string();
    let mut child = Child::start(command).map_err(Error::Spawn)?;
    let address = child.send(&secret).and_then(|()| child.receive()).map_err(Error::Spawn)?;
    access.secret = Some(secret.into());
    Ok((child, address))
}

/// The whole life of the process that [`Sender::Process`](super::Sender::Process) starts.
pub fn serve_parent(mut access: Access) -> Result<()> {
    let parent = Parent::attach();
    access.secret = Some(parent.receive::<String>().map_err(Error::Spawn)?.into());
    let listener = Listener::bind("127.0.0.1:0", access, u64::MAX)?;
    parent.send(&listener.address()).map_err(Error::Spawn)?;
    // The parent hears of a failed sweep itself, and tells the user.
    listener.serve(|_| ())
}
