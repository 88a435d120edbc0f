//! `cargo xtask test`: installs what the tests need, and runs them all.

mod answer;
mod arm_linux;
mod cap;
mod el2;
mod guest;
mod helium;
mod image;
mod real;
mod rig;
mod selftest;
mod simulated;
mod small;
mod sme;
mod tiny;
mod updates;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use self::rig::Rig;
use crate::board::Board;
use crate::host::HostFlag;
use crate::path_remap::PathRemap;
use crate::stages::{Job, Stages};
use crate::vulkan::Lavapipe;
use crate::{build, clients, install, packages, schemas, workspace};

const MAX_IMAGE_BYTES: u64 = 256 << 10;

/// With SME, and the NEON code that unpacks every quantized type for it.
const MAX_ARM_IMAGE_BYTES: u64 = 384 << 10;

/// Built for speed, as the SoC's is.
const MAX_FAST_IMAGE_BYTES: u64 = 512 << 10;

type Check<'a> = &'a dyn Fn(&Rig) -> Result<()>;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Test only this board: a name, or a description file
    #[arg(long, value_name = "NAME")]
    board: Option<String>,
    /// How often to kill each emulated board in the middle of an update
    #[arg(long, value_name = "N", default_value_t = 4)]
    kills: u32,
    /// Also run the `pci:` and `uio:` transports in a Linux guest; needs Debian on x86-64
    #[arg(long)]
    guest: bool,
    /// Run only the stages whose name has this in it
    #[arg(long, value_name = "TEXT", requires = "board", conflicts_with = "real")]
    only: Option<String>,
    /// Test only the host for Arm Linux, under qemu-user
    #[arg(long, value_name = "TESTS", num_args = 0..=1, default_missing_value = "chosen")]
    #[arg(conflicts_with_all = ["board", "real", "cap"])]
    arm: Option<arm_linux::Tests>,
    /// Test only that hostile texts stay inside --memory, on tiny models or on this one
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["board", "real"])]
    cap: Option<Option<String>>,
    /// The seed of those texts
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    #[command(flatten)]
    host: HostFlag,
    #[command(flatten)]
    real: real::RealFlags,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(path) = &args.real.real {
        return real::run(path, &args.real, &args.host, args.board.as_deref().unwrap_or("native"));
    }
    let mut stages = Stages::default();
    if let Some(model) = &args.cap {
        cap::test(&mut stages, &args.host, model.as_deref(), args.seed.into())?;
        return stages.finish();
    }
    if let Some(tests) = args.arm {
        arm_linux::test(&mut stages, tests);
        return stages.finish();
    }
    stages.run("install what is missing", install::emulators);
    if let Some(name) = &args.board {
        test_board(&mut stages, &Board::find(name)?, &args.host, args)?;
        return stages.finish();
    }
    stages.run("install MPI", install::mpi);
    let lavapipe = install_lavapipe(&mut stages);
    let has_browser =
        stages.run("install a browser", || install::programs(&[("chromium", "chromium")]));
    if !stages.command("build the workspace", cargo_test().arg("--no-run")) {
        return stages.finish();
    }
    // Writing those gigabytes back beside the tests can stall a board for longer than its timeout.
    stages.command("sync", &mut Command::new("sync"));
    stages.command("the workspace", &mut cargo_test());
    stages.run("the packages hold what they need", || packages::check(cargo_test()));
    // The workspace's tests have built it.
    let built = workspace::target().join("debug/forebay");
    let host = &HostFlag { forebay: args.host.forebay.clone().or(Some(built)) };
    let (simulated, on_qemu): (Vec<_>, Vec<_>) = (Board::all()?.into_iter())
        .filter(Board::is_emulated)
        .partition(|board| board.description.simulator.is_some());
    let test_boards = |stages: &mut Stages, boards: &[Board]| {
        boards.iter().try_for_each(|board| test_board(stages, board, host, args))
    };
    // The longest first, so that both cores have work until the end.
    stages.in_parallel(vec![
        fallible("the boards on QEMU", |stages| {
            // First, because they build into the folders of today's boards of the same names.
            test_released_boards(stages, host)?;
            test_boards(stages, &on_qemu)
        }),
        Box::new(|stages| arm_linux::test(stages, arm_linux::Tests::Chosen)),
        Box::new(|stages| lavapipe.iter().for_each(|it| test_vulkan(stages, it))),
        fallible("the simulated boards", |stages| test_boards(stages, &simulated)),
        fallible("real models", |stages| {
            real::on_committed_references(stages, host)?;
            clients::test(stages, host, None)?;
            schemas::test(stages, host, None, 1)
        }),
        Box::new(test_small_firmware),
        Box::new(|stages| test_other_machines(stages, has_browser)),
        Box::new(|stages| selftest::on_each_native_isa(stages, host)),
    ]);
    let on_boards = ["--test", "suite", "--", "--ignored", "boards::"];
    stages.command("the library on emulated boards", cargo_test().args(on_boards));
    cap::test(&mut stages, host, None, args.seed.into())?;
    // Last, because it replaces the program that the other stages run.
    let posix = ["--features", "forebay/posix", "--test", "suite", "--"];
    let near_the_system = ["command_line::", "survival::", "same_bits::float", "chips::board"];
    stages.command("the host on plain POSIX calls", cargo_test().args(posix).args(near_the_system));
    stages.finish()
}

