//! The caps on connections: those of the memory's share, lowered to fit `RLIMIT_NOFILE`.

use forebay_os::limits;

use crate::server::StartError;
use crate::server::settings::Settings;

/// For the event loop, spill files, and what a board's restart opens beyond what the old one closed.
const RESERVED_DESCRIPTORS: usize = 24;
/// Connections that no request for the model can hold, so that `/health` always gets one.
const MIN_SPARE: usize = 2;
const MIN_CONNECTIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::server) struct ConnectionLimits {
    /// The requests that may run or wait.
    pub permits: usize,
    /// The connections that have sent something.
    pub(super) active: usize,
    /// The connections that have sent nothing yet.
    pub(super) silent: usize,
}

impl ConnectionLimits {
    /// To be called when the board is up and its files are open.
    pub fn within_descriptors(settings: &Settings) -> Result<Self, StartError> {
        let free = limits::free_descriptors();
        let limit = limits::open_files();
        let missing =
            |connections: usize| (RESERVED_DESCRIPTORS + connections).saturating_sub(free);
        if missing(MIN_CONNECTIONS) > 0 {
            let needed = limit + missing(MIN_CONNECTIONS);
            return Err(StartError::OpenFiles { limit, needed });
        }
        let wanted = settings.active_connections() + settings.silent_connections();
        let connections = free - RESERVED_DESCRIPTORS;
        let active = settings.active_connections().min(connections - connections / 4);
        let silent = settings.silent_connections().min(connections - active);
        let permits = settings.permits.min(active - MIN_SPARE);
        if permits < settings.permits {
            (settings.log)(format_args!(
                "warning: a limit of {limit} open files lets only {permits} requests run or wait; \
                 `ulimit -n {}` makes room for all",
                limit + missing(wanted)
            ));
        }
        Ok(Self { permits, active, silent })
    }
}
