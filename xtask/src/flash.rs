//! `cargo xtask flash`: puts a firmware on a board.
//!
//! A board that boots is updated through the driver, which keeps the old image until the new one has
//! passed its trial. That holds for a released firmware of an older wire version too. Only a blank
//! board, or one that cannot boot, is written whole.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use forebay_shared::description::{self, Hardware};
use forebay_shared::flash::FlashSlotState;
use forebay_shared::flash::file::{self, Contents, Image, ImageFileError};

use crate::board::{Board, BoardFlag, Role};
use crate::host::HostFlag;
use crate::{build, process, workspace};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    host: HostFlag,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The flash of an emulated board [default: forebay/BOARD.img in the user's data folder]
    #[arg(long, value_name = "FILE")]
    pub flash: Option<PathBuf>,
    /// An image from `cargo xtask build` [default: build one now]
    #[arg(long, value_name = "FILE")]
    pub image: Option<PathBuf>,
    /// Write the whole flash, the bootloader included, whatever it holds
    #[arg(long)]
    pub erase: bool,
}

pub fn run(args: &Args) -> Result<()> {
    install(&args.board.open()?, &args.options, &args.host)
}

pub fn install(board: &Board, args: &Options, host: &HostFlag) -> Result<()> {
    let description = &board.description;
    let flash = args.flash.clone().unwrap_or_else(|| description::default_flash(board.name()));
    let source = match &args.image {
        Some(path) => path.clone(),
        None => build::build(board).map(|_| board.output(build::IMAGE))?,
    };
    let image = Image::open(&source).and_then(|image| image.check_for(description).and(Ok(image)));
    let image =
        image.with_context(|| format!("{} cannot go on {}", source.display(), board.name()))?;

    let update = |flag: &[&Path]| {
        let mut forebay = host.command(&board.file, "update");
        process::run_aloud(forebay.arg(&source).args(flag), process::DEADLINE)
    };
    match &description.hardware {
        Some(_) if args.flash.is_some() => bail!("--flash is for emulated boards"),
        Some(_) if description.flash.is_some() && !args.erase => {
            update(&[]).context("the update failed; a blank board needs --erase")?;
        }
        Some(hardware) => {
            ensure!(args.image.is_none(), "a flashing tool takes a fresh build: drop --image");
            run_tool(board, hardware)?;
        }
        None if !board.is_emulated() => {
            bail!("{} cannot be flashed: give it [qemu], [simulator] or [hardware]", board.name())
        }
        None => match (!args.erase).then(|| plan(board, &flash, &image)).transpose()? {
            Some(Work::Nothing) => eprintln!("{} holds this firmware already", flash.display()),
            Some(Work::Update) => update(&["--flash".as_ref(), &flash])?,
            Some(Work::Whole) | None => write_whole(board, &flash, &image)?,
        },
    }
    board.install_simulator(&flash)?;
    match fs::read(source.with_extension("lines")) {
        Ok(table) => workspace::write(&description::line_table(&flash), &table),
        // An image may travel alone. Its traps then give an address and no line.
        Err(_) => Ok(()),
    }
}

enum Work {
    Nothing,
    Update,
    Whole,
}

fn plan(board: &Board, flash: &Path, image: &Image) -> Result<Work> {
    if !flash.try_exists()? {
        return Ok(Work::Whole);
    }
    match Contents::open(flash).and_then(|held| held.check_for(&board.description).and(Ok(held))) {
        Ok(Contents::Flash(_, scan)) => match scan.newest(FlashSlotState::Confirmed) {
            Some(slot) if slot.header == image.header => Ok(Work::Nothing),
            _ => Ok(Work::Update),
        },
        Ok(Contents::Image(_)) => Ok(Work::Whole),
        Err(reason @ (ImageFileError::Outdated | ImageFileError::Unbootable)) => {
            eprintln!("{} cannot be updated: {reason}", flash.display());
            Ok(Work::Whole)
        }
        Err(reason) => bail!("{} is in the way: {reason}\n--erase overwrites it", flash.display()),
    }
}

fn write_whole(board: &Board, flash: &Path, image: &Image) -> Result<()> {
    let bytes = match &board.description.flash {
        Some(layout) => {
            build::whole_flash(layout, &board.compile(Role::Bootloader)?.raw, &image.to_bytes())?
        }
        None => image.to_bytes(),
    };
    let in_use = || format!("{} is in use: wait until its board stops", flash.display());
    let lock = flash.exists().then(|| file::lock(flash, true)).transpose();
    let lock = lock.with_context(|| format!("cannot write {}", flash.display()))?;
    let _held = lock.map(|held| held.with_context(in_use)).transpose()?;
    workspace::write(flash, &bytes)?;
    ensure!(fs::read(flash)? == bytes, "{} reads back wrong", flash.display());
    eprintln!("wrote {} {} to {}", board.name(), image.header.version(), flash.display());
    Ok(())
}

fn run_tool(board: &Board, hardware: &Hardware) -> Result<()> {
    let description = &board.description;
    let start = description.flash.as_ref().map_or(description.code().start, |it| it.start);
    let path = |file| board.output(file).display().to_string();
    let values = [
        ("{elf}", path("firmware.elf")),
        ("{raw}", path("firmware.bin")),
        ("{flash}", path(build::FLASH)),
        ("{address}", format!("{start:#x}")),
    ];
    let fill =
        |word: &String| values.iter().fold(word.clone(), |it, (key, to)| it.replace(key, to));
    let words: Vec<String> = hardware.flash_command.iter().map(fill).collect();
    eprintln!("running {}", words.join(" "));
    workspace::run(Command::new(&words[0]).args(&words[1..]))
}
