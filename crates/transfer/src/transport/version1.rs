//! Adverts in protocol version 1, which has two fixed places for them instead of names.

use std::io;

use borsh::BorshDeserialize;

use super::{interface::Advert, same_host::PoolLocations, ucx::Keys};

const WITHIN_A_HOST: [&str; 3] = ["cuda-ipc", "shm", "cma"];
const UCX: [&str; 1] = ["ucx"];

/// Two optional values: the locations within a host, and the UCX keys. We give no locations, since
/// the peer is not told that it shares our host.
pub(super) fn encode(adverts: &[Advert]) -> Vec<u8> {
    match adverts.iter().find(|advert| UCX.contains(&&*advert.name)) {
        Some(keys) => [&[0, 1], &keys.bytes[..]].concat(),
        None => vec![0, 0],
    }
}

pub(super) fn decode(mut bytes: &[u8]) -> io::Result<Vec<Advert>> {
    let (locations, keys) = <(Option<PoolLocations>, Option<Keys>)>::deserialize(&mut bytes)?;
    let places = [
        (&WITHIN_A_HOST[..], locations.map(|it| borsh::to_vec(&it)).transpose()?),
        (&UCX[..], keys.map(|it| borsh::to_vec(&it)).transpose()?),
    ];
    let named = places.iter().flat_map(|(names, bytes)| {
        names.iter().filter_map(|&name| Some(Advert { name: name.into(), bytes: bytes.clone()? }))
    });
    Ok(named.collect())
}
