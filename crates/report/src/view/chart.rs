//! Plots as data. `assets/page.js` draws them; NaN becomes `null`, a gap.

use serde::Serialize;

/// A titled plot, or several between which the reader switches.
#[derive(Clone)]
pub(crate) struct Chart {
    pub title: String,
    pub caption: String,
    /// Takes the page's whole width.
    pub wide: bool,
    /// The file that a map shows, if it is not its section's.
    pub file: Option<String>,
    /// Each plot, with the name on its button.
    pub plots: Vec<(String, Plot)>,
}

impl Chart {
    pub(crate) fn new(title: &str, caption: impl Into<String>, plot: Plot) -> Self {
        Self::switched(title, caption, vec![(String::new(), plot)])
    }

    pub(crate) fn switched(
        title: &str,
        caption: impl Into<String>,
        plots: Vec<(String, Plot)>,
    ) -> Self {
        Self { title: title.into(), caption: caption.into(), wide: false, file: None, plots }
    }
}

#[derive(Clone, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Plot {
    /// Lines, dots and stacked bars.
    Traces { x: Axis, y: Axis, traces: Vec<Trace> },
    /// A grid of coloured cells, each `[column, row, value]`. Both axes have categories, and
    /// `value` has them if the cells are classes.
    Map { x: Axis, y: Axis, value: Axis, cells: Vec<[f64; 3]> },
}

#[derive(Clone, Serialize)]
pub(crate) struct Axis {
    title: &'static str,
    unit: Unit,
    log: bool,
    /// If there are any, a coordinate is an index into them.
    categories: Vec<String>,
}

impl Axis {
    pub(crate) fn linear(title: &'static str, unit: Unit) -> Self {
        Self { title, unit, log: false, categories: Vec::new() }
    }

    pub(crate) fn log(title: &'static str, unit: Unit) -> Self {
        Self { log: true, ..Self::linear(title, unit) }
    }

    pub(crate) fn categories(
        title: &'static str,
        names: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        let categories = names.into_iter().map(|name| name.to_string()).collect();
        Self { categories, ..Self::linear(title, Unit::Number) }
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    Number,
    Share,
    Seconds,
    Bytes,
    GigabytesPerSecond,
    Times,
}

/// Points drawn alike. Traces of one name share a legend entry.
#[derive(Clone, Serialize)]
pub(crate) struct Trace {
    name: String,
    mark: Mark,
    /// An index into the page's palette.
    colour: usize,
    points: Vec<Vec<f64>>,
    /// If there are any, the request that each point stands for.
    labels: Vec<String>,
    /// If the points are a sample: which list of the section's unsampled data has them all, and
    /// which of its columns are x and y.
    sample_of: Option<(usize, [usize; 2])>,
}

impl Trace {
    pub(crate) fn new<const N: usize>(
        name: impl Into<String>,
        mark: Mark,
        colour: usize,
        points: impl IntoIterator<Item = [f64; N]>,
    ) -> Self {
        Self {
            name: name.into(),
            mark,
            colour,
            points: points.into_iter().map(Vec::from).collect(),
            labels: Vec::new(),
            sample_of: None,
        }
    }

    /// A limit that is drawn across the whole plot.
    pub(crate) fn level(name: impl Into<String>, y: f64) -> Self {
        Self::new(name, Mark::Level, 0, [[f64::NAN, y]])
    }

    pub(crate) fn sample_of(self, list: usize, columns: [usize; 2]) -> Self {
        Self { sample_of: Some((list, columns)), ..self }
    }

    pub(crate) fn labelled(self, labels: impl IntoIterator<Item = String>) -> Self {
        Self { labels: labels.into_iter().collect(), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.points.iter().all(|point| point[1].is_nan())
    }
}

/// How a trace is drawn. A point is `[x, y]` unless stated.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mark {
    Line,
    /// A line that the others are held against.
    Dashed,
    /// See [`Trace::level`].
    Level,
    /// Single measurements.
    Dots,
    /// A point that the plot is about. It is ringed, and every tooltip gives it.
    Ring,
    /// Measurements that need attention, in the page's warning colour.
    Flags,
    /// One layer of stacked bars.
    Bars,
    /// A shaded range; a point is `[x, low, high]`.
    Band,
}
