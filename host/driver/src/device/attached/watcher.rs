//! Turns a card's interrupts into rings of the driver's doorbell.
//!
//! A thread watches the board's count of its rings. It sleeps on the board's interrupt if there is
//! one, and otherwise polls, less often the longer nothing happens.

use std::io;
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use forebay_os::doorbell::{self, Doorbell};
use forebay_os::{Span, Watchdog};

use super::bus::Interrupt;

const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(2);

/// Watches until the driver hangs up, or hangs up itself when the board has gone.
pub(super) fn spawn(
    memory: Span,
    driver: Doorbell,
    interrupt: Option<Interrupt>,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("board-watcher".into()).spawn(move || {
        // A failed wait ends the watch, which the driver reports.
        let _ = watch(&memory, &driver, interrupt.as_ref());
        driver.hang_up();
    })
}

fn watch(memory: &Span, driver: &Doorbell, interrupt: Option<&Interrupt>) -> io::Result<()> {
    let control = memory.control();
    let mut rings = None;
    let mut was_served = false;
    let mut pause = MIN_PAUSE;
    // A device that has left the bus reads as all ones, and a reset forgets its session.
    while control.descriptor().is_some() && driver.acknowledge() {
        let is_served = control.served_session() != 0;
        if std::mem::replace(&mut was_served, is_served) && !is_served {
            break;
        }
        let count = control.rings();
        if rings.replace(count) != Some(count) {
            driver.ring();
            pause = MIN_PAUSE;
        }
        match interrupt {
            Some(interrupt) => {
                let lines = [interrupt.node.as_fd(), driver.as_fd()];
                if let [true, _] = doorbell::wait(lines, Some(Watchdog::TICK))? {
                    interrupt.acknowledge()?;
                }
            }
            None => {
                thread::sleep(pause);
                pause = (pause + pause / 4).min(MAX_PAUSE);
            }
        }
    }
    Ok(())
}
