//! The models that one board holds: the target model, then the draft model if there is one.

use forebay_os::WeightFile;
use forebay_planner::{PlanRequest, Planned, Workload};
use forebay_shared::plan::Fingerprint;

use super::model::Model;
use super::options::Options;
use crate::error::{Cause, Error};

#[derive(Clone, Copy)]
pub(crate) struct ModelSet<'a> {
    pub target: &'a Model,
    pub draft: Option<&'a Model>,
}

impl<'a> ModelSet<'a> {
    pub fn new(target: &'a Model, options: &'a Options) -> Self {
        Self { target, draft: options.draft.as_ref() }
    }

    pub fn iter(self) -> impl Iterator<Item = &'a Model> {
        [self.target].into_iter().chain(self.draft)
    }

    pub fn files(self) -> Vec<WeightFile> {
        self.iter().flat_map(|model| model.checkpoint().files()).cloned().collect()
    }

    pub fn fingerprints(self) -> Result<Vec<Fingerprint>, Error> {
        self.iter().map(|model| Ok(model.checkpoint().fingerprint(true)?)).collect()
    }

    /// The draft model's files are numbered after the target's.
    pub fn workloads(self) -> Vec<Workload<'a>> {
        let first_file = self.target.checkpoint().files().len() as u32;
        let as_draft =
            |draft: &'a Model| Workload { first_file, is_draft: true, ..draft.workload() };
        [self.target.workload()].into_iter().chain(self.draft.map(as_draft)).collect()
    }

    pub fn plan(self, request: &PlanRequest) -> Result<Planned, Error> {
        forebay_planner::plan(&self.workloads(), request).map_err(|error| {
            let names: Vec<_> = self.iter().map(Model::name).collect();
            Cause::Plan { model: names.join(" with the draft "), error }.into()
        })
    }
}
