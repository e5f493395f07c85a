//! Starting and stopping an engine's threads.

use std::{
    any::Any,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
};

use mio::Poll;

use super::{
    EngineRuntime,
    acceptor::Acceptor,
    mailbox::{Command, Mailboxes},
    worker::Worker,
};
use crate::{
    Error, Result,
    link::{EngineContext, Listener},
    log::log,
    os,
    payload::Runtime,
    protocol::Class,
    transport::Transports,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Makes no call to a GPU's driver.
    Control,
    /// Does little at a time, and should do it soon.
    Prompt,
    /// Moves large requests, and has this number among the threads of its kind.
    Bulk(usize),
}

impl EngineRuntime {
    /// Starts the workers, and the threads that transports ask for.
    pub fn start(
        context: EngineContext,
        listener: Listener,
    ) -> Result<(Arc<Self>, Vec<JoinHandle<()>>)> {
        let context = Arc::new(context);
        let transports = Transports::open(&context)?;
        let start = || {
            let (mailboxes, polls) =
                Mailboxes::new(context.config.threads, context.device().is_some())?;
            let acceptor = Acceptor::new(listener, polls[0].registry())?;
            let runtime = Arc::new(Self::new(context, transports, mailboxes));
            let threads =
                runtime.spawn_all(polls, acceptor).inspect_err(|_| runtime.shut_down())?;
            io::Result::Ok((runtime, threads))
        };
        start().map_err(Error::system("start the engine's threads"))
    }

    fn spawn_all(
        self: &Arc<Self>,
        polls: Vec<Poll>,
        acceptor: Acceptor,
    ) -> io::Result<Vec<JoinHandle<()>>> {
        let (mut threads, mut acceptor) = (Vec::new(), Some(acceptor));
        let first_bulk = polls.len() - self.context.config.threads;
        for (index, poll) in polls.into_iter().enumerate() {
            let mut worker = Worker::new(self.clone(), index, poll, acceptor.take());
            let (name, role) = match self.mailboxes.role_of(index).slices {
                None => ("control", Role::Control),
                Some(Class::Express) => ("express", Role::Prompt),
                Some(Class::Bulk) => ("bulk", Role::Bulk(index - first_bulk)),
            };
            threads.push(self.spawn(name, role, move || worker.run())?);
        }
        if self.context.device().is_some() {
            let runtime = self.clone();
            threads.push(self.spawn("events", Role::Prompt, move || runtime.follow_events())?);
        }
        for (name, transport) in self.transports.iter() {
            for (index, run) in transport.threads().into_iter().enumerate() {
                threads.push(self.spawn(name, Role::Bulk(index), run)?);
            }
        }
        Ok(threads)
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        role: Role,
        mut run: impl FnMut() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let runtime = self.clone();
        thread::Builder::new().name(format!("kvferry-{name}")).spawn(move || {
            os::thread::block_sigpipe();
            match role {
                Role::Bulk(index) => {
                    os::thread::pin_if_one_per_cpu(index, runtime.context.config.threads)
                }
                Role::Control | Role::Prompt => os::thread::ask_for_short_turns(),
            }
            // Entered once and for all. If that fails, each later use tries again and says why.
            let device = runtime.context.device().filter(|_| role != Role::Control);
            let _entered = device.map(|device| device.enter());
            while runtime.catch_panic(&mut run).is_none()
                && !runtime.step(|state, _| state.shut_down)
            {}
        })
    }

    /// Catches a panic. What was under way may be half done, so every link is then closed, which
    /// fails the open requests. The engine keeps its port and its unclaimed offers.
    pub(super) fn catch_panic<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let recover = |payload: Box<dyn Any + Send>| {
            let error = Error::panicked(Some(&*payload));
            for peer in self.peers() {
                let _ =
                    catch_unwind(AssertUnwindSafe(|| self.close_link(peer.link, error.clone())));
            }
            log!(self.context.log, ERROR, %error, "closed every link");
        };
        catch_unwind(AssertUnwindSafe(work)).map_err(recover).ok()
    }

    /// Ends every request and offer, and stops the threads.
    pub fn shut_down(&self) {
        self.step(|state, _| {
            state.shut_down = true;
            state.offers.keys().for_each(|&ticket| state.machine.withdraw(ticket));
        });
        for peer in self.peers() {
            self.close_link(peer.link, Error::ShutDown);
        }
        self.mailboxes.send_to_all(|| Command::Stop);
        self.readiness.stop();
        self.transports.iter().for_each(|(_, transport)| transport.stop());
    }
}
