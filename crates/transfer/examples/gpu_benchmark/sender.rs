//! The second process, which holds the source pool and offers its pages.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use kvferry_transfer::{Config, Engine, Pages, Pool, Ticket};

use crate::{
    cache::{Cache, fill},
    driver,
};

pub const FLAG: &str = "--sender";

/// Writes its pool's handle and its address, and then a ticket for each line of page ids.
pub fn serve(cache: Cache) {
    let (pool, _stream) = (Pool::cuda(0, cache.bytes()).unwrap(), driver::Stream::new());
    fill(&pool);
    let engine = Engine::new(Config::default(), cache.layout(), [pool.clone()]).unwrap();
    io::stdout().write_all(&driver::export(&pool)).unwrap();
    println!("{}", engine.local_addr());
    for line in io::stdin().lines() {
        let ids = Vec::from_iter(line.unwrap().split(' ').map(|id| id.parse().unwrap()));
        let offer = engine.offer(Ticket::random(), [Pages::new(ids)]).unwrap();
        println!("{}", offer.ticket());
        offer.wait();
    }
}

pub struct Sender {
    child: Child,
    answers: BufReader<ChildStdout>,
    pub address: String,
    /// Its pool, opened through CUDA IPC.
    pub pool: Pool,
}

impl Sender {
    pub fn start(cache: Cache) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut child =
            command.arg(FLAG).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut answers, mut handle) = (BufReader::new(child.stdout.take().unwrap()), [0; 64]);
        answers.read_exact(&mut handle).expect("the sender starts");
        let address = (&mut answers).lines().next().unwrap().unwrap();
        // SAFETY: the child's pool has this size.
        Self { child, answers, address, pool: unsafe { driver::import(handle, cache.bytes()) } }
    }

    pub fn offer(&mut self, ids: &[u32]) -> Ticket {
        let line = Vec::from_iter(ids.iter().map(u32::to_string)).join(" ") + "\n";
        self.child.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        (&mut self.answers).lines().next().unwrap().unwrap().parse().unwrap()
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
