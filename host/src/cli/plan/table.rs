//! A plan as text: each chip's share of each tier, then what a token costs.

use forebay_planner::TokenCost;
use forebay_shared::plan::{Chip, Content, PagePlacement, Plan, Tier};
use forebay_shared::size::Size;

use super::board::BoardReport;
use super::cycles::Cycles;
use super::engine::PlannedEngine;
use super::report::Report;
use super::speed::{Machine, Speed};
use crate::cli::profile::count;

pub(super) const TIERS: [Tier; 4] = [Tier::Sram, Tier::Hbm, Tier::Host, Tier::Disk];

/// The words for a board's tiers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TierNames {
    Device,
    /// The native board's HBM is the host's RAM.
    Native,
}

impl TierNames {
    pub fn of(board: &str) -> Self {
        if board == "native" { Self::Native } else { Self::Device }
    }

    pub fn name(self, tier: Tier) -> &'static str {
        match (tier, self) {
            (Tier::Sram, _) => "SRAM",
            (Tier::Hbm, Self::Device) => "HBM",
            (Tier::Hbm, Self::Native) => "RAM",
            (Tier::Host, Self::Device) => "host",
            (Tier::Host, Self::Native) => "host cache",
            _ => "disk",
        }
    }
}

/// The bytes that one chip has in each of [`TIERS`], by what they hold.
pub(super) struct Usage {
    pub weights: [u64; 4],
    pub expert_cache: [u64; 4],
    /// The KV cache and recurrent state.
    pub state: [u64; 4],
    pub buffers: [u64; 4],
    pub scratch: [u64; 4],
    /// The staging rings' frames, and padding.
    pub frames: [u64; 4],
    pub total: [u64; 4],
}

impl Usage {
    pub fn of(chip: &Chip) -> Self {
        let mut weights = [0; 4];
        let mut state = [0; 4];
        for page in &chip.pages.pages {
            let tier = TIERS.iter().position(|&tier| tier == page.home.tier()).unwrap_or(3);
            match (page.content, page.home) {
                (Content::Weights { .. }, _) => weights[tier] += u64::from(page.bytes),
                (_, PagePlacement::Source) => {}
                _ => state[tier] += u64::from(page.bytes),
            }
        }
        let [sram, hbm] = chip.plan.banks;
        let scratch = [sram.buffers, hbm.buffers, 0, 0];
        let buffers = [sram.frames - sram.buffers, hbm.frames - hbm.buffers, 0, 0];
        let mut expert_cache = [0; 4];
        if let Some(bytes) = expert_cache.get_mut(chip.pages.expert_cache.bank.index()) {
            *bytes = chip.pages.expert_cache.bytes;
        }
        let total = [sram.bytes, hbm.bytes, chip.pages.host_cache_bytes, weights[3] + state[3]];
        let frames = std::array::from_fn(|tier| {
            let used = [weights, expert_cache, state, scratch, buffers].map(|bytes| bytes[tier]);
            total[tier] - used.iter().sum::<u64>()
        });
        Self { weights, expert_cache, state, buffers, scratch, frames, total }
    }
}

/// The label and the cells of each row of a chip's table.
pub(super) fn rows(chip: &Chip) -> impl Iterator<Item = (&'static str, [String; 4])> {
    let usage = Usage::of(chip);
    let rows = [
        Some(("weights", usage.weights)),
        (usage.expert_cache != [0; 4]).then_some(("expert cache", usage.expert_cache)),
        Some(("KV cache, recurrent state", usage.state)),
        Some(("buffers", usage.buffers)),
        Some(("scratch", usage.scratch)),
        Some(("staging, padding", usage.frames)),
        Some(("total", usage.total)),
    ];
    rows.into_iter().flatten().map(|(label, bytes)| (label, bytes.map(cell)))
}

fn cell(bytes: u64) -> String {
    if bytes == 0 { "-".to_owned() } else { Size(bytes).to_string() }
}

pub(super) fn cores(plan: &Plan) -> String {
    let cores = plan.cores_per_chip();
    let cores = format!("{cores} core{}", if cores == 1 { "" } else { "s" });
    if plan.chips.len() == 1 { cores } else { format!("{} chips of {cores}", plan.chips.len()) }
}

/// What the host holds beside its page caches.
fn host_own_bytes(plan: &Plan) -> u64 {
    plan.residency.host_bytes
        - plan.chips.iter().map(|chip| chip.pages.host_cache_bytes).sum::<u64>()
}

pub(super) fn tiers(plan: &Plan, names: TierNames) -> String {
    let line = |label: &str, cells: [String; 4]| {
        format!("{label:25}{}\n", cells.map(|cell| format!("{cell:>11}")).concat())
    };
    let table = |(index, chip)| {
        let title = if plan.chips.len() > 1 { format!("chip {index}") } else { String::new() };
        let rows: String = rows(chip).map(|(label, cells)| line(label, cells)).collect();
        format!("\n{}{rows}", line(&title, TIERS.map(|tier| names.name(tier).to_owned())))
    };
    plan.chips.iter().enumerate().map(table).collect()
}

pub(super) fn headline(Report { model, board, request, planned, .. }: &Report<'_>) -> String {
    let cores = cores(&planned.plan);
    let mode = planned.plan.residency.mode;
    format!("{model} on {board} ({cores}): {mode} in {}", Size(request.memory))
}

