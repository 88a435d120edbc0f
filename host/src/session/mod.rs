//! The library's front: open a [`Model`], load it within [`Options`], and iterate over tokens.

mod budget;
mod follower;
mod generation;
mod model;
mod options;
mod saved;
mod speculation;

use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{Engine, Machines, Setup};
use forebay_os::WeightFile;
use forebay_os::limits::FreeMemoryLock;

pub(crate) use self::budget::{Budget, TextShare};
#[cfg(feature = "cli")]
pub(crate) use self::budget::{ENCODING_BYTES, default_memory};
#[cfg(feature = "cli")]
pub(crate) use self::follower::run_follower;
pub use self::generation::Generation;
pub use self::model::Model;
pub use self::options::Options;
use crate::ExecutionResidency;
use crate::error::Error;
use crate::sampler::Sampling;
use crate::scheduler::{Request, Scheduler, SequenceSlot};

/// A model on a running board. Dropping it stops the board and frees its memory.
pub struct Session {
    pub(crate) engine: Engine,
    pub(crate) budget: Budget,
    model: Model,
    pub(crate) scheduler: Scheduler,
}

impl Session {
    pub(crate) fn start(
        model: &Model,
        options: &Options,
        machines: Machines,
    ) -> Result<Self, Error> {
        let options = &Options { machines: machines.count() as u32, ..options.clone() };
        let board = options.board_spec()?;
        speculation::check_draft(model, options)?;
        // Until the board's memory exists, another run would count it as free.
        let _lock = options.memory.is_none().then(FreeMemoryLock::acquire);
        let (budget, planned) = model.budget_and_plan(options, &board)?;
        machines.broadcast_plan(|| follower::plan_broadcast(model, options, &planned))?;
        let policy = speculation::policy(model, options, &planned);
        let files = model.files(options);
        let setup = setup(options, &board, &files, machines);
        let engine = Engine::start(planned, setup)?;
        let scheduler = Scheduler::new(&engine, model.vocabulary_size(), policy);
        forebay_os::platform::trim_heap();
        Ok(Self { engine, budget, model: model.clone(), scheduler })
    }

    /// The tokens that follow `prompt`. Nothing runs until the first is asked for.
    ///
    /// What `prompt` shares with the start of the last generation is not computed again. A prompt that
    /// is empty, is longer than the [`context`](Self::context) or has an unknown token is refused with
    /// [`ErrorKind::Usage`](crate::ErrorKind::Usage).
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampling: Sampling,
    ) -> Result<Generation<'_>, Error> {
        let (prompt, stop_tokens) = (prompt.to_vec(), self.model.description().stop_tokens.clone());
        Generation::new(self, Request { prompt, sampling, stop_tokens, max_tokens: usize::MAX })
    }

    /// The most tokens that a prompt and its answer may have together.
    pub fn context(&self) -> usize {
        self.engine.planned().context as usize
    }

    /// Where the weights rest.
    pub fn residency(&self) -> ExecutionResidency {
        self.engine.planned().plan.residency.mode
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    /// The same session on a new board. Jobs go on, once their tokens have been computed again.
    #[cfg(feature = "cli")]
    pub(crate) fn restart(self, options: &Options) -> Result<Self, Error> {
        let Self { engine, budget, model, scheduler } = self;
        // The old board's memory goes first, and the same budget gives the same plan.
        drop(engine);
        let options = Options { memory: Some(budget.request.memory), ..options.clone() };
        Ok(Self { scheduler, budget, ..model.load(&options)? })
    }

    /// One pass that is thrown away, after which all that is pinned has been loaded and touched.
    pub(crate) fn warm_up(&mut self) -> Result<(), Error> {
        self.generate(&[0], Sampling::default())?.next().transpose()?;
        self.scheduler.reset();
        self.engine.roll_back(SequenceSlot::FIRST.sequence(), 0);
        Ok(())
    }
}

fn setup<'a>(
    options: &'a Options,
    board: &'a BoardSpec,
    files: &'a [WeightFile],
    machines: Machines,
) -> Setup<'a> {
    let mut setup = Setup::on_board(board, options.staged, files);
    setup.expert_strategy = options.expert_strategy;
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
