//! The library's entry point: open a [`Model`], load it within [`Options`], and iterate over tokens.
//!
//! Loading turns the options into a memory [`budget`], makes a [`plan`] for it or checks a saved
//! one, and starts the driver's engine. A [`Session`] is that engine with a scheduler.

pub(crate) mod budget;
pub(crate) mod context;
mod disk_cache;
mod generation;
pub(crate) mod gpu;
pub(crate) mod identity;
pub(crate) mod kv_type;
mod model;
pub(crate) mod model_set;
pub(crate) mod mtp;
mod options;
pub(crate) mod plan;
pub(crate) mod preference;
mod publisher;
mod requests;
mod saved_plan;
mod speculation;
mod ulimit;

use std::collections::BTreeMap;

use forebay_driver::device::{BoardSpec, Gpu};
use forebay_driver::engine::{Engine, Machines, PlanBroadcast, Setup};
use forebay_os::WeightFile;
use forebay_os::limits::FreeMemoryLock;
use forebay_planner::PlanRequest;
use forebay_shared::plan::ExecutionResidency;

pub use self::generation::Generation;
pub use self::model::Model;
use self::model_set::ModelSet;
use self::mtp::MtpUse;
pub use self::options::Options;
use self::plan::Prepared;
use self::requests::Place;
pub use self::requests::RequestId;
use crate::error::Error;
use crate::sampler::Sampling;
use crate::scheduler::{DiskTier, ModelLimits, Request, Scheduler, SequenceSlot};

/// A model on a running board. Dropping it stops the board and frees its memory.
pub struct Session {
    pub(crate) engine: Engine,
    /// What the plan was made within.
    pub(crate) budget: PlanRequest,
    /// The board's matrix engine, if that is a GPU.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) why_no_gpu: Option<String>,
    pub(crate) mtp: MtpUse,
    pub(crate) model: Model,
    pub(crate) scheduler: Scheduler,
    /// For a restart.
    options: Options,
    /// Those that were submitted, and not yet released.
    requests: BTreeMap<RequestId, Place>,
}

impl Model {
    /// Plans where every byte will live, and starts a board. A session that starts never runs out
    /// of memory: caps that are too small are refused here, with
    /// [`ErrorKind::DoesNotFit`](crate::ErrorKind::DoesNotFit).
    pub fn load(&self, options: &Options) -> Result<Session, Error> {
        Session::start(self, options, Machines::default())
    }
}

impl Session {
    /// As rank 0 of `machines`, which get the plan from it.
    pub(crate) fn start(
        model: &Model,
        options: &Options,
        machines: Machines,
    ) -> Result<Self, Error> {
        let options = &Options { machines: machines.count() as u32, ..options.clone() };
        let model = &preference::apply(model, options)?;
        let (model, options) = &kv_type::apply(model, options)?;
        let models = ModelSet::new(model, options);
        let board = options.board_spec()?;
        speculation::check_draft_model(models)?;
        let on_disk = disk_cache::open(options)?;
        // Until the board's memory exists, another run would count it as free.
        let _lock = options.memory.is_none().then(FreeMemoryLock::acquire);
        let Prepared { board, budget, planned, engine_memory, why_no_gpu, mtp, .. } =
            plan::prepare(model, options, board, true)?;
        machines.broadcast_plan(|| {
            models.fingerprints().map(|checkpoints| PlanBroadcast::new(&planned, checkpoints))
        })?;
        let policy = speculation::policy(model, options, &planned, mtp == MtpUse::Used)?;
        let files = models.files();
        let mut setup = engine_setup(options, &board, &files, machines);
        setup.engine_memory = engine_memory;
        let engine = Engine::start(planned, setup)?;
        let mut scheduler = Scheduler::new(
            &engine,
            model.vocabulary_size(),
            model.stop_tokens(),
            policy,
            options.score_cache_bytes(),
        );
        scheduler.suppressed_tokens.clone_from(&model.description().suppressed_tokens);
        if let Some(cache) = on_disk {
            let cache = disk_cache::attach(cache, models, &engine)?;
            scheduler.disk_tier = Some(DiskTier { cache, draft: policy.draft });
        }
        forebay_os::platform::trim_heap();
        Ok(Self {
            engine,
            budget,
            gpu: board.gpu().cloned(),
            why_no_gpu,
            mtp,
            model: model.clone(),
            scheduler,
            options: options.clone(),
            requests: BTreeMap::new(),
        })
    }

