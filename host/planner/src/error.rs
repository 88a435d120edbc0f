//! Why there is no plan, and what would give one.

use std::fmt;

use forebay_shared::program::OpError;
use forebay_shared::size::{KIB, MIB, Size};
use forebay_shared::verify::VerifyError;

use super::chips::{ChipFit, Chips};
use super::fit;
use super::request::{Limit, PlanRequest};

/// More than any machine has, and far from overflowing.
const UNLIMITED: u64 = 1 << 56;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("{0}")]
    DoesNotFit(Shortfall),
    #[error("its {op} at `{name}` cannot run: {error}")]
    Graph { name: String, op: &'static str, error: OpError },
    #[error(
        "it needs more pages, programs or tables than a board can hold\ntry a smaller --context"
    )]
    TooLarge,
    #[error("a graph with phases must be alone on one chip")]
    PhasesNotAlone,
    #[error("the planner made an unsafe plan, which is a bug: {0}")]
    Unsound(#[from] VerifyError),
}

impl PlanError {
    pub fn is_shortfall(&self) -> bool {
        matches!(self, Self::DoesNotFit(_))
    }
}

/// A cap that is too small, and the smallest that works.
#[derive(Clone, Debug)]
pub struct Shortfall {
    pub limit: Limit,
    pub given: u64,
    pub smallest: u64,
    /// What `smallest` is made of.
    parts: Vec<(u64, &'static str)>,
    /// Whether the user chose a residency that needs more than streaming does.
    could_stream: bool,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (flag, of) = match self.limit {
            Limit::Memory => ("--memory", ""),
            Limit::Sram => ("--sram", " of SRAM"),
            Limit::Hbm => ("--hbm", " of HBM"),
            Limit::HostCache => ("--host-cache", " of host cache"),
        };
        write!(
            f,
            "does not fit in {}{of}\nit needs at least {}",
            Size(self.given),
            Size(self.smallest)
        )?;
        for (index, (bytes, what)) in self.parts.iter().enumerate() {
            write!(f, "{} {} for {what}", if index == 0 { ":" } else { "," }, Size(*bytes))?;
        }
        write!(f, "\ntry {flag} {}", Size(self.smallest).as_flag())?;
        f.write_str(if self.could_stream { ", or --residency auto" } else { "" })
    }
}

/// Finds the cap that is in the way, and the smallest value of it with which the planner succeeds.
pub(super) fn does_not_fit(chips: &Chips<'_>, request: &PlanRequest) -> PlanError {
    let with = |request: &PlanRequest, limit: Limit, bytes: u64| {
        let mut changed = request.clone();
        match limit {
            Limit::Memory => changed.memory = bytes,
            Limit::Sram => changed.sram = Some(bytes),
            Limit::Hbm => changed.hbm = Some(bytes),
            Limit::HostCache => changed.host_cache = Some(bytes),
        }
        changed
    };
    // Caps are lifted one by one. The last one lifted is named, as if the others were not there.
    let mut lifted = request.clone();
    for _ in 0..4 {
        let Err(limit) = chips.fit(&lifted, fit::best) else { break };
        let trial = |bytes| chips.fit(&with(&lifted, limit, bytes), fit::leanest);
        if trial(UNLIMITED).is_err() {
            lifted = with(&lifted, limit, UNLIMITED);
            continue;
        }
        let (given, unit) = match limit {
            Limit::Memory => (request.memory, MIB),
            Limit::Sram => (request.sram.unwrap_or(0), 4 * KIB),
            Limit::Hbm => (request.hbm.unwrap_or(0), 4 * KIB),
            Limit::HostCache => (request.host_cache.unwrap_or(0), 4 * KIB),
        };
        let smallest = unit * least(given / unit, |units| trial(units * unit).is_ok());
        let parts = match (limit, trial(smallest)) {
            (Limit::Memory, Ok(fits)) => {
                memory_parts(&fits[..fits.len() / request.machines as usize])
            }
            _ => Vec::new(),
        };
        let could_stream =
            chips.fit(&PlanRequest { residency: None, ..request.clone() }, fit::leanest).is_ok();
        return PlanError::DoesNotFit(Shortfall { limit, given, smallest, parts, could_stream });
    }
    PlanError::TooLarge
}

/// The least memory, in whole MiB, with which the planner meets a `request` that it can meet.
pub fn smallest_memory(
    workloads: &[super::Workload<'_>],
    request: &PlanRequest,
) -> Result<u64, PlanError> {
    let division = super::Division::new(workloads, request.chips)?;
    let chips = division.analyse()?;
    let works =
        |memory| chips.fit(&PlanRequest { memory, ..request.clone() }, fit::leanest).is_ok();
    Ok(MIB * least(0, |count| count * MIB >= request.memory || works(count * MIB)))
}

/// Of one machine's chips together.
fn memory_parts(fits: &[ChipFit]) -> Vec<(u64, &'static str)> {
    let mut parts = Vec::<(u64, &str)>::new();
    for (bytes, what) in fits.iter().flat_map(|(request, fit)| fit.memory_parts(request)) {
        match parts.iter_mut().find(|part| part.1 == what) {
            Some(part) => part.0 += bytes,
            None => parts.push((bytes, what)),
        }
    }
    parts
}

/// A number above `fails` that works while the one below it does not.
fn least(mut fails: u64, works: impl Fn(u64) -> bool) -> u64 {
    let mut succeeds = 2 * fails + 1;
    while !works(succeeds) {
        (fails, succeeds) = (succeeds, 2 * succeeds);
    }
    while succeeds - fails > 1 {
        let middle = fails.midpoint(succeeds);
        *if works(middle) { &mut succeeds } else { &mut fails } = middle;
    }
    succeeds
}
