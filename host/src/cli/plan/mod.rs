//! `forebay plan`: where every byte would live and how fast it would go, from the headers alone.

mod charts;
mod chip;
mod html;
mod json;
mod measure;
mod speed;
mod table;

use std::path::{Path, PathBuf};

use forebay_checkpoint::hub::HeaderOnlyCheckpoint;
use forebay_planner::plan_file::{self, Origin};
use forebay_planner::{self, PlanRequest, Planned};
use forebay_shared::plan::Plan;
use forebay_shared::plan::container::VERSION;
use forebay_shared::size::{MIB, Size};
use serde_json::json;

use self::chip::ChipFile;
use self::measure::Disk;
use self::speed::{Forecast, Machine};
use super::flags::ModelFlags;
use super::output::OutputFile;
use super::progress::Progress;
use super::{print, print_json};
use crate::error::Cause;
use crate::session::{Budget, TextShare};
use crate::{Error, Model, Options};

/// The budgets for which the page shows a speed.
const CURVE_POINTS: u64 = 24;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  forebay plan HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB --html plan.html"
)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Plan for a chip that this file describes: its sizes, bandwidths and arithmetic rate
    #[arg(long, value_name = "FILE.toml", conflicts_with_all = ["board", "flash", "plan"], help_heading = "Board")]
    chip: Option<PathBuf>,
    /// Leave no room for guessed tokens, as `run --no-speculation` does
    #[arg(long)]
    no_speculation: bool,
    /// Leave room for this many sequences in a pass, as `serve --parallel` does
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    parallel: u32,
    /// Save the plan, for `run --plan` and `inspect`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the plan on one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// All that is said about a plan, in any form.
struct Report<'a> {
    model: &'a str,
    board: String,
    request: &'a PlanRequest,
    planned: &'a Planned,
    smallest_memory: u64,
    forecast: Forecast,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let chip = args.chip.as_deref().map(ChipFile::read).transpose()?;
    let mut progress = Progress::new();
    let header_only =
        HeaderOnlyCheckpoint::of(&args.model.model, &mut |download| progress.download(download))?;
    drop(progress);
    let model = Model::read(&args.model.model, &header_only.path)?;
    let create = |flag, path: &Option<PathBuf>| {
        path.as_ref().map(|path| OutputFile::create(flag, path, &model)).transpose()
    };
    let (output, page) = (create("-o", &args.output)?, create("--html", &args.html)?);

    // The plan is the one that `run` would follow.
    let options = Options {
        text: TextShare::Vocabulary { prompt_bytes: 0 },
        sequences: args.parallel,
        reuses_prompts: args.parallel > 1,
        speculation: !args.no_speculation,
        ..args.model.options()
    };
    let has_weights = header_only.download_folder().is_none();
    if options.plan.is_some() && !has_weights {
        return Err(Error::usage(
            "--plan needs the weights here\n`forebay inspect` shows a plan without them",
        ));
    }
    let board = options.board_spec()?;
    let (Budget { request, .. }, planned) = match &chip {
        None => model.budget_and_plan(&options, &board)?,
        Some(chip) => {
            let budget = chip.budget(&model, &options, &board)?;
            model.plan(&budget.request).map(|planned| (budget, planned))?
        }
    };
    let smallest_memory = forebay_planner::smallest_memory(&[model.workload()], &request)
        .map_err(|error| Cause::Plan { model: model.name().to_owned(), error })?;

    let needs_disk = page.is_some() || speed::cost(&planned.plan, planned.context).disk > 0;
    let disk = || needs_disk.then(|| Disk::under(&model, &header_only)).flatten();
    let machine = match (&chip, &board) {
        (Some(chip), _) => {
            Machine::Described { rates: chip.rates, disk: chip.disk.or_else(|| disk()?.speed()) }
        }
        (None, board) if board.is_native() => measure::native(&model, &planned, disk().as_ref())?,
        (None, _) => Machine::Unknown,
    };
    let report = Report {
        model: model.name(),
        board: chip.map_or_else(|| board.name(), |chip| format!("chip {}", chip.name)),
        request: &request,
        planned: &planned,
        smallest_memory,
        forecast: machine.forecast(&planned),
    };
    if let Some(output) = output {
        let origin = report.origin(&model, has_weights)?;
        output.write_whole(&plan_file::encode(&planned.plan, &origin))?;
    }
    if let Some(page) = page {
        page.write_whole(html::page(&report, &report.curve(&model)).as_bytes())?;
    }
    if args.model.json { print_json(&json::report(&report)) } else { print(table::report(&report)) }
}

