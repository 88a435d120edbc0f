//! `forebay bench`: a model's prefill and decode speed, beside the roofline of this machine's
//! memory and disk bandwidth.

use std::time::Duration;

use forebay_planner::TokenCost;
use forebay_shared::size::Size;
use serde_json::json;

use super::console::{note, print};
use super::flags::ModelFlags;
use super::json_object::JsonObject;
use super::probe;
use super::profile::ProfileReport;
use super::summary::Summary;
use crate::{Error, Sampling};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  forebay bench HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB"
)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// The prompt's length
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=1 << 22), help_heading = "Measuring")]
    prompt_tokens: u32,
    /// The tokens to decode
    #[arg(short = 'n', long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Measuring")]
    max_tokens: u32,
    /// Show the firmware's time, bytes, multiply-adds and waits, by operation and by layer
    #[arg(long, help_heading = "Measuring")]
    profile: bool,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let model = args.model.open_for(false)?;
    let vocabulary = model.vocabulary_size();
    let prompt: Vec<_> =
        (0..args.prompt_tokens as usize).map(|at| (at * 7919 % vocabulary) as u32).collect();
    // The first token comes from prefill.
    let new_tokens = args.max_tokens as usize + 1;
    let options = args.model.options_for(prompt.len(), Some(new_tokens)).speculation(false);
    let mut session = model.load(&options)?;
    super::engine::note_unused_gpu(&session);
    session.warm_up()?;
    if args.profile {
        session.engine.start_profile();
    }
    let mut generation = session.generate(&prompt, Sampling::default())?.stop_at(&[]);
    generation.by_ref().take(new_tokens).try_for_each(|token| token.map(drop))?;
    let first_token = session.scheduler.timing.prefill;
    let summary = Summary::new(&mut session, &options, first_token);
    let budget = session.budget.clone();
    note(&summary);
    let profile = args.profile.then(|| ProfileReport::new(&session));
    profile.iter().for_each(note);
    // In an MoE, a token reads only the experts that it is routed to.
    let chips = session.engine.planned().plan.chips.iter();
    let touched: u64 = chips.flat_map(|chip| TokenCost::of(chip, 1).banks).sum();
    // The probes take the session's place inside the budget.
    drop(session);

    let memory = probe::memory_speed(budget.cores, budget.memory / 2);
    let disk = probe::disk_speed(
        &model.checkpoint().files()[0].path,
        budget.memory / 4,
        Duration::from_millis(500),
    )?;
    let weights = touched.min(summary.weights.total() - summary.weights.by_row);
    let has_paged_experts = summary.weights.by_choice > 0;
    let from_disk =
        if has_paged_experts { summary.disk_bytes_per_token } else { summary.weights.on_disk };
    let limit = (weights as f64 / memory).max(from_disk as f64 / disk).recip();
    let decode = summary.decode_speed();
    if args.model.json {
        let mut report = summary.json();
        report["limits"] = json!({"memory_bytes_per_second": memory, "disk_bytes_per_second": disk, "decode_tokens_per_second": limit});
        let mut report = JsonObject::from(report);
        profile.iter().for_each(|profile| report.set_object("profile", profile.json()));
        return report.print();
    }
    print(format_args!("memory  {:7.2} GB/s; a token reads {}\n", memory / 1e9, Size(weights)))?;
    print(format_args!("disk    {:7.2} GB/s; a token reads {}\n", disk / 1e9, Size(from_disk)))?;
    print(format_args!("prefill {:7.1} tokens/s\n", summary.prefill_speed()))?;
    print(format_args!(
        "decode  {decode:7.1} tokens/s, {:.0}% of the {limit:.1} that those allow\n",
        100.0 * decode / limit
    ))
}
