//! The count is the whole process's, so this file has one test.

use forebay_os::heap::{CountingAllocator, HeapShare};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const MIB: usize = 1 << 20;

#[test]
fn allocations_and_reservations_take_room_until_they_are_dropped() {
    let share = HeapShare::new(10 * MIB as u64 + MIB as u64 / 2);
    let room = || share.room() as usize / MIB;
    let mut buffer = vec![0u8; 2 * MIB];
    assert_eq!(room(), 8);
    buffer.reserve_exact(MIB);
    assert_eq!(room(), 7);

    let reservation = share.reserve(4 * MIB).unwrap();
    assert_eq!(room(), 3);
    assert!(share.reserve(4 * MIB).is_none() && share.reserve(usize::MAX).is_none());
    drop((std::hint::black_box(buffer), reservation));
    assert_eq!(room(), 10);

    // Each takes a word in the vector, and a chunk of four.
    let small: Vec<_> = (0..MIB / size_of::<usize>()).map(|_| Box::new(0u8)).collect();
    assert_eq!(room(), 5);
    drop(std::hint::black_box(small));
}
