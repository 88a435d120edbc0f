//! The access schedule of a program: the order in which a step will use its weights, embedding rows,
//! KV blocks and recurrent state. The pager, which knows no operations, reads ahead by it.

use forebay_planner::ModelShard;
use forebay_planner::graph::{Location, LookupKey, NgramTable, PageSetKind};
use forebay_shared::device::SequenceRun;
use forebay_shared::plan::Chip;
use forebay_shared::program::{
    BlockSet, Op, PageId, PageSetRecord, PageUse, Rows, SparseAttention, Tables, WeightRecord,
};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use super::step::StepInput;
use crate::pager::{Access, AccessKind};

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

/// One operation's use of pages that only a step can name, or that it may write.
#[derive(Debug)]
enum OnDemand {
    Set(PageSetRecord, Pick),
    /// Mutable weights, which the operation takes in lockstep.
    Weights(Vec<(PageUse, AccessKind)>),
}

/// How a step picks its pages of a set.
#[derive(Clone, Copy, Debug)]
enum Pick {
    Rows {
        table: WeightRecord,
        key: LookupKey,
        first_row: u32,
    },
    Ngram {
        table: u32,
        head: u32,
    },
    Blocks {
        sliding_window: Option<u32>,
        in_window_pool: bool,
        /// The operation, if it may skip some.
        sparse: Option<SparseAttention>,
    },
    Recurrent,
    /// With the width of all the inputs before it.
    Input {
        earlier_columns: usize,
    },
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// The streamed pages of weights: of a step that wants no result, and of one that does.
    weights: [Vec<PageId>; 2],
    /// Those uses that may have a page that is not pinned on the device, in order.
    on_demand: Vec<OnDemand>,
    /// Whether the routing for an expert prefetch would itself have to wait for streamed pages.
    prefetch_streams: bool,
    ngram_tables: Vec<NgramTable>,
}

impl Schedule {
    pub fn new(
        shard: &ModelShard,
        chip: &Chip,
        program: usize,
        is_streamed: impl Fn(PageId) -> bool,
    ) -> Self {
        let kinds = &shard.sets;
        let mut schedule = Self { ngram_tables: shard.ngram_tables.clone(), ..Self::default() };
        let program = chip.program(program);
        let mut input_columns = 0;
        for op in program.ops() {
            let demands = op.check(&program).expect("the plan is verified");
            let mut mutable = Vec::new();
            for used in demands.pages {
                let mut streamed = used.pages().map(PageId).filter(|&page| is_streamed(page));
                match used {
                    PageUse::Weight(_, weight) | PageUse::Experts(_, weight)
                        if chip.pages.is_mutable(&weight) =>
                    {
                        mutable
                            .extend(streamed.next().map(|_| (used, op.page_access(&used).into())))
                    }
                    PageUse::Experts(..) => {}
                    PageUse::Weight(..) | PageUse::Set(..) if demands.rows == Rows::PREFETCH => {
                        schedule.prefetch_streams |= streamed.next().is_some()
                    }
                    PageUse::Weight(..) => {
                        let lists =
                            &mut schedule.weights[usize::from(demands.rows == Rows::OUTPUT)..];
                        lists.iter_mut().for_each(|list| list.extend(streamed.clone()));
                    }
                    PageUse::Set(id, set) => {
                        let pick = match kinds[id.index()] {
                            PageSetKind::KvCache { sliding_window } => {
                                let window = sliding_window.unwrap_or(0);
                                let tables = chip.plan.step.window_tables(window, &set);
                                let in_window_pool = tables.is_some();
                                let sparse =
                                    if let Op::SparseAttention(op) = op { Some(op) } else { None };
                                Pick::Blocks { sliding_window, in_window_pool, sparse }
                            }
                            PageSetKind::Recurrent => Pick::Recurrent,
                            PageSetKind::Input => {
                                let earlier_columns = input_columns;
                                input_columns += columns(&set);
                                Pick::Input { earlier_columns }
                            }
                            PageSetKind::Ngram { table, head } => Pick::Ngram { table, head },
                            PageSetKind::Lookup { table, key, first_row } => Pick::Rows {
                                table: program
                                    .weight(table)
                                    .expect("the plan has the graph's weights"),
                                key,
                                first_row,
                            },
                        };
                        schedule
                            .on_demand
                            .extend(streamed.next().map(|_| OnDemand::Set(set, pick)));
                    }
                }
            }
            if !mutable.is_empty() {
                schedule.on_demand.push(OnDemand::Weights(mutable));
            }
        }
        schedule
    }

    pub fn can_prefetch(&self) -> bool {
        !self.prefetch_streams
    }

    /// The streamed weights of a step that wants a result.
    pub fn all_weights(&self) -> &[PageId] {
        &self.weights[1]
    }

    pub fn weights(&self, input: &StepInput) -> &[PageId] {
        &self.weights[usize::from(input.output_rows() > 0)]
    }

    /// The pages of the KV blocks that were freed before this step.
    pub fn freed(&self, input: &StepInput) -> impl Iterator<Item = PageId> {
        let caches = self.on_demand.iter().filter_map(|used| match used {
            OnDemand::Set(set, Pick::Blocks { in_window_pool: true, .. }) => {
                Some((set.first_page.0, &input.freed_window_blocks))
            }
            OnDemand::Set(set, Pick::Blocks { .. }) => {
                Some((set.first_page.0, &input.freed_blocks))
            }
            _ => None,
        });
        caches.flat_map(|(first, freed)| freed.iter().map(move |block| PageId(first + block)))
    }

