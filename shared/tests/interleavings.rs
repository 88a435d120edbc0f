//! The rings and the page table under loom, which tries their interleavings and stale reads.
//!
//! Their source is compiled here again, over loom's atomics. The two sides' wait loops are restated:
//! look, then sleep; publish, then ring. Each model also runs with one action left out, and must
//! fail.

#[allow(dead_code, reason = "the crate's own build uses all of it")]
#[path = "../src/device"]
mod device {
    use loom::sync::atomic;
    pub use words::Table;

    pub mod page_table;
    pub mod ring;
    mod words;
}

use forebay_shared::program::{self, Bank, PageId};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use self::device::Table;
use self::device::page_table::{Frame, Lease, PageTable};
use self::device::ring::{Consumer, Producer, Ring, RingError};

/// In one run of a model. `LOOM_MAX_PREEMPTIONS` raises it, at several times the cost for each.
const PREEMPTIONS: usize = 3;

/// Like the socket or the interrupt: a ring since the last sleep ends the next one at once.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait_for<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(answer) = ready() {
                return answer;
            }
            let mut is_rung = self.0.lock().unwrap();
            while !std::mem::take(&mut *is_rung) {
                is_rung = self.1.wait(is_rung).unwrap();
            }
        }
    }
}

/// Plain memory. loom fails a model in which two threads touch it with no order between them.
#[derive(Default)]
struct Bytes(UnsafeCell<u32>);

