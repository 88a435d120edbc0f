//! Rings, the page table and the messages of an update, on one thread. `tests/interleavings.rs` has
//! them on two.

use core::num::NonZeroU32;

use super::atomic::{AtomicU32, Ordering};
use super::*;
use crate::flash::FlashError;
use crate::program::{Bank, PageId};

const PAGE: PageId = PageId(1);
const FRAME: Frame = Frame { bank: Bank::HBM, offset: 5 << 32 | 7 };

#[test]
fn a_single_use_lease_serves_once_and_a_persistent_one_until_withdrawn() {
    let words: [AtomicU32; 10] = Default::default();
    let table = PageTable::new(&words, Table::new(0, 2), Table::new(8, 2));
    assert_eq!(table.look_up(PAGE), Some(None));
    assert_eq!(table.look_up(PageId(2)), None);

    let lease = Lease::PERSISTENT.next_single_use();
    table.publish(PAGE, FRAME, lease);
    assert_eq!(table.look_up(PAGE), Some(Some((FRAME, lease))));
    assert!(!table.is_released(PAGE, lease));
    table.release(PAGE, lease);
    assert!(table.is_released(PAGE, lease) && !table.is_released(PAGE, lease.next_single_use()));
    assert_eq!(table.look_up(PAGE), Some(None));

    table.publish(PAGE, FRAME, Lease::PERSISTENT);
    assert_eq!(table.look_up(PAGE), Some(Some((FRAME, Lease::PERSISTENT))));
    table.withdraw(PAGE);
    assert_eq!(table.look_up(PAGE), Some(None));
}

#[test]
fn generations_wrap_without_meaning_persistent() {
    let last = Lease(NonZeroU32::new(u32::MAX - 1).unwrap());
    assert_eq!(last.next_single_use(), Lease::PERSISTENT.next_single_use());
}

#[test]
fn a_ring_keeps_order_across_the_wrap_of_its_indices() {
    let ring = Ring::<u64>::default();
    let start = u32::MAX - 3;
    ring.produced.0.store(start, Ordering::Relaxed);
    ring.consumed.0.store(start, Ordering::Relaxed);
    let mut producer = Producer::resume(&ring);
    let mut consumer = Consumer::follow(&ring);
    (0..8).for_each(|message| producer.push(&ring, &message).unwrap());
    assert_eq!(producer.push(&ring, &8), Err(RingError::Full));
    (0..8).for_each(|message| assert_eq!(consumer.pop(&ring), Ok(Some(message))));
    assert_eq!(consumer.pop(&ring), Ok(None));
}

#[test]
fn a_ring_refuses_an_index_or_an_entry_that_the_other_side_scribbled_on() {
    let ring = Ring::<bool>::default();
    ring.produced.0.store(1000, Ordering::Relaxed);
    assert_eq!(Consumer::default().pop(&ring), Err(RingError::BadIndex(1000)));
    ring.produced.0.store(1, Ordering::Relaxed);
    ring.entries[0][0].store(7, Ordering::Relaxed);
    assert_eq!(Consumer::default().pop(&ring), Err(RingError::BadMessage));
    assert_eq!(Producer::default().push(&ring, &true), Err(RingError::BadIndex(u32::MAX)));
}

fn assert_encodes_as<M>(message: M, bytes: &[u8])
where
    M: serde::Serialize + serde::de::DeserializeOwned + PartialEq + core::fmt::Debug,
{
    assert_eq!(postcard::to_slice(&message, &mut [0; 128]).unwrap(), bytes, "{message:?}");
    assert_eq!(postcard::from_bytes::<M>(bytes), Ok(message));
}

/// A board in the field reads and writes these bytes, so new variants go after these.
#[test]
fn the_messages_of_an_update_keep_their_bytes_of_wire_version_1() {
    for (command, bytes) in [
        (AdminCommand::Echo(5), &[2, 0, 5][..]),
        (AdminCommand::MeasureStack, &[2, 2]),
        (AdminCommand::BeginImage(Table::new(0, 1)), &[2, 3, 0, 1]),
        (AdminCommand::AppendImage(Table::new(300, 64)), &[2, 4, 0xac, 2, 64]),
        (AdminCommand::SealImage, &[2, 5]),
        (AdminCommand::ConfirmImage(u32::MAX), &[2, 6, 0xff, 0xff, 0xff, 0xff, 0x0f]),
    ] {
        assert_encodes_as(Command::Admin(command), bytes);
    }
    assert_encodes_as(Event::Done(7), &[5, 7]);
    assert_encodes_as(Event::Failed(Failure::BadCommand), &[4, 0]);
    assert_encodes_as(Event::Failed(Failure::Unsupported), &[4, 12]);
    for (error, bytes) in [
        (FlashError::NotAnImage, &[4, 13, 0][..]),
        (FlashError::Format(2), &[4, 13, 1, 2]),
        (FlashError::Checksum, &[4, 13, 2]),
        (FlashError::OtherBoard, &[4, 13, 3]),
        (FlashError::OtherMap, &[4, 13, 4]),
        (FlashError::TooLarge { bytes: 9, room: 8 }, &[4, 13, 5, 9, 8]),
        (FlashError::Device(1), &[4, 13, 6, 1]),
        (FlashError::OutOfTurn, &[4, 13, 7]),
        (FlashError::NothingToBoot, &[4, 13, 8]),
    ] {
        assert_encodes_as(Event::Failed(Failure::Flash(error)), bytes);
    }
}
