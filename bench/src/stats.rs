//! Medians, spreads and straight-line fits.

use std::fmt;

use serde::Serialize;

/// The value that `fraction` of the others lie below, interpolated. Zero if there are none.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    let position = last as f64 * fraction;
    let (below, above) = (values[position.floor() as usize], values[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn maximum(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 1.0)
}

/// The distance between the quartiles, as a fraction of the median.
pub fn spread(values: impl IntoIterator<Item = f64>) -> f64 {
    let values: Vec<_> = values.into_iter().collect();
    let at = |fraction| quantile(values.iter().copied(), fraction);
    if at(0.5) > 0.0 { (at(0.75) - at(0.25)) / at(0.5) } else { 0.0 }
}

/// A median, and the range that holds the true one 19 times in 20. A range needs six values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub median: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl Estimate {
    /// Of each value over its neighbour in time, which cancels the host's drift. `None` if there is
    /// no such pair.
    pub fn of_ratios(
        values: impl IntoIterator<Item = f64>,
        neighbours: impl IntoIterator<Item = f64>,
    ) -> Option<Self> {
        let mut ratios: Vec<_> = values.into_iter().zip(neighbours).map(|(a, b)| a / b).collect();
        ratios.sort_by(f64::total_cmp);
        let last = ratios.len().checked_sub(1)?;
        let range = outliers(ratios.len()).map(|outside| (ratios[outside], ratios[last - outside]));
        let (low, high) = range.unzip();
        Some(Self { median: median(ratios), low, high })
    }
}

/// How many of `count` values lie beyond each end of their median's 95% range. The number below the
/// true median is binomial, and each tail may have 2.5%.
fn outliers(count: usize) -> Option<usize> {
    let (mut log_chance, mut tail) = (count as f64 * 0.5f64.ln(), 0.0);
    let is_unlikely = |&below: &usize| {
        tail += log_chance.exp();
        log_chance += ((count - below) as f64 / (below + 1) as f64).ln();
        tail <= 0.025
    };
    (0..count).take_while(is_unlikely).count().checked_sub(1)
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.2}", self.median)?;
        let range = self.low.zip(self.high);
        range.map_or(Ok(()), |(low, high)| write!(formatter, " ({low:.2} to {high:.2})"))
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The size against which this point's error counts.
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Line {
    pub intercept: f64,
    pub slope: f64,
}

impl Line {
    /// Least squares on each error over its point's scale. Every slope here is a cost, so one that
    /// noise would make negative is zero.
    pub fn fit(points: &[Point]) -> Self {
        let weight = |point: &Point| point.scale.powi(-2);
        let total: f64 = points.iter().map(weight).sum();
        let mean = |of: &dyn Fn(&Point) -> f64| {
            points.iter().map(|point| weight(point) * of(point)).sum::<f64>() / total
        };
        let (x, y) = (mean(&|point| point.x), mean(&|point| point.y));
        let variance = mean(&|point| (point.x - x).powi(2));
        let covariance = mean(&|point| (point.x - x) * (point.y - y));
        let slope = if variance > 0.0 { (covariance / variance).max(0.0) } else { 0.0 };
        Self { intercept: y - slope * x, slope }
    }

    pub fn at(self, x: f64) -> f64 {
        self.intercept + self.slope * x
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(points: &[(f64, f64)]) -> Line {
        Line::fit(&points.iter().map(|&(x, y)| Point { x, y, scale: y }).collect::<Vec<_>>())
    }

    #[test]
    fn quantiles_interpolate_whatever_the_order() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median([4.0, 1.0, 2.0, 100.0]), 3.0);
        assert_eq!(quantile([0.0, 10.0], 0.25), 2.5);
        assert_eq!(maximum([3.0, 7.0, 5.0]), 7.0);
        assert_eq!(median([]), 0.0);
    }

    #[test]
    fn one_wild_run_does_not_widen_the_spread() {
        assert_eq!(spread([9.0, 9.0, 10.0, 11.0, 500.0]), 0.2);
        assert_eq!(spread([5.0]), 0.0);
        assert_eq!(spread([]), 0.0);
    }

    #[test]
    fn ratios_of_neighbours_do_not_follow_a_drifting_host() {
        let speeds = || (1..=101).map(f64::from);
        let noise = (0..=100).map(|step| 1.0 + f64::from(step * 37 % 101) / 100.0);
        let estimate = Estimate::of_ratios(speeds().zip(noise).map(|(a, b)| a * b), speeds());
        assert_eq!(estimate.unwrap().to_string(), "1.50 (1.40 to 1.60)");
        assert_eq!(Estimate::of_ratios([1.0], []), None);
        assert_eq!([5, 6, 10, 20].map(outliers), [None, Some(0), Some(1), Some(5)]);
    }

    #[test]
    fn the_geometric_mean_is_of_ratios() {
        assert!((geometric_mean(&[2.0, 8.0]) - 4.0).abs() < 1e-12);
    }

    #[test]
    fn a_line_is_recovered() {
        let line = fit(&[(0.0, 3.0), (1.0, 5.0), (100.0, 203.0)]);
        assert!((line.intercept - 3.0).abs() < 1e-9 && (line.slope - 2.0).abs() < 1e-9, "{line:?}");
    }

    #[test]
    fn noise_in_a_large_value_does_not_spoil_the_small_ones() {
        let line = fit(&[(0.0, 1.0), (1.0, 2.0), (10.0, 11.0), (1000.0, 1300.0)]);
        assert!((line.at(0.0) - 1.0).abs() < 0.05, "{line:?}");
    }

    #[test]
    fn a_cost_is_never_negative() {
        assert_eq!(fit(&[(1.0, 4.0), (2.0, 3.0)]).slope, 0.0);
        assert_eq!(fit(&[(1.0, 4.0)]), Line { intercept: 4.0, slope: 0.0 });
    }
}
