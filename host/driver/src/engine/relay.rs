//! The host's part in an exchange: carries slots between windows that are not one memory.

use forebay_os::Span;
use forebay_shared::device::{ExchangeArea, ExchangeStatus};

/// One of this machine's chips, as the relay sees it.
struct Endpoint {
    exchange: ExchangeArea,
    tables: Span,
    /// The last of its rounds that has been carried.
    forwarded: u32,
}

impl Endpoint {
    fn status(&self, chip: u32) -> ExchangeStatus<'_> {
        self.exchange.status(self.tables.words(), chip).expect("the plan is verified")
    }

    fn buffer(&self, chip: u32, round: u32, words: u32) -> Span {
        let words = words.min(self.exchange.slot_words);
        self.tables.part(4 * self.exchange.buffer(chip, round).start, 4 * u64::from(words))
    }
}

/// What one chip brings to one round.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Packet {
    chip: u32,
    round: u32,
    bytes: Vec<u8>,
}

pub(super) struct Relay {
    endpoints: Vec<Endpoint>,
    /// Whether this machine's chips all map one window.
    is_shared: bool,
}

impl Relay {
    pub fn new(chips: impl Iterator<Item = (ExchangeArea, Span)>, is_shared: bool) -> Self {
        let endpoints = chips.filter(|(exchange, _)| exchange.chips > 1);
        let endpoints = endpoints
            .map(|(exchange, tables)| Endpoint { exchange, tables, forwarded: 0 })
            .collect();
        let relay = Self { endpoints, is_shared };
        // In the name of the chips that a window does not reach, so that every post is reported.
        for endpoint in &relay.endpoints {
            let absent =
                (0..endpoint.exchange.chips).filter(|&chip| !relay.reaches(endpoint, chip));
            absent.for_each(|chip| endpoint.status(chip).want_ring(true));
        }
        relay
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Carries what this machine's chips have posted to its other windows, and gives it to `send`.
    pub fn forward(&mut self, mut send: impl FnMut(Packet)) {
        for index in 0..self.endpoints.len() {
            let endpoint = &self.endpoints[index];
            if (0..endpoint.exchange.chips).all(|chip| self.reaches(endpoint, chip)) {
                return;
            }
            // A chip has two slots, so no honest one is further ahead.
            for _ in 0..2 {
                let endpoint = &self.endpoints[index];
                let (chip, round) = (endpoint.exchange.chip, endpoint.forwarded.wrapping_add(1));
                if !endpoint.status(chip).has_reached(round) {
                    break;
                }
                let buffer = endpoint.buffer(chip, round, endpoint.status(chip).words(round));
                let mut packet = Packet { chip, round, bytes: vec![0; buffer.len() as usize] };
                buffer.copy_out(&mut packet.bytes);
                self.deliver(&packet);
                self.endpoints[index].forwarded = round;
                send(packet);
            }
        }
    }

    /// Posts a parcel in each window that its chip does not reach itself.
    pub fn deliver(&self, &Packet { chip, round, ref bytes }: &Packet) {
        let exchanges = self.endpoints.iter().take(if self.is_shared { 1 } else { usize::MAX });
        for endpoint in exchanges
            .filter(|endpoint| chip < endpoint.exchange.chips && !self.reaches(endpoint, chip))
        {
            let words = (bytes.len() / 4) as u32;
            let buffer = endpoint.buffer(chip, round, words);
            buffer.copy_in(&bytes[..buffer.len() as usize]);
            endpoint.status(chip).post(round, words);
        }
    }

    /// Whether this machine's chip number `index` has posted a round that some other has not.
    pub fn is_ahead(&self, index: usize) -> bool {
        self.endpoints.get(index).is_some_and(|endpoint| {
            let round = endpoint.status(endpoint.exchange.chip).round();
            !(0..endpoint.exchange.chips).all(|chip| endpoint.status(chip).has_reached(round))
        })
    }

    /// Whether `chip` writes to the window of `seat` itself.
    fn reaches(&self, endpoint: &Endpoint, chip: u32) -> bool {
        let is_here = |endpoint: &Endpoint| endpoint.exchange.chip == chip;
        is_here(endpoint) || (self.is_shared && self.endpoints.iter().any(is_here))
    }
}