/// A job that can fail between its stages.
fn fallible<'a>(name: &'a str, job: impl FnOnce(&mut Stages) -> Result<()> + Send + 'a) -> Job<'a> {
    Box::new(move |stages| {
        if let Err(error) = job(stages) {
            stages.run(name, || Err(error));
        }
    })
}

fn test_small_firmware(stages: &mut Stages) {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--quiet", "--locked", "--package", "forebay-firmware"]);
    // The compact kernels build far sooner.
    cargo.args(["--no-default-features", "--features", "compact", "--test", "executor"]);
    // These tests run for a moment, so optimising would be most of their time.
    for package in ["forebay-firmware", "loom"] {
        cargo.args(["--config", &format!("profile.dev.package.{package}.opt-level=0")]);
    }
    cargo.envs(image::nearly_full().environment());
    stages.command("the firmware without training, an operation and a weight type", &mut cargo);
}

fn test_other_machines(stages: &mut Stages, has_browser: bool) {
    let on_machines = ["--test", "suite", "--", "--ignored", "machines::"];
    stages.command("a baseline CPU, and small file systems", cargo_test().args(on_machines));
    if has_browser {
        let in_browser = ["--test", "suite", "--", "--ignored", "plans::"];
        stages.command("the plan's page in a browser", cargo_test().args(in_browser));
    }
}

fn test_board(stages: &mut Stages, board: &Board, host: &HostFlag, args: &Args) -> Result<()> {
    let rig = Rig::new(board, host)?;
    let name = |what: &str| format!("{}: {what}", board.name());
    // The library's tests boot the image where it was built.
    let install =
        || rig.install(None).and_then(|()| board.install_simulator(&board.output(build::IMAGE)));
    if !stages.run(&name("build and flash"), install) {
        return Ok(());
    }
    let has_vectors = selftest::other_cpus(&rig).next().is_some();
    let has_engine = board.description.build.features.iter().any(|it| it == "matrix-engine");
    let has_sme = has_engine && board.name() == sme::BOARD;
    let has_helium = board.name() == helium::BOARD;
    let is_mcu = board.name() == small::BOARD;
    let has_flash_file = board.description.flash.is_some() && rig.flash().is_some();
    let is_simulated = board.description.simulator.is_some();
    let has_rates = board.description.rates.is_some();
    let kills =
        |rig: &Rig| updates::a_killed_update_leaves_the_old_or_the_new_image(rig, args.kills);
    let checks: [(&str, bool, Check); _] = [
        ("size", true, &is_small),
        ("no path of this machine", true, &holds_only_neutral_paths),
        ("the test bench", simulated::has_test_bench(&rig), &simulated::test_bench_passes),
        ("selftest", true, &selftest::passes),
        ("selftest on other CPUs", has_vectors, &selftest::passes_on_other_cpus),
        ("instructions in a GEMM", has_vectors || has_helium, &selftest::vectors_save_instructions),
        ("Helium instructions", has_helium, &helium::saves_instructions),
        ("selftest without Helium", has_helium, &helium::scalar_kernels_pass),
        (
            "a tiny model in every mode",
            !is_simulated,
            &tiny::every_residency_gives_the_same_right_logits,
        ),
        ("a quantized model", is_simulated, &simulated::a_quantized_model_gives_the_scalar_bits),
        (
            "only what [image] lists",
            board.name() == small::BOARD,
            &image::holds_only_what_is_listed,
        ),
        ("what [image] lacks", board.name() == small::BOARD, &image::refuses_another_model_by_name),
        ("flash of a small core", is_mcu, &small::fits_its_flash),
        ("RAM of a small core", is_mcu, &small::fits_its_ram),
        ("no atomics on a small core", is_mcu, &small::has_no_atomic_instruction),
        ("Q8_0 on a small core", is_mcu, &small::llama_in_q8_0_matches_transformers),
        ("no A/B update of a small core", is_mcu, &small::refuses_an_update),
        ("a slow clock on a small core", is_mcu, &small::its_timeout_covers_a_tile_at_1_mhz),
        ("the prediction", is_simulated && has_rates, &simulated::cycles_are_as_predicted),
        ("SME selftest", has_sme, &sme::passes_at_every_length),
        ("SME on tiny models", has_sme, &sme::tiny_models_give_the_right_logits),
        ("SME instructions", has_sme, &sme::saves_instructions),
        ("from EL2 on a Cortex-A53", board.name() == sme::BOARD, &el2::passes_on_cortex_a53),
        ("from EL2 with SME", has_sme, &el2::passes_with_sme),
        ("two chips", board.description.banks.is_none(), &tiny::two_chips_give_the_bits_of_one),
        ("updates", has_flash_file, &updates::a_good_image_is_kept_and_a_bad_one_is_not),
        (
            "an update of the released firmware",
            has_flash_file && updates::has_release(&rig),
            &updates::the_released_firmware_takes_an_update,
        ),
        ("killed updates", has_flash_file && args.kills > 0, &kills),
        (
            "a Linux guest",
            args.guest && guest::suits(&rig),
            &guest::a_tiny_model_runs_through_pci_and_uio,
        ),
    ];
    let only = args.only.as_deref().unwrap_or_default();
    let mut chosen =
        checks.iter().filter(|(what, applies, _)| *applies && what.contains(only)).peekable();
    ensure!(chosen.peek().is_some(), "no test of {} has `{only}` in its name", board.name());
    for (what, _, check) in chosen {
        stages.run(&name(what), || check(&rig));
    }
    Ok(())
}

