//! Updates of a simulated flash, with the power cut at every operation.

use super::fake::{FakeFlash, TornWrite, noise};
use super::*;

const MAP: FlashMap =
    FlashMap { bytes: 16384, sector_bytes: 2048, slot_bytes: 6144, slots: [2048, 8192] };
const TARGET: Target<'_> =
    Target { board: "bench", firmware: 0x8000_0000..0x8000_2000, shared_address: 0x9000_0000 };

fn payload(release: usize) -> Vec<u8> {
    (0..3000 + 100 * release).map(|index| noise(index + 7919 * release)).collect()
}

fn slots(flash: &mut FakeFlash) -> FlashSlots<'static, &mut FakeFlash> {
    FlashSlots::new(flash, MAP, TARGET)
}

fn write(flash: &mut FakeFlash, header: &ImageHeader, payload: &[u8]) -> Result<(), FlashError> {
    let mut slots = slots(flash);
    slots.begin(&header.to_page())?;
    for piece in payload.chunks(PAGE) {
        slots.append(&core::array::from_fn(|at| piece.get(at).copied().unwrap_or(ERASED)))?;
    }
    slots.seal()
}

fn install(flash: &mut FakeFlash, release: usize) -> Result<(), FlashError> {
    let payload = payload(release);
    write(flash, &ImageHeader::new(&TARGET, "1.0.0", &payload), &payload)
}

/// The release whose bytes the bootloader leaves in RAM.
fn boot(flash: &mut FakeFlash) -> usize {
    let mut ram = [0; 0x2000];
    slots(flash).boot(&mut ram).unwrap();
    (0..8).find(|&release| ram.starts_with(&payload(release))).expect("RAM holds a whole image")
}

fn update(flash: &mut FakeFlash, release: usize) -> Result<(), FlashError> {
    install(flash, release)?;
    boot(flash);
    slots(flash).confirm(checksum(&payload(release)))
}

fn after_updates(releases: usize) -> FakeFlash {
    let mut flash = FakeFlash::new(MAP.bytes);
    (1..=releases).for_each(|release| update(&mut flash, release).unwrap());
    flash
}

#[test]
fn a_confirmed_image_stays_and_an_unconfirmed_one_boots_once() {
    let mut flash = after_updates(2);
    assert_eq!([boot(&mut flash), boot(&mut flash)], [2, 2]);
    install(&mut flash, 3).unwrap();
    assert_eq!([boot(&mut flash), boot(&mut flash), boot(&mut flash)], [3, 2, 2]);
    assert_eq!(slots(&mut flash).confirm(checksum(&payload(3))), Err(FlashError::OutOfTurn));
}

#[test]
fn a_power_cut_at_any_operation_of_an_update_leaves_the_old_or_the_new_image() {
    let mut after_failed_trial = after_updates(2);
    install(&mut after_failed_trial, 5).unwrap();
    assert_eq!(boot(&mut after_failed_trial), 5);
    // The spare slot holds noise, an older image in A or in B, or one that is still on trial.
    let histories = [1, 2, 3].map(|old| (after_updates(old), old));
    for (before, old) in histories.into_iter().chain([(after_failed_trial, 2)]) {
        for torn_write in TornWrite::ALL {
            let operations = (0..).position(|survived| {
                let mut flash = FakeFlash { cut: Some((survived, torn_write)), ..before.clone() };
                let finished = update(&mut flash, 6).is_ok();
                // The power also fails while the next boot writes its state page.
                for cut in
                    TornWrite::ALL.map(|torn_write| Some((0, torn_write))).into_iter().chain([None])
                {
                    let mut flash = FakeFlash { cut, ..flash.clone() };
                    let first = boot(&mut flash);
                    flash.cut = None;
                    let booted = [first, boot(&mut flash), boot(&mut flash)];
                    let expected = |&release| release == 6 || (release == old && !finished);
                    assert!(
                        booted.iter().all(expected),
                        "{booted:?} after {survived} {torn_write:?}"
                    );
                    update(&mut flash, 7).unwrap();
                    assert_eq!(boot(&mut flash), 7);
                }
                finished
            });
            // Three erases, the header, fifteen pages, and three state pages.
            assert_eq!(operations, Some(22));
        }
    }
}

#[test]
fn an_image_that_cannot_run_here_is_refused_before_anything_is_erased() {
    let mut flash = after_updates(2);
    let large = vec![0; 5000];
    let before = flash.bytes.clone();
    for (target, payload, error) in [
        (Target { board: "other", ..TARGET }, &payload(3), FlashError::OtherBoard),
        (Target { shared_address: 0, ..TARGET }, &payload(3), FlashError::OtherMap),
        (TARGET, &large, FlashError::TooLarge { bytes: 5000, room: 4864 }),
    ] {
        let header = ImageHeader::new(&target, "1.0.0", payload);
        assert_eq!(write(&mut flash, &header, payload), Err(error));
    }
    assert!(flash.bytes == before);
}

#[test]
fn a_payload_that_reads_back_wrong_is_never_sealed() {
    let mut flash = after_updates(1);
    let header = ImageHeader::new(&TARGET, "1.0.0", &payload(2));
    assert_eq!(write(&mut flash, &header, &payload(2)[1..]), Err(FlashError::Checksum));
    assert_eq!(boot(&mut flash), 1);
}

#[test]
fn a_slot_that_rots_gives_way_to_the_other() {
    let mut flash = after_updates(2);
    flash.bytes[MAP.slots[1] as usize + 2000] ^= 1;
    assert_eq!(boot(&mut flash), 1);
    flash.bytes[MAP.slots[0] as usize + 2000] ^= 1;
    assert_eq!(slots(&mut flash).boot(&mut []), Err(FlashError::NothingToBoot));
}

#[test]
fn a_flash_of_format_1_opens() {
    let golden = include_bytes!("format-1.img");
    let map = FlashMap::from_page(golden.last_chunk::<PAGE>().unwrap()).unwrap();
    assert_eq!(map, MAP);
    let mut flash = FakeFlash { bytes: golden.to_vec(), cut: None };
    let found = slots(&mut flash).scan().0.map(Result::unwrap);
    let states = found.map(|slot| (slot.sequence, slot.state, slot.header.wire_version));
    assert_eq!(states, [(7, FlashSlotState::Confirmed, 1), (8, FlashSlotState::Rejected, 1)]);
    assert_eq!(found.each_ref().map(|slot| slot.header.version()), ["0.1.0", "0.1.1"]);
    assert_eq!(found[0].header.to_page(), golden[3072..][..PAGE]);

    let mut ram = [0; 12];
    slots(&mut flash).boot(&mut ram).unwrap();
    assert_eq!(&ram, b"firmware one");
}

#[test]
fn every_truncation_and_flipped_byte_of_an_image_is_noticed() {
    let image = [&ImageHeader::new(&TARGET, "1", b"payload").to_page()[..], b"payload"].concat();
    assert_eq!(ImageHeader::split(&image).unwrap().1, b"payload");
    for at in 0..image.len() {
        let mut changed = image.clone();
        changed[at] ^= 4;
        assert!(ImageHeader::split(&changed).is_err() && ImageHeader::split(&image[..at]).is_err());
    }
}