impl Bytes {
    fn read(&self) -> u32 {
        // SAFETY: loom runs one thread at a time, and reports what would have been a race.
        self.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

#[derive(Default)]
struct Shared {
    to_host: Doorbell,
    to_device: Doorbell,
    events: Ring<u32>,
    words: [AtomicU32; 10],
    frames: [Bytes; 10],
}

impl Shared {
    fn table(&self) -> PageTable<'_> {
        PageTable::new(&self.words, Table::new(0, 2), Table::new(8, 2))
    }

    /// Fills a frame with `value`, and publishes it as `page`.
    fn publish(&self, page: u32, offset: u64, lease: Lease, value: u32) {
        self.frames[offset as usize].write(value);
        self.table().publish(PageId(page), Frame { bank: Bank::HBM, offset }, lease).unwrap();
        self.to_device.ring();
    }

    fn acquire(&self, page: u32) -> (&Bytes, Lease) {
        let (frame, lease) =
            self.to_device.wait_for(|| self.table().look_up(PageId(page)).unwrap());
        assert_eq!(frame.bank, Bank::HBM);
        (&self.frames[frame.offset as usize], lease)
    }

    fn send(&self, producer: &mut Producer, event: u32) {
        self.to_device.wait_for(|| match producer.push(&self.events, &event) {
            Err(RingError::Full) => None,
            pushed => pushed.map(Some).unwrap(),
        });
        self.to_host.ring();
    }

    fn receive(&self, consumer: &mut Consumer) -> u32 {
        self.to_host.wait_for(|| consumer.pop(&self.events).unwrap())
    }
}

/// `prepare` runs alone, and then the two sides run at once.
fn check(
    prepare: fn(&Shared),
    device: fn(&Shared),
    host: impl Fn(&Shared) + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 10_000;
    model.preemption_bound = model.preemption_bound.or(Some(PREEMPTIONS));
    let host = std::sync::Arc::new(host);
    model.check(move || {
        // loom's own first thread has too small a stack for the ring's atomics.
        let host = host.clone();
        let both = move || {
            #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
            let shared = std::sync::Arc::new(Shared::default());
            prepare(&shared);
            let far = shared.clone();
            let device = thread::spawn(move || device(&far));
            host(&shared);
            device.join().unwrap();
        };
        thread::Builder::new().stack_size(1 << 17).spawn(both).unwrap().join().unwrap();
    });
}

/// Sends each event with a frame that it has written, as a step's end follows its results.
fn send_with_frames(shared: &Shared, events: std::ops::Range<u32>) {
    let mut producer = Producer::resume(&shared.events);
    for event in events {
        shared.frames[event as usize].write(100 + event);
        shared.send(&mut producer, event);
    }
}

fn receive_with_frames(shared: &Shared, events: std::ops::Range<u32>) {
    let mut consumer = Consumer::follow(&shared.events);
    for event in events {
        assert_eq!(shared.receive(&mut consumer), event);
        assert_eq!(shared.frames[event as usize].read(), 100 + event);
    }
}

#[test]
fn a_ring_loses_no_message_and_no_wake_up() {
    check(|_| (), |it| send_with_frames(it, 0..3), |it| receive_with_frames(it, 0..3));
}

/// The device finds the ring full, and then reuses its first two entries.
fn wait_for_room(host_rings: bool) {
    let host = move |shared: &Shared| {
        receive_with_frames(shared, 0..2);
        if host_rings {
            shared.to_device.ring();
        }
    };
    check(|it| send_with_frames(it, 0..8), |it| send_with_frames(it, 8..10), host);
}

#[test]
fn a_full_ring_holds_its_producer_until_there_is_room() {
    wait_for_room(true);
}

#[test]
#[should_panic = "deadlock"]
fn a_host_that_makes_room_without_ringing_is_caught() {
    wait_for_room(false);
}

/// Pages 0, 1 and 0 again pass through one frame. The device writes to each, as to a KV page.
fn lease_one_frame(host_waits: bool) {
    const PAGES: [u32; 3] = [0, 1, 0];
    let device = |shared: &Shared| {
        for (turn, page) in (0..).zip(PAGES) {
            let (frame, lease) = shared.acquire(page);
            assert_eq!(frame.read(), turn);
            frame.write(100 + turn);
            shared.table().release(PageId(page), lease).unwrap();
            shared.to_host.ring();
        }
    };
    let host = move |shared: &Shared| {
        let mut leases = [Lease::PERSISTENT; 2];
        for (turn, page) in (0..).zip(PAGES) {
            let lease = &mut leases[page as usize];
            *lease = lease.next_single_use();
            shared.publish(page, 0, *lease, turn);
            if host_waits {
                let is_released = || shared.table().is_released(PageId(page), *lease).then_some(());
                shared.to_host.wait_for(is_released);
                shared.table().withdraw(PageId(page)).unwrap();
                assert_eq!(shared.frames[0].read(), 100 + turn);
            }
        }
    };
    check(|_| (), device, host);
}

#[test]
fn a_leased_frame_is_never_reused_while_it_is_read() {
    lease_one_frame(true);
}

#[test]
#[should_panic]
fn a_host_that_refills_a_frame_before_its_release_is_caught() {
    lease_one_frame(false);
}

/// Experts 0 and 1 take turns in a cache with room for one. Their leases are persistent.
fn evict_experts(host_waits: bool) {
    let device = |shared: &Shared| {
        let mut producer = Producer::default();
        for expert in [0, 1, 0] {
            shared.send(&mut producer, expert);
            assert_eq!(shared.acquire(expert).0.read(), 100 + expert);
        }
    };
    let host = move |shared: &Shared| {
        let mut consumer = Consumer::default();
        assert_eq!(shared.receive(&mut consumer), 0);
        for expert in [1, 0] {
            if host_waits {
                assert_eq!(shared.receive(&mut consumer), expert);
            }
            shared.table().withdraw(PageId(1 - expert)).unwrap();
            shared.publish(expert, 0, Lease::PERSISTENT, 100 + expert);
        }
    };
    check(|shared| shared.publish(0, 0, Lease::PERSISTENT, 100), device, host);
}

#[test]
fn an_expert_is_never_evicted_while_it_is_read() {
    evict_experts(true);
}

#[test]
#[should_panic]
fn a_host_that_evicts_before_the_announcement_is_caught() {
    evict_experts(false);
}
