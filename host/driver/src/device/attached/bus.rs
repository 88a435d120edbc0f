//! Finds a device's BAR and interrupt through sysfs or UIO, which need no kernel module of ours.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use forebay_os::page_bytes;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const UIO_DEVICES: &str = "/sys/class/uio";

/// `IORESOURCE_MEM`, among the flags of a PCI resource.
const IS_MEMORY: u64 = 0x200;
const BARS: usize = 6;

/// The upper byte of a PCI device's command register, and the Interrupt Disable bit in it.
const UPPER_COMMAND: u64 = 5;
const INTERRUPT_DISABLE: u8 = 1 << 2;

/// Where a device is.
#[derive(Clone, Debug)]
pub(super) enum Address {
    /// Its folder in sysfs.
    Pci(PathBuf),
    /// Its node.
    Uio(PathBuf),
}

/// The part of a file that maps a device's largest memory.
pub(super) struct BarMapping {
    pub path: PathBuf,
    pub offset: u64,
    /// A mapping starts on a page, and the memory this many bytes into it.
    pub page_offset: u64,
    pub bytes: u64,
}

/// A BAR or a UIO map, in the terms of [`BarMapping`].
#[derive(Debug, Default, PartialEq)]
struct Memory {
    page_offset: u64,
    bytes: u64,
}

impl Address {
    /// `pci:0000:01:00.0`, `pci:01:00.0` or `uio:uio0`; or either prefix and a whole path.
    pub fn parse(name: &str) -> Option<Self> {
        match name.split_once(':')? {
            ("pci", path) if path.starts_with('/') => Some(Self::Pci(path.into())),
            ("pci", address) => {
                let domain = if address.matches(':').count() == 1 { "0000:" } else { "" };
                let address = format!("{domain}{}", address.to_lowercase());
                Some(Self::Pci(Path::new(PCI_DEVICES).join(address)))
            }
            ("uio", node) => Some(Self::Uio(Path::new("/dev").join(node))),
            _ => None,
        }
    }

    pub fn bar_mapping(&self) -> io::Result<BarMapping> {
        let memories = match self {
            Self::Pci(folder) => bars(&read(&folder.join("resource"))?, page_bytes()),
            Self::Uio(node) => maps(&uio_folder(node)?),
        };
        let largest =
            (0..).zip(memories).filter(|(_, it)| it.bytes > 0).max_by_key(|(_, it)| it.bytes);
        let (index, Memory { page_offset, bytes }) =
            largest.ok_or_else(|| io::Error::other("it has no memory to map"))?;
        let (path, offset) = match self {
            Self::Pci(folder) => (folder.join(format!("resource{index}")), 0),
            Self::Uio(node) => (node.clone(), index * page_bytes()),
        };
        Ok(BarMapping { path, offset, page_offset, bytes })
    }

    /// Has a PCI device answer to its addresses, if no driver has seen to that.
    pub fn enable(&self) -> io::Result<()> {
        let Self::Pci(folder) = self else { return Ok(()) };
        let switch = folder.join("enable");
        if read(&switch)?.trim() == "0" {
            fs::write(&switch, "1").map_err(path_error(&switch))?;
        }
        Ok(())
    }

    /// The interrupt of a UIO device that has one. sysfs gives a PCI device none.
    pub fn interrupt(&self, opened: &File) -> Option<Interrupt> {
        let Self::Uio(node) = self else { return None };
        Interrupt::new(opened.try_clone().ok()?, &uio_folder(node).ok()?)
    }
}

pub(super) struct Interrupt {
    /// Can be read once its device has interrupted.
    pub node: File,
    /// The device's PCI configuration space, if the interrupt is unmasked there.
    config: Option<File>,
}

impl Interrupt {
    /// `None` if the interrupt cannot be let through, so that the board has to be polled.
    fn new(node: File, folder: &Path) -> Option<Self> {
        // This driver masks each interrupt in the command register, and leaves it to us to undo
        // that ("Generic PCI UIO driver" in the kernel's UIO HOWTO).
        let is_generic = read(&folder.join("name")).is_ok_and(|it| it.trim() == "uio_pci_generic");
        let open = || File::options().read(true).write(true).open(folder.join("device/config"));
        let interrupt = Self { node, config: is_generic.then(open).transpose().ok()? };
        // Any other driver that has no way to unmask its interrupt is taken never to mask it.
        let unmasked = interrupt.unmask().map_err(|error| error.raw_os_error());
        matches!(unmasked, Ok(()) | Err(Some(libc::ENOSYS))).then_some(interrupt)
    }