    /// The pages that only this step names: embedding rows, state and mutable weights.
    pub fn demand(&self, input: &StepInput) -> impl Iterator<Item = Access> {
        self.on_demand.iter().flat_map(|used| {
            let (set, pick) = match *used {
                OnDemand::Set(set, pick) => (set, pick),
                OnDemand::Weights(ref uses) => return in_lockstep(uses, input),
            };
            let picks: Vec<_> = match pick {
                Pick::Ngram { table, head } => {
                    ngram_rows(&self.ngram_tables[table as usize], head as usize, input)
                }
                Pick::Rows { table, key: LookupKey::Token, first_row } => {
                    rows(input.tokens.iter().copied(), table, first_row, set)
                }
                Pick::Rows { table, key: LookupKey::Position, first_row } => {
                    rows(input.positions.iter().copied(), table, first_row, set)
                }
                Pick::Blocks { sliding_window, in_window_pool, sparse } => {
                    let tables = if in_window_pool { &input.window_blocks } else { &input.blocks };
                    let of_run = |run: &'_ SequenceRun| {
                        let skips = sparse.is_some_and(|op| op.skips_blocks(run.first_position));
                        blocks(*run, sliding_window, tables, skips.then_some(set.first_page))
                    };
                    input.runs.iter().flat_map(of_run).collect()
                }
                Pick::Recurrent => input.runs.iter().flat_map(states).collect(),
                Pick::Input { earlier_columns } => {
                    let rows = input.tokens.len();
                    let firsts = (earlier_columns * rows..).step_by(columns(&set)).take(rows);
                    (0..).zip(firsts.map(|first| AccessKind::Input { first })).collect()
                }
            };
            picks
                .into_iter()
                .map(move |(index, kind)| Access { page: PageId(set.first_page.0 + index), kind })
                .collect()
        })
    }
}

/// The first page of each weight, then the second of each, and so on.
fn in_lockstep(uses: &[(PageUse, AccessKind)], input: &StepInput) -> Vec<Access> {
    let chosen = input.phase.expect("only phases have mutable weights").experts;
    let mut accesses = Vec::new();
    for &(used, kind) in uses {
        let is_taken = |page: &u32| match used {
            PageUse::Experts(_, stack) => {
                let pages_each = stack.runs() * stack.planes();
                chosen.contains(((page - stack.first_page.0) / pages_each) as usize)
            }
            _ => true,
        };
        let pages = used.pages().filter(is_taken);
        accesses.extend(pages.map(|page| Access { page: PageId(page), kind }).enumerate());
    }
    accesses.sort_by_key(|&(turn, _)| turn);
    accesses.into_iter().map(|(_, access)| access).collect()
}

/// The width of an input.
pub(super) fn columns(set: &PageSetRecord) -> usize {
    set.page_bytes as usize / size_of::<f32>()
}

fn positions(run: &SequenceRun) -> std::ops::Range<u32> {
    run.first_position..run.first_position + run.rows
}

fn written(is_new: bool) -> AccessKind {
    if is_new { AccessKind::Create } else { AccessKind::Update }
}

/// The snapshot that the run starts from, its own recurrent state, and the snapshot that it takes.
fn states(run: &SequenceRun) -> impl Iterator<Item = (u32, AccessKind)> {
    let source = (run.source != run.slot).then_some((run.source, AccessKind::Read));
    let own = (run.slot, written(run.first_position == 0 || source.is_some()));
    let snapshot = (run.snapshot_rows > 0).then_some((run.snapshot, AccessKind::Create));
    [source, Some(own), snapshot].into_iter().flatten()
}

/// The embedding row of each key. One that another chip holds reads as zeros.
fn rows(
    keys: impl Iterator<Item = u32>,
    table: WeightRecord,
    first_row: u32,
    set: PageSetRecord,
) -> Vec<(u32, AccessKind)> {
    let row = |key: u32| match key.wrapping_sub(first_row) {
        row if row < table.rows => AccessKind::Row {
            of: table.page(0, row / table.rows_per_page),
            offset: row % table.rows_per_page * set.page_bytes,
        },
        _ => AccessKind::Blank,
    };
    (0..).zip(keys.map(row)).collect()
}

/// The row that each token's n-gram picks in one head of `table`.
fn ngram_rows(table: &NgramTable, head: usize, input: &StepInput) -> Vec<(u32, AccessKind)> {
    let mut tokens = input.tokens.iter().copied();
    let mut rows = Vec::new();
    for (run, earlier) in input.runs.iter().zip(&input.earlier_tokens) {
        let mut earlier = earlier.clone();
        for token in tokens.by_ref().take(run.rows as usize) {
            let Location { file, offset } = table.locate(table.hash.row(head, &earlier, token));
            rows.push((rows.len() as u32, AccessKind::FileRow { file: file as u32, offset }));
            earlier.push(token);
        }
    }
    rows
}

/// The KV blocks from the oldest that the run's first row attends to, to that of its last row. If
/// the run may skip old blocks, `sparse_cache` is the first page of their cache.
fn blocks(
    run: SequenceRun,
    sliding_window: Option<u32>,
    table: &[u32],
    sparse_cache: Option<PageId>,
) -> impl Iterator<Item = (u32, AccessKind)> {
    let new = positions(&run);
    let table = &table[run.block_table as usize..];
    let oldest =
        sliding_window.map_or(0, |sliding_window| (new.start + 1).saturating_sub(sliding_window));
    (oldest / BLOCK..new.end.div_ceil(BLOCK)).map(move |block| {
        let is_old = (block + 1) * BLOCK <= new.start;
        let kind = match sparse_cache {
            _ if !is_old => written(block * BLOCK >= new.start),
            Some(cache) => {
                let index = block % BlockSet::CAPACITY;
                let first = PageId(cache.0 + table[(block - index) as usize]);
                AccessKind::IfChosen { first, index }
            }
            None => AccessKind::Read,
        };
        (table[block as usize], kind)
    })
}
