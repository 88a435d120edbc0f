//! The control block at the start of a board's memory, and the boot handshake that it carries.

use core::fmt::{self, Write};
use core::ops::RangeInclusive;
use core::panic::Location;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::ring::Line;
use super::words::{Words, copy_in};
use super::{BounceChannel, Capabilities, Command, Event, Producer, Ring};
use crate::flash::ImageHeader;

/// Raised with every change to the layout, the messages or the operations.
pub const WIRE_VERSION: u32 = 2;

/// The wire versions of the boards that this host can boot, describe and update. They share the
/// control block's layout, the descriptor and the messages of an update.
pub const UPDATABLE_WIRE_VERSIONS: RangeInclusive<u32> = 1..=WIRE_VERSION;

/// The version on a boot request. It does not follow [`WIRE_VERSION`]: the host writes the request
/// before the bootloader has chosen an image, and a firmware of version 1 reads no other.
const BOOT_REQUEST_VERSION: u32 = 1;

const PUBLISHED: u32 = u32::from_le_bytes(*b"FBAY");

/// A range of the board's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Region {
    /// Bytes from the start of the control block.
    pub offset: u64,
    /// Its size.
    pub bytes: u64,
}

impl Region {
    /// The offset just past the region.
    pub const fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes)
    }
}

/// Where the parts of a board's memory lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// Programs, the page table and the step.
    pub tables: Region,
    /// SRAM, then HBM.
    pub banks: [Region; 2],
}

impl Layout {
    /// Regions start on a multiple of this, so that direct reads can land in them.
    pub const ALIGN: u64 = 4096;

    /// Regions of these sizes, one after the other.
    pub const fn packed(table_bytes: u64, sram_bytes: u64, hbm_bytes: u64) -> Self {
        const fn after(before: u64, bytes: u64) -> Region {
            Region { offset: before.next_multiple_of(Layout::ALIGN), bytes }
        }
        let tables = after(size_of::<Control>() as u64, table_bytes);
        let sram = after(tables.end(), sram_bytes);
        Self { tables, banks: [sram, after(sram.end(), hbm_bytes)] }
    }

    /// Bytes from the start of the control block to the end of the last region.
    pub const fn bytes(&self) -> u64 {
        self.banks[1].end()
    }

    /// Whether the regions are aligned, in order, apart, and inside a memory of `bytes`.
    pub fn fits(&self, bytes: u64) -> bool {
        let mut free = size_of::<Control>() as u64;
        [self.tables, self.banks[0], self.banks[1]].iter().all(|region| {
            let apart = core::mem::replace(&mut free, region.end()) <= region.offset;
            apart && region.offset.is_multiple_of(Self::ALIGN) && region.end() <= bytes
        })
    }
}

/// What the host asks of a board whose memory it sizes: a simulated or an emulated one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BootRequest {
    /// The memory that the host has set up.
    pub layout: Layout,
    /// The cores that it has started.
    pub cores: u32,
    /// 1 if the cores are to keep out of HBM.
    pub staged: u32,
    /// The instruction set to use, as in a [`Descriptor`], or zeros for the best.
    pub kernels: [u8; 32],
}

impl BootRequest {
    /// A request for the board's best kernels.
    pub fn new(layout: Layout, cores: u32, staged: bool) -> Self {
        Self { layout, cores, staged: staged.into(), kernels: [0; 32] }
    }
}

/// What a board says of itself once it has booted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// Its memory.
    pub layout: Layout,
    /// The rate of its counter.
    pub ticks_per_second: u64,
    /// Its cores.
    pub cores: u32,
    /// 1 if its cores reach HBM only through the DMA engine.
    pub staged: u32,
    /// The board's name, padded with zeros.
    pub board: [u8; 32],
    /// The instruction set of its kernels, padded with zeros.
    pub kernels: [u8; 32],
}

impl Descriptor {
    /// A name as the descriptor holds it, cut short if need be.
    pub fn label(name: &str) -> [u8; 32] {
        core::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
    }

    /// The text of a name.
    pub fn text(label: &[u8]) -> &str {
        let valid = label.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        valid.split('\0').next().unwrap_or("")
    }
}

/// A record that one side writes once. The magic number and the version keep their place in every
/// release.
#[derive(Debug)]
#[repr(C, align(64))]
struct WriteOnce<const WORDS: usize> {
    magic: AtomicU32,
    version: AtomicU32,
    body: [AtomicU32; WORDS],
}

impl<const WORDS: usize> WriteOnce<WORDS> {
    fn publish<T: Pod>(&self, version: u32, record: &T) {
        const { assert!(size_of::<T>() <= 4 * WORDS) };
        copy_in(&self.body, record);
        self.version.store(version, Ordering::Relaxed);
        self.magic.store(PUBLISHED, Ordering::Release);
    }

    /// A record that every wire version writes alike, because a bootloader is never updated.
    fn read_lasting<T: Pod>(&self) -> Option<T> {
        (self.magic.load(Ordering::Acquire) == PUBLISHED).then(|| self.body.record(0))?
    }

