//! The firmware's cache-aware router against one written here, in F64, from `docs/experts.md`.

use std::collections::BTreeSet;

use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup};
use forebay_planner::graph::{Builder, PageSet, PageSetKind};
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest, Workload};
use forebay_shared::program::{CacheAwareRoute, Op, PageSetId, Routing, Scoring};

use crate::fixture::MIB;

const EXPERTS: usize = 24;
const TOP_K: usize = 6;
const STRENGTH: f32 = 0.6;
const MAX_ROWS: usize = 16;

/// One sequence's router.
struct Reference {
    routing: Routing,
    capacity: usize,
    cached: BTreeSet<usize>,
    /// What each token so far has chosen.
    history: Vec<BTreeSet<usize>>,
    changed: usize,
}

fn best_first(among: impl IntoIterator<Item = usize>, by: impl Fn(usize) -> f64) -> Vec<usize> {
    let mut sorted = Vec::from_iter(among);
    sorted.sort_by(|&a, &b| by(b).total_cmp(&by(a)));
    sorted
}

impl Reference {
    fn probability(&self, expert: usize) -> f64 {
        let ages = (0..).zip(self.history.iter().rev()).filter(|(_, it)| it.contains(&expert));
        ages.map(|(age, _)| 0.3 * 0.5 * 0.5f64.powi(age) + 0.7 * 0.03 * 0.97f64.powi(age)).sum()
    }

    fn open_experts(&self, ranks: &[f64]) -> Vec<usize> {
        let size = EXPERTS / self.routing.groups as usize;
        let members = |group: usize| group * size..(group + 1) * size;
        let two_best = |group| {
            best_first(members(group), |it| ranks[it])[..2].iter().map(|&it| ranks[it]).sum()
        };
        let groups = best_first(0..self.routing.groups as usize, two_best);
        groups.into_iter().take(self.routing.groups_kept as usize).flat_map(members).collect()
    }

    /// The chosen experts in rising order, with their weights.
    fn route(&mut self, logits: &[f32]) -> Vec<(usize, f64)> {
        let logits = Vec::from_iter(logits.iter().copied().map(f64::from));
        let is_softmax = self.routing.scoring == Scoring::SOFTMAX;
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let score = |logit: &f64| logit.exp() / if is_softmax { total } else { 1.0 + logit.exp() };
        let scores = Vec::from_iter(logits.iter().map(score));
        let ranks = if is_softmax { &logits } else { &scores };

        let ranked = best_first(self.open_experts(ranks), |it| ranks[it]);
        let (plain, others) = ranked.split_at(TOP_K);
        let sum: f64 = plain.iter().map(|&it| scores[it]).sum();
        let limit = f64::from(STRENGTH) * sum / TOP_K as f64;
        let mut substitutes = others.iter().filter(|it| self.cached.contains(it)).peekable();
        let mut chosen = BTreeSet::from_iter(plain[..2].iter().copied());
        for expert in plain[2..].iter().rev() {
            let is_missing = !self.cached.contains(expert);
            let is_cheap = |other: usize| scores[*expert] - scores[other] / 2.0 < limit;
            chosen
                .insert(*substitutes.next_if(|it| is_missing && is_cheap(**it)).unwrap_or(expert));
        }
        self.changed += chosen.iter().filter(|it| !plain.contains(it)).count();
        self.history.push(chosen.clone());
        for expert in &chosen - &self.cached {
            let idle = (&self.cached - &chosen).into_iter();
            let least = best_first(idle, |it| -self.probability(it)).first().copied();
            if self.cached.len() == self.capacity {
                match least.filter(|&it| self.probability(it) < self.probability(expert)) {
                    Some(victim) => self.cached.remove(&victim),
                    None => continue,
                };
            }
            self.cached.insert(expert);
        }
        let divisor = if self.routing.renormalize == 1 { sum } else { 1.0 };
        let weighed = |it| if plain.contains(&it) { scores[it] } else { scores[it] / 2.0 };
        chosen
            .iter()
            .map(|&it| (it, weighed(it) / divisor * f64::from(self.routing.scale)))
            .collect()
    }
}

