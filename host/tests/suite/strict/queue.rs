//! What both fakes have in flight. Work is done only when it is polled for, often out of order, and
//! a fault can be planted in it.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use forebay_firmware::matrix_engine::HardwareFault;

/// In every byte of a float, it makes a NaN.
pub const POISON: u8 = 0xff;

thread_local! {
    /// The seconds for which this core has polled work that hangs. The card adds them to its clock.
    pub static SKIPPED_SECONDS: Cell<u64> = const { Cell::new(0) };
}

struct Entry<W> {
    core: usize,
    ticket: u32,
    /// `None` once it is done.
    work: Option<W>,
    was_polled: bool,
}

struct State<W> {
    entries: Vec<Entry<W>>,
    started: u32,
    /// A ticket, and how it fails. `Timeout` hangs.
    planted: Option<(u32, HardwareFault)>,
}

pub struct Queue<W>(Mutex<State<W>>);

// SAFETY: work holds addresses that the firmware has lent out, and only its own core runs it.
unsafe impl<W> Sync for Queue<W> {}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self(Mutex::new(State { entries: Vec::new(), started: 0, planted: None }))
    }
}

impl<W> Queue<W> {
    fn state(&self) -> MutexGuard<'_, State<W>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn started(&self) -> u32 {
        self.state().started
    }

    pub fn is_empty(&self) -> bool {
        self.state().entries.is_empty()
    }

    /// Whether `core` has any work in flight.
    pub fn is_busy(&self, core: usize) -> bool {
        self.state().entries.iter().any(|entry| entry.core == core)
    }

    /// Lets `after` more succeed, and has the next one fail.
    pub fn plant(&self, after: u32, fault: HardwareFault) {
        let mut state = self.state();
        state.planted = Some((state.started + after, fault));
    }

    /// Returns the ticket, and how many `core` now has in flight.
    pub fn start(&self, core: usize, work: W) -> (u32, usize) {
        let mut state = self.state();
        let ticket = state.started;
        state.started += 1;
        state.entries.push(Entry { core, ticket, work: Some(work), was_polled: false });
        (ticket, state.entries.iter().filter(|entry| entry.core == core).count())
    }

    pub fn poll(
        &self,
        core: usize,
        ticket: u32,
        run: impl Fn(W),
    ) -> Poll<Result<(), HardwareFault>> {
        let mut state = self.state();
        let at = state.entries.iter().position(|it| it.core == core && it.ticket == ticket);
        let at = at.expect("the ticket is in flight");
        let fault = state.planted.filter(|planted| planted.0 == ticket).map(|planted| planted.1);
        if fault == Some(HardwareFault::Timeout) {
            SKIPPED_SECONDS.set(SKIPPED_SECONDS.get() + 1);
            return Poll::Pending;
        }
        // Two in three take a second look, and the work behind half of those overtakes them.
        if !ticket.is_multiple_of(3) && !std::mem::replace(&mut state.entries[at].was_polled, true)
        {
            let behind = state.entries[at + 1..].iter_mut().filter(|it| it.core == core);
            let overtaking = behind.filter(|_| ticket % 3 == 1).rev();
            overtaking.filter_map(|entry| entry.work.take()).for_each(run);
            return Poll::Pending;
        }
        let work = state.entries.remove(at).work;
        drop(state);
        work.into_iter().filter(|_| fault.is_none()).for_each(run);
        Poll::Ready(fault.map_or(Ok(()), Err))
    }

    /// Drops one ticket of a core, or all of them.
    pub fn abandon(&self, core: usize, ticket: Option<u32>) {
        let is_meant = |it: &Entry<W>| it.core == core && ticket.is_none_or(|one| one == it.ticket);
        self.state().entries.retain(|entry| !is_meant(entry));
    }
}