    /// The record, or the other side's version if that is not among `versions`.
    fn read<T: Pod>(&self, versions: RangeInclusive<u32>) -> Option<Result<T, u32>> {
        (self.magic.load(Ordering::Acquire) == PUBLISHED).then_some(())?;
        match self.version.load(Ordering::Relaxed) {
            version if versions.contains(&version) => self.body.record(0).map(Ok),
            other => Some(Err(other)),
        }
    }
}

/// The message of a firmware that panicked or trapped.
#[derive(Clone, Copy, Debug)]
pub struct CrashReport {
    text: [u32; 126],
    length: usize,
}

impl CrashReport {
    /// What the firmware wrote.
    pub fn text(&self) -> &str {
        Descriptor::text(bytemuck::bytes_of(&self.text))
    }
}

impl Write for CrashReport {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let free = &mut bytemuck::bytes_of_mut(&mut self.text)[self.length..];
        let count = text.len().min(free.len());
        free[..count].copy_from_slice(&text.as_bytes()[..count]);
        self.length += count;
        Ok(())
    }
}

/// A line of the firmware's log, cut to fit an entry of its ring.
pub type LogLine = heapless::String<126>;

/// The start of a board's memory. It is atomics throughout, and all zeros or
/// [`reset`](Self::reset) before boot.
#[derive(Debug)]
#[repr(C)]
pub struct Control {
    descriptor: WriteOnce<62>,
    request: WriteOnce<62>,
    crash: WriteOnce<126>,
    image: WriteOnce<30>,
    heartbeat: Heartbeat,
    /// From the host to the device.
    pub commands: Ring<Command>,
    /// From the device to the host.
    pub events: Ring<Event>,
    /// From the device to the host. A line that finds it full is dropped.
    pub log: Ring<LogLine>,
    session: Line,
    served_session: Line,
    rings: Line,
    /// For HBM that the host cannot map.
    pub bounce: BounceChannel,
}

#[derive(Debug)]
#[repr(C, align(64))]
struct Heartbeat {
    count: AtomicU32,
    timeout_seconds: AtomicU32,
}

/// Far above the needs of a soft-float core at 1 MHz, so that every wait still ends.
const MAX_TIMEOUT_SECONDS: u32 = 6 * 3600;

/// The capabilities follow the descriptor in its record.
const CAPABILITIES_AT: usize = size_of::<Descriptor>() / 4;

const _: () = {
    assert!(4 * CAPABILITIES_AT + size_of::<Capabilities>() <= 4 * 62);
    assert!(core::mem::offset_of!(Control, descriptor) == 0);
    assert!(core::mem::offset_of!(Control, request) == 256);
    assert!(core::mem::offset_of!(Control, crash) == 512);
    assert!(core::mem::offset_of!(Control, image) == 1024);
    assert!(core::mem::offset_of!(Control, heartbeat) == 1152);
    assert!(core::mem::offset_of!(Control, commands) == 1216);
    assert!(core::mem::offset_of!(Control, events) == 2368);
    assert!(core::mem::offset_of!(Control, log) == 3520);
    assert!(core::mem::offset_of!(Control, session) == 4672);
    assert!(core::mem::offset_of!(Control, served_session) == 4736);
    assert!(core::mem::offset_of!(Control, rings) == 4800);
    assert!(size_of::<Descriptor>() == 128 && size_of::<BootRequest>() == 88);
    assert!(size_of::<Control>() == 4992);
};

impl Control {
    /// Device: forgets all but the boot request and the image, since RAM holds anything after a
    /// reset.
    pub fn reset(&self) {
        let words =
            [&self.descriptor.magic, &self.crash.magic, &self.session.0, &self.served_session.0];
        words.into_iter().for_each(|word| word.store(0, Ordering::Relaxed));
        self.commands.clear();
        self.events.clear();
        self.log.clear();
        self.bounce.clear();
    }

    /// Host: asks a board that outlives its hosts to drop what the last one left unfinished.
    pub fn open_session(&self, number: u32) {
        self.session.0.store(number, Ordering::Release);
    }

    /// The session that the host has asked for.
    pub fn session(&self) -> u32 {
        self.session.0.load(Ordering::Acquire)
    }

    /// Device: says that it is idle, and has dropped every command from before this session.
    pub fn serve_session(&self, number: u32) {
        self.served_session.0.store(number, Ordering::Release);
    }

    /// Host: the session that the device serves.
    pub fn served_session(&self) -> u32 {
        self.served_session.0.load(Ordering::Acquire)
    }

    /// Host: states the request, before the board starts.
    pub fn request_boot(&self, request: &BootRequest) {
        self.request.publish(BOOT_REQUEST_VERSION, request);
    }

    /// Device: the host's request, or its version if that is unknown.
    pub fn boot_request(&self) -> Option<Result<BootRequest, u32>> {
        self.request.read(BOOT_REQUEST_VERSION..=BOOT_REQUEST_VERSION)
    }