/// A graph whose input is a router's logits, and whose result is its choices.
fn router(routing: Routing, capacity: u32, staged: bool) -> Engine {
    let mut builder = Builder::default();
    let logits = builder.input("logits", EXPERTS as u32);
    let segments = builder.route(logits, TOP_K as u32, routing, None);
    let result = builder.select_outputs(segments.routes);
    let mut graph = builder.finish(result);
    let Op::Route(route) = graph.ops[1] else { panic!("the second operation routes") };
    let state = PageSetId(graph.page_sets.len() as u32);
    graph.ops[1] = CacheAwareRoute { route, state, strength: STRENGTH, capacity }.into();
    let page_bytes = 12 * EXPERTS as u32;
    graph.page_sets.push(PageSet {
        name: "model".into(),
        page_bytes,
        kind: PageSetKind::Recurrent,
    });

    let request = PlanRequest {
        memory: 64 * MIB,
        sram: None,
        hbm: None,
        host_cache: None,
        residency: None,
        chips: 1,
        machines: 1,
        cores: 2,
        context: Some(512),
        longest_sequence: None,
        longest_prompt: Some(MAX_ROWS as u32),
        sequences: 2,
        outputs: MAX_ROWS as u32,
        optional: OptionalCapacity::default(),
        host: HostShare::default(),
        board: Default::default(),
    };
    let workload = Workload { graph: &graph, first_file: 0, max_positions: 512, is_draft: false };
    let planned = forebay_planner::plan(&[workload], &request).unwrap();
    let board = BoardSpec::new("native", None, false).unwrap();
    Engine::start(planned, Setup::on_board(&board, staged, &[])).unwrap()
}

#[test]
fn two_sequences_in_ragged_batches_each_route_as_the_reference_does() {
    let sigmoid = Routing::new(Scoring::SIGMOID, true);
    let cases = [
        (Routing::new(Scoring::SOFTMAX, true), 10, false),
        // A cache that one row overfills.
        (Routing::new(Scoring::SOFTMAX, false), 4, true),
        (Routing { groups: 4, groups_kept: 2, scale: 2.5, ..sigmoid }, 12, false),
    ];
    for (routing, capacity, staged) in cases {
        let mut engine = router(routing, capacity as u32, staged);
        let mut references = [(); 2].map(|()| Reference {
            routing,
            capacity,
            cached: BTreeSet::new(),
            history: Vec::new(),
            changed: 0,
        });
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..24 {
            let rows = [(); 2].map(|()| random.usize(1..=MAX_ROWS / 2));
            let values = (0..(rows[0] + rows[1]) * EXPERTS).map(|_| 4.0 * random.f32() - 2.0);
            let values = Vec::from_iter(values);
            let batch = [0, 1].map(|slot| {
                let sequence = SequenceId { model: 0, slot: slot as u32 };
                BatchEntry::new(sequence, &[0; MAX_ROWS][..rows[slot]], rows[slot])
            });
            engine.step_with_inputs(&batch, values.clone().into()).unwrap();
            for (row, logits) in values.chunks(EXPERTS).enumerate() {
                let expected = references[usize::from(row >= rows[0])].route(logits);
                let mut choices = [0.0; 3 * TOP_K];
                engine.read_result(row, &mut choices);
                for (choice, (expert, weight)) in choices.chunks(3).zip(expected) {
                    assert_eq!(choice[0].to_bits() as usize, expert, "{routing:?}");
                    assert!((f64::from(choice[1]) - weight).abs() < 1e-5, "{routing:?}");
                }
            }
        }
        let changed: usize = references.iter().map(|it| it.changed).sum();
        let tokens: usize = references.iter().map(|it| it.history.len()).sum();
        let totals = engine.totals();
        assert!(changed > 50, "{changed}");
        assert_eq!(totals.changed_choices, changed as u64);
        assert_eq!(totals.preferred_choices, (tokens * TOP_K) as u64);
    }
}