/// What follows the tables, as labels and sentences.
pub(super) fn facts(report: &Report<'_>) -> Vec<(&'static str, String)> {
    let Report { planned, forecast, smallest_memory, .. } = report;
    let plan = &planned.plan;
    let names = TierNames::of(&report.board);
    let [first, full] = forecast.costs;
    let mut facts = report.asked.as_ref().map(BoardReport::facts).unwrap_or_default();
    facts.extend([
        (
            "host",
            format!(
                "{} more for the program, its tables and the tokenizer",
                Size(host_own_bytes(plan))
            ),
        ),
        (
            "context",
            format!(
                "{} tokens, KV cache in {}; prefill in chunks of {}",
                planned.context,
                plan.kv_type(),
                planned.chunk
            ),
        ),
        ("smallest budget", format!("--memory {}", Size(*smallest_memory).as_flag())),
        ("a token moves", moves(first, names)),
        ("  context full", moves(full, names)),
    ]);
    facts.extend(crate::cli::mtp::state(report.mtp).map(|state| ("MTP head", state)));
    if plan.chips.len() > 1 {
        let collectives = plan.manifest.collectives.len();
        let bytes = Size(first.exchanged);
        facts.push(("  between chips", format!("{bytes} in {collectives} collectives")));
    }
    match &report.engine {
        PlannedEngine::Cores => {}
        PlannedEngine::Unknown => {
            facts.push(("matrix engine", "unknown, since the board did not answer".to_owned()));
        }
        PlannedEngine::Engine { report, share, .. } => {
            let percent = 100.0 * share;
            facts.push(("matrix engine", report.name()));
            facts
                .push(("  its share", format!("{percent:.0}% of a prefill chunk's multiply-adds")));
            facts.extend(report.memory().map(|memory| ("  its memory", memory)));
        }
    }
    let speed = |Speed { tokens_per_second, bound_by }: Speed| {
        let bound_by =
            if matches!(bound_by, "sram" | "hbm") { &bound_by.to_uppercase() } else { bound_by };
        let digits = crate::cli::summary::decimals(tokens_per_second);
        format!("{tokens_per_second:.digits$} tokens/s, bound by the {bound_by}")
    };
    match (forecast.speeds, &forecast.machine, &forecast.cycles) {
        (_, Machine::Rated(board), Some([first, full, prefill])) => {
            let timed = |cycles: &Cycles, tokens: u32| {
                let tokens_per_second = f64::from(tokens) * board.cycles_per_second / cycles.total;
                let speed = speed(Speed { tokens_per_second, bound_by: cycles.bound_by });
                format!("{} cycles: {speed}", count(cycles.total as u64))
            };
            let rows = planned.chunk.min(planned.context);
            facts.extend([
                ("predicted decode", timed(first, 1)),
                ("  context full", timed(full, 1)),
                ("  its cycles", shares(full)),
                ("predicted prefill", format!("{rows} tokens in {}", timed(prefill, rows))),
                ("  its cycles", shares(prefill)),
            ]);
        }
        (Some([first, full]), ..) => {
            facts.extend([("predicted decode", speed(first)), ("  context full", speed(full))])
        }
        _ => facts.push((
            "predicted decode",
            "unknown; [rates] in a board.toml states the speeds".to_owned(),
        )),
    }
    if let Machine::Native { cores, disk, slowdown } = forecast.machine {
        let cores = cores / 1e9;
        facts.push((
            "measured here",
            match disk.map(|disk| disk / 1e9) {
                None => format!("cores {cores:.1} GB/s"),
                Some(disk) => format!(
                    "cores {cores:.1} GB/s, disk {disk:.2}; together {:.1} and {:.2}",
                    cores / slowdown[0],
                    disk / slowdown[1]
                ),
            },
        ));
    }
    facts.extend(report.assumptions().into_iter().map(|assumption| ("assumed", assumption)));
    facts
}

/// The operations that take a hundredth of the chip's time or more, the slowest first.
fn shares(cycles: &Cycles) -> String {
    let all: f64 = cycles.by_operation.values().sum();
    let shares = cycles.by_operation.iter().map(|(name, cycles)| (name, 100.0 * cycles / all));
    let mut shares: Vec<_> = shares.filter(|(_, percent)| *percent >= 1.0).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    let shares: Vec<_> = shares.iter().map(|(name, share)| format!("{name} {share:.0}%")).collect();
    shares.join(", ")
}

fn moves(TokenCost { banks: [sram, hbm], host, disk, .. }: TokenCost, names: TierNames) -> String {
    let in_hbm = format!("in {}", names.name(Tier::Hbm));
    let from_host = format!("from the {}", names.name(Tier::Host));
    let parts = [(sram, "in SRAM"), (hbm, &in_hbm), (host, &from_host), (disk, "from the disk")];
    let parts = parts.iter().filter(|(bytes, _)| *bytes > 0);
    parts.map(|(bytes, tier)| format!("{} {tier}", Size(*bytes))).collect::<Vec<_>>().join(", ")
}

pub(super) fn report(report: &Report<'_>) -> String {
    let facts = facts(report).into_iter().map(|(label, fact)| format!("{label:18}{fact}\n"));
    let tiers = tiers(&report.planned.plan, TierNames::of(&report.board));
    format!("{}\n{tiers}\n{}", headline(report), facts.collect::<String>())
}
