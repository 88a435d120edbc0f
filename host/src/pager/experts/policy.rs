//! Which experts a cache holds: those with the most uses, of which the old ones count for less.
//!
//! Recency alone does badly here. Layers take turns, so the expert that has waited longest is often
//! one of the very next layer.

/// What is left of a use after each further pass through its layer.
const DECAY: f32 = 0.9;

/// Where an expert that is not in the cache can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// Into a place that was free.
    Free,
    /// Into the place of this expert.
    Evict(usize),
    /// Nowhere: it is worth no more than any that could make room.
    Refused,
}

/// The use of every expert of a chip. They are numbered through all layers.
#[derive(Debug, Default)]
pub(super) struct Usage {
    worth: Vec<f32>,
    /// What the last layer chose, in rising order.
    chosen: Vec<usize>,
}

impl Usage {
    pub fn new(experts: usize) -> Self {
        Self { worth: vec![0.0; experts], chosen: Vec::new() }
    }

    /// The layer that has these `experts` has chosen some of them.
    pub fn note(&mut self, experts: std::ops::Range<usize>, chosen: impl Iterator<Item = usize>) {
        // Decay would end in denormal numbers, which are slow.
        self.worth[experts].iter_mut().for_each(|worth| *worth = (*worth * DECAY).max(1e-20));
        self.chosen.clear();
        self.chosen.extend(chosen);
        self.chosen.iter().for_each(|&expert| self.worth[expert] += 1.0);
    }

    /// Adds `expert` to `held`, which has room for `capacity`. No expert that the last layer chose
    /// makes room. One that `has_landed` in a spare place is never refused.
    pub fn admit(
        &self,
        expert: usize,
        has_landed: bool,
        held: &mut Vec<usize>,
        capacity: usize,
    ) -> Admission {
        if held.len() >= capacity {
            let idle = held.iter_mut().filter(|held| self.chosen.binary_search(held).is_err());
            match idle.min_by(|a, b| self.worth[**a].total_cmp(&self.worth[**b])) {
                Some(least) if has_landed || self.worth[*least] < self.worth[expert] => {
                    return Admission::Evict(std::mem::replace(least, expert));
                }
                None if has_landed => {}
                _ => return Admission::Refused,
            }
        }
        held.push(expert);
        Admission::Free
    }
}
