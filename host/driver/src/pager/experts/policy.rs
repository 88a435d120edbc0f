//! The expert cache's admission and eviction policy: it holds the experts that are expected to be
//! chosen soonest.
//!
//! An expert's prior probability of being chosen blends recency (LRU) and frequency (LFU), and the
//! [`History`] refines it for the layer's next turn. LRU alone does badly: layers take turns, so the
//! least recently used expert often belongs to the very next layer. The constants here and there
//! were chosen on the tuning traces of `scripts/record_routing.py`.

use std::ops::Range;

use super::history::History;

/// The decay of each of the two moving averages, for each pass through the layer.
const DECAYS: [f32; 2] = [0.5, 0.97];
/// Their weights in an expert's probability.
const BLEND: [f32; 2] = [0.3, 0.7];
/// Keeps the averages out of the denormal numbers, and a wait short enough to add a layer to.
const MIN_PROBABILITY: f32 = 1e-4;
/// How much of the forecast for a layer's next turn also holds for the turns after it.
const FORECAST_PERSISTENCE: f32 = 0.35;
/// The wait for a layer's next turn counts this many times: an expert whose layer comes soon is
/// soon used, or else free to go, so it is cheap to keep.
const TURN_WEIGHT: f32 = 4.0;
/// A longer history saves next to nothing.
const MAX_HISTORY_PASSES: usize = 256;
/// The history takes at most one byte for this many of the cache, which the budget's slack covers.
const CACHE_BYTES_PER_HISTORY_BYTE: u64 = 1024;

/// Where an expert that is not in the cache can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// Into a cache slot that was free.
    Free,
    /// Into the cache slot of this expert.
    Evict(usize),
    /// Nowhere: all that could make room are expected sooner.
    Refused,
}

#[derive(Clone, Copy, Debug)]
struct Record {
    /// Its recency and its frequency: averages of whether a pass has chosen it.
    averages: [f32; 2],
    /// Their blend.
    prior: f32,
    is_in_use: bool,
}

/// The use of every expert of a chip. They are numbered through all layers, in the layers' order.
#[derive(Debug)]
pub(super) struct Usage {
    records: Vec<Record>,
    history: History,
    /// The experts of the layer that chose last.
    layer: Range<usize>,
}

impl Usage {
    pub fn new(experts: usize, cache_bytes: u64) -> Self {
        let unused = Record { averages: [0.0; 2], prior: MIN_PROBABILITY, is_in_use: false };
        let history_bytes = cache_bytes / CACHE_BYTES_PER_HISTORY_BYTE;
        Self {
            records: vec![unused; experts],
            history: History::new(experts, MAX_HISTORY_PASSES, history_bytes),
            layer: experts..experts,
        }
    }

    /// The layer that has these `experts` has chosen some of them.
    pub fn record(&mut self, experts: Range<usize>, chosen: impl Iterator<Item = usize> + Clone) {
        let last = std::mem::replace(&mut self.layer, experts.clone());
        if experts.start < last.end {
            self.history.begin_pass();
        }
        self.history.record(experts.clone(), chosen.clone());
        self.records[last].iter_mut().for_each(|record| record.is_in_use = false);
        chosen.for_each(|expert| self.records[expert].is_in_use = true);
        for Record { averages, prior, is_in_use } in &mut self.records[experts] {
            let now = if *is_in_use { 1.0 } else { MIN_PROBABILITY };
            *averages = [0, 1].map(|at| averages[at] * DECAYS[at] + now * (1.0 - DECAYS[at]));
            *prior = averages[0] * BLEND[0] + averages[1] * BLEND[1];
        }
    }

    /// The passes until an expert is expected to be chosen. Its number says when its layer comes.
    fn wait(&self, expert: usize) -> f32 {
        let all = self.records.len();
        let ahead = if expert >= self.layer.end { expert } else { expert + all } - self.layer.end;
        let prior = self.records[expert].prior;
        let at_next_turn = self.history.probability(expert, prior);
        let later = prior + FORECAST_PERSISTENCE * (at_next_turn - prior);
        TURN_WEIGHT * ahead as f32 / all as f32 + (1.0 - at_next_turn) / later
    }

