//! What lies between a request's pages and a transport: codecs, the checksum and staging.
//!
//! A transport that sends asks a [`Source`] for each slice, and gets either the pages themselves or
//! staged bytes. One that receives hands what arrives to a [`Sink`]. Which codec that took, and
//! whether the pages are on a GPU, neither can tell.

mod blocks;
mod buffers;
mod calibrated;
mod checksum;
mod choice;
mod download;
mod driver;
mod sink;
mod source;
mod upload;

pub(crate) use buffers::Buffers;
pub(crate) use choice::coding_for;
pub(crate) use driver::{Driver, PageGuard, Runtime};
pub(crate) use sink::{Room, Sink};
pub(crate) use source::{Outgoing, Source};
