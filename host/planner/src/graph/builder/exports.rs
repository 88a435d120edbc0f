//! What a model needs to hand its hidden states to its multi-token-prediction (MTP) head.

use forebay_shared::program::{CacheSync, Epilogue, View};

use super::Builder;

impl Builder {
    /// Lets the host read `values` after each step, beside the result. A graph exports one value at
    /// most, and must not write it afterwards.
    pub fn export(&mut self, values: View) {
        self.push(CacheSync { values, to_host: 1 });
    }

    /// A new value with the columns of each of `parts` in turn.
    pub fn side_by_side(&mut self, name: &str, parts: &[View]) -> View {
        let width = parts.iter().map(|part| part.width).sum();
        let out = self.value(name, self.rows(parts[0]), width);
        let mut first = 0;
        for &part in parts {
            self.combine(out.columns(first, part.width), Epilogue::STORE, part, 1.0);
            first += part.width;
        }
        out
    }
}
