//! Runs `forebay` in a Linux guest, on a PCI device whose memory a firmware outside serves.
//!
//! One QEMU runs the board with a file as its RAM. Another runs Debian's kernel, and shows the same
//! file as the BAR of an ivshmem device. The guest's results come back over its serial ports.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use forebay_shared::flash::file::Image;

use super::answer::read_floats;
use super::rig::Rig;
use super::tiny::Tiny;
use crate::install;
use crate::{build, process, workspace};

const INIT: &str = include_str!("guest.sh");
const MODULES: [&str; 2] = ["uio.ko", "uio_cif.ko"];

/// A process that ends with the test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn a_tiny_model_runs_through_pci_and_uio(rig: &Rig) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's `forebay` on x86-64");
    install::programs(&[("qemu-system-x86_64", "qemu-system-x86"), ("busybox", "busybox-static")])?;
    let kernel = install::guest_kernel()?;
    let tiny = Tiny::open("llama")?;
    let folder = rig.folder.path();
    let initramfs = initramfs(rig, &kernel, &tiny)?;
    let (_board, ram) = start_board(rig)?;

    let console = folder.join("console");
    let logits = folder.join("logits");
    let bar = rig.board.description.memory.shared.bytes;
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-nodefaults", "-display", "none", "-no-reboot", "-m", "384M", "-cpu", "max"]);
    qemu.arg("-kernel").arg(find(&kernel, "vmlinuz")?).arg("-initrd").arg(initramfs);
    qemu.args(["-append", &format!("console=ttyS0 quiet panic=-1 PROMPT={}", tiny.prompt())]);
    for port in [&console, &logits] {
        qemu.arg("-serial").arg(format!("file:{}", port.display()));
    }
    let backend =
        format!("memory-backend-file,id=bar,share=on,size={bar},mem-path={}", ram.display());
    qemu.args(["-object", &backend, "-device", "ivshmem-plain,memdev=bar,addr=4"]);
    process::run(&mut qemu)?.check()?;

    let said = String::from_utf8_lossy(&fs::read(console)?).into_owned();
    eprint!("{}", said.find("the guest").map_or(&*said, |start| &said[start..]));
    ensure!(said.contains("the guest passed"), "a command in the guest failed");
    let logits = read_floats(&logits)?;
    let (pci, uio) = logits.split_at(logits.len() / 2);
    ensure!(pci == uio, "the two transports give other logits");
    tiny.check(pci, "scalar")
}

/// Boots the board with no host, as hardware would. Also returns the file that is its RAM.
fn start_board(rig: &Rig) -> Result<(Running, PathBuf)> {
    let description = &rig.board.description;
    let qemu = description.qemu.as_ref().context("no [qemu]")?;
    let memory = description.memory;
    let path = rig.folder.path().join("ram");
    let bytes = qemu.ram_bytes(&memory, memory.shared.bytes);
    let ram = File::create(&path)?;
    ram.set_len(bytes)?;
    let image = Image::open(&rig.board.output(build::IMAGE))?;
    ram.write_all_at(&image.payload, memory.firmware.start - qemu.ram_start)?;
    let line = qemu.command_line(description, description.cores, &path.to_string_lossy(), bytes);
    Ok((Running(Command::new(&qemu.program).args(line).stdin(Stdio::null()).spawn()?), path))
}

/// Whether the board can be the far side of a BAR: its shared memory opens its RAM, and it polls.
pub fn suits(rig: &Rig) -> bool {
    let description = &rig.board.description;
    let shared = description.memory.shared;
    let qemu = description.qemu.as_ref();
    qemu.is_some_and(|qemu| qemu.ram_start == shared.start)
        && shared.bytes.is_power_of_two()
        && description.flash.is_none()
}

fn initramfs(rig: &Rig, kernel: &Path, tiny: &Tiny) -> Result<PathBuf> {
    let root = rig.folder.path().join("root");
    let add = |from: &Path, to: &str| {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().unwrap_or(&root))?;
        fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))
    };
    let busybox = install::on_path("busybox").context("busybox is missing")?;
    for (program, to) in [(&rig.host.program()?, "bin/forebay"), (&busybox, "bin/busybox")] {
        add(program, to)?;
        let libraries = Command::new("ldd").arg(program).output()?.stdout;
        for library in String::from_utf8(libraries)?.split_whitespace() {
            if library.starts_with('/') {
                add(library.as_ref(), library)?;
            }
        }
    }
    for module in MODULES {
        add(&find(kernel, module)?, module)?;
    }
    for file in ["config.json", "model.safetensors"] {
        add(&tiny.folder.join(file), &format!("model/{file}"))?;
    }
    fs::write(root.join("init"), INIT)?;
    let pack = "chmod +x init && find . | busybox cpio -o -H newc >../initramfs";
    workspace::run(Command::new("sh").args(["-c", pack]).current_dir(&root))?;
    Ok(root.with_file_name("initramfs"))
}

/// The file under `folder` whose name starts with `name`.
fn find(folder: &Path, name: &str) -> Result<PathBuf> {
    let found =
        process::run(Command::new("find").arg(folder).args(["-name", &format!("{name}*")]))?;
    Ok(found.stdout.lines().next().with_context(|| format!("the kernel has no {name}"))?.into())
}
