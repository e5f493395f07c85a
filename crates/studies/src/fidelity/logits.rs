//! How far two runs' predictions are apart.

use rayon::prelude::*;

use crate::{Error, Result};

pub(crate) struct Fidelity {
    pub mean_kl: f64,
    pub max_kl: f64,
    pub top1_agreement: f64,
    pub identical: bool,
}

pub(crate) fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let largest = f64::from(logits[likeliest(logits)]);
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum();
    let shift = largest + total.ln();
    logits.iter().map(move |&logit| f64::from(logit) - shift)
}

pub(crate) fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len())
        .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
        .expect("a vocabulary has words")
}

/// Both have a row of `vocabulary` logits for each token. KL is from `exact` to `coded`, in nats.
pub(crate) fn compare(exact: &[f32], coded: &[f32], vocabulary: usize) -> Result<Fidelity> {
    if !exact.iter().chain(coded).all(|logit| logit.is_finite()) {
        return Err(Error::NotFinite);
    }
    let rows = || exact.par_chunks(vocabulary).zip(coded.par_chunks(vocabulary));
    let kl =
        |(p, q)| log_softmax(p).zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
    let kls: Vec<f64> = rows().map(|pair| kl(pair).max(0.0)).collect();
    let agreeing = rows().filter(|(p, q)| likeliest(p) == likeliest(q)).count();
    Ok(Fidelity {
        mean_kl: kls.iter().sum::<f64>() / kls.len() as f64,
        max_kl: kls.iter().copied().fold(0.0, f64::max),
        top1_agreement: agreeing as f64 / kls.len() as f64,
        identical: exact.iter().zip(coded).all(|(a, b)| a.to_bits() == b.to_bits()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kl_runs_from_the_exact_distribution_to_the_coded_one() {
        // (3/4, 1/4) against (1/3, 2/3), and then one distribution under two shifts.
        let exact = [3f32.ln(), 0.0, 1.0, 2.0];
        let fidelity = compare(&exact, &[0.0, 2f32.ln(), 101.0, 102.0], 2).unwrap();
        let expected = 0.75 * (9.0f64 / 4.0).ln() + 0.25 * (3.0f64 / 8.0).ln();
        assert!((fidelity.max_kl - expected).abs() < 1e-6);
        assert!((fidelity.mean_kl - expected / 2.0).abs() < 1e-6);
        assert_eq!((fidelity.top1_agreement, fidelity.identical), (0.5, false));
        assert!(compare(&exact, &[f32::NAN; 4], 2).is_err());
    }
}