fn install_lavapipe(stages: &mut Stages) -> Option<Lavapipe> {
    if install::on_path("micromamba").is_none() {
        stages.skip("Vulkan on lavapipe", "installing lavapipe takes micromamba");
        return None;
    }
    stages.prepare("install lavapipe", Lavapipe::install)
}

fn test_vulkan(stages: &mut Stages, lavapipe: &Lavapipe) {
    let of_the_layer = ["--lib", "--", "--ignored", "vulkan_validation"];
    stages.command("Vulkan validation is on", lavapipe.configure(cargo_test().args(of_the_layer)));
    let on_a_device = ["--test", "device", "--", "--ignored"];
    stages.command("the Vulkan engine", lavapipe.configure(cargo_test().args(on_a_device)));
    let end_to_end = ["--test", "suite", "--lib", "--", "--ignored", "engines::", "session::gpu"];
    stages.command("the fixtures on Vulkan", lavapipe.configure(cargo_test().args(end_to_end)));
}

/// Every released port still compiles. The one that needs no flash still passes its selftest, and so
/// does the one whose description must yield page tables.
fn test_released_boards(stages: &mut Stages, host: &HostFlag) -> Result<()> {
    let boards = Board::released()?;
    ensure!(!boards.is_empty(), "examples/released/boards has no board");
    for board in &boards {
        if board.description.flash.is_none() || board.name() == sme::BOARD {
            let rig = Rig::new(board, host)?;
            let name = format!("released {}: selftest", board.name());
            stages.run(&name, || rig.install(None).and_then(|()| selftest::passes(&rig)));
            continue;
        }
        for role in board.roles() {
            let name = format!("released {}: the {} compiles", board.name(), role.name());
            stages.command(&name, &mut board.check(role)?);
        }
    }
    Ok(())
}

fn is_small(rig: &Rig) -> Result<()> {
    let bytes = rig.board.output(build::IMAGE).metadata()?.len();
    eprintln!("the image has {bytes} bytes");
    let is_arm = rig.board.description.build.target.starts_with("aarch64");
    let is_fast = rig.board.description.build.rustflags.iter().any(|it| it == "-Copt-level=3");
    let max = match (is_fast, is_arm) {
        (true, _) => MAX_FAST_IMAGE_BYTES,
        (false, true) => MAX_ARM_IMAGE_BYTES,
        (false, false) => MAX_IMAGE_BYTES,
    };
    ensure!(bytes < max, "it must stay under {max}");
    Ok(())
}

fn holds_only_neutral_paths(rig: &Rig) -> Result<()> {
    let remap = PathRemap::of_this_machine()?;
    let programs = rig.board.roles().map(|role| format!("{}.bin", role.name()));
    for file in programs.chain([build::LINES.to_owned()]) {
        remap.check(&fs::read(rig.board.output(&file))?).context(file)?;
    }
    let lines = fs::read_to_string(rig.board.output(build::LINES))?;
    ensure!(lines.contains(" firmware/src/"), "the line table names no file of the firmware");
    Ok(())
}

/// Always of the whole workspace, so that every stage shares one build of the dependencies.
fn cargo_test() -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--quiet", "--locked", "--workspace", "--no-fail-fast"]);
    cargo.args(["--features", "forebay/mpi"]);
    cargo
}
