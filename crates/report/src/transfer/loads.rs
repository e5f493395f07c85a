//! The rows by peer: their times, how much of each load was hidden, and which loads failed.

use std::collections::BTreeMap;

use kvferry_results::percentiles::Percentiles;
use kvferry_results::transfer::{Spread, TransferRow};
use serde::Serialize;

use crate::view::units::{MISSING, count, counted, fixed, seconds, share};
use crate::view::{Finding, Table};

/// People are shown this many peers in words, and this many in the table; scripts get them all.
const MAX_PEERS_SHOWN: usize = 8;
const MAX_PEERS_LISTED: usize = 64;

/// The loads from one prefill server.
#[derive(Serialize)]
pub(super) struct PeerLoads<'a> {
    pub peer: &'a str,
    loads: usize,
    failed: usize,
    last_error: Option<&'a str>,
    /// Of the time of all successful loads.
    hidden_share: Option<f64>,
    exposed_s_median: Option<f64>,
    /// Of the successful loads' total times.
    percentiles_s: Percentiles,
    /// Their median on the wire.
    gb_per_s: f64,
}

pub(super) fn by_peer(rows: &[TransferRow]) -> Vec<PeerLoads<'_>> {
    let mut peers = BTreeMap::<_, Vec<_>>::new();
    for row in rows.iter().filter(|row| row.peer.is_some() || row.error.is_some()) {
        peers.entry(row.peer.as_deref().unwrap_or("an unnamed peer")).or_default().push(row);
    }
    let mut loads: Vec<_> =
        peers.into_iter().map(|(peer, rows)| PeerLoads::new(peer, &rows)).collect();
    loads.sort_by_key(|it| std::cmp::Reverse((it.failed, it.loads)));
    loads
}

impl<'a> PeerLoads<'a> {
    fn new(peer: &'a str, rows: &[&'a TransferRow]) -> Self {
        let errors: Vec<_> = rows.iter().filter_map(|row| row.error.as_deref()).collect();
        let (hidden, exposed): (Vec<_>, Vec<_>) =
            rows.iter().filter_map(|row| row.hidden_s.zip(row.exposed_s)).unzip();
        let [hidden_s, exposed_s] = [&hidden, &exposed].map(|times| times.iter().sum::<f64>());
        let timed = || rows.iter().filter(|row| row.is_timed());
        Self {
            percentiles_s: Percentiles::where_supported(timed().map(|row| row.rx_total_s)),
            gb_per_s: Spread::of(timed().map(|row| row.gigabytes_per_second())).median,
            peer,
            loads: rows.len(),
            failed: errors.len(),
            last_error: errors.last().copied(),
            hidden_share: (hidden_s + exposed_s > 0.0).then(|| hidden_s / (hidden_s + exposed_s)),
            exposed_s_median: (!exposed.is_empty()).then(|| Spread::of(exposed).median),
        }
    }
}

pub(super) fn findings(peers: &[PeerLoads]) -> Vec<Finding> {
    let describe = |it: &PeerLoads| {
        let mut text = format!("{} from {}", counted(it.loads, "load"), it.peer);
        if let (Some(hidden), Some(exposed)) = (it.hidden_share, it.exposed_s_median) {
            let (hidden, exposed) = (share(hidden), seconds(exposed));
            text += &format!(
                ": prefill hid {hidden} of their time, and a request usually waited {exposed}"
            );
        }
        if let Some(error) = it.last_error {
            text += &format!(". {} failed, the last with: {error}", count(it.failed));
        }
        Finding::new("loads", text + ".")
    };
    let has_news = |it: &&PeerLoads| it.failed > 0 || it.hidden_share.is_some();
    peers.iter().filter(has_news).take(MAX_PEERS_SHOWN).map(describe).collect()
}

/// If there are several. The slowest come first.
pub(super) fn table(peers: &[PeerLoads]) -> Option<Table> {
    let mut peers: Vec<_> = peers.iter().collect();
    peers.sort_by(|a, b| b.percentiles_s.p50.total_cmp(&a.percentiles_s.p50));
    let header =
        ["peer", "n", "failed", "total ms\nmedian", "total ms\np95", "total ms\np99", "GB/s"];
    let row = |it: &&PeerLoads| {
        let Percentiles { p50, p95, p99 } = it.percentiles_s;
        let [p50, p95, p99] = [p50, p95, p99].map(|seconds| fixed(seconds * 1e3, 2));
        let failed = if it.failed == 0 { MISSING.into() } else { count(it.failed) };
        vec![it.peer.into(), count(it.loads), failed, p50, p95, p99, fixed(it.gb_per_s, 2)]
    };
    let caption = match peers.len() {
        ..=MAX_PEERS_LISTED => String::new(),
        all => {
            format!("These are the slowest {MAX_PEERS_LISTED} of {}; --json has all.", count(all))
        }
    };
    let table = Table::new("Time by peer", &header).caption(caption).word_columns(1);
    (peers.len() > 1).then(|| table.rows(peers.iter().take(MAX_PEERS_LISTED).map(row)))
}
