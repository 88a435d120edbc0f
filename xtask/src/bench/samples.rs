//! Repeated measurements of one quantity, shown as a median and a range.

use std::fmt;

#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|&other| other < value), value);
    }

    pub fn median(&self) -> Option<f64> {
        let upper = self.0.get(self.0.len() / 2)?;
        Some((self.0[(self.0.len() - 1) / 2] + upper) / 2.0)
    }

    /// The least and the greatest.
    pub fn range(&self) -> Option<(f64, f64)> {
        Some((*self.0.first()?, *self.0.last()?))
    }

    /// One median over the other, as `1.25x`.
    pub fn ratio_to(&self, other: &Self) -> String {
        let ratio = self.median().zip(other.median()).map(|(ours, theirs)| ours / theirs);
        ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x"))
    }
}

/// `median (least-greatest)`, with one decimal unless the format asks otherwise.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(1);
        match self.median().zip(self.range()) {
            None => f.write_str("-"),
            Some((median, _)) if self.0.len() == 1 => write!(f, "{median:.digits$}"),
            Some((median, (least, greatest))) => {
                write!(f, "{median:.digits$} ({least:.digits$}-{greatest:.digits$})")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_sample_or_the_mean_of_two() {
        let mut samples = Samples::default();
        let shown = [9.0, 1.0, 2.0].map(|value| {
            samples.push(value);
            samples.to_string()
        });
        assert_eq!(shown, ["9.0", "5.0 (1.0-9.0)", "2.0 (1.0-9.0)"]);
        assert_eq!(samples.ratio_to(&Samples::default()), "-");
    }
}
