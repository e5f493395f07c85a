//! What a reader should know about how a sweep's times were taken.

use kvferry_transfer::Transport as Carrier;

use super::session::Link;
use super::sizes::Sizes;
use super::{Access, Sweep, Transport};

pub(super) fn on_pools(sweep: &Sweep, sizes: &Sizes, links: &[Link]) -> Vec<String> {
    let pools = links.iter().map(|link| &link.pool.pages);
    let pool = pools.min_by_key(|pages| sizes.mib(pages)).expect("a sweep has a sender");
    let mut notes = vec![format!(
        "{} sender's pool holds {} MiB and the receiver's pool holds {} MiB. {}",
        if links.len() == 1 { "The" } else { "Each" },
        sizes.mib(pool),
        sizes.mib(&sizes.receiver),
        match sweep.codebook {
            None => "Requests rotate through them, and every byte was checked.",
            Some(_) => {
                "The content is synthetic, made to shrink by the codebook's ratio. Every token was \
                 checked to be within the codec's error."
            }
        }
    )];
    if *pool != sizes.sender[0] {
        let fits = |&tokens: &u32| {
            sizes.geometry.pages_for(tokens).iter().zip(pool).all(|(need, has)| need <= has)
        };
        notes.push(format!(
            "The sender had no room for the largest request, so those above {} tokens reuse \
             source pages.",
            (1..=sizes.largest_tokens).take_while(fits).count()
        ));
    }
    notes
}

/// What makes these times differ from those of a default sweep.
pub(super) fn on_settings(sweep: &Sweep, access: &Access, carrier: Carrier) -> Vec<String> {
    let denied = sweep.transport == Transport::PrivateMemory && carrier == Carrier::Tcp;
    let notes = [
        denied.then(|| "The system denied reads of the sender's memory, so TCP was used.".into()),
        sweep.gpu.map(|gpu| format!("The pools were on GPU {gpu}.")),
        sweep.checksum.then(|| "The end-to-end checksum was on.".into()),
        access.tls.as_ref().map(|_| "The connections used TLS.".into()),
        sweep.connections.map(|count| format!("Connections for large requests: {count}.")),
        (!sweep.gap.is_zero()).then(|| format!("Requests were {:?} apart.", sweep.gap)),
        sweep.beside.map(|tokens| format!("Each request began during one of {tokens} tokens.")),
    ];
    notes.into_iter().flatten().collect()
}
