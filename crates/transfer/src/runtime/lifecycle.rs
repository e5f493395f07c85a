//! Starting and stopping an engine's threads.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use mio::Poll;

use super::{Connector, Core, GpuMarks, acceptor::Acceptor, mailbox::Mailboxes, worker::Worker};
use crate::{
    Error, Result,
    link::{EngineContext, Listener},
    os,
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

/// An engine's parts, and the threads that run them until it is dropped.
pub(crate) struct EngineRuntime {
    pub core: Arc<Core>,
    pub connector: Arc<Connector>,
    pub gpu_marks: Arc<GpuMarks>,
    threads: Vec<JoinHandle<()>>,
}

impl EngineRuntime {
    /// Starts the workers, and the threads that transports ask for.
    pub fn start(context: EngineContext, listener: Listener) -> Result<Self> {
        let context = Arc::new(context);
        let transports = Transports::open(&context)?;
        let start = || {
            let (mailboxes, polls) =
                Mailboxes::new(context.config.threads, context.device().is_some())?;
            let core = Arc::new(Core::new(context, mailboxes));
            let mut runtime = Self {
                connector: Arc::new(Connector::new(core.clone(), transports)),
                gpu_marks: Arc::new(GpuMarks::new(core.clone())),
                core,
                threads: Vec::new(),
            };
            runtime.spawn_all(polls, listener).map(|()| runtime)
        };
        start().map_err(Error::system("start the engine's threads"))
    }

    fn spawn_all(&mut self, polls: Vec<Poll>, listener: Listener) -> io::Result<()> {
        let (core, connector) = (self.core.clone(), self.connector.clone());
        let mut acceptor = Some(Acceptor::new(listener, connector.clone(), polls[0].registry())?);
        let first_bulk = polls.len() - core.context.config.threads;
        for (index, poll) in polls.into_iter().enumerate() {
            let mut worker = Worker::new(core.clone(), index, poll, acceptor.take());
            let (name, role) = match core.mailboxes.role_of(index).slices {
                None => ("control", Role::Control),
                Some(Class::Express) => ("express", Role::Prompt),
                Some(Class::Bulk) => ("bulk", Role::Bulk(index - first_bulk)),
            };
            self.spawn(name, role, move || worker.run())?;
        }
        if core.context.device().is_some() {
            let marks = self.gpu_marks.clone();
            self.spawn("events", Role::Prompt, move || marks.run())?;
        }
        for (name, transport) in connector.transports.iter() {
            for (index, run) in transport.threads().into_iter().enumerate() {
                self.spawn(name, Role::Bulk(index), run)?;
            }
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        name: &str,
        role: Role,
        mut run: impl FnMut() + Send + 'static,
    ) -> io::Result<()> {
        let core = self.core.clone();
        let thread = thread::Builder::new().name(format!("kvferry-{name}")).spawn(move || {
            os::thread::block_sigpipe();
            match role {
                Role::Bulk(index) => {
                    os::thread::pin_if_one_per_cpu(index, core.context.config.threads)
                }
                Role::Control | Role::Prompt => os::thread::ask_for_short_turns(),
            }
            // Entered once and for all. If that fails, each later use tries again and says why.
            let device = core.context.device().filter(|_| role != Role::Control);
            let _entered = device.map(|device| device.enter());
            while core.catch_panic(&mut run).is_none() && !core.step(|state, _| state.shut_down) {}
        });
        thread.map(|thread| self.threads.push(thread))
    }
}

impl Drop for EngineRuntime {
    fn drop(&mut self) {
        if self.core.check_process().is_err() {
            // The threads, and all that they hold, are the parent's.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        self.core.shut_down();
        self.gpu_marks.stop();
        self.connector.transports.iter().for_each(|(_, transport)| transport.stop());
        for thread in self.threads.drain(..) {
            let _ = thread.join(); // A panic has already been reported.
        }
        self.core.context.log.close();
    }
}
