//! The second process of a job. The two talk in lines of JSON over its stdin and stdout.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The parent's end. The process is ended when this is dropped.
pub struct Child {
    process: process::Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Child {
    /// Starts `command`.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (input, output) = pipes.expect("both streams were piped");
        Ok(Self { process, input, output: BufReader::new(output) })
    }

    /// Sends one message.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        write_line(&mut self.input, message)
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let line = (&mut self.output).lines().next();
        Ok(serde_json::from_str(
            &line.ok_or_else(|| io::Error::other("it ended without a word"))??,
        )?)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The child's end. The process exits when its stdin closes, which happens however the parent ends.
pub struct Parent(mpsc::Receiver<String>);

impl Parent {
    /// Takes over this process's stdin.
    pub fn attach() -> Self {
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            // A failed read means the same as the end of the input.
            let _ =
                io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
            process::exit(0);
        });
        Self(lines)
    }

    /// Sends one message.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        write_line(&mut io::stdout(), message)
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(serde_json::from_str(&self.0.recv().map_err(io::Error::other)?)?)
    }
}

fn write_line(out: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    out.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
