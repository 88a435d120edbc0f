//! Why there is no plan, and what would give one.

use std::fmt;

use forebay_shared::program::OpError;
use forebay_shared::size::Size;
use forebay_shared::verify::VerifyError;

use crate::request::Limit;

/// Why there is no plan.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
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
    /// Whether a larger cap would give a plan.
    pub fn is_shortfall(&self) -> bool {
        matches!(self, Self::DoesNotFit(_))
    }
}

/// A cap that is too small, and the smallest that works.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// Which cap.
    pub limit: Limit,
    /// Its value, in bytes.
    pub given: u64,
    /// The least value that works.
    pub smallest: u64,
    /// What `smallest` is made of.
    pub(super) parts: Vec<(u64, &'static str)>,
    /// Whether the user chose a residency that needs more than streaming does.
    pub(super) could_stream: bool,
    /// The key of the board's description that is in the way, and the value that would do.
    pub(super) setting: Option<(&'static str, u64)>,
    /// Whether the tables would hold a shorter context.
    pub(super) could_shorten: bool,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (flag, of) = match self.limit {
            Limit::Memory => ("--memory", ""),
            Limit::Sram => ("--sram", " of SRAM"),
            Limit::Hbm => ("--hbm", " of HBM"),
            Limit::HostCache => ("--host-cache", " of host cache"),
            Limit::Tables => ("table_bytes", " of tables"),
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
        if let Some((key, bytes)) = self.setting {
            let advice = "in the board's description and flash it again";
            write!(f, "\nset {key} = {bytes:#x} {advice}")?;
            f.write_str(if self.could_shorten { ", or try a smaller --context" } else { "" })?;
        } else {
            write!(f, "\ntry {flag} {}", Size(self.smallest).as_flag())?;
        }
        f.write_str(if self.could_stream { ", or --residency auto" } else { "" })
    }
}
