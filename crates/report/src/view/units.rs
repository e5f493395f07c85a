//! Figures as people read them.

/// Stands for a figure that the file lacks.
pub(crate) const MISSING: &str = "-";

/// `value` with this many decimals and its thousands marked.
pub(crate) fn fixed(value: f64, decimals: usize) -> String {
    if !value.is_finite() {
        return MISSING.into();
    }
    if value.abs() >= 1e15 {
        return format!("{value:.2e}");
    }
    let mut text = format!("{:.decimals$}", value.abs());
    let whole_digits = text.find('.').unwrap_or(text.len());
    for group in 1..=(whole_digits - 1) / 3 {
        text.insert(whole_digits - 3 * group, ',');
    }
    let is_negative = value < 0.0 && text.contains(|digit| ('1'..='9').contains(&digit));
    if is_negative { format!("-{text}") } else { text }
}

pub(crate) fn count(value: usize) -> String {
    fixed(value as f64, 0)
}

/// Such as "1 row" or "2,048 rows".
pub(crate) fn counted(value: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// `value` to this many significant digits, or whole if it has more.
pub(crate) fn significant(value: f64, digits: i32) -> String {
    // The exponent after rounding, so that 9.99 becomes "10" and not "10.0".
    let rounded = format!("{value:.*e}", digits as usize - 1);
    let exponent = rounded.split_once('e').and_then(|(_, exponent)| exponent.parse::<i32>().ok());
    let whole_digits = if value == 0.0 { digits } else { exponent.unwrap_or(0).max(-9) + 1 };
    fixed(value, (digits - whole_digits).max(0) as usize)
}

/// `value` to this many significant digits, or as many more as show its side of `limit`.
pub(crate) fn beside(limit: f64, value: f64, digits: i32) -> String {
    let mut shown = (digits..17).map(|digits| significant(value, digits));
    let side = |text: &String| text.replace(',', "").parse().ok().map(|it: f64| it > limit);
    shown.find(|it| side(it) == Some(value > limit)).unwrap_or(significant(value, digits))
}

fn with_unit(figure: String, unit: &str) -> String {
    if figure == MISSING { figure } else { figure + unit }
}

pub(crate) fn seconds(value: f64) -> String {
    match value.abs() {
        0.0 => "0 ms".into(),
        ..1e-4 => with_unit(significant(value * 1e6, 2), " µs"),
        ..1e-1 => with_unit(significant(value * 1e3, 2), " ms"),
        ..1.0 => with_unit(significant(value * 1e3, 3), " ms"),
        _ => with_unit(significant(value, 3), " s"),
    }
}

pub(crate) fn bytes(value: f64) -> String {
    const UNITS: [&str; 5] = [" B", " KiB", " MiB", " GiB", " TiB"];
    let step = ((value.log2() / 10.0) as usize).min(UNITS.len() - 1);
    with_unit(short(value / 1024f64.powi(step as i32)), UNITS[step])
}

/// Three significant digits, without zeros after the last one that counts.
pub(crate) fn short(value: f64) -> String {
    let figure = significant(value, 3);
    if figure.contains('.') {
        figure.trim_end_matches('0').trim_end_matches('.').into()
    } else {
        figure
    }
}

/// Such as "1 request a second".
pub(crate) fn request_rate(per_s: f64) -> String {
    let figure = short(per_s);
    format!("{figure} request{} a second", if figure == "1" { "" } else { "s" })
}

pub(crate) fn speed(gigabytes_per_second: f64) -> String {
    let digits = if gigabytes_per_second < 10.0 { 2 } else { 3 };
    with_unit(significant(gigabytes_per_second, digits), " GB/s")
}

/// A share for a sentence: "17%", but "0.65%" and "99.5%".
pub(crate) fn share(value: f64) -> String {
    let digits = if (0.99..0.9995).contains(&value) { 3 } else { 2 };
    with_unit(significant(value * 100.0, digits), "%")
}

/// A share for a column, where decimal points line up.
pub(crate) fn percent(value: f64) -> String {
    with_unit(fixed(value * 100.0, 1), "%")
}

/// A relative change, with its sign.
pub(crate) fn change(value: f64) -> String {
    if (0.0005..f64::INFINITY).contains(&value) {
        format!("+{}", percent(value))
    } else {
        percent(value)
    }
}

/// "a to b", or "a" if both read the same.
pub(crate) fn range(low: f64, high: f64, show: impl Fn(f64) -> String) -> String {
    let (low, high) = (show(low), show(high));
    if low == high { low } else { format!("{low} to {high}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_as_people_write_them() {
        assert_eq!(fixed(-1234567.891, 2), "-1,234,567.89");
        assert_eq!(fixed(-0.001, 1), "0.0");
        assert_eq!(
            [2.3e-5, 0.00039, 0.0321, 0.192, 9.862].map(seconds).join(" "),
            "23 µs 0.39 ms 32 ms 192 ms 9.86 s"
        );
        assert_eq!([0.0, 1572864.0, 104857600.0].map(bytes).join(" "), "0 B 1.5 MiB 100 MiB");
        assert_eq!([0.0065, 0.171, 0.995, 1.0].map(share).join(" "), "0.65% 17% 99.5% 100%");
    }

    #[test]
    fn a_figure_is_not_rounded_across_its_limit() {
        let shown = [0.01002, 0.01, 0.009999, 0.0234, f64::NAN].map(|it| beside(0.01, it, 2));
        assert_eq!(shown, ["0.01002", "0.010", "0.010", "0.023", MISSING]);
        assert_eq!(beside(0.0157, 0.01568, 2), "0.0157");
    }

    #[test]
    fn a_missing_figure_has_no_unit() {
        for show in [seconds, bytes, speed, share, percent, change] {
            assert_eq!([f64::NAN, f64::INFINITY].map(show), [MISSING; 2]);
        }
    }
}
