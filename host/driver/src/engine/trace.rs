//! Writes steps, operations, cores, waits and disk transfers on one timeline, in the JSON form of
//! Chrome's Trace Event Format. Each step is written as it ends, event by event, so only that
//! step's spans are held.

use std::collections::HashSet;
use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use forebay_shared::device::{Activity, TimedSpan};
use forebay_shared::program::{ExpertSet, PageId};

use super::profile::{Labels, TimedOp};
use crate::pager::DiskTransfer;

/// A row of the timeline.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Track {
    Steps,
    Kernels,
    Stalls,
    /// Transfers overlap, so they take as many tracks as are in flight.
    Disk(u64),
    Core(u64),
    /// Each core's waits, which may overlap another's.
    Dma(u64),
    Engine(u64),
}

impl Track {
    fn id(self) -> u64 {
        match self {
            Self::Steps => 1,
            Self::Kernels => 2,
            Self::Stalls => 3,
            Self::Disk(index) => 4 + index,
            Self::Core(core) => 10_000 + core,
            Self::Dma(core) => 20_000 + core,
            Self::Engine(core) => 30_000 + core,
        }
    }
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps => f.write_str("steps"),
            Self::Kernels => f.write_str("kernels"),
            Self::Stalls => f.write_str("faults and stalls"),
            Self::Disk(index) => write!(f, "disk {index}"),
            Self::Core(core) => write!(f, "core {core}"),
            Self::Dma(core) => write!(f, "DMA, core {core}"),
            Self::Engine(core) => write!(f, "matrix engine, core {core}"),
        }
    }
}

/// A JSON string. A tensor's name comes from a checkpoint, and may hold anything.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|letter| match letter {
            '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", u32::from(letter)),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}

/// Microseconds from the trace's start.
type Micros = std::ops::Range<f64>;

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

/// A step that has ended.
pub(super) struct TracedStep<'a> {
    /// When the host sent it, which stands for the zero of its spans.
    pub started: Instant,
    pub length: Duration,
    pub ticks_per_second: u64,
    pub rows: usize,
    pub ops: &'a [TimedOp<'a>],
    pub transfers: &'a [DiskTransfer],
    pub labels: &'a Labels,
}

/// Where the events of all chips go.
pub(super) type TraceOutput = Arc<Mutex<Box<dyn Write + Send>>>;

