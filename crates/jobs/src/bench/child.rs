//! The sending process of a sweep within one host.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Child, Command, Stdio};

use kvferry_transfer::Ticket;

use super::error::{Error, Result};
use super::{Access, Listener};

/// A process that runs [`serve_parent`]. It is ended when this is dropped.
pub(super) struct LocalSender {
    process: Child,
    pub address: String,
}

impl LocalSender {
    /// Starts the process, and puts a fresh secret in `access` that keeps other local users out.
    pub fn start(mut command: Command, access: &mut Access) -> Result<Self> {
        let secret = Ticket::random().to_string();
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut sender = Self { process: process.map_err(Error::Spawn)?, address: String::new() };
        sender.exchange(&secret).map_err(Error::Spawn)?;
        access.secret = Some(secret.into());
        Ok(sender)
    }

    fn exchange(&mut self, secret: &str) -> io::Result<()> {
        let pipes = self.process.stdin.as_mut().zip(self.process.stdout.as_mut());
        let (input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        writeln!(input, "{secret}")?;
        self.address = read_line(BufReader::new(output))?;
        Ok(())
    }
}

impl Drop for LocalSender {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The whole life of the process that [`Sender::Process`](super::Sender::Process) starts.
///
/// It reads a secret from stdin and prints its address. It exits when stdin closes, which happens
/// however the parent ends.
pub fn serve_parent(mut access: Access) -> Result<()> {
    access.secret = Some(read_line(io::stdin().lock()).map_err(Error::Spawn)?.into());
    std::thread::spawn(|| {
        // A failed read means the same as the end of the input.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });
    let listener = Listener::bind("127.0.0.1:0", access, u64::MAX)?;
    writeln!(io::stdout(), "{}", listener.address()).map_err(Error::Spawn)?;
    // The parent hears of a failed sweep itself, and tells the user.
    listener.serve(|_| ())
}

fn read_line(input: impl BufRead) -> io::Result<String> {
    input.lines().next().unwrap_or_else(|| Err(io::Error::other("it ended without a word")))
}
