//! The library's front: open a [`Model`], load it within [`Options`], and iterate over tokens.

mod budget;
mod generation;
mod model;
mod options;
mod saved;

#[cfg(feature = "cli")]
pub(crate) use self::budget::default_memory;
pub(crate) use self::budget::{Budget, TextShare};
pub(crate) use self::generation::Timing;
pub use self::generation::{Finish, Generation};
pub use self::model::Model;
pub use self::options::Options;
use crate::device::BoardSpec;
use crate::engine::{Engine, SequenceId, Setup};
use crate::error::Error;
use crate::os::limits::Turn;
use crate::sampler::Sampling;
use crate::{ExecutionResidency, pager};

/// A model on a running board. Dropping it stops the board and frees its memory.
pub struct Session {
    pub(crate) engine: Engine,
    pub(crate) budget: Budget,
    model: Model,
    sequence: SequenceId,
}

impl Session {
    fn start(model: &Model, options: &Options) -> Result<Self, Error> {
        let board = BoardSpec::new(&options.board, options.flash.as_deref(), options.own_process)?;
        let queue = pager::default_queue()?;
        // Until the board's memory exists, another run would count it as free.
        let _turn = options.memory.is_none().then(Turn::wait);
        let (budget, planned) = model.budget_and_plan(options, &board)?;
        let (files, spill_folder) = (model.checkpoint().files(), options.spill_dir.as_deref());
        let setup = Setup {
            board: &board,
            staged: options.staged,
            expert_strategy: options.expert_strategy,
            files,
            spill_folder,
            queue,
        };
        let engine = Engine::start(&[model.workload()], planned, setup)?;
        let sequence = SequenceId { model: 0, slot: 0 };
        crate::os::platform::trim_heap();
        Ok(Self { engine, budget, model: model.clone(), sequence })
    }

    /// The tokens that follow `prompt`. Nothing runs until the first is asked for.
    ///
    /// What `prompt` shares with the start of the last generation is not computed again.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampling: Sampling,
    ) -> Result<Generation<'_>, Error> {
        Generation::new(self, prompt, sampling)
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

    /// One pass that is thrown away, after which all that is pinned has been loaded and touched.
    pub(crate) fn warm_up(&mut self) -> Result<(), Error> {
        self.generate(&[0], Sampling::default())?.next().transpose()?;
        self.engine.cut_back(self.sequence, 0);
        Ok(())
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("model", &self.model)
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
