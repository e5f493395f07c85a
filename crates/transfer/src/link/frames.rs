//! The frames of the handshake. `docs/protocol.md` is the prose.

use std::io::{self, Read, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{
    Cause,
    layout::Geometry,
    os::clock::Time,
    protocol::{Features, LaneId},
};

/// What a connection is for. `Rejoin` and `Resume` exist only on links with failover.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) enum Opening {
    Control {
        token: u128,
        lanes: u32,
        hello: Hello,
    },
    Lane {
        token: u128,
        index: u32,
    },
    /// A further lane for a link that is up, in the place of the lane `slot`.
    Rejoin {
        token: u128,
        lane: LaneId,
        slot: u32,
    },
    /// A new control connection, from a side that has received this many bytes of frames.
    Resume {
        token: u128,
        attempt: u32,
        received: u64,
    },
    /// No part of a link: see [`Call`](super::Call).
    Call,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(super) struct Hello {
    pub id: u128,
    pub model: String,
    pub dtype: String,
    pub regions: Vec<Geometry>,
    pub lease: Time,
    pub clock_identity: String,
    pub clock_origin: u64,
    /// In version 1 the transports' adverts, and since then the names of capabilities.
    pub rest: Tail,
}

/// Whether the sender of this frame reads the other's pools.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) struct Verdict {
    pub reads: bool,
    /// Since version 2, a first byte of 1 asks for data lanes even so.
    pub rest: Tail,
}

const LAYER_CHECKS: &str = "layer-checks";
const PINGS: &str = "pings";
const FAILOVER: &str = "failover";
const XXH3: &str = "xxh3";
/// The codebook's id follows.
const CODEBOOK: &str = "codebook ";

pub(super) fn encode_capabilities(features: Features, codebook: Option<&str>) -> Tail {
    let Features { layer_checks, pings, failover, xxh3, .. } = features;
    let all = [(LAYER_CHECKS, layer_checks), (PINGS, pings), (FAILOVER, failover), (XXH3, xxh3)];
    let names = all.into_iter().filter(|it| it.1).map(|it| it.0.to_owned());
    let names = Vec::from_iter(names.chain(codebook.map(|id| format!("{CODEBOOK}{id}"))));
    Tail(borsh::to_vec(&names).expect("writing to a vector cannot fail"))
}

/// What both sides have. Unknown names, and any bytes after the list, belong to later releases.
pub(super) fn common_capabilities(
    ours: Features,
    codebook: Option<&str>,
    theirs: &Tail,
) -> io::Result<Features> {
    let names = Vec::<String>::deserialize(&mut &theirs.0[..])?;
    let has = |name| names.iter().any(|it| it == name);
    let pings = ours.pings && has(PINGS);
    let codebooks = codebook.zip(names.iter().find_map(|name| name.strip_prefix(CODEBOOK)));
    if let Some((ours, theirs)) = codebooks.filter(|ids| ids.0 != ids.1) {
        return Err(io::Error::other(crate::Error::mismatch("codebook", ours, theirs)));
    }
    Ok(Features {
        codebook: codebooks.is_some(),
        layer_checks: ours.layer_checks && has(LAYER_CHECKS),
        pings,
        failover: ours.failover && pings && has(FAILOVER),
        xxh3: ours.xxh3 && has(XXH3),
    })
}

/// The rest of a frame, whatever it holds.
#[derive(Debug, Default)]
pub(super) struct Tail(pub Vec<u8>);

impl BorshSerialize for Tail {
    fn serialize<W: Write>(&self, writer: &mut W) -> io::Result<()> {
        writer.write_all(&self.0)
    }
}

impl BorshDeserialize for Tail {
    fn deserialize_reader<R: Read>(reader: &mut R) -> io::Result<Self> {
        let mut rest = Vec::new();
        reader.read_to_end(&mut rest).map(|_| Self(rest))
    }
}

pub(super) fn violation(what: impl std::fmt::Display) -> io::Error {
    Cause::ProtocolViolation.io_error(format_args!(" with {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capabilities_are_those_that_both_name_whatever_else_a_newer_peer_says() {
        let theirs = Tail(borsh::to_vec(&(vec!["teleport", PINGS, FAILOVER], 7u32)).unwrap());
        let ours = Features { layer_checks: true, pings: true, ..Features::default() };
        let common = Features { pings: true, ..Features::default() };
        assert_eq!(common_capabilities(ours, None, &theirs).unwrap(), common);
    }
}