    /// The tokens that follow `prompt`. Nothing runs until the first is asked for.
    ///
    /// The prefix that `prompt` shares with the last generation is not computed again. A prompt
    /// that is empty, is longer than the [`context`](Self::context) or has an unknown token is
    /// refused with [`ErrorKind::Usage`](crate::ErrorKind::Usage).
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampling: Sampling,
    ) -> Result<Generation<'_>, Error> {
        self.generate_with(Request::new(prompt).sampling(sampling))
    }

    /// The same for a whole [`Request`]. It has the session to itself, so both are refused while
    /// there are [submitted](Self::submit) ones.
    pub fn generate_with(&mut self, request: Request) -> Result<Generation<'_>, Error> {
        if !self.requests.is_empty() {
            return Err(Error::usage(
                "the session still has submitted requests\nrelease them, or submit this one too",
            ));
        }
        Generation::new(&mut self.engine, &mut self.scheduler, request)
    }

    /// Runs one forward pass and discards it, so that the first prompt does not wait for the pinned
    /// weights to load. The prefix of an earlier generation is discarded too.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        // Only a whole chunk makes a GPU compile its shaders and take its weights.
        let chunk = (self.engine.planned().chunk as usize).min(self.context() - 1).max(1);
        let rows = if self.gpu.is_some() { chunk } else { 1 };
        let prompt: Vec<u32> =
            (0..self.model.vocabulary_size() as u32).cycle().take(rows).collect();
        // A prompt that came from the disk would warm nothing up.
        let disk_tier = self.scheduler.disk_tier.take();
        let first =
            self.generate(&prompt, Sampling::default()).and_then(|mut it| it.next().transpose());
        self.scheduler.disk_tier = disk_tier;
        first?;
        self.scheduler.reset();
        self.engine.roll_back(SequenceSlot::FIRST.sequence(), 0);
        Ok(())
    }

    /// The most tokens that a prompt and its answer may have together.
    pub fn context(&self) -> usize {
        self.scheduler.limits().context
    }

    /// What [`Request::check`] needs, on a thread that does not have the session.
    pub fn limits(&self) -> ModelLimits {
        self.scheduler.limits()
    }

    /// The memory budget in bytes: that of [`Options::memory`] or of a saved plan, or else what was
    /// free, less headroom.
    pub fn memory(&self) -> u64 {
        self.budget.memory
    }

    /// Why the engine `auto` left the GEMMs on the cores, if it tried a GPU first.
    pub fn why_no_gpu(&self) -> Option<&str> {
        self.why_no_gpu.as_deref()
    }

    /// Whether it drafts with the checkpoint's [MTP head](Options::mtp).
    pub fn uses_mtp(&self) -> bool {
        self.mtp == MtpUse::Used
    }

    /// Why it does not, if the checkpoint has such a head.
    pub fn why_no_mtp(&self) -> Option<&str> {
        self.mtp.why_unused()
    }

    /// The share of all multiply-adds so far that a matrix engine has done, from 0 to 1.
    pub fn engine_share(&self) -> f64 {
        self.engine.totals().engine_share()
    }

    /// The choices of experts so far that [`Options::prefer_cached_experts`] has changed.
    pub fn changed_expert_choices(&self) -> u64 {
        self.engine.totals().changed_choices
    }

    /// Whether the weights are resident on the chip, or stream from host RAM or from the disk.
    pub fn residency(&self) -> ExecutionResidency {
        self.engine.planned().plan.residency.mode
    }
}

/// What the driver needs to start this machine's chips.
pub(crate) fn engine_setup<'a>(
    options: &'a Options,
    board: &'a BoardSpec,
    files: &'a [WeightFile],
    machines: Machines,
) -> Setup<'a> {
    let mut setup = Setup::on_board(board, options.staged, files);
    setup.expert_strategy = options.expert_strategy;
    setup.expert_backward_strategy = options.expert_backward_strategy;
    setup.engine_memory = options.engine_memory;
    setup.spill_folder = options.spill_dir.as_deref();
    setup.machines = machines;
    setup
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
