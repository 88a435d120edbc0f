//! Names a chip's operations and pages for the profile and the trace: their layers and tensors.

use std::collections::BTreeMap;
use std::fmt;

use forebay_planner::{ModelShard, TensorNames};
use forebay_shared::plan::{Chip, Program, ProgramId};
use forebay_shared::program::{Access, PageId, PageUse};

/// A part of a model. They sort in the order in which they run, the draft model's last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Layer {
    is_draft: bool,
    part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// All before the first layer, which is the whole of a graph without layers.
    Input,
    Numbered(u32),
    Head,
}

impl Layer {
    /// From the scope in a value's name, as in `draft.layer.3.query`.
    fn of_value(name: &str) -> Self {
        let own = name.strip_prefix("draft.");
        let mut words = own.unwrap_or(name).split('.');
        let part = match (words.next(), words.next().map(str::parse)) {
            (Some("layer"), Some(Ok(number))) => Part::Numbered(number),
            (Some("head"), Some(_)) => Part::Head,
            _ => Part::Input,
        };
        Self { is_draft: own.is_some(), part }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_draft { "draft." } else { "" })?;
        match self.part {
            Part::Input => f.write_str("input"),
            Part::Numbered(number) => write!(f, "layer.{number}"),
            Part::Head => f.write_str("head"),
        }
    }
}

pub struct OpLabel {
    pub kind: &'static str,
    pub layer: Layer,
    /// Its weight or state or, if it has neither, `output`.
    pub tensor: String,
    /// The value that it writes.
    pub output: String,
}

pub struct Labels {
    /// For each program, and each of its operations.
    ops: Vec<Vec<OpLabel>>,
    /// Each tensor, by its first page.
    pages: BTreeMap<PageId, String>,
}

impl Labels {
    pub fn new(chip: &Chip, shards: &[ModelShard]) -> Self {
        let mut labels = Self { ops: Vec::new(), pages: BTreeMap::new() };
        // The phases of a training graph are all of its one model.
        let mut models = ProgramId::all(shards.len()).map(ProgramId::model);
        for program in chip.programs() {
            labels.add_program(&program, &shards[models.next().unwrap_or(0)].names);
        }
        labels
    }

    pub fn of_program(&self, program: ProgramId) -> &[OpLabel] {
        &self.ops[program.index()]
    }

    pub fn of_op(&self, program: usize, op: usize) -> &OpLabel {
        &self.ops[program][op]
    }

    pub fn of_page(&self, page: PageId) -> &str {
        self.pages.range(..=page).next_back().map_or("", |(_, name)| name)
    }

    fn add_program(&mut self, program: &Program<'_, [u32]>, names: &TensorNames) {
        let mut labels = Vec::new();
        // Values are numbered as they are made, so the newest one tells the layer. The residual
        // stream, which most layers end by writing, does not.
        let mut newest = 0;
        for op in program.ops() {
            let demands = op.check(program).expect("the plan is verified");
            let values = demands.operands.iter().map(|operand| operand.view.buffer.index());
            newest = values.fold(newest, usize::max);
            let written = demands.operands.iter().find(|operand| operand.access == Access::Write);
            let output = written.map_or("", |it| &names.values[it.view.buffer.index()]);
            let mut tensor = None;
            for used in &demands.pages {
                let name = match used {
                    PageUse::Weight(id, _) | PageUse::Experts(id, _) => &names.weights[id.index()],
                    PageUse::Set(id, _) => &names.page_sets[id.index()],
                };
                self.pages.insert(PageId(used.pages().start), name.clone());
                tensor.get_or_insert(name.as_str());
            }
            labels.push(OpLabel {
                kind: op.name(),
                layer: Layer::of_value(&names.values[newest]),
                tensor: tensor.unwrap_or(output).to_owned(),
                output: output.to_owned(),
            });
        }
        self.ops.push(labels);
    }
}