    /// Adds `expert` to `held`, which has room for `capacity`. No expert that the last layer chose
    /// makes room. One that `is_prefetched` into a spare cache slot is never refused.
    pub fn admit(
        &self,
        expert: usize,
        is_prefetched: bool,
        held: &mut Vec<usize>,
        capacity: usize,
    ) -> Admission {
        if held.len() >= capacity {
            let idle = held.iter_mut().filter(|held| !self.records[**held].is_in_use);
            match idle.map(|held| (self.wait(*held), held)).max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((wait, last)) if is_prefetched || wait > self.wait(expert) => {
                    return Admission::Evict(std::mem::replace(last, expert));
                }
                None if is_prefetched => {}
                _ => return Admission::Refused,
            }
        }
        held.push(expert);
        Admission::Free
    }

    /// Removes from `held` the experts beyond `capacity` that are expected last, and returns them.
    pub fn shrink(&self, held: &mut Vec<usize>, capacity: usize) -> Vec<usize> {
        if held.len() <= capacity {
            return Vec::new();
        }
        held.select_nth_unstable_by(capacity, |&a, &b| self.wait(a).total_cmp(&self.wait(b)));
        held.split_off(capacity)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const LAYERS: usize = 24;
    const EXPERTS: usize = 32;
    const CHOICES: usize = 8;
    const CAPACITY: usize = LAYERS * EXPERTS / 2;

    /// What each layer chose, pass after pass. The passes of prompts are left out: they choose
    /// nearly every expert, which would only flush an LRU cache.
    fn held_out_trace() -> Vec<Vec<usize>> {
        let sets = include_bytes!("../../../../tests/fixtures/routing.bin").as_chunks().0;
        let chosen = |(set, layer): (&[u8; 4], usize)| {
            let experts = (0..EXPERTS).filter(|expert| u32::from_le_bytes(*set) >> expert & 1 == 1);
            experts.map(|expert| layer * EXPERTS + expert).collect::<Vec<_>>()
        };
        let passes =
            sets.chunks_exact(LAYERS).map(|pass| Vec::from_iter(pass.iter().zip(0..).map(chosen)));
        passes.filter(|pass| pass[0].len() == CHOICES).flatten().collect()
    }

    fn our_misses(trace: &[Vec<usize>], are_prefetched: bool) -> usize {
        let mut usage = Usage::new(LAYERS * EXPERTS, u64::MAX);
        let mut held = Vec::new();
        let mut misses = 0;
        for chosen in trace {
            let first = chosen[0] / EXPERTS * EXPERTS;
            usage.record(first..first + EXPERTS, chosen.iter().copied());
            for &expert in chosen {
                if !held.contains(&expert) {
                    misses += 1;
                    let admission = usage.admit(expert, are_prefetched, &mut held, CAPACITY);
                    assert!(!matches!(admission, Admission::Evict(it) if chosen.contains(&it)));
                }
            }
        }
        assert_eq!(held.len(), CAPACITY);
        misses
    }

    /// For a cache that drops the experts of the lowest `rank`, which is set at each use.
    fn misses_by_rank(trace: &[Vec<usize>], rank: impl Fn(usize, usize) -> usize) -> usize {
        let mut held = BTreeSet::new();
        let mut ranks = [0; LAYERS * EXPERTS];
        let mut misses = 0;
        for (time, chosen) in trace.iter().enumerate() {
            for &expert in chosen {
                misses += usize::from(!held.remove(&(ranks[expert], expert)));
                ranks[expert] = rank(time, expert);
                held.insert((ranks[expert], expert));
            }
            while held.len() > CAPACITY {
                held.pop_first();
            }
        }
        misses
    }

    #[test]
    fn half_the_experts_miss_35_percent_less_than_lru_on_held_out_traces() {
        let trace = held_out_trace();
        let lru = misses_by_rank(&trace, |time, _| time);
        let optimum = misses_by_rank(&trace, |time, expert| {
            let mut later = (time + LAYERS..trace.len()).step_by(LAYERS);
            later.find(|&next| trace[next].contains(&expert)).map_or(0, |next| trace.len() - next)
        });
        let ours = [false, true].map(|are_prefetched| our_misses(&trace, are_prefetched));
        let choices = trace.len() * CHOICES;
        println!("misses of {choices} choices: LRU {lru}, Belady's optimum {optimum}");
        println!("ours {} if none is prefetched, and {} if all are", ours[0], ours[1]);
        assert!(ours.iter().all(|&ours| optimum <= ours && 100 * ours <= 65 * lru));
    }
}
