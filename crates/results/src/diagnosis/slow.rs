//! Finds the requests that took longer than their bytes should: cold starts and stalls.

use serde::Serialize;

use super::curve::{Curve, deviations, low};
use super::request::{Phase, Request, SlowKind, by_size};
use super::usual::Usual;
use crate::transfer::TransferRow;

/// A slow request loses at least this share of its time, and at least this many seconds.
const LEAST_LOSS: (f64, f64) = (0.1, 1e-3);
/// It also stands this many median deviations above the quick ones of its size, so that a noisy
/// link does not report its noise. For normal noise that is a few requests in a million.
const DEVIATIONS: f64 = 8.0;
/// From this many requests on, a size has a noise of its own.
const ENOUGH: usize = 8;
/// This many times the quick ones' time is never noise.
const FAR: f64 = 4.0;
/// Noise is measured within this many times that, so that stalls cannot pass for it by being many.
const NEAR: f64 = 2.0;
/// A request that is alone at its size is held against a line, which may fit it this loosely.
const ALONE: f64 = 2.0;

/// A slow request, as scripts get it.
#[derive(Serialize)]
pub struct SlowRow {
    /// Its index in the file's `rows`.
    pub row: usize,
    pub req_id: Option<String>,
    pub kind: SlowKind,
    /// Where it lost the most.
    pub phase: Phase,
    pub input_tokens: u64,
    pub bytes: f64,
    pub total_s: f64,
    pub usual_total_s: f64,
    pub queue_s: f64,
    pub wire_s: f64,
    pub completion_s: f64,
    pub gb_per_s: f64,
}

impl SlowRow {
    pub(super) fn of(request: &Request, row: &TransferRow, usual: &Usual) -> Option<Self> {
        Some(Self {
            kind: request.slow?,
            row: request.row,
            req_id: row.req_ids.first().cloned(),
            phase: usual.losses([request])[0].0,
            input_tokens: request.tokens,
            bytes: request.bytes,
            total_s: request.total_s,
            usual_total_s: request.usual_s,
            queue_s: request.queue_s,
            wire_s: request.wire_s,
            completion_s: request.completion_s,
            gb_per_s: request.speed(),
        })
    }
}

/// Whether losing `lost_s` of a time of `of_s` matters.
pub(super) fn is_a_loss(lost_s: f64, of_s: f64) -> bool {
    lost_s > LEAST_LOSS.1.max(LEAST_LOSS.0 * of_s)
}

/// Marks those of `requests`, which are in the order in which they ran, that stand out in total or
/// in any phase. A phase is judged by its own noise, so that another's cannot hide a stall in it.
pub(super) fn mark(requests: &mut [Request]) {
    let groups = by_size(&*requests);
    let quick = Curve::quick(&groups, |request| request.total_s);
    let within = |times, request: &Request| quick.ratio(request.bytes, request.total_s) <= times;
    let mut stands_out: Vec<_> = requests.iter().map(|request| !within(FAR, request)).collect();

    for phase in Phase::ALL.map(Some).into_iter().chain([None]) {
        let time = |it: &Request| phase.map_or(it.total_s, |phase| it.seconds_in(phase));
        let curve = Curve::quick(&groups, time);
        let ratio = |it: &Request| curve.ratio(it.bytes, time(it));
        let near = |group: &Vec<&Request>| -> Vec<_> {
            let ratios = group.iter().filter(|it| within(NEAR, it)).map(|it| ratio(it));
            ratios.filter(|ratio| ratio.is_finite()).collect()
        };
        let mut ratios: Vec<_> = groups.iter().map(near).collect();
        let limit = |(noise, ratios): (f64, &mut Vec<f64>)| match (DEVIATIONS * noise).exp() {
            margin if ratios.len() == 1 => margin.max(ALONE),
            margin => margin * low(ratios),
        };
        let limits: Vec<_> =
            deviations(&ratios, ENOUGH).into_iter().zip(&mut ratios).map(limit).collect();
        for (it, stands_out) in requests.iter().zip(&mut stands_out) {
            *stands_out |= ratio(it) > limits[it.size]
                && is_a_loss(time(it) - curve.seconds(it.bytes), quick.seconds(it.bytes));
        }
    }
    for (order, (request, stands_out)) in requests.iter_mut().zip(stands_out).enumerate() {
        let quick_s = quick.seconds(request.bytes);
        request.slow = (stands_out && is_a_loss(request.total_s - quick_s, quick_s))
            .then_some(if order == 0 { SlowKind::ColdStart } else { SlowKind::Stall });
    }
}
