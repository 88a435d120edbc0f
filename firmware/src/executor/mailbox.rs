//! The first core's end of the command and event rings, and of the doorbell.

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::OutputPin;
use forebay_shared::device::{
    AdminCommand, Command, Consumer, Control, Event, Failure, Producer, RingError,
};

use super::bounce;
use crate::board::{Board, HostLink, Wake};

/// Polling doubles its pause, from 1 µs up to about this power of two.
const MAX_PAUSE_LOG2_US: u32 = 10;

/// [`HostLink`] without its types.
trait Doorbell {
    fn ring(&mut self);
    fn wait(&mut self, rounds: u32) -> Result<(), Failure>;
    fn admin_command(&mut self, request: AdminCommand) -> Result<u32, Failure>;
}

impl<H: HostLink> Doorbell for H {
    fn ring(&mut self) {
        // A lost ring costs time only: the host looks again when its wait times out.
        let _ = self.line().set_high();
        let _ = self.line().set_low();
    }

    fn wait(&mut self, rounds: u32) -> Result<(), Failure> {
        match self.sleep() {
            Wake::Rung => {}
            Wake::NoInterrupt => self.delay().delay_us(1 << rounds.min(MAX_PAUSE_LOG2_US)),
            Wake::HungUp => return Err(Failure::HostGone),
        }
        Ok(())
    }

    fn admin_command(&mut self, request: AdminCommand) -> Result<u32, Failure> {
        HostLink::admin_command(self, request)
    }
}

pub(super) struct Mailbox<'a> {
    board: &'a dyn Board,
    control: &'a Control,
    doorbell: &'a mut dyn Doorbell,
    commands: Consumer,
    events: Producer,
    session: u32,
    rings: u32,
}

impl<'a> Mailbox<'a> {
    pub fn new(board: &'a dyn Board, host: &'a mut impl HostLink) -> Self {
        let control = board.memory().control();
        Self {
            board,
            control,
            doorbell: host,
            commands: Consumer::default(),
            events: Producer::default(),
            session: 0,
            rings: 0,
        }
    }

    /// Turns to the next host, if one has opened a session.
    pub fn change_host(&mut self) -> bool {
        let session = self.control.session();
        let changed = core::mem::replace(&mut self.session, session) != session;
        if changed {
            self.commands = Consumer::resume(&self.control.commands);
            self.control.serve_session(session);
            self.ring();
        }
        changed
    }

    pub fn admin_command(&mut self, request: AdminCommand) -> Result<Event, Failure> {
        self.doorbell.admin_command(request).map(Event::Done)
    }

    pub fn ring(&mut self) {
        self.rings = self.rings.wrapping_add(1);
        self.control.count_ring(self.rings);
        self.doorbell.ring();
    }

    /// Sleeps until `ready` has an answer.
    pub fn wait_for<T>(
        &mut self,
        mut ready: impl FnMut(&mut Self) -> Result<Option<T>, Failure>,
    ) -> Result<T, Failure> {
        let mut rounds = 0;
        loop {
            if self.control.session() != self.session {
                return Err(Failure::HostGone);
            }
            if let Some(answer) = ready(self)? {
                return Ok(answer);
            }
            if bounce::serve(self.board, &self.control.bounce) {
                rounds = 0;
            }
            self.doorbell.wait(rounds)?;
            rounds = rounds.saturating_add(1);
        }
    }

    pub fn receive(&mut self) -> Result<Command, Failure> {
        self.wait_for(|this| this.commands.pop(&this.control.commands).or(Err(Failure::BadCommand)))
    }

    /// Waits for room if need be; the host rings when it has emptied the ring.
    pub fn send(&mut self, event: &Event) -> Result<(), Failure> {
        self.wait_for(|this| match this.events.push(&this.control.events, event) {
            Err(RingError::Full) => Ok(None),
            // With a corrupt ring there is no way left to reach the host.
            pushed => pushed.map(Some).or(Err(Failure::HostGone)),
        })?;
        self.ring();
        Ok(())
    }
}
