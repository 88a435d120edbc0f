//! The predicted speed on each kind of machine. On this one it is a roofline: reading and computing
//! overlap, so a token takes as long as its slowest part.

use std::ops::Add;

use forebay_planner::{Planned, Step, TokenCost};
use forebay_shared::plan::Plan;
use forebay_shared::verify::Verified;

use super::cycles::{Cycles, RatedBoard};

/// What one chip of a `--chip` file does in a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Roofline {
    /// Bytes of SRAM and of HBM.
    pub banks: [f64; 2],
    /// Bytes from the host.
    pub link: f64,
    pub operations: f64,
}

/// Speeds are in bytes a second. That of the disk is known only where it matters.
#[derive(Clone, Debug)]
pub(super) enum Machine {
    /// All chips share this machine's cores, which get through weights at the speed `cores`.
    Native {
        cores: f64,
        disk: Option<f64>,
        /// How many times slower the cores and the disk are while both work. A virtual machine's
        /// disk, above all, is served by the same cores.
        slowdown: [f64; 2],
    },
    Rated(Box<RatedBoard>),
    Chip {
        rates: Roofline,
        disk: Option<f64>,
    },
    /// An emulator, or a board whose speed nobody has stated.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    pub tokens_per_second: f64,
    pub bound_by: &'static str,
}

/// For the first token of a sequence, and for the one that fills the context.
pub(super) struct Forecast {
    pub machine: Machine,
    pub costs: [TokenCost; 2],
    pub speeds: Option<[Speed; 2]>,
    /// On a board with rates: of those two tokens, and then of the first prefill chunk.
    pub cycles: Option<[Cycles; 3]>,
}

/// Of all chips together.
pub(super) fn cost(plan: &Plan, length: u32) -> TokenCost {
    plan.chips.iter().map(|chip| TokenCost::of(chip, length)).fold(TokenCost::default(), Add::add)
}

impl Machine {
    pub fn forecast(
        self,
        Planned { plan, context, chunk, .. }: &Planned,
        is_staged: bool,
    ) -> Forecast {
        // The token that fills the context comes from a step that ends one short of it.
        let last = (context - 1).max(1);
        let speeds = self.speed(plan, 1).zip(self.speed(plan, last)).map(Into::into);
        let costs = [1, last].map(|length| cost(plan, length));
        let costs = if is_staged { costs.map(TokenCost::staged) } else { costs };
        let cycles = || {
            let Self::Rated(board) = &self else { return None };
            let steps = [Step::decode(1), Step::decode(last), Step::prefill(*chunk.min(context))];
            let [first, full, prefill] = steps.map(|step| board.cycles(plan, &step));
            Some([first?, full?, prefill?])
        };
        Forecast { cycles: cycles(), machine: self, costs, speeds }
    }

    pub fn disk(&self) -> Option<f64> {
        match *self {
            Self::Native { disk, .. } | Self::Chip { disk, .. } => disk,
            Self::Rated(ref board) => board.disk,
            Self::Unknown => None,
        }
    }

    /// For the token that makes a sequence `length` long.
    pub fn speed(&self, plan: &Verified<Plan>, length: u32) -> Option<Speed> {
        let all = cost(plan, length);
        let reading = if all.disk > 0 { all.disk as f64 / self.disk()? } else { 0.0 };
        let mut seconds = vec![("disk", reading)];
        match *self {
            Self::Native { cores, slowdown, .. } => {
                // A copy from the host's cache reads each byte and writes it, on the same cores.
                let computing = (all.banks[0] + all.banks[1] + 2 * all.host) as f64 / cores;
                let slower = if reading > computing { "disk" } else { "cores" };
                seconds = vec![(slower, overlapped([computing, reading], slowdown))];
            }
            Self::Chip { rates, .. } => {
                for cost in plan.chips.iter().map(|chip| TokenCost::of(chip, length)) {
                    seconds.extend([
                        ("sram", cost.banks[0] as f64 / rates.banks[0]),
                        ("hbm", cost.banks[1] as f64 / rates.banks[1]),
                        // A chip sends its own part of each collective, and receives the others'.
                        ("link", (cost.host + cost.disk + all.exchanged) as f64 / rates.link),
                        ("arithmetic", cost.operations as f64 / rates.operations),
                    ]);
                }
            }
            Self::Rated(ref board) => {
                let Cycles { total, bound_by, .. } = board.cycles(plan, &Step::decode(length))?;
                seconds = vec![(bound_by, total / board.cycles_per_second)];
            }
            Self::Unknown => return None,
        }
        let (bound_by, seconds) = seconds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Speed { tokens_per_second: seconds.recip(), bound_by })
    }
}

/// Both work at their slower speeds until one is done, and the other then goes on alone.
fn overlapped(alone: [f64; 2], slowdown: [f64; 2]) -> f64 {
    let together = (alone[0] * slowdown[0]).min(alone[1] * slowdown[1]);
    let left = [0, 1].map(|part| alone[part] - together / slowdown[part]);
    // Taking turns is always open to them.
    (together + left[0].max(left[1])).min(alone[0] + alone[1])
}

#[cfg(test)]
mod tests {
    use super::overlapped;

    #[test]
    fn a_token_takes_between_the_longer_part_and_the_sum_of_both() {
        let with = |slowdown| overlapped([20.0, 50.0], slowdown);
        assert_eq!(
            [[1.0, 1.0], [2.0, 2.0], [1.0, 2.0], [4.0, 4.0]].map(with),
            [50.0, 70.0, 60.0, 70.0]
        );
    }
}
