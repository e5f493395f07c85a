//! What to measure, and its limits.

use std::time::Duration;

use kvferry_transfer::{Codebook, Codec};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result, require};
use super::geometry::Geometry;
use super::limits::{MAX_REQUESTS, MAX_TOKENS};
use super::sizes::{Sizes, usable_bytes};
use super::transport::Transport;
use super::{Load, Shape};
use kvferry_host::MIB;

/// The sizes of a sweep that names none, in tokens.
const DEFAULT_TOKENS: [u32; 10] = [16, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131_072];
/// Requests of each size.
pub const DEFAULT_REPEAT: u32 = 5;
/// Several times the largest last-level cache that a socket's cores share.
pub const DEFAULT_POOL_MIB: u32 = 1536;

const MAX_SIZES: usize = 4096;
const MAX_CONNECTIONS: usize = 64;
const MAX_GAP: Duration = Duration::from_secs(3600);

/// Where a request's pages lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// In ascending order on both sides.
    Contiguous,
    /// Shuffled, and differently on each side.
    Fragmented,
}

impl Placement {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Contiguous => "contiguous",
            Self::Fragmented => "fragmented",
        }
    }
}

/// A series of requests to time. Start from [`Sweep::new`] and change fields.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sweep {
    /// The cache.
    pub shape: Shape,
    /// The model that the shape is from, for the result.
    pub model: Option<String>,
    /// What carries the bytes.
    pub transport: Transport,
    /// Where the pages lie.
    pub placement: Placement,
    /// The sizes, in the order in which they run.
    pub tokens: Vec<u32>,
    /// Requests of each size.
    pub repeat: u32,
    /// Idle time between requests.
    pub gap: Duration,
    /// The tokens of a second request that is kept running meanwhile.
    pub beside: Option<u32>,
    /// The least memory that requests rotate through on each side, so that their pages are cold.
    pub pool_mib: u32,
    /// Have the engine check each request end to end, inside the timed part.
    pub checksum: bool,
    /// Connections for large requests, in place of the engine's default.
    pub connections: Option<usize>,
    /// The name of a codec that needs no profile.
    pub codec: String,
    /// For the calibrated codec, and no other.
    pub codebook: Option<Codebook>,
    /// Keep the pools on the GPU with this ordinal, on both sides.
    pub gpu: Option<u16>,
    /// Takes the place of `tokens` and `repeat`, and goes with no `gap` or `beside`.
    pub load: Option<Load>,
}

impl Sweep {
    /// The default sweep, on contiguous pages.
    pub fn new(shape: impl Into<Shape>, transport: Transport) -> Self {
        Self {
            shape: shape.into(),
            model: None,
            transport,
            placement: Placement::Contiguous,
            tokens: DEFAULT_TOKENS.into(),
            repeat: DEFAULT_REPEAT,
            gap: Duration::ZERO,
            beside: None,
            pool_mib: DEFAULT_POOL_MIB,
            checksum: false,
            connections: None,
            codec: Codec::Raw.to_string(),
            codebook: None,
            gpu: None,
            load: None,
        }
    }

    /// Refuses a sweep that is past a limit, or whose two pools do not fit on this host.
    pub fn check(&self) -> Result<()> {
        self.sizes(1)?.check_fit(1, usable_bytes())
    }

    /// Drops the sizes that are too large for this host's memory, if that leaves any, and returns
    /// them. `with_sender` says that the sender's pool is on this host too.
    pub fn drop_sizes_that_do_not_fit(&mut self, with_sender: bool) -> Vec<u32> {
        let usable = usable_bytes();
        let (kept, dropped): (Vec<_>, Vec<_>) = self.tokens.iter().partition(|&&tokens| {
            let alone = Self { tokens: vec![tokens], ..self.clone() };
            alone.sizes(1).and_then(|sizes| sizes.check_fit(with_sender.into(), usable)).is_ok()
        });
        if kept.is_empty() {
            return Vec::new();
        }
        self.tokens = kept;
        dropped
    }

    pub(super) fn codec(&self) -> Result<Codec> {
        let codec = self.codec.parse::<Codec>().map_err(|it| Error::Invalid(it.to_string()))?;
        require(
            (codec == Codec::Calibrated) == self.codebook.is_some(),
            "--codec calibrated and --codebook go together; `kvferry calibrate` makes a codebook",
        )?;
        Ok(codec)
    }

    /// The tokens of each request, in order.
    pub(super) fn requests(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().flat_map(|&tokens| std::iter::repeat_n(tokens, self.repeat as usize))
    }

