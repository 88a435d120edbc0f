//! Updates of an emulated board's flash: good ones, bad ones, and ones that lose power.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use forebay_shared::device::WIRE_VERSION;
use forebay_shared::flash::file::{Contents, Image};
use forebay_shared::flash::{ImageHeader, Target};
use serde_json::Value;

use super::rig::Rig;
use super::tiny::Tiny;
use crate::{build, process, workspace};

/// An image, saved in the rig's folder.
struct Release {
    file: PathBuf,
    checksum: u32,
}

impl Release {
    /// The board's firmware with a few bytes more, which tell it from the others.
    fn working(rig: &Rig, version: &str) -> Result<Self> {
        let built = Image::open(&rig.board.output(build::IMAGE))?;
        let payload = [&built.payload, version.as_bytes()].concat();
        Self::new(rig, &rig.board.description.target(), version, payload)
    }

    fn new(rig: &Rig, target: &Target, version: &str, payload: Vec<u8>) -> Result<Self> {
        let image = Image { header: ImageHeader::new(target, version, &payload), payload };
        let file = rig.folder.path().join(format!("{version}.img"));
        fs::write(&file, image.to_bytes())?;
        Ok(Self { file, checksum: image.header.payload_checksum })
    }

    fn open(file: PathBuf) -> Result<Self> {
        Ok(Self { checksum: Image::open(&file)?.header.payload_checksum, file })
    }

    fn update(&self, rig: &Rig) -> Command {
        let mut update = rig.command("update");
        update.arg(&self.file);
        update
    }

    fn is_refused(&self, rig: &Rig, words: &str) -> Result<()> {
        let before = booted(rig)?;
        fails_with(&mut self.update(rig), words)?;
        ensure!(booted(rig)? == before, "the board boots another image");
        Ok(())
    }
}

fn fails_with(command: &mut Command, words: &str) -> Result<()> {
    let ended = process::run(command)?;
    let is_clear = ended.status.code() == Some(1) && ended.stderr.contains(words);
    ensure!(is_clear, "`{words}` was expected, and not {}: {}", ended.status, ended.stderr);
    Ok(())
}

fn shows(command: &mut Command, parts: &[&str]) -> Result<()> {
    let shown = process::run(command)?.stdout;
    ensure!(parts.iter().all(|it| shown.contains(it)), "{parts:?} are not all in\n{shown}");
    Ok(())
}

/// The checksum of the image that the board boots into.
fn booted(rig: &Rig) -> Result<u32> {
    let report: Value = process::run(rig.command("devices").arg("--json"))?.json()?;
    let checksum = report["boards"][0]["firmware"]["checksum"].as_u64();
    Ok(checksum.context("the board names no image")? as u32)
}

pub fn a_good_image_is_kept_and_a_bad_one_is_not(rig: &Rig) -> Result<()> {
    let flash = rig.flash().context("no flash")?;
    let target = rig.board.description.target();
    for version in ["in-slot-b", "in-slot-a"] {
        let release = Release::working(rig, version)?;
        rig.install(Some(release.file))?;
        ensure!(booted(rig)? == release.checksum, "the board does not boot {version}");
    }
    let foreign = Target { board: "another-board", ..target.clone() };
    Release::new(rig, &foreign, "foreign", vec![0; 64])?.is_refused(rig, "another-board")?;
    // Zeros are an illegal instruction on every architecture here.
    Release::new(rig, &target, "broken", vec![0; 64])?.is_refused(rig, "gone back to")?;

    let lines = ["slot A  confirmed", "in-slot-a", "slot B  rejected", "broken", "boots   slot A"];
    shows(rig.host.verb("inspect").arg(flash), &lines)
}

/// Where the board's bootloader and image of wire version 1 are kept, as they were released.
fn release_folder(rig: &Rig) -> PathBuf {
    workspace::root().join("examples/released/firmware").join(rig.board.name())
}

pub fn has_release(rig: &Rig) -> bool {
    release_folder(rig).is_dir()
}

