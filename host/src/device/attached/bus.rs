//! Finds a device's memory through sysfs or UIO, which need no kernel module of ours.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const UIO_DEVICES: &str = "/sys/class/uio";

/// `IORESOURCE_MEM`, among the flags of a PCI resource.
const IS_MEMORY: u64 = 0x200;
const BARS: usize = 6;

/// Where a device is.
#[derive(Clone, Debug)]
pub(super) enum Address {
    /// Its folder in sysfs.
    Pci(PathBuf),
    /// Its node.
    Uio(PathBuf),
}

/// The part of a file that maps a device's largest memory.
pub(super) struct Window {
    pub path: PathBuf,
    pub offset: u64,
    pub bytes: u64,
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

    pub fn window(&self) -> io::Result<Window> {
        let sizes = match self {
            Self::Pci(folder) => bar_sizes(&read(&folder.join("resource"))?),
            Self::Uio(node) => {
                let real = node.canonicalize().map_err(blame(node))?;
                let maps = Path::new(UIO_DEVICES).join(real.file_name().unwrap_or_default());
                let size = |map| read(&maps.join(format!("maps/map{map}/size"))).ok();
                (0..).map_while(size).map(|text| hex(text.trim()).unwrap_or(0)).collect()
            }
        };
        let largest = (0..).zip(sizes).filter(|&(_, bytes)| bytes > 0).max_by_key(|&(_, it)| it);
        let (index, bytes) = largest.ok_or_else(|| io::Error::other("it has no memory to map"))?;
        Ok(match self {
            Self::Pci(folder) => {
                Window { path: folder.join(format!("resource{index}")), offset: 0, bytes }
            }
            Self::Uio(node) => {
                Window { path: node.clone(), offset: index * crate::os::page_bytes(), bytes }
            }
        })
    }

    /// Has a PCI device answer to its addresses, if no driver has seen to that.
    pub fn enable(&self) -> io::Result<()> {
        let Self::Pci(folder) = self else { return Ok(()) };
        let switch = folder.join("enable");
        if read(&switch)?.trim() == "0" {
            fs::write(&switch, "1").map_err(blame(&switch))?;
        }
        Ok(())
    }

    /// The interrupt of a UIO device that has one. sysfs gives a PCI device none.
    pub fn interrupt(&self, opened: &File) -> Option<Interrupt> {
        let Self::Uio(_) = self else { return None };
        let interrupt = Interrupt(opened.try_clone().ok()?);
        // A driver that never masks its interrupt has no way to unmask it either.
        let unmasked = interrupt.unmask().map_err(|error| error.raw_os_error());
        matches!(unmasked, Ok(()) | Err(Some(libc::ENOSYS))).then_some(interrupt)
    }
}

/// A UIO node, which can be read once its device has interrupted.
pub(super) struct Interrupt(pub File);

impl Interrupt {
    /// Takes the interrupt that has come, and lets the next one through.
    pub fn acknowledge(&self) -> io::Result<()> {
        (&self.0).read_exact(&mut [0; 4])?;
        // If that fails, the watcher's timeout finds the next ring.
        let _ = self.unmask();
        Ok(())
    }

    fn unmask(&self) -> io::Result<()> {
        (&self.0).write_all(&1u32.to_ne_bytes())
    }
}

/// Each line of `resource` gives a BAR's first and last address, and its flags.
fn bar_sizes(resource: &str) -> Vec<u64> {
    let size = |line: &str| match line.split_whitespace().map(hex).collect::<Option<Vec<_>>>()?[..]
    {
        [first, last, flags] if flags & IS_MEMORY != 0 => last.checked_sub(first)?.checked_add(1),
        _ => None,
    };
    resource.lines().take(BARS).map(|line| size(line).unwrap_or(0)).collect()
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(blame(path))
}

pub(super) fn blame(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
