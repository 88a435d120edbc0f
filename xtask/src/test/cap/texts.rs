//! Seeded texts that are legal, and as hard on a tokenizer as a text can be.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Digits,
    Cjk,
    Emoji,
    OneWord,
    WhiteSpace,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Digits, Self::Cjk, Self::Emoji, Self::OneWord, Self::WhiteSpace];

    /// About so many `bytes`, on one line. A last letter keeps white space from being trimmed.
    pub fn text(self, bytes: usize, rng: &mut Rng) -> String {
        /// Drawing megabytes would take longer than the run that refuses them.
        const PERIOD_BYTES: usize = 64 << 10;
        let mut period = String::new();
        while period.len() < bytes.min(PERIOD_BYTES) {
            period.push(match self {
                Self::Digits => rng.digit(10),
                Self::Cjk => rng.char('\u{4e00}'..='\u{9fff}'),
                Self::Emoji => rng.char('\u{1f600}'..='\u{1f64f}'),
                Self::OneWord => rng.lowercase(),
                Self::WhiteSpace => [' ', ' ', ' ', ' ', '\t', '\u{a0}'][rng.usize(..6)],
            });
        }
        period.repeat((bytes / PERIOD_BYTES).max(1)) + "x"
    }
}
