//! Names the `ulimit` behind an error. The system says only "Cannot allocate memory" or "File too
//! large", and any call may be the one that meets a limit.

use forebay_os::ulimit::Ulimit;

use crate::{Error, ErrorKind};

/// A line for each limit that is set and explains `error`.
pub(super) fn advice(error: &Error) -> String {
    // The text is searched, since the errors of a board's process and of libraries arrive as text.
    let message = error.to_string();
    let explain = |limit: Ulimit| {
        limit.get()?;
        let was_met = limit.errors().any(|error| message.contains(&error.to_string()));
        let shrinks_plan = matches!(limit, Ulimit::AddressSpace | Ulimit::FileSize);
        match limit {
            Ulimit::AddressSpace if was_met => {
                Some(format!("\n{limit}; raise it, or give a smaller --memory"))
            }
            _ if was_met => Some(format!("\n{limit}; raise it")),
            _ if shrinks_plan && error.kind() == ErrorKind::DoesNotFit => {
                Some(format!("\n{limit}, and so the plan: raise it if that is in the way"))
            }
            _ => None,
        }
    };
    let limits = [Ulimit::AddressSpace, Ulimit::Data, Ulimit::FileSize, Ulimit::OpenFiles];
    limits.into_iter().filter_map(explain).collect()
}