impl Report<'_> {
    fn origin(&self, model: &Model, has_weights: bool) -> Result<Origin, Error> {
        let (plan, host) = (&self.planned.plan, self.request.host);
        let banks = plan.chips.iter().flat_map(|chip| chip.plan.banks).map(|bank| bank.bytes);
        let used = (banks.sum::<u64>() + plan.residency.host_bytes)
            .max(host.processes + host.tokenizer_peak);
        Ok(Origin {
            model: self.model.to_owned(),
            checkpoint: model.checkpoint().fingerprint(has_weights)?,
            board: self.board.clone(),
            context: self.planned.context,
            // With room for the kernel's own tables.
            memory_bytes: self.request.memory.min((used + used / 64).next_multiple_of(MIB)),
            unplaced_bytes: host.processes + host.tokenizer,
        })
    }

    /// Tokens a second at budgets from the smallest to one that holds all the weights.
    fn curve(&self, model: &Model) -> Vec<(u64, f64)> {
        let (least, weights) = (self.smallest_memory, self.planned.traffic.total());
        let span = weights + weights / 2 + least;
        let budgets = (0..CURVE_POINTS).map(|step| least + span * step / (CURVE_POINTS - 1));
        let point = |memory| {
            let planned = model.plan(&PlanRequest { memory, ..self.request.clone() }).ok()?;
            Some((memory, self.forecast.machine.speed(&planned.plan, 1)?.tokens_per_second))
        };
        let mut budgets: Vec<_> = budgets.chain([self.request.memory.min(least + span)]).collect();
        budgets.sort_unstable();
        budgets.into_iter().filter_map(point).collect()
    }
}

/// `forebay inspect` of a plan file.
pub(super) fn inspect(path: &Path, as_json: bool, with_tensors: bool) -> Result<(), Error> {
    let (plan, origin) = plan_file::read(path)?;
    if as_json {
        let mut report = json::plan(&plan);
        (report["kind"], report["format_version"]) = (json!("plan"), json!(VERSION));
        if let Some(Origin { model, checkpoint, board, context, memory_bytes, .. }) = origin {
            let hex = |checksum: u64| format!("{checksum:016x}");
            report["checkpoint"] =
                json!({"headers": hex(checkpoint.headers), "weights": checkpoint.weights.map(hex)});
            (report["model"], report["board"]) = (json!(model), json!(board));
            (report["context"], report["memory_bytes"]) = (json!(context), json!(memory_bytes));
        }
        return print_json(&report);
    }
    print(format_args!(
        "a verified plan in format {VERSION}, {}, {}\n",
        plan.residency.mode,
        table::cores(&plan)
    ))?;
    if let Some(Origin { model, checkpoint, board, context, memory_bytes, .. }) = origin {
        print(format_args!(
            "made for {} (headers {:016x}) on {}, with a context of {context}, in {}\n",
            model.escape_debug(),
            checkpoint.headers,
            board.escape_debug(),
            Size(memory_bytes)
        ))?;
    }
    print(table::tiers(&plan))?;
    for part in plan.residency.placements().filter(|_| with_tensors) {
        let (tier, name) = (table::tier_name(part.tier), name(&plan, part.tensor).escape_debug());
        print(format_args!("chip {}  {tier:5}{:>10}  {name}\n", part.chip, Size(part.bytes)))?;
    }
    Ok(())
}

fn name(plan: &Plan, id: forebay_shared::plan::NameId) -> &str {
    plan.names.text(id).unwrap_or("?")
}