    /// How many senders it has.
    pub fn senders(&self) -> usize {
        self.load.as_ref().map_or(1, |load| load.senders)
    }

    /// Checks the limits, for senders in so many processes.
    pub(super) fn sizes(&self, processes: usize) -> Result<Sizes> {
        let schedule = self.load.as_ref().map(Load::schedule).transpose()?;
        require(
            (1..=self.senders()).contains(&processes),
            format_args!(
                "{processes} addresses need a load with as many senders; see --rate and --senders"
            ),
        )?;
        require(
            schedule.is_none() || (self.gap.is_zero() && self.beside.is_none()),
            "--rate goes with neither --gap nor --beside",
        )?;
        let geometry = Geometry::new(&self.shape)?;
        require(
            (1..=MAX_SIZES).contains(&self.tokens.len()),
            format_args!("a sweep has 1 to {MAX_SIZES} sizes"),
        )?;
        for tokens in self.tokens.iter().chain(&self.beside) {
            let message = format_args!("a request has 1 to {MAX_TOKENS} tokens, not {tokens}");
            require((1..=MAX_TOKENS).contains(tokens), message)?;
        }
        require(
            (1..=MAX_REQUESTS).contains(&(self.tokens.len() as u64 * u64::from(self.repeat))),
            format_args!("a sweep has 1 to {MAX_REQUESTS} requests: sizes times repeats"),
        )?;
        require(self.gap <= MAX_GAP, "the gap between requests is at most an hour")?;
        require(self.pool_mib > 0, "a pool holds at least 1 MiB")?;
        require(
            self.connections.is_none_or(|count| (1..=MAX_CONNECTIONS).contains(&count)),
            format_args!("a peer has 1 to {MAX_CONNECTIONS} connections"),
        )?;

        let codec = self.codec()?;
        require(
            codec == Codec::Raw || matches!(self.transport, Transport::Tcp | Transport::Ucx),
            format_args!(
                "the {codec} codec acts only on tcp and ucx; elsewhere the receiver reads the pages itself"
            ),
        )?;
        geometry.layout(&geometry.extent(vec![1; geometry.groups.len()]))?.check_codec(&codec)?;
        let pool_bytes = u64::from(self.pool_mib) * MIB;
        let drawn = schedule.map(|schedule| schedule.iter().map(|due| due.tokens).collect());
        let requests = drawn.as_ref().unwrap_or(&self.tokens).iter().copied();
        let sizes = Sizes::new(geometry, requests, self.beside, pool_bytes, processes);
        Ok(if self.codebook.is_some() { sizes.with_one_prompt() } else { sizes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::DEFAULT_SHAPE;

    const GIB: u64 = 1024 * MIB;

    fn default_sizes() -> Sizes {
        Sweep::new(DEFAULT_SHAPE, Transport::Tcp).sizes(1).unwrap()
    }

    #[test]
    fn a_sender_has_room_for_the_largest_request_or_else_for_the_rotation() {
        let sizes = default_sizes();
        assert_eq!(sizes.mib(&sizes.receiver), 12 * 1024);
        assert_eq!(sizes.sender.each_ref().map(|pages| sizes.mib(pages)), [12 * 1024, 1536]);
    }

    #[test]
    fn a_sender_on_this_host_needs_memory_too() {
        assert!(default_sizes().check_fit(0, 13 * GIB).is_ok());
        let refusal = default_sizes().check_fit(1, 13 * GIB).unwrap_err().to_string();
        assert!(refusal.contains("131072 tokens need 13824 MiB, but only 13312"), "{refusal}");
    }

    #[test]
    fn each_limit_is_enforced() {
        let breaches: [fn(&mut Sweep); 9] = [
            |sweep| sweep.tokens.clear(),
            |sweep| sweep.tokens.push(0),
            |sweep| sweep.tokens = vec![16; MAX_SIZES + 1],
            |sweep| sweep.beside = Some(u32::MAX),
            |sweep| sweep.repeat = 0,
            |sweep| sweep.repeat = u32::MAX,
            |sweep| sweep.gap = Duration::MAX,
            |sweep| sweep.pool_mib = 0,
            |sweep| sweep.connections = Some(0),
        ];
        for breach in breaches {
            let mut sweep = Sweep::new(DEFAULT_SHAPE, Transport::Tcp);
            breach(&mut sweep);
            assert!(matches!(sweep.sizes(1), Err(Error::Invalid(_))), "{sweep:?}");
        }
    }
}
