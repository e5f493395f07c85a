//! The choice of transport: the first in the list that can read the peer's pools.

use std::{collections::HashSet, io, sync::Arc};

use super::{Listing, ONE_SIDED, OneSided, Reader, Transport, Unavailable};
use crate::{
    Result,
    link::{Advert, EngineContext, Negotiator, Path, RemoteEngine},
    log::log,
    sync::Mutex,
};

/// A reason can hold a peer's text, so there may be any number of them.
const MAX_ANNOUNCEMENTS: usize = 256;
/// Every one-sided transport opens whole pools.
const UNTRUSTED: &str =
    "without a shared secret or TLS, only a process of the same user on loopback may read a pool";

/// One engine's one-sided transports, in order of preference.
pub(crate) struct Transports {
    us: Arc<EngineContext>,
    opened: Vec<(&'static Listing, Box<dyn OneSided>)>,
    announced: Mutex<HashSet<String>>,
}

/// The transport that was chosen to read a peer.
pub(crate) struct Attached {
    pub transport: Transport,
    pub reader: Reader,
}

impl Transports {
    pub fn open(us: &Arc<EngineContext>) -> Result<Self> {
        let opened = ONE_SIDED.iter().map(|listing| Ok((listing, (listing.open)(us)?)));
        Ok(Self {
            us: us.clone(),
            announced: Mutex::default(),
            opened: opened.collect::<Result<_>>()?,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &dyn OneSided)> {
        self.opened.iter().map(|(listing, transport)| (listing.name, &**transport))
    }

    /// Says, once for each set of reasons, why the faster transports were passed over. That is a
    /// warning if one of them failed, and not if they are just not meant for this peer.
    fn announce(&self, peer: u128, chosen: Transport, obstacles: &[(&Listing, Unavailable)]) {
        let explain = |(Listing { name, needs, .. }, why): &(&Listing, _)| {
            format!(" Not {name}: {why}. It needs {needs}.")
        };
        let reasons: String = obstacles.iter().map(explain).collect();
        let mut announced = self.announced.lock();
        if reasons.is_empty()
            || announced.len() >= MAX_ANNOUNCEMENTS
            || !announced.insert(reasons.clone())
        {
            return;
        }
        let peer = format!("{peer:032x}");
        if obstacles.iter().any(|unavailable| matches!(unavailable.1, Unavailable::Failed(_))) {
            log!(self.us.log, WARN, %peer, "pulls will use {chosen}.{reasons}");
        } else {
            log!(self.us.log, INFO, %peer, "pulls will use {chosen}.{reasons}");
        }
    }
}

impl Negotiator for Transports {
    type Reader = Attached;

    fn advertise(&self, path: Path) -> Vec<Advert> {
        let adverts = self.iter().filter(|_| path.trusted).filter_map(|(name, transport)| {
            Some(Advert { name: name.into(), bytes: transport.advertise(path)? })
        });
        adverts.collect()
    }

    fn attach(&self, adverts: &[Advert], peer: &RemoteEngine<'_>) -> io::Result<Option<Attached>> {
        let (mut attached, mut obstacles) = (None, Vec::new());
        for (listing, candidate) in &self.opened {
            let advert = adverts.iter().find(|advert| advert.name == listing.name);
            let reader = match peer.path.trusted {
                true => candidate.attach(advert.map(|advert| &advert.bytes[..]), peer),
                false => Err(Unavailable::Unsuited(UNTRUSTED)),
            };
            match reader {
                Ok(reader) => {
                    attached = Some(Attached { transport: listing.transport, reader });
                    break;
                }
                Err(why) if candidate.is_required() => return Err(io::Error::other(why)),
                Err(why) => obstacles.push((*listing, why)),
            }
        }
        self.announce(
            peer.id,
            attached.as_ref().map_or(Transport::Tcp, |it| it.transport),
            &obstacles,
        );
        Ok(attached)
    }

    fn carries_slices(attached: &Attached) -> bool {
        matches!(&attached.reader, Reader::Queued(reader) if reader.carries_slices())
    }

    fn attaches_in_turn(&self) -> bool {
        self.iter().any(|(_, transport)| transport.attaches_in_turn())
    }
}
