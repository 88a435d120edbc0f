//! Plans the chips of a tensor-parallel run as one: each gets its shard of the models and its share
//! of the budget, and all take the same steps.

use forebay_shared::device::ExchangeArea;
use forebay_shared::plan::{NameId, TpManifest};
use forebay_shared::program::Op;

use crate::error::PlanError;
use crate::fit::Fit;
use crate::graph::{NgramTable, PageSetKind, View};
use crate::liveness::Analysis;
use crate::request::{BoardMemory, HostShare, Limit, OptionalCapacity, PlanRequest, Workload};
use crate::shard::Sharded;

/// An exchange buffer holds this many rows of the widest shard, up to a size that stays in the
/// cores' caches.
const EXCHANGE_BUFFER_ROWS: u32 = 32;
const EXCHANGE_BUFFER_WORDS: u32 = 16 << 10;

/// What the engine has to know of one chip's graph of one model.
#[derive(Clone, Debug)]
pub struct ModelShard {
    /// Indexed by `PageSetId`.
    pub sets: Vec<PageSetKind>,
    /// The graph's, with the plan's numbers for their files.
    pub ngram_tables: Vec<NgramTable>,
    /// The columns of the result that this chip has.
    pub result: View,
    /// What traces and profiles call its tensors.
    pub names: TensorNames,
}

/// The names of a graph's tensors, as its plan has them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorNames {
    /// Indexed by `BufferId`.
    pub values: Vec<String>,
    /// Indexed by `WeightId`.
    pub weights: Vec<String>,
    /// Indexed by `PageSetId`.
    pub page_sets: Vec<String>,
}

impl TensorNames {
    fn of(model: &Analysis<'_>) -> Self {
        let graph = model.graph();
        let name = |name| model.workload.name_of(name);
        Self {
            values: graph.values.iter().map(|value| name(&value.name)).collect(),
            weights: graph.weights.iter().map(|weight| name(&weight.name)).collect(),
            page_sets: graph.page_sets.iter().map(|set| name(&set.name)).collect(),
        }
    }
}

/// The models, sharded.
pub(super) struct Division<'a> {
    workloads: &'a [Workload<'a>],
    chips: u32,
    /// For each model; none where there is one chip.
    sharded: Vec<Sharded>,
}

impl<'a> Division<'a> {
    pub fn new(workloads: &'a [Workload<'a>], chips: u32) -> Result<Self, PlanError> {
        // Any other program would overwrite the values that a phase has saved.
        if workloads.iter().any(|it| it.graph.has_phases()) && (workloads.len() > 1 || chips > 1) {
            return Err(PlanError::PhasesNotAlone);
        }
        let divided = workloads.iter().filter(|_| chips > 1);
        let sharded = divided.map(|it| Sharded::new(it.graph, chips)).collect::<Result<_, _>>()?;
        Ok(Self { workloads, chips, sharded })
    }

    pub fn analyse(&self) -> Result<Chips<'_>, PlanError> {
        let of_chip = |chip: usize| {
            let analyse = |(model, whole): (usize, &Workload<'a>)| match self.sharded.get(model) {
                None => Analysis::of(whole),
                Some(sharded) => {
                    let part = Analysis::of(&Workload { graph: &sharded.graphs[chip], ..*whole })?;
                    let counted_ngram_tables =
                        if chip == 0 { part.counted_ngram_tables } else { &[] };
                    Ok(Analysis {
                        spine_weights: whole.graph.weights.len(),
                        counted_ngram_tables,
                        ..part
                    })
                }
            };
            self.workloads.iter().enumerate().map(analyse).collect()
        };
        (0..self.chips as usize).map(of_chip).collect::<Result<_, _>>().map(Chips)
    }

    pub fn manifest(&self, name: &mut impl FnMut(&str) -> NameId) -> TpManifest {
        let mut manifest = TpManifest::new(self.chips);
        let mut next = 0;
        let mut first_statements = vec![Vec::new(); self.sharded.len()];
        for chip in 0..self.chips as usize {
            for (model, firsts) in self.sharded.iter().zip(&mut first_statements) {
                firsts.push(next);
                next += model.graphs[chip].ops.len() as u32;
            }
        }
        for ((model, firsts), workload) in
            self.sharded.iter().zip(first_statements).zip(self.workloads)
        {
            model.describe(&firsts, &mut |text| name(&workload.name_of(text)), &mut manifest);
        }
        manifest
    }
}

/// For each chip, its shard of each model.
pub(super) struct Chips<'a>(pub Vec<Vec<Analysis<'a>>>);

