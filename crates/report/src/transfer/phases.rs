//! How each phase of a request is named and drawn.

use kvferry_results::diagnosis::Phase;

pub(super) struct Words {
    pub name: &'static str,
    /// Completes "time was spent ...".
    pub place: &'static str,
    /// Where to look when time is lost in it.
    pub remedy: &'static str,
    pub colour: usize,
}

pub(super) fn words(phase: Phase) -> Words {
    let (name, place, remedy, colour) = match phase {
        Phase::Prefill => (
            "prefill",
            "waiting for prefill",
            "look at the prefill server's queue and compute, and not at the link",
            4,
        ),
        Phase::Queue => (
            "queue",
            "in the queue",
            "look for a busy sender, or a connection that was not yet open",
            1,
        ),
        Phase::OffWire => ("off the wire", "off the wire", "look for a busy peer", 1),
        Phase::Wire => {
            ("wire", "on the wire", "look for other load on the link, the memory or the cores", 0)
        }
        Phase::Completion => (
            "completion",
            "in completion",
            "the bytes had landed, so look for a busy receiver, such as a server in a long step",
            2,
        ),
    };
    Words { name, place, remedy, colour }
}
