//! Opens a model: reads its checkpoint's headers and builds its graph, downloading it if need be.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use forebay_checkpoint::Checkpoint;
#[cfg(feature = "hub")]
use forebay_checkpoint::hub::{self, Download, HeaderOnlyCheckpoint};
use forebay_models::{Description, describe};
use forebay_planner::Workload;
use forebay_shared::kv::KvType;

use super::kv_type;
use super::preference::Routing;
use crate::error::Error;
#[cfg(feature = "text")]
use crate::tokenizer::Tokenizer;

/// A model on disk. It holds no weights, and its clones share one description.
#[derive(Clone)]
pub struct Model(Arc<Opened>);

#[derive(Clone)]
struct Opened {
    name: String,
    kv_type: KvType,
    checkpoint: Arc<Checkpoint>,
    description: Description,
    /// `None` unless cached experts were asked to be preferred.
    routing: Option<Routing>,
}

impl Model {
    /// Opens a folder, a `.safetensors` or `.gguf` file or, with the `hub` feature, a Hugging Face
    /// name such as `owner/name@revision:Q4_K_M` or its address, which is downloaded unless the
    /// hub's cache has it. The owner of a cached model may be left out. A model that cannot run,
    /// or that the disk has no room for, is refused before its weights are downloaded.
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
        mut progress: impl FnMut(Download<'_>),
    ) -> Result<Self, Error> {
        Self::fetch(model.as_ref(), &mut progress, |_| Ok(()))
    }

    /// Downloads no weight before the headers have shown a model that we run and `admit` accepts.
    #[cfg(feature = "hub")]
    pub(crate) fn fetch(
        model: &Path,
        progress: &mut dyn FnMut(Download<'_>),
        admit: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let header_only = HeaderOnlyCheckpoint::of(model, progress)?;
        let from_headers = Self::read(&header_only.name, &header_only.path)?;
        if header_only.download_folder().is_none() {
            return Ok(from_headers);
        }
        admit(&from_headers)?;
        let name = header_only.name.clone();
        drop((from_headers, header_only));
        Self::read(&name, &hub::locate(&model.to_string_lossy(), progress)?)
    }

    /// Opens the checkpoint at `path`, under the name that the user has `given`.
    pub(crate) fn read(given: &Path, path: &Path) -> Result<Self, Error> {
        let checkpoint = Checkpoint::open(path)?;
        let description = describe(&checkpoint)?;
        let name = given.file_name().unwrap_or(given.as_os_str()).to_string_lossy().into_owned();
        Ok(Self(Arc::new(Opened {
            name,
            kv_type: KvType::F16,
            checkpoint: Arc::new(checkpoint),
            description,
            routing: None,
        })))
    }

    /// The same checkpoint, with a graph that routes so.
    pub(crate) fn with_routing(&self, routing: Routing) -> Self {
        let mut opened = Opened { routing: Some(routing), ..Opened::clone(&self.0) };
        if let Some(preference) = routing.preference() {
            opened.description.graph.prefer_cached_experts(preference);
        }
        Self(Arc::new(opened))
    }

    pub(crate) fn routing(&self) -> Option<Routing> {
        self.0.routing
    }

    /// Loads the model's tokenizer and chat template.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Ok(Tokenizer(forebay_text::Tokenizer::load_for(self.checkpoint(), self.vocabulary_size())?))
    }

    /// The number of tokens, and of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.description().vocabulary
    }

    /// The tokens that end an answer (EOS), by the checkpoint's configuration.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.description().stop_tokens
    }

    /// The same checkpoint, with a graph whose KV caches have this type.
    pub(crate) fn with_kv_type(&self, kv_type: KvType) -> Result<Self, Error> {
        if kv_type == self.kv_type() {
            return Ok(self.clone());
        }
        let mut opened = Opened { kv_type, ..Opened::clone(&self.0) };
        kv_type::set(&mut opened.description.graph, self.name(), kv_type)?;
        Ok(Self(Arc::new(opened)))
    }

    pub(crate) fn kv_type(&self) -> KvType {
        self.0.kv_type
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
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("name", &self.name())
            .field("family", &self.description().family)
            .finish_non_exhaustive()
    }
}
