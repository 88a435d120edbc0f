//! Tunes the flags of llama.cpp or accelerate: the first round tries all, and later ones keep the
//! fastest.

use anyhow::Result;

use super::samples::Samples;

#[derive(Default)]
pub struct Tuned {
    /// Those still in the running: one after the first round, or none if all were killed.
    candidates: Vec<String>,
    pub speeds: Samples,
    killed_rounds: usize,
}

impl Tuned {
    pub fn new(candidates: impl IntoIterator<Item = String>) -> Self {
        Self { candidates: candidates.into_iter().collect(), ..Self::default() }
    }

    /// Adds one sample. `measure` gives tokens a second for some flags, or `None` for a killed run.
    pub fn round(&mut self, mut measure: impl FnMut(&str) -> Result<Option<f64>>) -> Result<()> {
        let mut best: Option<(f64, &String)> = None;
        for flags in &self.candidates {
            let speed = measure(flags)?;
            eprintln!("    {flags}: {}", speed.map_or("killed".into(), |it| format!("{it:.2}")));
            if let Some(speed) = speed.filter(|&it| best.is_none_or(|(fastest, _)| it > fastest)) {
                best = Some((speed, flags));
            }
        }
        match best {
            Some((speed, flags)) => {
                self.speeds.push(speed);
                self.candidates = vec![flags.clone()];
            }
            None => {
                self.killed_rounds += 1;
                self.candidates.retain(|_| self.speeds.median().is_some());
            }
        }
        Ok(())
    }

    pub fn has_run(&self) -> bool {
        self.killed_rounds > 0 || self.speeds.median().is_some()
    }

    /// The flags that won.
    pub fn flags(&self) -> &str {
        self.speeds.median().map_or("-", |_| &self.candidates[0])
    }

    pub fn summary(&self) -> String {
        match (self.speeds.median(), self.killed_rounds) {
            (_, 0) => format!("{:.2}", self.speeds),
            (None, _) => "killed".into(),
            (Some(_), rounds) => format!("{:.2}, killed in {rounds}", self.speeds),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_rounds_run_only_the_fastest_flags_that_survived() {
        let mut peer = Tuned::new(["2", "killed", "5", "3"].map(String::from));
        let mut tried = Vec::new();
        for _ in 0..2 {
            let measure = |flags: &str| {
                tried.push(flags.to_owned());
                Ok(flags.parse().ok())
            };
            peer.round(measure).unwrap();
        }
        assert_eq!(tried, ["2", "killed", "5", "3", "5"]);
        peer.round(|_| Ok(None)).unwrap();
        assert_eq!(peer.summary(), "5.00 (5.00-5.00), killed in 1");
    }
}
