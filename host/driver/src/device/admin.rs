//! What the commands that look after a board ask of it: no model is involved.

use forebay_shared::device::{AdminCommand, BootRequest, Command, Event, Failure, Layout};
use forebay_shared::flash::ImageHeader;

use super::{BoardSpec, Device, DeviceError, Link};

impl Device {
    /// Starts a board with no plan. The sizes are for a board whose memory the host sizes.
    pub fn idle(
        board: &BoardSpec,
        cores: u32,
        table_bytes: u64,
        sram_bytes: u64,
    ) -> Result<Self, DeviceError> {
        Self::start(
            board,
            &BootRequest::new(Layout::packed(table_bytes, sram_bytes, 0), cores, false),
        )
    }

    /// The image that runs, on a board whose loader says so.
    pub fn image(&self) -> Option<ImageHeader> {
        self.link.control().image()
    }

    pub fn admin_command(&mut self, request: AdminCommand) -> Result<u32, DeviceError> {
        self.link.send(&Command::Admin(request))?;
        match self.link.wait_for("serving a request", Link::next_event)? {
            Event::Done(answer) => Ok(answer),
            other => Err(self.link.unexpected(&other)),
        }
    }

    /// The most that any core has had on its stack, on a board that can tell.
    pub fn stack_bytes(&mut self) -> Result<Option<u32>, DeviceError> {
        match self.admin_command(AdminCommand::MeasureStack) {
            Err(DeviceError::Refused { failure: Failure::Unsupported, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub fn last_log_line(&self) -> Option<&str> {
        self.link.last_log_line.as_deref()
    }
}
