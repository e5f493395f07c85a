//! A connection that carries a program's own messages, under an engine's secret and TLS.

use std::{io, net::SocketAddr, time::Duration};

use super::{
    Socket, Stream,
    dial::{connect_error, is_unreachable},
    frames::Opening,
    greeting::{Role, greet},
    socket,
    timed::Timed,
};
use crate::{Config, Result};

/// Messages of up to 4 MiB, both ways.
pub struct Call {
    connection: Timed,
    address: SocketAddr,
}

impl Call {
    /// Calls the first of these addresses, separated by commas, that can be reached. `None` if the
    /// port is busy, or is an engine's.
    pub fn dial(config: &Config, addresses: &str) -> Result<Option<Self>> {
        config.validate()?;
        let mut addresses = addresses.split(',').map(str::trim).peekable();
        loop {
            let address = addresses.next().expect("the last address ends the loop");
            match Self::dial_one(config, address) {
                Err(error) if addresses.peek().is_some() && is_unreachable(&error) => {}
                settled => return settled.map_err(|it| connect_error("connection", address, it)),
            }
        }
    }

    fn dial_one(config: &Config, address: &str) -> io::Result<Option<Self>> {
        let socket = socket::connect(address, config.connect_timeout, config)?;
        let mut call = Self::greeted(config, socket, Some(address))?;
        call.connection.send(&Opening::Call)?;
        Ok(call.connection.receive::<bool>()?.then_some(call))
    }

    /// An accepted connection, which waits for [`Self::reply`].
    pub(crate) fn answer(config: &Config, socket: Socket) -> io::Result<Self> {
        let mut call = Self::greeted(config, socket, None)?;
        match call.connection.receive()? {
            Opening::Call => Ok(call),
            _ => Err(io::Error::other("it is an engine, and made no call")),
        }
    }

    /// Takes the call, or says that the port is busy.
    pub(crate) fn reply(&mut self, taken: bool) -> io::Result<()> {
        self.connection.send(&taken)
    }

    fn greeted(config: &Config, socket: Socket, dialled: Option<&str>) -> io::Result<Self> {
        let address = socket.peer_addr()?;
        let stream = Stream::new(socket, dialled, config)?;
        let mut connection = Timed::new(stream, config.connect_timeout);
        let role = if dialled.is_some() { Role::Dialler } else { Role::Acceptor };
        greet(&mut connection, role, config.secret.as_deref())?;
        Ok(Self { connection, address })
    }

    /// The other end.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sends one message within `timeout`.
    pub fn send(&mut self, message: Vec<u8>, timeout: Duration) -> io::Result<()> {
        self.connection.set_timeout(timeout);
        self.connection.send(&message)
    }

    /// Waits up to `timeout` for one message.
    pub fn receive(&mut self, timeout: Duration) -> io::Result<Vec<u8>> {
        self.connection.set_timeout(timeout);
        self.connection.receive()
    }
}
