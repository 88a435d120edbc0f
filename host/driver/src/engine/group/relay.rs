//! The host's part in an all-reduce or all-gather: it copies exchange buffers between chips whose
//! exchange areas are not one memory. The firmware does the adding.

use forebay_os::Span;
use forebay_shared::device::{ExchangeArea, ExchangeStatus};

use crate::engine::step::Packet;

/// The exchange area of one of this machine's chips.
struct Endpoint {
    exchange: ExchangeArea,
    tables: Span,
    /// The last of the chip's rounds that has been forwarded.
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

pub(super) struct Relay {
    endpoints: Vec<Endpoint>,
    /// Whether this machine's chips all map one exchange area.
    is_shared: bool,
}

impl Relay {
    /// Takes the exchange area and the tables of each of this machine's chips.
    pub fn new(chips: impl Iterator<Item = (ExchangeArea, Span)>, is_shared: bool) -> Self {
        let endpoints = chips.filter(|(exchange, _)| exchange.chips > 1);
        let endpoints = endpoints
            .map(|(exchange, tables)| Endpoint { exchange, tables, forwarded: 0 })
            .collect();
        let relay = Self { endpoints, is_shared };
        // Asks for a ring on behalf of the chips that do not map an area, so that the firmware
        // reports every post to the host.
        for endpoint in &relay.endpoints {
            let absent = (0..endpoint.exchange.chips).filter(|&chip| !relay.maps(chip, endpoint));
            absent.for_each(|chip| endpoint.status(chip).want_ring(true));
        }
        relay
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Copies what this machine's chips have posted to its other exchange areas, and returns it for
    /// the other machines.
    pub fn forward(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        for index in 0..self.endpoints.len() {
            let endpoint = &self.endpoints[index];
            if (0..endpoint.exchange.chips).all(|chip| self.maps(chip, endpoint)) {
                break;
            }
            // A chip has two exchange buffers, so a correct one is never further ahead.
            for _ in 0..2 {
                let endpoint = &self.endpoints[index];
                let chip = endpoint.exchange.chip;
                let round = endpoint.forwarded.wrapping_add(1);
                if !endpoint.status(chip).has_reached(round) {
                    break;
                }
                let buffer = endpoint.buffer(chip, round, endpoint.status(chip).words(round));
                let mut packet = Packet { chip, round, bytes: vec![0; buffer.len() as usize] };
                buffer.copy_out(&mut packet.bytes);
                self.deliver(&packet);
                self.endpoints[index].forwarded = round;
                packets.push(packet);
            }
        }
        packets
    }

    /// Posts a packet in each exchange area that its chip does not map itself.
    pub fn deliver(&self, &Packet { chip, round, ref bytes }: &Packet) {
        let areas = self.endpoints.iter().take(if self.is_shared { 1 } else { usize::MAX });
        for endpoint in areas.filter(|it| chip < it.exchange.chips && !self.maps(chip, it)) {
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

    /// Whether `chip` maps the exchange area of `endpoint`, and so writes to it itself.
    fn maps(&self, chip: u32, endpoint: &Endpoint) -> bool {
        let is_chip = |endpoint: &Endpoint| endpoint.exchange.chip == chip;
        is_chip(endpoint) || (self.is_shared && self.endpoints.iter().any(is_chip))
    }
}
