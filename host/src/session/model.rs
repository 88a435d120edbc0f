//! A checkpoint whose headers have been read.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use forebay_checkpoint::Checkpoint;
use forebay_driver::device::BoardSpec;
use forebay_driver::engine::Machines;
use forebay_models::{Description, describe};
use forebay_os::WeightFile;
use forebay_planner::{self, PlanRequest, Planned, Workload};

use super::{Budget, Options, Session, saved};
use crate::error::{Cause, Error};

/// A model on disk. It holds no weights, and its clones share one description.
#[derive(Clone)]
pub struct Model(Arc<Opened>);

struct Opened {
    name: String,
    checkpoint: Checkpoint,
    description: Description,
}

impl Model {
    /// Opens a folder, a `.safetensors` or `.gguf` file or, with the `hub` feature, a Hugging Face
    /// name such as `owner/name`, which is downloaded unless the hub's cache has it. A model
    /// that cannot run, or that the disk has no room for, is refused before its weights move.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, Error> {
        #[cfg(feature = "hub")]
        return Self::open_with_progress(model, |_| {});
        #[cfg(not(feature = "hub"))]
        Self::read(model.as_ref(), model.as_ref())
    }

    /// As [`open`](Self::open), and tells `progress` how far each download has come.
    #[cfg(feature = "hub")]
    pub fn open_with_progress(
        model: impl AsRef<Path>,
        mut progress: impl FnMut(crate::Download<'_>),
    ) -> Result<Self, Error> {
        Self::fetch(model.as_ref(), &mut progress, |_| Ok(()))
    }

    /// Downloads no weight before the headers have shown a model that we run and `admit` accepts.
    #[cfg(feature = "hub")]
    pub(crate) fn fetch(
        model: &Path,
        progress: &mut dyn FnMut(crate::Download<'_>),
        admit: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let header_only = forebay_checkpoint::hub::HeaderOnlyCheckpoint::of(model, progress)?;
        let from_headers = Self::read(model, &header_only.path)?;
        if header_only.download_folder().is_none() {
            return Ok(from_headers);
        }
        admit(&from_headers)?;
        drop((from_headers, header_only));
        Self::read(model, &forebay_checkpoint::hub::locate(&model.to_string_lossy(), progress)?)
    }

    pub(crate) fn read(given: &Path, path: &Path) -> Result<Self, Error> {
        let checkpoint = Checkpoint::open(path)?;
        let description = describe(&checkpoint)?;
        let name = given.file_name().unwrap_or(given.as_os_str()).to_string_lossy().into_owned();
        Ok(Self(Arc::new(Opened { name, checkpoint, description })))
    }

    /// Loads the model's tokenizer and chat template.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer, Error> {
        Ok(crate::Tokenizer(forebay_text::Tokenizer::load(self.checkpoint())?))
    }

    /// Plans where every byte will live, and starts a board. A session that starts never runs out
    /// of memory: caps that are too small are refused here, with
    /// [`ErrorKind::DoesNotFit`](crate::ErrorKind::DoesNotFit).
    pub fn load(&self, options: &Options) -> Result<Session, Error> {
        Session::start(self, options, Machines::default())
    }

    /// The number of tokens, and of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.description().vocabulary
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.0.checkpoint
    }

    pub(crate) fn description(&self) -> &Description {
        &self.0.description
    }

    pub(crate) fn workload(&self) -> Workload<'_> {
        let Description { graph, max_positions, .. } = self.description();
        Workload { graph, first_file: 0, max_positions: *max_positions as u32, is_draft: false }
    }

    /// The models that a board holds under `options`.
    pub(super) fn with_draft<'a>(&'a self, options: &'a Options) -> impl Iterator<Item = &'a Self> {
        [self].into_iter().chain(&options.draft)
    }

    pub(super) fn files(&self, options: &Options) -> Vec<WeightFile> {
        self.with_draft(options).flat_map(|model| model.checkpoint().files()).cloned().collect()
    }

    /// A draft's files follow the model's.
    pub(super) fn workloads<'a>(&'a self, options: &'a Options) -> Vec<Workload<'a>> {
        let first_file = self.checkpoint().files().len() as u32;
        let as_draft =
            |draft: &'a Self| Workload { first_file, is_draft: true, ..draft.workload() };
        [self.workload()].into_iter().chain(options.draft.as_ref().map(as_draft)).collect()
    }

    /// The saved plan that the options name, or else a new one.
    pub(crate) fn budget_and_plan(
        &self,
        options: &Options,
        board: &BoardSpec,
    ) -> Result<(Budget, Planned), Error> {
        if let Some(path) = &options.plan {
            return saved::restore(path, self, options, board);
        }
        let budget = Budget::new(self, options, board)?;
        self.plan_workloads(&self.workloads(options), options.draft.as_ref(), &budget.request)
            .map(|planned| (budget, planned))
    }

    pub(crate) fn plan(&self, request: &PlanRequest) -> Result<Planned, Error> {
        self.plan_workloads(&[self.workload()], None, request)
    }

    fn plan_workloads(
        &self,
        workloads: &[Workload<'_>],
        draft: Option<&Self>,
        request: &PlanRequest,
    ) -> Result<Planned, Error> {
        let names: Vec<_> = [self].into_iter().chain(draft).map(Self::name).collect();
        forebay_planner::plan(workloads, request)
            .map_err(|error| Cause::Plan { model: names.join(" with the draft "), error }.into())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("name", &self.name())
            .field("family", &self.description().family)
            .finish_non_exhaustive()
    }
}
