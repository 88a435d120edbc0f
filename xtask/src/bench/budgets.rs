//! Checks the `--memory` cap: each budget runs in a cgroup of that size, with the context full.

use anyhow::{Context, Result, ensure};

use super::figures::{Figures, Section};
use super::forebay::{Forebay, ForebayFlags, Prompt, Report, Workload};
use super::process;
use super::table::{self, MIB, mebibytes};
use crate::cgroup::Cgroups;

/// The tokens left for decoding after a prompt that fills the rest of the context.
const DECODED: usize = 4;
/// How far the smallest budget may lie above the peak that it leads to.
const MAX_MARGIN: f64 = 1.15;
/// Room for the list of tokens, and for the batches in which a cgroup counts.
const MAX_GROWTH_BYTES: u64 = MIB;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    forebay: ForebayFlags,
    /// How many budgets, from the smallest up to one that holds all the weights
    #[arg(long, default_value_t = 20)]
    budgets: u32,
    /// The context that each run fills
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(16..))]
    context: u16,
    /// The length of the run that looks for growth; 0 leaves it out
    #[arg(long, default_value_t = 1000)]
    growth_tokens: usize,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let (forebay, model) = args.forebay.prepare()?;
    let cgroups = Cgroups::open()?;
    let context = usize::from(args.context);
    // One token for each word, in any common vocabulary.
    let text = vec!["the"; context - DECODED].join(" ");
    let workload = |cap_bytes| Workload {
        model: &model.folder,
        prompt: Prompt::Text(&text),
        new_tokens: context,
        context,
        cap_bytes,
    };

    let resident = forebay.run(&workload(None))?;
    let filled = resident.prompt_tokens.len() + resident.tokens.len();
    ensure!(filled >= context, "the run filled only {filled} of {context} tokens");
    let smallest = smallest_mib(&forebay, &workload(Some(MIB)))?;
    let below = smallest_mib(&forebay, &workload(Some((smallest - 1) * MIB)))?;
    ensure!(below == smallest, "the smallest budget is named as {smallest} and as {below} MiB");

    let mut rows = Vec::new();
    let mut failures = 0;
    for mib in ladder(smallest, resident.weight_bytes / MIB + 2 * smallest, args.budgets) {
        eprintln!("{mib} MiB");
        let cgroup = cgroups.limited_to(mib * MIB)?;
        let finished =
            process::run(&mut forebay.cold_command(&workload(Some(mib * MIB)), &cgroup)?)?;
        let report = (!cgroup.has_killed()?).then(|| finished.json::<Report>()).transpose()?;
        let peak = mebibytes(cgroup.peak_bytes()?);
        let outcome = match &report {
            None => "killed",
            Some(report) if report.tokens != resident.tokens => "wrong tokens",
            Some(report) if report.tiers.check().is_err() => "a tier is over its plan",
            Some(_) if mib == smallest && mib as f64 > MAX_MARGIN * peak => "named too high",
            Some(_) => "ok",
        };
        failures += usize::from(outcome != "ok");
        let host = report.as_ref().map(|Report { tiers, .. }| {
            format!(
                "{:.1} of {:.1}",
                mebibytes(tiers.peak_bytes.host),
                mebibytes(tiers.planned_bytes.host)
            )
        });
        let (pinned, residency) =
            report.map(|it| (it.pinned_bytes, it.residency)).unwrap_or_default();
        rows.push([
            mib.to_string(),
            format!("{peak:.1}"),
            format!("{:.0}", 100.0 * peak / mib as f64),
            host.unwrap_or_default(),
            format!("{:.1}", mebibytes(pinned)),
            residency,
            outcome.into(),
        ]);
    }
    let caption = format!("{}, with a full context of {context} tokens", model.name);
    let header = [
        "cap MiB",
        "peak MiB",
        "% of the cap",
        "host MiB, of the plan's",
        "pinned MiB",
        "residency",
        "outcome",
    ];
    let table = format!("{caption}:\n\n{}", table::markdown(header, rows.into_iter()));
    figures.record(Section::Budgets, &table)?;

    if args.growth_tokens > 0 {
        // Most weights are pinned, so that the run streams and is still quick.
        let long = Workload {
            prompt: Prompt::Text("Once upon a time"),
            new_tokens: args.growth_tokens,
            context: args.growth_tokens + 16,
            ..workload(Some((resident.weight_bytes / MIB).max(2 * smallest) * MIB))
        };
        let growth = growth(&forebay, &cgroups, &long)?;
        figures.record(Section::Budgets, &format!("{table}\n{}", growth.summary))?;
        ensure!(growth.bytes <= MAX_GROWTH_BYTES, "memory grew during the run");
    }
    ensure!(failures == 0, "{failures} budgets did not hold");
    Ok(())
}

/// The budget that the refusal of `workload` recommends.
fn smallest_mib(forebay: &Forebay, workload: &Workload) -> Result<u64> {
    process::run(&mut forebay.command(workload))?.named_budget_mib()
}

/// `count` different sizes, each about the same factor above the one before.
fn ladder(first: u64, last: u64, count: u32) -> impl Iterator<Item = u64> {
    let factor = (last as f64 / first as f64).powf(1.0 / f64::from(count.max(2) - 1));
    (0..count).map(move |step| {
        let size = first as f64 * factor.powf(step.into());
        (size.round() as u64).max(first + u64::from(step))
    })
}

struct Growth {
    bytes: u64,
    summary: String,
}

/// Compares heaps and stacks early and late in a long run. Device memory has a fixed size.
fn growth(forebay: &Forebay, cgroups: &Cgroups, workload: &Workload) -> Result<Growth> {
    let cap_bytes = workload.cap_bytes.context("the long run has no cap")?;
    let cgroup = cgroups.limited_to(cap_bytes)?;
    let mut sizes = Vec::new();
    let mut sample = || cgroup.anonymous_bytes().map(|bytes| sizes.push(bytes));
    let finished =
        process::run_watched(&mut forebay.cold_command(workload, &cgroup)?, &mut sample)?;
    let tokens = finished.json::<Report>()?.tokens.len();
    ensure!(tokens == workload.new_tokens, "the long run ended after {tokens} tokens");

    let peak_in_tenth = |tenth: usize| {
        let span = &sizes[sizes.len() * tenth / 10..sizes.len() * (tenth + 1) / 10];
        span.iter().copied().max().context("the long run was too short to sample")
    };
    let early = peak_in_tenth(1)?;
    let late = peak_in_tenth(9)?;
    let summary = format!(
        "Over {tokens} tokens in {} MiB, heaps and stacks went from {:.2} to {:.2} MiB, \
         and the peak was {:.1} MiB.",
        cap_bytes / MIB,
        mebibytes(early),
        mebibytes(late),
        mebibytes(cgroup.peak_bytes()?),
    );
    Ok(Growth { bytes: late.saturating_sub(early), summary })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_rise_by_a_factor_and_never_repeat() {
        assert_eq!(ladder(50, 800, 5).collect::<Vec<_>>(), [50, 100, 200, 400, 800]);
        assert_eq!(ladder(10, 11, 4).collect::<Vec<_>>(), [10, 11, 12, 13]);
    }
}
