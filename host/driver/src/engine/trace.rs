//! Writes steps, kernels, stalls and transfers on one timeline, in the JSON form of Chrome's Trace
//! Event Format. Each step is written as it ends, so a long run's trace takes no memory.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use forebay_shared::program::{ExpertSet, Op, PageId};

use crate::pager::DiskTransfer;

const STEPS: usize = 1;
const KERNELS: usize = 2;
const STALLS: usize = 3;
/// Transfers overlap, so they take as many tracks from here on as are in flight.
const DISK: usize = 4;

/// The board's wait for a page, from its page fault on.
struct Stall {
    page: PageId,
    since: Instant,
    until: Instant,
}

/// The experts that the router of an MoE layer chose.
struct Routing {
    layer: PageId,
    experts: ExpertSet,
    reported: Instant,
}

/// One chip's events.
pub(super) struct Trace {
    out: Vec<u8>,
    chip: usize,
    origin: Instant,
    /// The page that the board waits for, and since when.
    awaited: Option<(PageId, Instant)>,
    stalls: Vec<Stall>,
    routings: Vec<Routing>,
    /// When each of the disk's tracks comes free.
    disk_tracks: Vec<Instant>,
}

/// What a trace file starts and ends with. Each chip's events go between.
pub(super) const OPENING: &str =
    r#"{"traceEvents":[{"ph":"M","pid":0,"name":"process_name","args":{"name":"forebay"}}"#;
pub(super) const CLOSING: &str = "\n]}\n";

impl Trace {
    pub fn new(chip: usize, origin: Instant) -> io::Result<Self> {
        let mut trace = Self {
            out: Vec::new(),
            chip,
            origin,
            awaited: None,
            stalls: Vec::new(),
            routings: Vec::new(),
            disk_tracks: Vec::new(),
        };
        let fields = format_args!(r#""name":"process_name","args":{{"name":"chip {chip}"}}"#);
        write!(trace.out, ",\n{{\"ph\":\"M\",\"pid\":{},{fields}}}", chip + 1)?;
        for (track, name) in [(STEPS, "steps"), (KERNELS, "kernels"), (STALLS, "faults and stalls")]
        {
            trace.name_track(track, name)?;
        }
        Ok(trace)
    }

    pub fn fault(&mut self, page: PageId) {
        self.end_stall_if(|_| true);
        self.awaited = Some((page, Instant::now()));
    }

    pub fn experts(&mut self, layer: PageId, experts: ExpertSet) {
        self.routings.push(Routing { layer, experts, reported: Instant::now() });
    }

    pub fn end_stall_if(&mut self, has_arrived: impl FnOnce(PageId) -> bool) {
        if let Some((page, since)) = self.awaited.take_if(|(page, _)| has_arrived(*page)) {
            self.stalls.push(Stall { page, since, until: Instant::now() });
        }
    }

    /// `ops` come with the microseconds from the step's start to theirs.
    pub fn step(
        &mut self,
        started: Instant,
        length: Duration,
        rows: usize,
        ops: impl Iterator<Item = (Op, u32)>,
        transfers: &[DiskTransfer],
    ) -> io::Result<()> {
        self.span(STEPS, "step", started, length, ("rows", rows as u64))?;
        let mut ops =
            ops.map(|(op, micros)| (op, Duration::from_micros(micros.into()))).zip(0..).peekable();
        while let Some(((op, start), index)) = ops.next() {
            let end = ops.peek().map_or(length, |((_, next), _)| *next);
            self.span(
                KERNELS,
                op.name(),
                started + start,
                end.saturating_sub(start),
                ("op", index),
            )?;
        }
        self.end_stall_if(|_| true);
        for Stall { page, since, until } in std::mem::take(&mut self.stalls) {
            self.span(STALLS, "fault", since, until - since, ("page", page.0.into()))?;
        }
        for Routing { layer: PageId(layer), experts, reported } in
            std::mem::take(&mut self.routings)
        {
            let time = (reported - self.origin).as_micros();
            let chosen = Vec::from_iter(experts.iter());
            let fields =
                format_args!(r#""ts":{time},"args":{{"layer":{layer},"chosen":{chosen:?}}}"#);
            write!(
                self.out,
                ",\n{{\"ph\":\"i\",\"pid\":{},\"tid\":{STALLS},\"name\":\"experts\",{fields}}}",
                self.chip + 1
            )?;
        }
        for &DiskTransfer { page, is_write, bytes, started, ended } in transfers {
            let track = self.disk_track(started, ended)?;
            let verb = if is_write { "write" } else { "read" };
            self.span(
                track,
                &format!("{verb} page {}", page.0),
                started,
                ended - started,
                ("bytes", bytes),
            )?;
        }
        Ok(())
    }

    /// The events since the last call.
    pub fn take_text(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }

    fn disk_track(&mut self, started: Instant, ended: Instant) -> io::Result<usize> {
        let index = self.disk_tracks.iter().take_while(|&&free| free > started).count();
        if index == self.disk_tracks.len() {
            self.disk_tracks.push(ended);
            self.name_track(DISK + index, &format!("disk {index}"))?;
        }
        self.disk_tracks[index] = ended;
        Ok(DISK + index)
    }

    fn name_track(&mut self, track: usize, name: &str) -> io::Result<()> {
        let fields = format_args!(r#""name":"thread_name","args":{{"name":"{name}"}}"#);
        write!(self.out, ",\n{{\"ph\":\"M\",\"pid\":{},\"tid\":{track},{fields}}}", self.chip + 1)
    }

    fn span(
        &mut self,
        track: usize,
        name: &str,
        start: Instant,
        length: Duration,
        (key, value): (&str, u64),
    ) -> io::Result<()> {
        let start = (start - self.origin).as_micros();
        let length = length.as_micros();
        let fields = format_args!(
            r#""name":"{name}","ts":{start},"dur":{length},"args":{{"{key}":{value}}}"#
        );
        write!(self.out, ",\n{{\"ph\":\"X\",\"pid\":{},\"tid\":{track},{fields}}}", self.chip + 1)
    }
}
