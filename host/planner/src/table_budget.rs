//! Keeps a plan within a board's fixed tables.
//!
//! The programs take what they take. The page table shrinks with larger pages, a shorter prefill
//! chunk (a page for each row that is looked up) and a shorter context (one for each KV block).

use forebay_shared::device::SequenceRun;
use forebay_shared::program::{BufferRecord, OpRecord, PageSetRecord, WeightRecord};

use crate::liveness::Analysis;
use crate::paging::{self, SetSizes};
use crate::tables::TableWriter;

/// The most that the container takes, which lies behind the tables while they load: for the chip,
/// and for each program.
const CONTAINER_BYTES: u64 = 192;
const PROGRAM_HEADER_BYTES: u64 = 72;

/// The choices that decide how many pages a chip has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Paging {
    pub page_bytes: u64,
    pub sets: SetSizes,
}

/// A cap on the tables, and how far each choice may go to meet it.
pub(super) struct TableBudget<'a> {
    pub models: &'a [Analysis<'a>],
    pub bytes: u64,
    pub outputs: u32,
    pub max_page_bytes: u64,
    pub min_chunk: u32,
    pub min_context: u32,
}

impl TableBudget<'_> {
    /// Doubles the pages, or halves the chunk or the context, whichever saves most, until it fits.
    pub fn fit(&self, mut paging: Paging) -> Option<Paging> {
        while self.needs(paging) > self.bytes {
            let Paging { page_bytes, sets } = paging;
            let larger = (2 * page_bytes).min(self.max_page_bytes);
            let chunk = (sets.chunk / 2).max(self.min_chunk);
            let context = (sets.context / 2).max(self.min_context);
            let moves = [
                (chunk < sets.chunk).then_some((page_bytes, SetSizes { chunk, ..sets })),
                (context < sets.context).then_some((page_bytes, SetSizes { context, ..sets })),
                (larger > page_bytes).then_some((larger, sets)),
            ];
            let moves = moves.into_iter().flatten();
            paging = moves
                .map(|(page_bytes, sets)| Paging { page_bytes, sets })
                .min_by_key(|&paging| self.needs(paging))?;
        }
        Some(paging)
    }

    /// What [`assemble`](crate::assemble) will write and reserve, but for an exchange area.
    fn needs(&self, Paging { page_bytes, sets }: Paging) -> u64 {
        let mut bytes = CONTAINER_BYTES;
        let mut pages = 0;
        let mut max_ops = 0;
        for model in self.models {
            let graph = model.graph();
            let programs = if graph.has_phases() { graph.phases.len() as u64 } else { 2 };
            bytes += table::<OpRecord>(graph.ops.len() as u64)
                + table::<WeightRecord>(graph.weights.len() as u64)
                + table::<PageSetRecord>(graph.page_sets.len() as u64)
                + table::<f32>(graph.constants.len() as u64)
                + programs * table::<BufferRecord>(graph.values.len() as u64)
                + programs * PROGRAM_HEADER_BYTES;
            pages += paging::weight_pages(model, page_bytes) + sets.all_pages(graph);
            max_ops = max_ops.max(graph.ops.len() as u64);
        }
        let step = table::<SequenceRun>(sets.sequences.into())
            + table::<u32>(self.outputs.into())
            + table::<u32>(sets.block_table_entries(self.models))
            + table::<u32>(max_ops);
        bytes + step + table::<[u32; 4]>(pages) + table::<u32>(pages)
    }
}

fn table<T>(records: u64) -> u64 {
    (records * size_of::<T>() as u64).next_multiple_of(4 * TableWriter::LINE_WORDS)
}
