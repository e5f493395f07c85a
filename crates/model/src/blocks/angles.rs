use crate::config::Rope;

/// RoPE's cosines and sines for some positions, `[positions, pairs]`.
pub(crate) struct Angles {
    pub(super) cos: Vec<f32>,
    pub(super) sin: Vec<f32>,
}

impl Angles {
    pub(crate) fn new(rope: &Rope, positions: impl Iterator<Item = usize>) -> Self {
        let (sin, cos) = positions
            .flat_map(|position| rope.frequencies.iter().map(move |rate| position as f32 * rate))
            .map(|angle| (angle.sin() * rope.magnitude, angle.cos() * rope.magnitude))
            .unzip();
        Self { cos, sin }
    }
}
