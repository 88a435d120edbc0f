//! A whole plan, and its stored form.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::container::{ContainerError, Reader, Tag, Writer};
use super::{ChipPlan, MemoryPlan, PagePlan, Program, ProgramId, ResidencyPlan, TpManifest};
use crate::kv::KvType;

const NAMES: Tag = Tag(*b"NAME");
const MEMORY: Tag = Tag(*b"MEMO");
const RESIDENCY: Tag = Tag(*b"RESI");
const MANIFEST: Tag = Tag(*b"MANI");
const PROGRAMS: Tag = Tag(*b"PROG");
const PAGES: Tag = Tag(*b"PAGE");

id! {
    /// A string in a plan's [`Names`].
    NameId
}

/// The names of a plan's tensors.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names(Vec<String>);

impl Names {
    /// Appends a name.
    pub fn add(&mut self, name: &str) -> NameId {
        self.0.push(name.into());
        NameId(self.0.len() as u32 - 1)
    }

    /// The text of a name.
    pub fn text(&self, id: NameId) -> Option<&str> {
        self.0.get(id.index()).map(String::as_str)
    }

    /// The first name with this text.
    pub fn find(&self, text: &str) -> Option<NameId> {
        self.0.iter().position(|name| name == text).map(|index| NameId(index as u32))
    }
}

/// All that one chip and its pager need.
#[derive(Clone, Debug, PartialEq)]
pub struct Chip {
    /// What the firmware decodes.
    pub plan: ChipPlan,
    /// The start of its tables: the programs' records.
    pub words: Vec<u32>,
    /// Its pages.
    pub pages: PagePlan,
}

impl Chip {
    /// The program at `index`, which must be one of the plan's.
    pub fn program(&self, index: usize) -> Program<'_, [u32]> {
        Program { header: &self.plan.programs[index], words: &self.words[..] }
    }

    /// The programs, in the plan's order.
    pub fn programs(&self) -> impl Iterator<Item = Program<'_, [u32]>> {
        (0..self.plan.programs.len()).map(|index| self.program(index))
    }

    /// Whether the programs are the *phases* of one graph, such as the forward pass, the backward
    /// pass and the SGD step of training. Phases run in order, one for each step, and hand buffers
    /// on.
    pub fn has_phases(&self) -> bool {
        self.programs().any(|program| program.buffers().any(|buffer| buffer.outlives_step()))
    }
}

/// Where every byte of a run lives.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The strings that the other parts refer to.
    pub names: Names,
    /// For each program of the first chip, then of the next.
    pub memory: Vec<MemoryPlan>,
    /// The tier of every tensor.
    pub residency: ResidencyPlan,
    /// The sharding between chips.
    pub manifest: TpManifest,
    /// For each chip.
    pub chips: Vec<Chip>,
}

impl Plan {
    /// The type of its KV caches.
    pub fn kv_type(&self) -> KvType {
        let mut programs = self.chips.iter().flat_map(Chip::programs);
        let found = programs.find_map(|program| program.ops().find_map(|op| op.kv_type(&program)));
        found.unwrap_or_default()
    }

    /// The largest batch: the most sequences in a step.
    pub fn max_sequences(&self) -> u32 {
        self.on_every_chip(ChipPlan::max_sequences)
    }

    /// The most rows of a step that want a result.
    pub fn max_outputs(&self) -> u32 {
        self.on_every_chip(ChipPlan::max_outputs)
    }

    /// The cores of each chip.
    pub fn cores_per_chip(&self) -> u32 {
        self.on_every_chip(|chip| chip.cores)
    }

    /// The most rows in a step of `program`, or 0 if the plan has no such program.
    pub fn max_rows(&self, program: ProgramId) -> u32 {
        self.on_every_chip(|chip| chip.programs.get(program.index()).map_or(0, |it| it.step_rows))
    }

    /// The program for a step of `rows` rows of `model`: its decode program, if they fit.
    pub fn program_for(&self, model: usize, rows: usize) -> ProgramId {
        let decode = ProgramId::decode(model);
        if rows <= self.max_rows(decode) as usize { decode } else { ProgramId::prefill(model) }
    }

    /// The largest `limit` that all chips reach.
    fn on_every_chip(&self, limit: impl Fn(&ChipPlan) -> u32) -> u32 {
        self.chips.iter().map(|chip| limit(&chip.plan)).min().unwrap_or(0)
    }

    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        self.sections().finish()
    }

    /// The sections of the stored form, to which a host may add its own.
    pub fn sections(&self) -> Writer {
        let mut writer = Writer::default();
        writer.section(NAMES, &self.names).section(MEMORY, &self.memory);
        writer.section(RESIDENCY, &self.residency).section(MANIFEST, &self.manifest);
        for Chip { plan, words, pages } in &self.chips {
            writer.section(Tag::CHIP, plan).section(PROGRAMS, words).section(PAGES, pages);
        }
        writer
    }

    /// Reads the stored form. The result has yet to be verified.
    pub fn decode(bytes: &[u8]) -> Result<Self, ContainerError> {
        let reader = Reader::new(bytes)?;
        let chips = reader.all(Tag::CHIP).zip(reader.all(PROGRAMS)).zip(reader.all(PAGES));
        Ok(Self {
            names: reader.one(NAMES)?,
            memory: reader.one(MEMORY)?,
            residency: reader.one(RESIDENCY)?,
            manifest: reader.one(MANIFEST)?,
            chips: chips
                .map(|((plan, words), pages)| {
                    Ok(Chip { plan: plan?, words: words?, pages: pages? })
                })
                .collect::<Result<_, _>>()?,
        })
    }
}