    /// Whoever loads the firmware: says which image that is.
    pub fn announce_image(&self, header: &ImageHeader) {
        self.image.publish(WIRE_VERSION, header);
    }

    /// Host: the image that runs, if its loader has said so.
    pub fn image(&self) -> Option<ImageHeader> {
        self.image.read_lasting()
    }

    /// Device: states what the board can do, before it announces it.
    pub fn state_capabilities(&self, capabilities: &Capabilities) {
        copy_in(&self.descriptor.body[CAPABILITIES_AT..], capabilities);
    }

    /// Host: what the board can do, once it has a descriptor of this wire version.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.descriptor()?.ok()?;
        self.descriptor.body[CAPABILITIES_AT..].record(0)
    }

    /// Device: states how long its heartbeat may stand still while it works, before it announces the
    /// board.
    pub fn state_timeout(&self, seconds: u32) {
        self.heartbeat.timeout_seconds.store(seconds, Ordering::Relaxed);
    }

    /// Host: that time, or zero without a descriptor of this wire version.
    pub fn stated_timeout(&self) -> Duration {
        let is_stated = matches!(self.descriptor(), Some(Ok(_)));
        let seconds =
            if is_stated { self.heartbeat.timeout_seconds.load(Ordering::Relaxed) } else { 0 };
        Duration::from_secs(seconds.min(MAX_TIMEOUT_SECONDS).into())
    }

    /// Device: announces the board.
    pub fn describe(&self, descriptor: &Descriptor) {
        self.descriptor.publish(WIRE_VERSION, descriptor);
    }

    /// Host: the descriptor once there is one, or the firmware's wire version if it is not ours.
    pub fn descriptor(&self) -> Option<Result<Descriptor, u32>> {
        self.descriptor.read(WIRE_VERSION..=WIRE_VERSION)
    }

    /// Host: as [`descriptor`](Self::descriptor), for any of the [`UPDATABLE_WIRE_VERSIONS`].
    pub fn updatable_descriptor(&self) -> Option<Result<Descriptor, u32>> {
        self.descriptor.read(UPDATABLE_WIRE_VERSIONS)
    }

    /// Device: shows that work goes on. Any change of the count will do.
    pub fn beat(&self, count: u32) {
        self.heartbeat.count.store(count, Ordering::Relaxed);
    }

    /// Host: the last count.
    pub fn heartbeat(&self) -> u32 {
        self.heartbeat.count.load(Ordering::Relaxed)
    }

    /// Device: logs a line. A long one loses its end, and a full ring the line: no core waits for a
    /// log.
    pub fn write_log(
        &self,
        producer: &mut Producer,
        place: &Location<'_>,
        line: fmt::Arguments<'_>,
    ) {
        let mut text = LogLine::new();
        let _ = write!(text, "{}:{}: {line}", place.file(), place.line());
        let _ = producer.push(&self.log, &text);
    }

    /// Device: counts a ring of the doorbell, for a host that has to poll.
    pub fn count_ring(&self, count: u32) {
        self.rings.0.store(count, Ordering::Release);
    }

    /// Host: the last count.
    pub fn rings(&self) -> u32 {
        self.rings.0.load(Ordering::Acquire)
    }

    /// Device: leaves the cause of the first panic or trap. It takes no lock, so any core may call
    /// it.
    pub fn report_crash(&self, cause: fmt::Arguments<'_>) {
        if self.crash().is_some() {
            return;
        }
        let mut report = CrashReport { text: [0; 126], length: 0 };
        // The writer cuts long text short and never fails.
        let _ = report.write_fmt(cause);
        self.crash.publish(WIRE_VERSION, &report.text);
    }

    /// Host: the cause of a panic or trap, if there was one.
    pub fn crash(&self) -> Option<CrashReport> {
        let text = self.crash.read_lasting()?;
        Some(CrashReport { text, length: size_of_val(&text) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_with_overlapping_or_outlying_regions_does_not_fit() {
        let layout = Layout::packed(100, 5000, 1 << 33);
        assert!(layout.fits(layout.bytes()));
        assert!(!layout.fits(layout.bytes() - 1));
        let mut overlapping = layout;
        overlapping.banks[1].offset -= Layout::ALIGN;
        assert!(!overlapping.fits(u64::MAX));
    }

    #[test]
    fn a_record_of_another_wire_version_gives_that_version() {
        let record =
            WriteOnce::<2> { magic: 0.into(), version: 0.into(), body: Default::default() };
        assert_eq!(record.read::<u32>(1..=2), None);
        record.publish(1, &7u32);
        assert_eq!(record.read::<u32>(1..=2), Some(Ok(7)));
        assert_eq!(record.read::<u32>(2..=2), Some(Err(1)));
        record.publish(3, &7u32);
        assert_eq!(record.read::<u32>(1..=2), Some(Err(3)));
    }
}
