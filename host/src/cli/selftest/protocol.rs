//! Checks the command and event rings, and that a board's log, panics and traps reach the host.

use forebay_driver::device::DeviceError;
use forebay_shared::device::{AdminCommand, Failure, InjectedFault, KernelTest};

use super::harness::{Subject, Verdict};
use crate::Error;

/// Several times around each ring.
const ROUND_TRIPS: u32 = 50;

const NOT_BARE_METAL: Verdict = Verdict::Skipped("the operating system sees to that");

pub(super) fn rings(subject: &mut Subject) -> Result<Verdict, Error> {
    for trip in 0..ROUND_TRIPS {
        let sent = trip.wrapping_mul(0x9e37_79b9);
        let echo = subject.device()?.admin_command(AdminCommand::Echo(sent))?;
        if echo != sent {
            return Ok(Verdict::Failed(format!("{sent:#x} came back as {echo:#x}")));
        }
    }
    Ok(Verdict::Passed(format!("{ROUND_TRIPS} round trips")))
}

/// A firmware logs each command that it refuses.
pub(super) fn log(subject: &mut Subject) -> Result<Verdict, Error> {
    let device = subject.device()?;
    match device.admin_command(AdminCommand::Exercise(KernelTest::Decode { type_code: u32::MAX })) {
        Err(DeviceError::Refused { .. }) => {}
        other => return Ok(Verdict::Failed(format!("it took a bad command: {}", other?))),
    }
    let line = device.last_log_line().unwrap_or("no line came");
    Ok(Verdict::of(line.contains(".rs:") && line.contains("refused"), line.to_owned()))
}

pub(super) fn stacks(subject: &mut Subject) -> Result<Verdict, Error> {
    if !measure_stacks(subject)? {
        return Ok(NOT_BARE_METAL);
    }
    let bytes = subject.stack_bytes.unwrap_or(0);
    Ok(Verdict::of(bytes > 0, format!("{bytes} bytes at the deepest")))
}

/// Records the high-water mark of the running board's stacks. `false` if it keeps none.
pub(super) fn measure_stacks(subject: &mut Subject) -> Result<bool, Error> {
    let bytes = subject.device()?.stack_bytes()?;
    subject.stack_bytes = subject.stack_bytes.max(bytes);
    Ok(bytes.is_some())
}

pub(super) fn fault(
    subject: &mut Subject,
    fault: InjectedFault,
    words: &str,
) -> Result<Verdict, Error> {
    if subject.board.outlives_host() {
        return Ok(Verdict::Skipped("it would stop a board that the host cannot reset"));
    }
    let outcome = subject.device()?.admin_command(AdminCommand::Provoke(fault));
    subject.device = None;
    Ok(match outcome {
        Err(DeviceError::Refused { failure: Failure::Unsupported, .. }) => NOT_BARE_METAL,
        Err(DeviceError::Refused { failure: Failure::NoStackGuard, .. }) => {
            Verdict::Skipped("its firmware was built with `guard_bytes = 0`")
        }
        Err(DeviceError::Crashed { cause, .. }) => {
            let cause = cause.lines().next().unwrap_or_default();
            Verdict::of(cause.contains(words), cause.to_owned())
        }
        other => Verdict::Failed(format!("it went on, and answered {}", other?)),
    })
}

/// A board with page tables traps each access that they should forbid.
pub(super) fn memory_map(subject: &mut Subject) -> Result<Verdict, Error> {
    for (access, words) in [
        (InjectedFault::StrayRead, "the description does not name"),
        (InjectedFault::WriteToCode, "a write to code"),
        (InjectedFault::JumpToData, "a jump to data"),
    ] {
        match fault(subject, access, words)? {
            Verdict::Passed(_) => {}
            Verdict::Skipped(_) if !subject.board.outlives_host() => {
                return Ok(Verdict::Skipped("its firmware has no page tables"));
            }
            other => return Ok(other),
        }
    }
    Ok(Verdict::Passed("a stray read, a write to code and a jump to data trap".to_owned()))
}
