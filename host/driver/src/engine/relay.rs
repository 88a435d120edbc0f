//! The host's part in an exchange: carries slots between windows that are not one memory.

use forebay_os::Span;
use forebay_shared::device::{ExchangeWindow, Notice};

/// One of this machine's chips, as the relay sees it.
struct Seat {
    window: ExchangeWindow,
    tables: Span,
    /// The last of its rounds that has been carried.
    carried: u32,
}

impl Seat {
    fn notice(&self, chip: u32) -> Notice<'_> {
        self.window.notice(self.tables.words(), chip).expect("the plan is verified")
    }

    fn slot(&self, chip: u32, round: u32, words: u32) -> Span {
        let words = words.min(self.window.slot_words);
        self.tables.part(4 * self.window.slot(chip, round).start, 4 * u64::from(words))
    }
}

/// What one chip brings to one round.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Parcel {
    chip: u32,
    round: u32,
    bytes: Vec<u8>,
}

pub(super) struct Relay {
    seats: Vec<Seat>,
    /// Whether this machine's chips all map one window.
    is_shared: bool,
}

impl Relay {
    pub fn new(chips: impl Iterator<Item = (ExchangeWindow, Span)>, is_shared: bool) -> Self {
        let seats = chips.filter(|(window, _)| window.chips > 1);
        let seats = seats.map(|(window, tables)| Seat { window, tables, carried: 0 }).collect();
        let relay = Self { seats, is_shared };
        // In the name of the chips that a window does not reach, so that every post is reported.
        for seat in &relay.seats {
            let absent = (0..seat.window.chips).filter(|&chip| !relay.reaches(seat, chip));
            absent.for_each(|chip| seat.notice(chip).want_ring(true));
        }
        relay
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Carries what this machine's chips have posted to its other windows, and gives it to `send`.
    pub fn carry(&mut self, mut send: impl FnMut(Parcel)) {
        for index in 0..self.seats.len() {
            let seat = &self.seats[index];
            if (0..seat.window.chips).all(|chip| self.reaches(seat, chip)) {
                return;
            }
            // A chip has two slots, so no honest one is further ahead.
            for _ in 0..2 {
                let seat = &self.seats[index];
                let (chip, round) = (seat.window.chip, seat.carried.wrapping_add(1));
                if !seat.notice(chip).has_reached(round) {
                    break;
                }
                let slot = seat.slot(chip, round, seat.notice(chip).words(round));
                let mut parcel = Parcel { chip, round, bytes: vec![0; slot.len() as usize] };
                slot.copy_out(&mut parcel.bytes);
                self.deliver(&parcel);
                self.seats[index].carried = round;
                send(parcel);
            }
        }
    }

    /// Posts a parcel in each window that its chip does not reach itself.
    pub fn deliver(&self, &Parcel { chip, round, ref bytes }: &Parcel) {
        let windows = self.seats.iter().take(if self.is_shared { 1 } else { usize::MAX });
        for seat in windows.filter(|seat| chip < seat.window.chips && !self.reaches(seat, chip)) {
            let words = (bytes.len() / 4) as u32;
            let slot = seat.slot(chip, round, words);
            slot.copy_in(&bytes[..slot.len() as usize]);
            seat.notice(chip).post(round, words);
        }
    }

    /// Whether this machine's chip number `index` has posted a round that some other has not.
    pub fn is_ahead(&self, index: usize) -> bool {
        self.seats.get(index).is_some_and(|seat| {
            let round = seat.notice(seat.window.chip).round();
            !(0..seat.window.chips).all(|chip| seat.notice(chip).has_reached(round))
        })
    }

    /// Whether `chip` writes to the window of `seat` itself.
    fn reaches(&self, seat: &Seat, chip: u32) -> bool {
        let is_here = |seat: &Seat| seat.window.chip == chip;
        is_here(seat) || (self.is_shared && self.seats.iter().any(is_here))
    }
}
