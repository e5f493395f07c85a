//! The engine through its public API, over real sockets and on every transport.

mod codecs;
mod faults;
mod hardware;
mod input;
mod layouts;
mod leases;
mod processes;
mod relay;
mod requests;
mod scale;
mod support;
mod trust;
