//! Sparse attention against its definition in `f64`, and the blocks that it reads from a spill file.
//!
//! The model is one attention over the columns of an embedding. Its values are eighths, so the
//! indexer's scores are exact, and a token that comes again ties with itself.

use std::collections::BTreeSet;
use std::ops::Range;

use forebay_planner::graph::{
    Builder, Entries, Location, SparseSource, SparseSpec, View, Weight, WeightId,
};
use forebay_shared::plan::PagePlacement;
use forebay_shared::program::{BlockSet, PageSetId, Tables};
use forebay_shared::weight::WeightType;
use tempfile::NamedTempFile;

use super::*;

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const KEY_DIM: usize = 6;
const VALUE_DIM: usize = 4;
const INDEX_DIM: usize = 4;
const TOP_K: usize = 3;
const SCALE: f32 = 0.75;

/// The columns of a token's row.
const QUERY: Range<usize> = 0..24;
const KEY: Range<usize> = 24..36;
const VALUE: Range<usize> = 36..44;
const INDEX_QUERY: Range<usize> = 44..56;
const INDEX_WEIGHTS: Range<usize> = 56..59;
const INDEX_KEY: Range<usize> = 59..63;
const WIDTH: usize = 63;

/// The entries that a row attends to, of a cache with one for every `ratio` positions.
#[derive(Clone, Copy, Debug)]
enum Cache {
    Window(usize),
    All { ratio: usize },
    Chosen { ratio: usize, group: usize },
}

struct Case {
    caches: &'static [Cache],
    /// Whether it has values apart from its keys. If not, it has sinks and weighs its index heads.
    has_values: bool,
    table: Vec<f32>,
    file: NamedTempFile,
}

