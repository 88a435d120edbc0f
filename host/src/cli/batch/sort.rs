//! An external merge sort of small records, with which a batch of any length matches its ids in a
//! fixed memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, BufRead, BufReader, Read, Write};

use bytemuck::Pod;

use super::spool::{Spool, SpoolSpace};

/// What is sorted in memory at a time.
pub(super) const RUN_BYTES: usize = 256 << 10;
/// The read buffers of a merge, together.
const MERGE_BYTES: usize = 64 << 10;

/// Collects records in any order.
pub(super) struct Sorter<'a, T> {
    runs: Spool<'a>,
    run: Vec<T>,
}

/// Sorted runs, all but the last of [`RUN_BYTES`].
pub(super) struct Sorted<'a, T>(Sorter<'a, T>);

impl<'a, T: Pod + Ord> Sorter<'a, T> {
    const RUN_RECORDS: usize = RUN_BYTES / size_of::<T>();

    pub fn new(space: &'a SpoolSpace) -> Self {
        Self { runs: Spool::new(space), run: Vec::new() }
    }

    pub fn push(&mut self, record: T) -> io::Result<()> {
        self.run.push(record);
        if self.run.len() == Self::RUN_RECORDS { self.end_run() } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<Sorted<'a, T>> {
        self.end_run()?;
        self.runs.sync()?;
        Ok(Sorted(Self { run: Vec::new(), ..self }))
    }

    fn end_run(&mut self) -> io::Result<()> {
        self.run.sort_unstable();
        self.runs.write_all(bytemuck::cast_slice(&self.run))?;
        self.run.clear();
        Ok(())
    }
}

impl<T: Pod + Ord> Sorted<'_, T> {
    /// The records, the least first.
    pub fn merge(&self) -> io::Result<Merge<impl Read, T>> {
        let runs = &self.0.runs;
        let run_bytes = Sorter::<T>::RUN_RECORDS * size_of::<T>();
        let count = runs.len().div_ceil(run_bytes as u64) as usize;
        let reader = |start: u64| {
            let run = runs.part(start..runs.len().min(start + run_bytes as u64));
            BufReader::with_capacity((MERGE_BYTES / count).max(size_of::<T>()), run)
        };
        let runs = (0..runs.len()).step_by(run_bytes).map(reader).collect();
        let mut merge = Merge { runs, heads: BinaryHeap::new() };
        (0..count).try_for_each(|run| merge.read_head(run))?;
        Ok(merge)
    }
}

pub(super) struct Merge<R, T> {
    runs: Vec<BufReader<R>>,
    /// The next record of each run that has one, with the run's index.
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<R: Read, T: Pod + Ord> Merge<R, T> {
    pub fn next(&mut self) -> io::Result<Option<T>> {
        self.next_if(|_| true)
    }

    pub fn next_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> io::Result<Option<T>> {
        match self.heads.peek() {
            Some(&Reverse((record, run))) if is_wanted(&record) => {
                self.heads.pop();
                self.read_head(run).map(|()| Some(record))
            }
            _ => Ok(None),
        }
    }

    fn read_head(&mut self, run: usize) -> io::Result<()> {
        if !self.runs[run].fill_buf()?.is_empty() {
            let mut record = T::zeroed();
            self.runs[run].read_exact(bytemuck::bytes_of_mut(&mut record))?;
            self.heads.push(Reverse((record, run)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_runs_merges_to_the_order_of_a_sort_in_memory() {
        let space = SpoolSpace::new(&Default::default(), &std::env::current_exe().unwrap());
        let run = RUN_BYTES / size_of::<[u64; 3]>();
        let mut rng = fastrand::Rng::with_seed(1);
        for count in [0, 1, run, run + 1, 3 * run + 77] {
            let mut records = Vec::from_iter((0..count).map(|_| [0; 3].map(|_| rng.u64(..30))));
            let mut sorter = Sorter::new(&space);
            records.iter().for_each(|&record| sorter.push(record).unwrap());
            let sorted = sorter.finish().unwrap();
            let mut merge = sorted.merge().unwrap();
            records.sort_unstable();
            assert!(std::iter::from_fn(|| merge.next().unwrap()).eq(records), "{count}");
        }
    }
}
