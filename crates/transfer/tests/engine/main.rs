//! The engine through its public API, over real sockets and on every transport.

mod calibrated;
mod codecs;
mod completions;
#[allow(unsafe_code)]
mod cuda;
mod failover;
mod faults;
mod gpu;
mod gpu_calibrated;
mod gpu_codecs;
mod hardware;
mod input;
mod layouts;
mod leases;
mod pools;
mod processes;
mod relay;
mod requests;
mod scale;
mod streams;
mod support;
mod test_transport;
mod trust;