impl Case {
    fn new(caches: &'static [Cache], has_values: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let table = Vec::from_iter((0..101 * WIDTH).map(|_| f32::from(rng.i8(-8..=8)) / 8.0));
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, bytemuck::cast_slice(&table)).unwrap();
        Self { caches, has_values, table, file }
    }

    fn start(&self, hbm: Option<u64>, context: usize) -> Engine {
        let mut graph = Builder::default();
        let mut weight = |name, rows, columns: usize| -> WeightId {
            let start = Location { file: 0, offset: 0 };
            graph.weight(Weight::new(name, WeightType::F32, rows, columns as u32, start))
        };
        let table = weight("table", 101, WIDTH);
        let sinks = (!self.has_values).then(|| weight("sinks", 1, HEADS));
        let row = graph.embed(table, 1.0);
        let part =
            |part: Range<usize>| -> View { row.columns(part.start as u32, part.len() as u32) };
        let source = |cache: &Cache| {
            let (ratio, entries) = match *cache {
                Cache::Window(window) => (1, Entries::Window(window as u32)),
                Cache::All { ratio } => (ratio, Entries::All),
                Cache::Chosen { ratio, group } => {
                    let weights = (!self.has_values).then(|| part(INDEX_WEIGHTS));
                    let [query, key] = [INDEX_QUERY, INDEX_KEY].map(part);
                    let positions = (ratio * group) as u32;
                    let indices = graph.index_top_k(query, weights, key, TOP_K as u32, positions);
                    (ratio, Entries::Chosen { indices, group: group as u32 })
                }
            };
            let value = self.has_values.then(|| part(VALUE));
            SparseSource { key: part(KEY), value, ratio: ratio as u32, entries }
        };
        let sources = Vec::from_iter(self.caches.iter().map(source));
        let [key_dim, value_dim] = [KEY_DIM, VALUE_DIM].map(|size| size as u32);
        let spec = SparseSpec { key_dim, value_dim, scale: SCALE, sinks };
        let out = graph.sparse_attention(part(QUERY), &sources, spec);
        let out = graph.select_outputs(out);
        let files = vec![WeightFile::at(self.file.path()).unwrap()];
        let model = Model { graph: graph.finish(out), files, max_positions: u32::MAX };
        start_with_context(&[model], hbm, Some(context as u32), no_fault)
    }

    fn of_token(&self, token: u32, part: Range<usize>) -> &[f32] {
        &self.table[token as usize * WIDTH..][part]
    }

    /// The positions that wrote the entries to which the last of `tokens` attends.
    fn attended(&self, cache: Cache, tokens: &[u32]) -> Vec<usize> {
        let length = tokens.len();
        let (ratio, group) = match cache {
            Cache::Window(window) => return (length.saturating_sub(window)..length).collect(),
            Cache::All { ratio } => return (ratio - 1..length).step_by(ratio).collect(),
            Cache::Chosen { ratio, group } => (ratio, group),
        };
        let own = |part| self.of_token(tokens[length - 1], part);
        let score = |index: usize| -> f64 {
            let key = self.of_token(tokens[(index + 1) * ratio * group - 1], INDEX_KEY);
            let heads = own(INDEX_QUERY).chunks(INDEX_DIM).zip(own(INDEX_WEIGHTS));
            let weight = |stated| if self.has_values { 1.0 } else { f64::from(stated) };
            heads.map(|(query, &stated)| weight(stated) * dot(query, key).max(0.0)).sum()
        };
        let complete = length / (ratio * group);
        let mut ranked = Vec::from_iter((0..complete).map(|index| (score(index), index)));
        ranked.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap());
        let groups = ranked.iter().take(TOP_K).map(|&(_, index)| index).chain([complete]);
        let entries = groups.flat_map(|index| index * group..(index + 1) * group);
        entries.map(|entry| (entry + 1) * ratio - 1).filter(|&at| at < length).collect()
    }

    /// Holds that `found` is the result after `tokens`.
    fn check(&self, tokens: &[u32], found: &[f32]) {
        let attended = self.caches.iter().flat_map(|&cache| self.attended(cache, tokens));
        let attended = Vec::from_iter(attended.map(|position| tokens[position]));
        let queries = self.of_token(tokens[tokens.len() - 1], QUERY).chunks(KEY_DIM);
        for (head, (query, found)) in queries.zip(found.chunks(VALUE_DIM)).enumerate() {
            let kv_head = head / (HEADS / KV_HEADS);
            let mut sum = if self.has_values { 0.0 } else { f64::from(self.table[head]).exp() };
            let mut expected = [0.0; VALUE_DIM];
            for &token in &attended {
                let key = &self.of_token(token, KEY)[kv_head * KEY_DIM..][..KEY_DIM];
                let own_value = &self.of_token(token, VALUE)[kv_head * VALUE_DIM..];
                let value = if self.has_values { own_value } else { key };
                let weight = (f64::from(SCALE) * dot(query, key)).exp();
                sum += weight;
                expected.iter_mut().zip(value).for_each(|(to, &it)| *to += weight * f64::from(it));
            }
            let is_close = |(&a, b): (&f32, f64)| (f64::from(a) - b / sum).abs() < 1e-5;
            let at = tokens.len() - 1;
            assert!(found.iter().zip(expected).all(is_close), "{:?} at {at}", self.caches);
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn text(length: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| rng.u32(..101)).collect()
}

fn output(engine: &Engine, output: usize) -> Vec<f32> {
    let mut values = vec![0.0; HEADS * VALUE_DIM];
    engine.read_result(output, &mut values);
    values
}

/// The result after the last of `tokens`, which go in as few steps as they can.
fn extend(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    for chunk in tokens.chunks(engine.planned().chunk as usize) {
        engine.step(&[BatchEntry::new(FIRST, chunk, 1)]).unwrap();
    }
    output(engine, 0)
}

#[test]
fn each_kind_of_cache_matches_its_definition_and_has_the_same_bits_spilled_in_a_batch() {
    const LENGTH: usize = 300;
    let cases = [
        Case::new(&[Cache::Chosen { ratio: 1, group: 1 }], false),
        Case::new(&[Cache::Chosen { ratio: 1, group: 4 }], true),
        Case::new(&[Cache::Window(20), Cache::Chosen { ratio: 4, group: 1 }], false),
        Case::new(&[Cache::Window(20), Cache::All { ratio: 48 }], false),
    ];
    let texts = [1, 2].map(|seed| text(LENGTH, seed));
    for case in cases {
        let mut resident = case.start(None, LENGTH);
        let expected = texts.each_ref().map(|text| {
            resident.roll_back(FIRST, 0);
            let rows = Vec::from_iter(text.chunks(1).map(|token| extend(&mut resident, token)));
            (1..).zip(&rows).for_each(|(length, row)| case.check(&text[..length], row));
            rows
        });
        resident.roll_back(FIRST, 0);
        assert_eq!(extend(&mut resident, &texts[0]), expected[0][LENGTH - 1]);

        let mut spilled = case.start(Some(64 * KIB), LENGTH);
        let chunk = (spilled.planned().chunk as usize / 2).min(7);
        let mut end = 0;
        for (a, b) in texts[0].chunks(chunk).zip(texts[1].chunks(chunk)) {
            spilled.step(&[BatchEntry::new(FIRST, a, 1), BatchEntry::new(SECOND, b, 1)]).unwrap();
            end += a.len();
            let is_same = |row: usize| output(&spilled, row) == expected[row][end - 1];
            assert!((0..2).all(is_same), "{:?} at {end}", case.caches);
        }
        assert!(spilled.totals().disk.spilled_bytes > 0);
        // Into the middle of an entry, and then along the other text.
        assert_eq!(spilled.roll_back(FIRST, 270), 270);
        let turned = [&texts[0][..270], &texts[1][..20]].concat();
        case.check(&turned, &extend(&mut spilled, &turned[270..]));
    }
}

/// Decodes a few tokens after a prompt of `length`. Each must read just the spilled blocks that it
/// attends to or writes, and give the bits of a resident cache.
fn assert_reads_only_chosen_blocks(case: &Case, hbm: u64, length: usize) {
    const DECODED: usize = 8;
    let tokens = text(length + DECODED, 3);
    let mut engines = [None, Some(hbm)].map(|hbm| case.start(hbm, tokens.len()));
    let [resident, spilled] = &mut engines;
    assert_eq!(extend(resident, &tokens[..length]), extend(spilled, &tokens[..length]));

    let chip = &spilled.planned().plan.chips[0];
    let last_set = PageSetId(chip.program(0).header.page_sets.capacity() - 1);
    let first_page = chip.program(0).page_set(last_set).unwrap().first_page.index();
    // The only sequence has taken the pages in their order.
    let is_spilled = |block: &usize| {
        matches!(chip.pages.pages[first_page + block].home, PagePlacement::Spill(_))
    };
    let on_disk = BTreeSet::from_iter((0..tokens.len().div_ceil(32)).filter(is_spilled));
    assert!(on_disk.len() > 4 * (TOP_K + 1), "only {} blocks have spilled", on_disk.len());

    let mut reads = 0;
    for end in length + 1..=tokens.len() {
        spilled.group.local.chips[0].pager.take_transfers();
        let found = extend(spilled, &tokens[end - 1..end]);
        assert_eq!(found, extend(resident, &tokens[end - 1..end]));
        case.check(&tokens[..end], &found);

        let transfers = spilled.group.local.chips[0].pager.take_transfers();
        let read = transfers.iter().filter(|it| !it.is_write);
        let mut read =
            Vec::from_iter(read.filter_map(|it| it.page.index().checked_sub(first_page)));
        read.sort_unstable();
        let positions = case.attended(case.caches[0], &tokens[..end]).into_iter().chain([end - 1]);
        let used = BTreeSet::from_iter(positions.map(|position| position / 32));
        assert_eq!(read, Vec::from_iter(&used & &on_disk), "at {end}");
        reads += read.len();
    }
    assert!(reads > DECODED, "no earlier block was read");
}

#[test]
fn a_spilled_cache_is_read_only_where_the_indexer_chose() {
    let case = Case::new(&[Cache::Chosen { ratio: 1, group: 1 }], false);
    assert_reads_only_chosen_blocks(&case, 256 * KIB, 32 * 40 + 5);
}

#[test]
fn a_choice_that_takes_two_events_is_read_alike() {
    let case = Case::new(&[Cache::Chosen { ratio: 32, group: 1 }], false);
    assert_reads_only_chosen_blocks(&case, 8 * MIB, 32 * (BlockSet::CAPACITY as usize + 40) + 5);
}