/// From the released flash through a failed trial to today's image, and back. The released
/// bootloader boots them all.
pub fn the_released_firmware_takes_an_update(rig: &Rig) -> Result<()> {
    let rig = &Rig::new(rig.board, rig.host)?;
    let flash = rig.flash().context("no flash")?;
    let layout = rig.board.description.flash.as_ref().context("no flash")?;
    let bootloader = fs::read(release_folder(rig).join("bootloader.bin"))?;
    let released = Release::open(release_folder(rig).join(build::IMAGE))?;
    fs::write(&flash, build::whole_flash(layout, &bootloader, &fs::read(&released.file)?)?)?;
    let inspect = |file: &Path, parts: &[&str]| shows(rig.host.verb("inspect").arg(file), parts);
    let tiny = Tiny::open("llama")?;
    let runs_no_model = || {
        let mut run = rig.command("run");
        run.arg(&tiny.folder).args(["--tokens", "1"]);
        fails_with(&mut run, "update its firmware")
    };

    inspect(&released.file, &["wire version 1"])?;
    inspect(&flash, &["slot A  confirmed", "wire version 1", "slot B  empty"])?;
    shows(&mut rig.command("devices"), &["not ready", "kernels", "speaks wire version 1"])?;
    runs_no_model()?;

    let broken = Release::new(rig, &rig.board.description.target(), "broken", vec![0; 64])?;
    broken.is_refused(rig, "gone back to firmware 0.1.0 of wire version 1")?;

    let today = Release::open(rig.board.output(build::IMAGE))?;
    rig.install(Some(today.file))?;
    ensure!(booted(rig)? == today.checksum, "the board does not boot today's image");
    let wire = format!("wire version {WIRE_VERSION}");
    inspect(&flash, &["wire version 1", "slot B  confirmed", &wire, "boots   slot B"])?;
    ensure!(fs::read(&flash)?.starts_with(&bootloader), "the bootloader was overwritten");
    tiny.run(rig.command("run"), &[])?;

    process::run(&mut released.update(rig))?.check()?;
    ensure!(booted(rig)? == released.checksum, "the board does not go back to the release");
    runs_no_model()
}

/// Each kill falls at a random moment of its own share of the time that an update takes.
pub fn a_killed_update_leaves_the_old_or_the_new_image(rig: &Rig, kills: u32) -> Result<()> {
    let flash = rig.flash().context("no flash")?;
    let old = Release::working(rig, "old")?;
    let new = Release::working(rig, "new")?;
    process::run(&mut old.update(rig))?.check()?;
    let before = fs::read(&flash)?;
    let started = Instant::now();
    process::run(&mut new.update(rig))?.check()?;
    let length = started.elapsed();
    let mut endings = BTreeMap::<String, u32>::new();

    for kill in 0..kills {
        // In place: truncating starts a write-back, which QEMU's own writes may have to wait for.
        fs::File::options().write(true).open(&flash)?.write_all(&before)?;
        let random =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(kill) as f64 / u64::MAX as f64;
        let moment = length.mul_f64((f64::from(kill) + random) / f64::from(kills));
        let mut update = new.update(rig).stderr(Stdio::null()).spawn()?;
        thread::sleep(moment);
        // The kernel kills QEMU with its parent, and that ends its lock on the flash.
        update.kill()?;
        update.wait()?;
        fs::File::open(&flash)?.lock()?;

        let left = slots(&flash)?;
        let image = booted(rig)?;
        let image =
            [(old.checksum, "old"), (new.checksum, "new")].into_iter().find(|it| it.0 == image);
        let (_, image) = image.with_context(|| format!("a third image boots after {moment:?}"))?;
        *endings.entry(format!("{left}, booted the {image} image")).or_default() += 1;
        process::run(&mut new.update(rig))?.check()?;
        ensure!(booted(rig)? == new.checksum, "no update works after a kill at {moment:?}");
    }
    endings.iter().for_each(|(ending, count)| eprintln!("{count:>4} times: {ending}"));
    Ok(())
}

fn slots(flash: &Path) -> Result<String> {
    let Contents::Flash(_, scan) = Contents::open(flash)? else { bail!("it is no flash now") };
    let states = scan.0.map(|slot| slot.map_or("Unsealed".into(), |it| format!("{:?}", it.state)));
    Ok(states.join(" and "))
}
