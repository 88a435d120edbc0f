//! `forebay plan`: where every byte would live and how fast it would go, from the headers alone.

mod board;
mod charts;
mod chip;
mod cycles;
mod engine;
mod escape;
mod html;
mod inspect;
mod json;
mod measure;
mod report;
mod speed;
mod table;

use std::path::PathBuf;

use forebay_checkpoint::hub::HeaderOnlyCheckpoint;
use forebay_driver::device::BoardSpec;
use forebay_driver::engine::check_image;
use forebay_planner::plan_file;
use forebay_shared::description::ImageContents;

use self::board::BoardReport;
use self::chip::ChipFile;
use self::cycles::RatedBoard;
use self::engine::PlannedEngine;
pub(super) use self::inspect::inspect;
use self::measure::Disk;
use self::report::Report;
use self::speed::Machine;
use super::console::{note, print};
use super::flags::ModelFlags;
use super::output::OutputFile;
use super::progress::Progress;
use super::routing;
use crate::error::Cause;
use crate::session::model_set::ModelSet;
use crate::session::mtp::MtpUse;
use crate::session::plan::{self, Prepared};
use crate::session::preference;
use crate::{Error, Model, Options};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  forebay plan HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB --html plan.html"
)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// Deprecated: use --board with a board.toml that has `[rates]`
    #[arg(long, hide = true, value_name = "FILE.toml", conflicts_with_all = ["board", "engine", "flash", "plan"])]
    chip: Option<PathBuf>,
    /// Leave no room for draft tokens, as `run --no-speculation` does
    #[arg(long)]
    no_speculation: bool,
    /// Leave the multi-token-prediction (MTP) head out, as `run --no-mtp` does
    #[arg(long)]
    no_mtp: bool,
    /// Leave room for a batch of this many requests, as `serve --parallel` does
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    parallel: u32,
    /// Save the plan, for `run --plan` and `inspect`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the plan on one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print only the weight types and operations that it needs, as the [image] table of a board.toml
    #[arg(long, conflicts_with_all = ["output", "html", "json"])]
    image: bool,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    let chip = args.chip.as_deref().map(ChipFile::read).transpose()?;
    if chip.is_some() {
        note("--chip is deprecated: give --board a board.toml that has [rates]");
    }
    let mut progress = Progress::new();
    let header_only =
        HeaderOnlyCheckpoint::of(&args.model.model, &mut |download| progress.download(download))?;
    drop(progress);
    let model =
        Model::read(&header_only.name, &header_only.path)?.with_kv_type(args.model.kv_type())?;
    let model = preference::apply(&model, &args.model.options())?;
    routing::note_settings(&model);
    let create = |flag, path: &Option<PathBuf>| {
        path.as_ref().map(|path| OutputFile::create(flag, path, &model)).transpose()
    };
    let output = create("-o", &args.output)?;
    let page = create("--html", &args.html)?;

    // The plan is the one that `run` would follow.
    let options = Options {
        sequences: args.parallel,
        caches_prefixes: args.parallel > 1,
        speculation: !args.no_speculation,
        mtp: !args.no_mtp,
        ..args.model.options().vocabulary_only(0)
    };
    let has_weights = header_only.download_folder().is_none();
    if options.plan.is_some() && !has_weights {
        return Err(Error::usage(
            "--plan needs the weights here\n`forebay inspect` shows a plan without them",
        ));
    }
    let board =
        BoardSpec::for_planning(&options.board, options.flash.as_deref(), options.own_process)?
            .with_engine(options.engine.parse()?)?;
    let prepared = match &chip {
        None => plan::prepare(&model, &options, board, has_weights)?,
        Some(chip) => {
            let budget = chip.budget(&model, &options, &board)?;
            let planned = ModelSet::new(&model, &options).plan(&budget)?;
            let mtp = MtpUse::unused(&model, "--chip plans without it");
            let model_budget = budget.clone();
            Prepared {
                board,
                budget,
                model_budget,
                planned,
                engine_memory: None,
                why_no_gpu: None,
                mtp,
            }
        }
    };
    let Prepared { board, budget: request, model_budget, planned, engine_memory, mtp, .. } =
        prepared;
    if args.image {
        return print(format_args!("{}\n", ImageContents::of(&planned.plan)));
    }
    if let Some(description) = board.description() {
        check_image(&board.name(), &description.image, &planned)?;
    }
    let is_staged = board.is_staged() || options.staged;
    let asked =
        (!board.is_native()).then(|| BoardReport::new(&board, &planned.plan, options.staged));
    let asked = asked.transpose()?;
    let options = Options { engine_memory, ..options };
    let engine = PlannedEngine::on(&board, asked.as_ref(), &options, &planned)?;
    let smallest_memory = forebay_planner::smallest_memory(&[model.workload()], &model_budget)
        .map_err(|error| Cause::Plan { model: model.name().to_owned(), error })?;

    let needs_disk = page.is_some() || speed::cost(&planned.plan, planned.context).disk > 0;
    let disk = || needs_disk.then(|| Disk::under(&model, &header_only)).flatten();
    let machine = match (&chip, &board) {
        (Some(chip), _) => {
            Machine::Chip { rates: chip.rates, disk: chip.disk.or_else(|| disk()?.speed()) }
        }
        (None, board) if board.is_native() => measure::native(&model, &planned, disk().as_ref())?,
        (None, board) => {
            let rated =
                |file| RatedBoard::new(file, is_staged, engine.request(), || disk()?.speed());
            board
                .description()
                .and_then(rated)
                .map(Box::new)
                .map_or(Machine::Unknown, Machine::Rated)
        }
    };
    let report = Report {
        model: model.name(),
        board: chip.map_or_else(|| board.name(), |chip| format!("chip {}", chip.name)),
        request: &request,
        planned: &planned,
        asked,
        engine,
        smallest_memory,
        mtp: &mtp,
        forecast: machine.forecast(&planned, is_staged),
    };
    if let Some(output) = output {
        let origin = report.origin(&model, has_weights)?;
        output.write_with(|out| out.write_all(&plan_file::encode(&planned.plan, &origin)))?;
    }
    if let Some(page) = page {
        let curve = report.curve(&model, &model_budget);
        page.write_with(|out| write!(out, "{}", html::page(&report, &curve)))?;
    }
    if !args.model.json {
        return print(table::report(&report));
    }
    let mut whole = json::report(&report);
    whole.set(routing::JSON_KEY, model.routing().map(routing::settings_json));
    whole.set(super::mtp::JSON_KEY, super::mtp::json(&mtp));
    whole.print()
}
