//! Prometheus metrics, and the log line for each ending.

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    Error, Release, Result, Ticket,
    log::{Log, log},
    protocol::PullTimeline,
};

type Label = [(&'static str, &'static str); 1];

#[derive(Debug)]
pub(super) struct Metrics {
    registry: Registry,
    requests: Family<Label, Counter>,
    offers: Family<Label, Counter>,
    phases: Family<Label, Histogram, fn() -> Histogram>,
    bytes: Counter,
    wire_bytes: Counter,
    links: Counter,
    open: Family<Label, Gauge>,
}

impl Metrics {
    pub fn new() -> Self {
        // From 10 µs to 84 s.
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(1e-5, 2.0, 24));
        let mut metrics = Self {
            registry: Registry::with_prefix("kvferry"),
            requests: Family::default(),
            offers: Family::default(),
            phases: Family::new_with_constructor(histogram),
            bytes: Counter::default(),
            wire_bytes: Counter::default(),
            links: Counter::default(),
            open: Family::default(),
        };
        let Self { registry, requests, offers, phases, bytes, wire_bytes, links, open } =
            &mut metrics;
        registry.register("requests", "Claims that ended, by outcome", requests.clone());
        registry.register("offers", "Offers that were released, by reason", offers.clone());
        registry.register("request_seconds", "Time of successful pulls, by phase", phases.clone());
        registry.register("received_bytes", "Payload of successful pulls", bytes.clone());
        registry.register("wire_bytes", "The same after the codec", wire_bytes.clone());
        registry.register("links", "Links that were set up", links.clone());
        registry.register("open", "Offers, requests and links that are open", open.clone());
        metrics
    }

    pub fn count_request(&self, result: &Result<PullTimeline>, log: &Log) {
        let outcome = match result {
            Ok(timeline) => {
                let PullTimeline { bytes, asked, started, landed, confirmed, .. } = *timeline;
                let phases = [
                    ("queue", started - asked),
                    ("wire", landed - started),
                    ("completion", confirmed - landed),
                ];
                for (phase, nanos) in phases {
                    self.phases.get_or_create(&[("phase", phase)]).observe(nanos as f64 * 1e-9);
                }
                self.bytes.inc_by(bytes);
                self.wire_bytes.inc_by(timeline.wire_bytes);
                log!(log, DEBUG, bytes, nanoseconds = ?phases, "pulled");
                "ok"
            }
            Err(Error::Cancelled) => "cancelled",
            Err(error) => {
                let cause = error.clone();
                log!(log, WARN, error = %cause, "a request failed");
                match error {
                    Error::PeerLost(_) => "peer_lost",
                    Error::DeadlineExceeded => "deadline_exceeded",
                    Error::LeaseExpired => "lease_expired",
                    Error::ChecksumMismatch => "checksum_mismatch",
                    Error::UnknownOffer | Error::NotOffered | Error::Withdrawn | Error::Busy => {
                        "refused"
                    }
                    _ => "other",
                }
            }
        };
        self.requests.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn count_release(&self, ticket: Ticket, why: Release, log: &Log) {
        let reason = match why {
            Release::Delivered => "delivered",
            Release::Cancelled => "cancelled",
            Release::Expired => "expired",
            Release::PeerLost => "peer_lost",
            Release::Withdrawn => "withdrawn",
        };
        if why == Release::Expired {
            log!(log, WARN, ?ticket, "an offer's lease expired");
        } else {
            log!(log, DEBUG, ?ticket, reason, "released");
        }
        self.offers.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn count_link(&self) {
        self.links.inc();
    }

    /// `open` is how many there are of each kind of thing.
    pub fn render(&self, open: [(&'static str, usize); 3]) -> String {
        for (kind, count) in open {
            self.open.get_or_create(&[("kind", kind)]).set(count as i64);
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}