    /// Takes the interrupt that has come, and lets the next one through.
    pub fn acknowledge(&self) -> io::Result<()> {
        (&self.node).read_exact(&mut [0; 4])?;
        // If that fails, the watcher's timeout finds the next ring.
        let _ = self.unmask();
        Ok(())
    }

    fn unmask(&self) -> io::Result<()> {
        if let Some(config) = &self.config {
            let mut command = [0];
            config.read_exact_at(&mut command, UPPER_COMMAND)?;
            config.write_all_at(&[command[0] & !INTERRUPT_DISABLE], UPPER_COMMAND)?;
        }
        // This also tells a device with no interrupt, by `EIO`.
        (&self.node).write_all(&1u32.to_ne_bytes())
    }
}

/// Each line of `resource` gives a BAR's first and last address, and its flags.
fn bars(resource: &str, page_bytes: u64) -> Vec<Memory> {
    let bar = |line: &str| match line.split_whitespace().map(hex).collect::<Option<Vec<_>>>()?[..] {
        [first, last, flags] if flags & IS_MEMORY != 0 => {
            let bytes = last.checked_add(1)?.checked_sub(first)?;
            Some(Memory { page_offset: first % page_bytes, bytes })
        }
        _ => None,
    };
    resource.lines().take(BARS).map(|line| bar(line).unwrap_or_default()).collect()
}

/// A map's `offset` is to be added to what `mmap` returns ("How UIO works" in the UIO HOWTO). The
/// generic drivers count it in `size`.
fn maps(folder: &Path) -> Vec<Memory> {
    let map = |index: usize| {
        let number = |name: &str| {
            let text = read(&folder.join(format!("maps/map{index}/{name}"))).ok()?;
            Some(hex(text.trim()).unwrap_or(0))
        };
        let page_offset = number("offset").unwrap_or(0);
        Some(Memory { page_offset, bytes: number("size")?.saturating_sub(page_offset) })
    };
    (0..).map_while(map).collect()
}

/// The folder in sysfs of a UIO node.
fn uio_folder(node: &Path) -> io::Result<PathBuf> {
    let real = node.canonicalize().map_err(path_error(node))?;
    Ok(Path::new(UIO_DEVICES).join(real.file_name().unwrap_or_default()))
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(path_error(path))
}

pub(super) fn path_error(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sysfs(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        folder
    }

    #[test]
    fn a_bar_may_start_inside_a_page() {
        let found = bars("0xe0008000 0xe000ffff 0x40200\n0x1000 0x10ff 0x40101\n", 64 << 10);
        assert_eq!(found, [Memory { page_offset: 0x8000, bytes: 0x8000 }, Memory::default()]);
        let folder = sysfs(&[("maps/map0/size", b"0x20000\n"), ("maps/map0/offset", b"0x1000\n")]);
        assert_eq!(maps(folder.path()), [Memory { page_offset: 0x1000, bytes: 0x1f000 }]);
    }

    #[test]
    fn the_generic_pci_driver_is_unmasked_in_the_command_register_after_each_interrupt() {
        let masked = [0, 0, 0, 0, 0x06, 0x05];
        let folder = sysfs(&[("name", b"uio_pci_generic\n"), ("device/config", &masked)]);
        let config = folder.path().join("device/config");
        let node = || File::options().read(true).write(true).open("/dev/zero").unwrap();

        let interrupt = Interrupt::new(node(), folder.path()).unwrap();
        assert_eq!(fs::read(&config).unwrap(), [0, 0, 0, 0, 0x06, 0x01]);
        fs::write(&config, masked).unwrap();
        interrupt.acknowledge().unwrap();
        assert_eq!(fs::read(&config).unwrap(), [0, 0, 0, 0, 0x06, 0x01]);

        fs::remove_file(&config).unwrap();
        assert!(Interrupt::new(node(), folder.path()).is_none());
    }
}