/// One chip's events.
pub(super) struct Trace {
    out: TraceOutput,
    process: usize,
    origin: Instant,
    named_tracks: HashSet<Track>,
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
    pub fn new(chip: usize, origin: Instant, out: TraceOutput) -> io::Result<Self> {
        let mut trace = Self {
            out,
            process: chip + 1,
            origin,
            named_tracks: HashSet::new(),
            awaited: None,
            stalls: Vec::new(),
            routings: Vec::new(),
            disk_tracks: Vec::new(),
        };
        trace.event('M', "process_name", format_args!(r#""args":{{"name":"chip {chip}"}}"#))?;
        for track in [Track::Steps, Track::Kernels, Track::Stalls] {
            trace.open(track)?;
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

    pub fn step(&mut self, step: &TracedStep<'_>) -> io::Result<()> {
        let start = self.micros(step.started);
        let time = start..start + 1e6 * step.length.as_secs_f64();
        self.span(Track::Steps, "step", time, format_args!(r#""rows":{}"#, step.rows))?;
        for op in step.ops {
            op.spans.iter().try_for_each(|span| self.board_span(step, op, span))?;
        }
        self.end_stall_if(|_| true);
        for Stall { page, since, until } in std::mem::take(&mut self.stalls) {
            let tensor = Quoted(step.labels.of_page(page));
            let time = self.micros(since)..self.micros(until);
            let args = format_args!(r#""page":{},"tensor":{tensor}"#, page.0);
            self.span(Track::Stalls, "fault", time, args)?;
        }
        for Routing { layer, experts, reported } in std::mem::take(&mut self.routings) {
            let track = Track::Stalls.id();
            let time = self.micros(reported);
            let tensor = Quoted(step.labels.of_page(layer));
            let chosen = Vec::from_iter(experts.iter());
            let args = format_args!(r#""layer":{},"tensor":{tensor},"chosen":{chosen:?}"#, layer.0);
            let fields = format_args!(r#""tid":{track},"ts":{time:.3},"args":{{{args}}}"#);
            self.event('i', "experts", fields)?;
        }
        for &DiskTransfer { page, is_write, bytes, started, ended } in step.transfers {
            let track = self.disk_track(started, ended);
            let name = format!("{} page {}", if is_write { "write" } else { "read" }, page.0);
            let tensor = Quoted(step.labels.of_page(page));
            let time = self.micros(started)..self.micros(ended);
            self.span(track, &name, time, format_args!(r#""bytes":{bytes},"tensor":{tensor}"#))?;
        }
        Ok(())
    }

    fn board_span(
        &mut self,
        step: &TracedStep<'_>,
        TimedOp { label, cost, .. }: &TimedOp<'_>,
        span: &TimedSpan,
    ) -> io::Result<()> {
        let micros = |ticks: u64| 1e6 * ticks as f64 / step.ticks_per_second as f64;
        let zero = self.micros(step.started);
        let time = zero + micros(span.start)..zero + micros(span.end);
        let counted = micros(span.ticks);
        let op = span.op;
        let (track, key) = match span.activity {
            Activity::CORE => (Track::Core(span.core), "busy_us"),
            Activity::DMA => (Track::Dma(span.core), "wait_us"),
            Activity::ENGINE => (Track::Engine(span.core), "wait_us"),
            _ => {
                let args = format_args!(
                    r#""op":{op},"layer":"{}","tensor":{},"output":{},"bytes":{},"multiply_adds":{},"page_wait_us":{counted:.3}"#,
                    label.layer,
                    Quoted(&label.tensor),
                    Quoted(&label.output),
                    cost.bytes,
                    cost.multiply_adds
                );
                return self.span(Track::Kernels, label.kind, time, args);
            }
        };
        let name = format!("{} {}", label.kind, label.tensor);
        self.span(track, &name, time, format_args!(r#""op":{op},"{key}":{counted:.3}"#))
    }

    fn micros(&self, instant: Instant) -> f64 {
        1e6 * (instant - self.origin).as_secs_f64()
    }

    fn disk_track(&mut self, started: Instant, ended: Instant) -> Track {
        let index = self.disk_tracks.iter().take_while(|&&free| free > started).count();
        match self.disk_tracks.get_mut(index) {
            Some(free) => *free = ended,
            None => self.disk_tracks.push(ended),
        }
        Track::Disk(index as u64)
    }

    /// Names a track before its first span.
    fn open(&mut self, track: Track) -> io::Result<()> {
        if !self.named_tracks.insert(track) {
            return Ok(());
        }
        let id = track.id();
        self.event('M', "thread_name", format_args!(r#""tid":{id},"args":{{"name":"{track}"}}"#))
    }

    fn span(
        &mut self,
        track: Track,
        name: &str,
        time: Micros,
        args: fmt::Arguments<'_>,
    ) -> io::Result<()> {
        self.open(track)?;
        let id = track.id();
        // Both ends are rounded to nanoseconds first, so that spans which touch do not overlap.
        let [start, end] = [time.start, time.end].map(|micros| (1e3 * micros).round() / 1e3);
        let length = (end - start).max(0.0);
        let fields =
            format_args!(r#""tid":{id},"ts":{start:.3},"dur":{length:.3},"args":{{{args}}}"#);
        self.event('X', name, fields)
    }

    fn event(&mut self, phase: char, name: &str, fields: fmt::Arguments<'_>) -> io::Result<()> {
        let process = self.process;
        let name = Quoted(name);
        let mut out = self.out.lock().unwrap_or_else(PoisonError::into_inner);
        write!(out, ",\n{{\"ph\":\"{phase}\",\"pid\":{process},\"name\":{name},{fields}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::Quoted;

    #[test]
    fn a_name_with_quotes_and_control_characters_stays_one_json_string() {
        assert_eq!(Quoted("a\"b\\c\né").to_string(), r#""a\u0022b\u005cc\u000aé""#);
    }
}
