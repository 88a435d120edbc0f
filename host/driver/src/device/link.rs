//! The host's end of a board's command, event and log rings, and of its doorbell. Every wait here has
//! a timeout.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, iter};

use forebay_os::{Watchdog, doorbell};
use forebay_shared::device::{Command, Consumer, Control, Event, LogLine, Producer};

use super::error::DeviceError;
use super::lines;
use super::transport::{GONE, Transport};

/// A chip that hangs stalls all the others, so it times out sooner: after this, or on a slow board
/// after an eighth of its timeout.
const TIMEOUT_AMONG_PEERS: Duration = Duration::from_secs(4);

pub struct Link {
    pub(super) board: String,
    has_peers: bool,
    /// What a slow core needs, once its board has said so.
    pub(super) stated_timeout: Duration,
    pub(super) transport: Box<dyn Transport>,
    line_table: Option<PathBuf>,
    commands: Producer,
    events: Consumer,
    session: Option<u32>,
    log: Consumer,
    pub(super) last_log_line: Option<LogLine>,
    shows_log: bool,
}

impl Link {
    /// `line_table` is where to look up the address of a crash.
    pub(super) fn new(
        board: String,
        transport: Box<dyn Transport>,
        line_table: Option<PathBuf>,
    ) -> Self {
        Self {
            board,
            has_peers: false,
            stated_timeout: Duration::ZERO,
            line_table,
            commands: Producer::default(),
            events: Consumer::default(),
            session: None,
            log: Consumer::follow(&transport.memory().control().log),
            last_log_line: None,
            shows_log: env::var_os("FOREBAY_LOG").is_some_and(|value| !value.is_empty()),
            transport,
        }
    }

    /// Makes the board chip number `chip` of several.
    pub(super) fn set_chip(&mut self, chip: usize) {
        self.board = format!("{} (chip {chip})", self.board);
        self.has_peers = true;
    }

    /// Has the board drop whatever an earlier host left it with, and takes over that host's rings.
    pub(super) fn open_session(&mut self) -> Result<(), DeviceError> {
        let session = self.control().session().wrapping_add(1).max(1);
        self.control().open_session(session);
        self.ring();
        self.wait_for("opening a session", |link| {
            Ok((link.control().served_session() == session).then_some(()))
        })?;
        self.session = Some(session);
        self.commands = Producer::resume(&self.control().commands);
        self.events = Consumer::resume(&self.control().events);
        Ok(())
    }

    /// Drains the log ring, a bounded number of lines at a time.
    fn read_log(&mut self) {
        let ring = &self.transport.memory().control().log;
        for line in iter::from_fn(|| self.log.pop(ring).ok().flatten()).take(16) {
            if self.shows_log {
                let _ = writeln!(io::stderr(), "{}: {}", self.board, line.escape_debug());
            }
            self.last_log_line = Some(line);
        }
    }

    pub fn send(&mut self, command: &Command) -> Result<(), DeviceError> {
        let sent = self.commands.push(&self.transport.memory().control().commands, command);
        sent.map_err(|error| self.protocol(error))?;
        self.ring();
        Ok(())
    }

    /// The next event. A failure that the board reports is an error.
    pub fn next_event(&mut self) -> Result<Option<Event>, DeviceError> {
        let popped = self.events.pop(&self.transport.memory().control().events);
        self.read_log();
        match popped {
            Ok(Some(Event::Failed(failure))) => {
                Err(DeviceError::Refused { board: self.board.clone(), failure })
            }
            popped => popped.map_err(|error| self.protocol(error)),
        }
    }

    pub fn ring(&self) {
        self.transport.doorbell().ring();
    }

    pub fn watchdog(&self) -> Watchdog {
        let timeout = self.transport.timeout();
        let is_disabled = timeout == Duration::MAX;
        let among_peers = TIMEOUT_AMONG_PEERS.max(timeout / 8);
        let timeout = if self.has_peers && !is_disabled { among_peers } else { timeout };
        Watchdog::new(timeout.max(self.stated_timeout))
    }

    /// After a sleep: fails if the board has crashed, died or timed out.
    pub fn check(
        &mut self,
        has_rung: bool,
        watchdog: &mut Watchdog,
        phase: &'static str,
    ) -> Result<(), DeviceError> {
        let is_connected = !has_rung || self.transport.doorbell().acknowledge();
        if let Some(report) = self.control().crash() {
            self.read_log();
            return Err(self.crashed(report.text()));
        }
        if !is_connected {
            return Err(DeviceError::Died {
                board: self.board.clone(),
                phase,
                cause: self.transport.exit_reason(),
            });
        }
        if watchdog.has_expired(self.control().heartbeat()) {
            return Err(DeviceError::Stalled {
                board: self.board.clone(),
                phase,
                timeout: watchdog.timeout(),
            });
        }
        Ok(())
    }

    pub fn unexpected(&self, event: &Event) -> DeviceError {
        self.protocol(format_args!("it sent {event:?} out of turn"))
    }

    pub fn bad_timeline(&self) -> DeviceError {
        self.protocol("it reported the time of an operation or a core that the step does not have")
    }

    pub fn overwrote_tables(&self) -> DeviceError {
        self.protocol("it wrote over tables that only the host may write")
    }

    /// Sleeps on the doorbell until `ready` has an answer. An error names `phase`.
    pub(super) fn wait_for<T>(
        &mut self,
        phase: &'static str,
        mut ready: impl FnMut(&mut Self) -> Result<Option<T>, DeviceError>,
    ) -> Result<T, DeviceError> {
        let mut watchdog = self.watchdog();
        loop {
            if let Some(answer) = ready(self)? {
                return Ok(answer);
            }
            let slept = doorbell::wait([self.transport.doorbell().as_fd()], Some(Watchdog::TICK));
            let [has_rung] = slept.map_err(|error| self.protocol(error))?;
            self.check(has_rung, &mut watchdog, phase)?;
        }
    }

    pub(super) fn control(&self) -> &Control {
        self.transport.memory().control()
    }

    fn crashed(&self, cause: &str) -> DeviceError {
        let located = self.line_table.as_ref().zip(self.control().image());
        let located =
            located.and_then(|(table, image)| lines::locate(cause, table, image.payload_checksum));
        let mut cause = located.unwrap_or_else(|| cause.to_owned());
        cause.extend(self.last_log_line.iter().map(|line| format!("\nits last log line: {line}")));
        DeviceError::Crashed { board: self.board.clone(), cause }
    }

    pub(super) fn protocol(&self, cause: impl ToString) -> DeviceError {
        // A reset empties the rings, which then seem corrupt.
        if self.session.is_some_and(|session| session != self.control().served_session()) {
            let board = self.board.clone();
            return DeviceError::Died { board, phase: "in use", cause: GONE.to_owned() };
        }
        DeviceError::Protocol { board: self.board.clone(), cause: cause.to_string() }
    }
}
