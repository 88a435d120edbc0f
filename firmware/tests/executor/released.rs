//! A port written against release 0.1.0 still compiles, and its overrides are still called.

#![expect(deprecated, reason = "these are the released names")]

use std::fmt;
use std::sync::Mutex;

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::OutputPin;
use forebay_firmware::{Board, BoardInfo, Crew, HostLink, Memory, Ticket, Transfer, Wake};
use forebay_shared::device::{AdminCommand, Command, Event, Failure, Upkeep};
use forebay_shared::program::{Combine, Merge};

use crate::bench::{Bench, Host, ROWS, STEP, info, view};

struct Staged<'a> {
    memory: Memory<'a>,
    waited_for: Mutex<Vec<u32>>,
}

impl Board for Staged<'_> {
    fn info(&self) -> BoardInfo {
        info(true)
    }

    fn memory(&self) -> Memory<'_> {
        self.memory
    }

    fn ticks(&self) -> u64 {
        0
    }

    fn log(&self, _: fmt::Arguments<'_>) {}

    fn start_copy(&self, _: usize, transfer: Transfer<'_>) -> Ticket {
        transfer.copy_now();
        Ticket(7)
    }

    fn wait_copy(&self, _: usize, Ticket(number): Ticket) {
        self.waited_for.lock().unwrap().push(number);
    }
}

struct Link<H>(H);

impl<H: HostLink> HostLink for Link<H> {
    fn line(&mut self) -> &mut impl OutputPin {
        self.0.line()
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        self.0.delay()
    }

    fn sleep(&mut self) -> Wake {
        self.0.sleep()
    }

    fn upkeep(&mut self, request: Upkeep) -> Result<u32, Failure> {
        if request == Upkeep::MeasureStack { Ok(1234) } else { Err(Failure::Unsupported) }
    }
}

#[test]
fn overrides_of_the_released_trait_methods_are_called() {
    let bench =
        Bench::new(Combine { input: view(0), out: view(1), merge: Merge::STORE, scale: 2.0 });
    bench.write(0, 1, 21.0f32);
    let commands = [bench.load, STEP, Command::Admin(AdminCommand::MeasureStack)];
    let board = Staged { memory: bench.memory(), waited_for: Mutex::default() };
    let mut link = Link(Host::new(bench.memory(), |turn: usize| commands.get(turn).copied()));
    forebay_firmware::serve(&board, &Crew::new(), &mut link);

    assert_eq!(bench.read(1, 1), 42.0);
    // Each row is loaded, and stored.
    assert_eq!(*board.waited_for.lock().unwrap(), [7; 2 * ROWS as usize]);
    assert_eq!(link.0.answers.last(), Some(&Event::Done(1234)));
}
