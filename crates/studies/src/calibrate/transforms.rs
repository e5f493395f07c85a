//! Fits one group's transforms, by least squares and an eigendecomposition.

use half::f16;
use kvferry_codecs::calibrated::{Matrices, SINK_TOKENS};
use nalgebra::{DMatrix, DMatrixView, DVector};
use rayon::prelude::*;

/// In squared steps. It keeps the prediction from leaning on coefficients that hardly vary, which
/// would also amplify any rounding that differs between the peers.
const RIDGE: f64 = 0.002;
/// Other text will read other directions, so each gets at least this share of its head's mean weight.
const LEAST_SHARE: f64 = 0.1;
/// In standard deviations. Even a head that nothing seems to read gets no coarser a step.
const COARSEST_STEP: f64 = 4.0;

/// A few channels can outweigh all others, as under Qwen2's query biases. In that mean, none counts
/// for more than so many times the median one.
const MOST_OVER_MEDIAN: f64 = 64.0;
/// No channel weighs more, so that the analysis fits into f16.
const MOST_WEIGHT: f64 = (1 << 28) as f64;

/// One passage, with a row for each token.
pub(super) struct Sample<'a> {
    /// The group's keys before RoPE, and its values.
    pub joined: Vec<f32>,
    /// The coefficients that a receiver has of the layer before.
    pub before: Option<&'a [f32]>,
}

/// `weights` has each head's sensitivity, in the order of the channels. `None` if a number is not
/// finite.
pub(super) fn fit(samples: &[Sample<'_>], weights: &[&DMatrix<f32>]) -> Option<Matrices> {
    let (dim, width) = (weights[0].nrows(), weights.len() * weights[0].nrows());
    let (mean, covariance) = moments(samples, width);
    let (own, cross) =
        (covariance.view((0, 0), (width, width)), covariance.view((width, 0), (width, width)));
    let before = covariance.view((width, width), (width, width));
    let ridged = before + DMatrix::identity(width, width) * RIDGE;
    let predictor = ridged.cholesky()?.solve(&cross).transpose();
    let explained = &predictor * cross;
    let left =
        own - &explained - explained.transpose() + &predictor * before * predictor.transpose();

    let mut weight = DMatrix::zeros(width, width);
    for (start, head) in (0..).step_by(dim).zip(weights) {
        let mut head = (*head).clone().cast::<f64>();
        let variance = own.view((start, start), (dim, dim)).trace() / dim as f64;
        let mut diagonal = Vec::from(head.diagonal().as_slice());
        let most = MOST_OVER_MEDIAN * *diagonal.select_nth_unstable_by(dim / 2, f64::total_cmp).1;
        let usual = kvferry_stats::mean(diagonal.iter().map(|it| it.min(most)));
        let floor = LEAST_SHARE * usual + 1.0 / (COARSEST_STEP.powi(2) * variance.max(1e-6));
        // Single precision has left each sum a little off, which must not make a cost negative.
        head.set_diagonal(&head.diagonal().map(|it| it * 1.001 + floor));
        let cut = head.diagonal().map(|it| (MOST_WEIGHT / it).min(1.0).sqrt());
        weight
            .view_mut((start, start), (dim, dim))
            .copy_from(&head.component_mul(&(&cut * cut.transpose())));
    }
    // After `root`, an error costs the same in every direction, and any rotation keeps it so.
    let root = weight.cholesky()?.unpack().transpose();
    let spread = &root * left * root.transpose();
    spread.iter().all(|it| it.is_finite()).then_some(())?;
    let axes = spread.symmetric_eigen();
    let mut order = Vec::from_iter(0..width);
    order.sort_by(|&a, &b| axes.eigenvalues[b].total_cmp(&axes.eigenvalues[a]));

    // Each is rounded as it will be stored before anything is derived from it.
    let analysis = rounded(axes.eigenvectors.select_columns(&order).transpose() * root);
    let prediction = rounded(&analysis * predictor);
    let (own_mean, mean_before) = (mean.rows(0, width), mean.rows(width, width));
    Some(Matrices {
        analysis: stored(&analysis, -&analysis * own_mean)?,
        prediction: stored(&prediction, -&prediction * mean_before)?,
        synthesis: stored(&analysis.try_inverse()?, own_mean.into())?,
    })
}

/// The mean and the covariance of a token's own channels, followed by those of the layer before.
fn moments(samples: &[Sample<'_>], width: usize) -> (DVector<f64>, DMatrix<f64>) {
    let all = 2 * width;
    let of_sample = |Sample { joined, before }: &Sample<'_>| {
        let tokens = joined.len() / width - SINK_TOKENS as usize;
        let mut both = DMatrix::zeros(all, tokens);
        for (start, rows) in (0..).step_by(width).zip([&joined[..]].into_iter().chain(*before)) {
            let usual =
                DMatrixView::from_slice(&rows[SINK_TOKENS as usize * width..], width, tokens);
            both.rows_mut(start, width).copy_from(&usual);
        }
        // Centred first, since single precision would lose a small spread beside a large mean.
        let mean = both.column_mean();
        both.column_iter_mut().for_each(|mut token| token -= &mean);
        (mean, &both * both.transpose() / tokens as f32)
    };
    let (mut mean, mut squares) = (DVector::zeros(all), DMatrix::zeros(all, all));
    // A few at a time, since each covariance is large.
    let batches = samples.chunks(rayon::current_num_threads());
    for (own, covariance) in batches.flat_map(|it| it.par_iter().map(of_sample).collect::<Vec<_>>())
    {
        let own = own.cast::<f64>();
        squares += (covariance.cast::<f64>() + &own * own.transpose()) / samples.len() as f64;
        mean += own / samples.len() as f64;
    }
    let covariance = squares - &mean * mean.transpose();
    (mean, covariance)
}

fn rounded(matrix: DMatrix<f64>) -> DMatrix<f64> {
    matrix.map(|it| f16::from_f64(it).to_f64())
}

fn stored(matrix: &DMatrix<f64>, bias: DVector<f64>) -> Option<(Vec<f16>, Vec<f32>)> {
    let by_row = Vec::from_iter(matrix.transpose().iter().copied().map(f16::from_f64));
    by_row
        .iter()
        .all(|it| it.is_finite())
        .then(|| (by_row, bias.iter().map(|&it| it as f32).collect()))
}
