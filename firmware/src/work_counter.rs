//! Counts a step's work and its critical path on more cores than the machine has, for
//! `cargo xtask bench cores`. `docs/kernels.md` gives the method.
//!
//! With a counter, the first core runs every tile itself. It claims each one in the name of the
//! core that has had the least work in that parallel-for, which is the one that would come free
//! first. The unit is a multiply-add. Only `[N, K]` GEMMs on the cores and GQA report theirs.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use forebay_shared::program::OpKind;

use crate::worker_pool::MAX_CORES;

/// What a core does, by amount.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    MultiplyAdds(usize),
    /// Values that are copied or read.
    Moved(usize),
    /// Values that are normalised, rotated, quantized or exponentiated.
    Transformed(usize),
    /// A page is looked up, checked against those that are held, and released.
    Page,
    /// An operation is decoded and checked.
    Operation,
}

impl Work {
    /// The multiply-adds that take about as long.
    fn cost(self) -> usize {
        match self {
            Self::MultiplyAdds(count) => count,
            Self::Moved(values) => 4 * values,
            Self::Transformed(values) => 32 * values,
            Self::Page => 2048,
            Self::Operation => 16_384,
        }
    }
}

/// What the operations of one kind have taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkCount<T = usize> {
    /// The work of all cores.
    pub work: T,
    /// The work of each parallel-for's busiest core, and all that the first core did alone.
    pub critical_path: T,
    /// The parallel-fors that were open to several cores.
    pub barriers: T,
}

/// Only the first core writes it, and only during a step.
#[derive(Debug)]
pub struct WorkCounter {
    /// Each core's work since the last barrier.
    loads: [AtomicUsize; MAX_CORES],
    /// The cores that the running parallel-for is open to.
    cores: AtomicUsize,
    /// The one in whose name the first core works.
    core: AtomicUsize,
    /// The running operation's place in [`OpKind::ALL`].
    kind: AtomicUsize,
    counts: [WorkCount<AtomicUsize>; OpKind::ALL.len()],
}

impl Default for WorkCounter {
    fn default() -> Self {
        Self {
            loads: [const { AtomicUsize::new(0) }; MAX_CORES],
            cores: AtomicUsize::new(1),
            core: AtomicUsize::new(0),
            kind: AtomicUsize::new(0),
            counts: core::array::from_fn(|_| WorkCount::default()),
        }
    }
}

impl WorkCounter {
    /// The counts since the last call, for each kind that has run. Call it between steps.
    pub fn take(&self) -> impl Iterator<Item = (OpKind, WorkCount)> {
        self.settle();
        let counts = self.counts.iter().map(|count| WorkCount {
            work: take(&count.work),
            critical_path: take(&count.critical_path),
            barriers: take(&count.barriers),
        });
        OpKind::ALL.iter().copied().zip(counts).filter(|(_, count)| count.work > 0)
    }

    pub(crate) fn begin_operation(&self, kind: OpKind) {
        self.settle();
        self.kind.store(OpKind::ALL.iter().position(|&it| it == kind).unwrap_or(0), Relaxed);
        self.add(Work::Operation);
    }

    pub(crate) fn add(&self, work: Work) {
        add(&self.loads[self.core.load(Relaxed)], work.cost());
    }

    /// Counts `task` as a parallel-for on `cores`.
    pub(crate) fn parallel_for(&self, cores: usize, task: impl FnOnce()) {
        self.settle();
        self.cores.store(cores, Relaxed);
        task();
        self.settle();
        self.cores.store(1, Relaxed);
        add(&self.counts[self.kind.load(Relaxed)].barriers, usize::from(cores > 1));
    }

    /// The core that claims the next tile, and gets the work that follows.
    pub(crate) fn next_core(&self) -> usize {
        let cores = 0..self.cores.load(Relaxed);
        let core = cores.min_by_key(|&core| self.loads[core].load(Relaxed)).unwrap_or(0);
        self.core.store(core, Relaxed);
        core
    }

    /// All cores wait for the busiest.
    fn settle(&self) {
        let count = &self.counts[self.kind.load(Relaxed)];
        let loads = self.loads.iter().map(take).inspect(|&load| add(&count.work, load));
        add(&count.critical_path, loads.max().unwrap_or(0));
        self.core.store(0, Relaxed);
    }
}

// Some targets have no read-modify-write, and one writer needs none.
fn add(total: &AtomicUsize, more: usize) {
    total.store(total.load(Relaxed).saturating_add(more), Relaxed);
}

fn take(total: &AtomicUsize) -> usize {
    let value = total.load(Relaxed);
    total.store(0, Relaxed);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_critical_path_is_the_serial_work_and_each_busiest_core() {
        let counter = WorkCounter::default();
        counter.begin_operation(OpKind::MatMul);
        // The cores get 5 + 4, 7, and 1 + 2 + 3.
        for (cores, tiles) in [(3, &[5, 7, 1, 2, 3, 4][..]), (1, &[10, 20])] {
            counter.parallel_for(cores, || {
                for &tile in tiles {
                    counter.next_core();
                    counter.add(Work::MultiplyAdds(tile));
                }
            });
        }
        counter.add(Work::MultiplyAdds(100));
        let serial = Work::Operation.cost() + 30 + 100;
        let expected = WorkCount { work: serial + 22, critical_path: serial + 9, barriers: 1 };
        assert_eq!(Vec::from_iter(counter.take()), [(OpKind::MatMul, expected)]);
        assert_eq!(counter.take().count(), 0);
    }
}