/// What was asked of one chip, and what came of it.
pub(super) type ChipFit = (PlanRequest, Fit);

impl Chips<'_> {
    /// Fits each chip with `policy`, and again if they came to steps of different sizes.
    pub fn fit(
        &self,
        request: &PlanRequest,
        policy: fn(&[Analysis<'_>], &PlanRequest) -> Result<Fit, Limit>,
    ) -> Result<Vec<ChipFit>, Limit> {
        let fit_all = |request: &PlanRequest| {
            let fit = |(chip, models): (usize, &Vec<Analysis<'_>>)| {
                let share = self.share(request, chip);
                policy(models, &share).map(|fit| (share, fit))
            };
            self.0.iter().enumerate().map(fit).collect::<Result<Vec<_>, _>>()
        };
        let fits = fit_all(request)?;
        let sizes = |(_, fit): &ChipFit| [fit.context, fit.chunk, fit.programs[0].shape.outputs];
        let least =
            fits.iter().map(sizes).reduce(|a, b| std::array::from_fn(|at| a[at].min(b[at])));
        match least {
            Some(least @ [context, chunk, outputs])
                if fits.iter().any(|fit| sizes(fit) != least) =>
            {
                let context = Some(context);
                let longest_prompt = Some(chunk);
                let optional =
                    OptionalCapacity { outputs: 0, spare_outputs: 0, ..request.optional };
                fit_all(&PlanRequest {
                    context,
                    longest_prompt,
                    outputs,
                    optional,
                    ..request.clone()
                })
            }
            _ => Ok(fits),
        }
    }

    pub fn shards(&self) -> Vec<Vec<ModelShard>> {
        let ngram_tables = |model: &Analysis<'_>| -> Vec<NgramTable> {
            let tables = model.graph().ngram_tables.iter();
            tables.map(|table| table.among_files(model.workload.first_file)).collect()
        };
        let part = |model: &Analysis<'_>| ModelShard {
            sets: model.graph().page_sets.iter().map(|set| set.kind).collect(),
            ngram_tables: ngram_tables(model),
            result: model.graph().result,
            names: TensorNames::of(model),
        };
        self.0.iter().map(|models| models.iter().map(part).collect()).collect()
    }

    /// A chip's exchange area, not yet placed among its tables.
    pub fn exchange_area(&self, chip: usize) -> ExchangeArea {
        let ops = self.0[0].iter().flat_map(|model| &model.graph().ops);
        let widest = ops.map(|op| if let Op::Exchange(op) = op { op.widest() } else { 0 });
        let widest = widest.max().unwrap_or(0).next_multiple_of(16);
        let slot_words = widest.max((EXCHANGE_BUFFER_ROWS * widest).min(EXCHANGE_BUFFER_WORDS));
        ExchangeArea { chip: chip as u32, chips: self.0.len() as u32, first_word: 0, slot_words }
    }

    /// The chips of a machine divide its memory as they do the weights.
    fn share(&self, request: &PlanRequest, chip: usize) -> PlanRequest {
        let bytes = |models: &Vec<Analysis<'_>>| {
            let weights = models.iter().flat_map(|model| &model.graph().weights);
            1 + weights.map(|weight| u128::from(weight.bytes())).sum::<u128>()
        };
        let per_machine = self.0.len() / request.machines as usize;
        let machine = &self.0[chip / per_machine * per_machine..][..per_machine];
        let own = bytes(&self.0[chip]);
        let all = machine.iter().map(bytes).sum::<u128>();
        let cap = |whole: u64| (u128::from(whole) * own / all) as u64;
        let need = |whole: u64| (u128::from(whole) * own).div_ceil(all) as u64;
        let HostShare { processes, tokenizer, tokenizer_peak } = request.host;
        let exchange_bytes = 4 * self.exchange_area(chip).words().end;
        // The area starts on a page of the tables.
        let aligned =
            if self.0.len() > 1 { exchange_bytes + 4 * ExchangeArea::PAGE_WORDS } else { 0 };
        let table_bytes = request.board.table_bytes.map(|bytes| bytes.saturating_sub(aligned));
        PlanRequest {
            board: BoardMemory { table_bytes, ..request.board },
            memory: cap(request.memory),
            host_cache: request.host_cache.map(cap),
            host: HostShare {
                processes: need(processes) + exchange_bytes,
                tokenizer: need(tokenizer),
                tokenizer_peak: need(tokenizer_peak),
            },
            ..request.clone()
        }
    }
}
