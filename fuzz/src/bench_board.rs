//! The real firmware on the calling thread. Whenever it sleeps, a scripted host takes its turn.

use std::convert::Infallible;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr, slice, vec};

use embedded_hal::delay::DelayNs;
use embedded_hal::digital::{ErrorType, OutputPin};
use forebay_firmware::kernels::Kernels;
use forebay_firmware::{Board, BoardInfo, HostLink, MAX_CORES, Memory, Wake, WorkerPool};
use forebay_shared::device::{
    Command, Consumer, Control, Event, Frame, Layout, Lease, Producer, Ring, SequenceRun, Table,
    TimelineBuffer,
};
use forebay_shared::plan::container::{Tag, Writer};
use forebay_shared::plan::{Chip, PagePlacement};
use forebay_shared::program::{Bank, ExpertKernel, ExpertMode, PageId};

const LAYOUT: Layout = Layout::packed(64 << 10, 256 << 10, 768 << 10);
const TABLE_WORDS: usize = LAYOUT.tables.bytes as usize / 4;
/// The end of the tables holds the plan's container.
const CONTAINER_WORD: usize = TABLE_WORDS - 512;
/// Where a ring's entries start, and the size of each.
const ENTRY_BYTES: usize = 128;

/// What the host does once the plan is loaded.
pub struct Script {
    /// As they lie in a ring entry.
    pub commands: Vec<Vec<u8>>,
    /// The bytes of the step's runs, outputs, blocks and branch rows, in turn.
    pub step_tables: Vec<u8>,
}

impl Script {
    /// A step of each program, at a position that has others before it.
    pub fn steps(chip: &Chip, rows: u32) -> Self {
        let step = |program| {
            let experts = ExpertMode { kernel: ExpertKernel::VECTOR, announce: true, guess: true };
            let command =
                Command::Step { program, runs: 1, branches: 0, outputs: 1, trace: true, experts };
            postcard::to_allocvec(&command).unwrap()
        };
        let run = SequenceRun { rows, first_position: 3, ..bytemuck::Zeroable::zeroed() };
        let commands = (0..chip.plan.programs.len() as u32).map(step).collect();
        Self { commands, step_tables: bytemuck::bytes_of(&run).to_vec() }
    }
}

/// Loads `chip` with every page in place, and plays `script`. Returns whether a step was done.
pub fn serve(chip: &Chip, script: Script) -> bool {
    #[derive(Clone, Copy)]
    #[repr(align(4096))]
    struct Block(#[expect(dead_code, reason = "reached through a pointer")] [u8; 4096]);

    let mut blocks = vec![Block([0; 4096]); LAYOUT.bytes() as usize / 4096];
    let start = blocks.as_mut_ptr().cast::<u8>();
    // SAFETY: the blocks are aligned, outlive both borrows, and are reached in no other way.
    let (memory, tables) = unsafe {
        let tables = start.add(LAYOUT.tables.offset as usize).cast::<AtomicU32>();
        let memory = Memory::new(start, LAYOUT.bytes() as usize, LAYOUT).unwrap();
        (memory, slice::from_raw_parts(tables, TABLE_WORDS))
    };
    let container = fill_tables(tables, chip, &script.step_tables);
    let load = postcard::to_allocvec(&Command::Load { container }).unwrap();
    let mut host = Host {
        control: memory.control(),
        commands: [vec![load], script.commands].concat().into_iter(),
        producer: Producer::default(),
        events: Consumer::default(),
        sent: 0,
        has_stepped: false,
    };
    forebay_firmware::serve(&Bench(memory), &WorkerPool::new(), &mut host);
    host.has_stepped
}

/// Returns where the container lies. What does not fit is left out, for the firmware to miss.
fn fill_tables(tables: &[AtomicU32], chip: &Chip, step_tables: &[u8]) -> Table<u32> {
    store(tables, 0, bytemuck::cast_slice(&chip.words));
    let step = chip.plan.step;
    let step_words =
        [step.runs.words(), step.outputs.words(), step.blocks.words(), step.branches().words()];
    for (word, bytes) in step_words.into_iter().flatten().zip(step_tables.chunks(4)) {
        store(tables, word as usize, bytes);
    }
    let banks = chip.plan.banks;
    let bank = if banks[1].frames < banks[1].bytes { Bank::HBM } else { Bank::SRAM };
    for (page, planned) in (0..).zip(&chip.pages.pages) {
        let frame = match planned.home {
            PagePlacement::Device(bank, offset) => Frame { bank, offset },
            _ => Frame { bank, offset: banks[bank.index()].frames },
        };
        chip.plan.page_table(tables).publish(PageId(page), frame, Lease::PERSISTENT);
    }
    // It ends before the container, and this host never empties it.
    TimelineBuffer::after(&tables[..CONTAINER_WORD], chip.plan.table_words)
        .inspect(|it| it.offer());
    let container = Writer::default().section(Tag::CHIP, &chip.plan).finish();
    store(tables, CONTAINER_WORD, &container);
    Table::new(CONTAINER_WORD as u32, container.len().div_ceil(4) as u32)
}

fn store(words: &[AtomicU32], first: usize, bytes: &[u8]) {
    for (word, bytes) in words.iter().skip(first).zip(bytes.chunks(4)) {
        word.store(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte)), Relaxed);
    }
}

/// Writes `bytes` over a ring's memory, from `offset` on.
pub fn overwrite<M>(ring: &Ring<M>, offset: usize, bytes: &[u8]) {
    // SAFETY: a ring is `repr(C)`: atomic words, and padding that only this function touches.
    let words = unsafe { slice::from_raw_parts(ptr::from_ref(ring).cast(), size_of_val(ring) / 4) };
    store(words, offset / 4, bytes);
}

struct Bench<'a>(Memory<'a>);

impl Board for Bench<'_> {
    /// The other cores never come, which the first must always allow for.
    fn info(&self) -> BoardInfo {
        let kernels = Kernels::best();
        BoardInfo { name: "bench", cores: MAX_CORES, staged: false, ticks_per_second: 1, kernels }
    }

    fn memory(&self) -> Memory<'_> {
        self.0
    }

    fn ticks(&self) -> u64 {
        0
    }

    fn log(&self, line: fmt::Arguments<'_>) {
        drop(line.to_string());
    }
}

struct Host<'a> {
    control: &'a Control,
    commands: vec::IntoIter<Vec<u8>>,
    producer: Producer,
    events: Consumer,
    sent: usize,
    has_stepped: bool,
}

impl HostLink for Host<'_> {
    fn line(&mut self) -> &mut impl OutputPin {
        self
    }

    fn delay(&mut self) -> &mut impl DelayNs {
        self
    }

    fn sleep(&mut self) -> Wake {
        let mut has_heard = false;
        while let Some(event) = self.events.pop(&self.control.events).unwrap() {
            has_heard = true;
            self.has_stepped |= matches!(event, Event::StepDone(_));
        }
        if has_heard {
            return Wake::Rung;
        }
        // A firmware that waits for a page takes no command, and the ring then fills.
        let ring = &self.control.commands;
        let filler = Command::Load { container: Table::new(0, 0) };
        let command = self.commands.next().filter(|_| self.producer.push(ring, &filler).is_ok());
        let Some(command) = command else { return Wake::HungUp };
        overwrite(ring, ENTRY_BYTES * (1 + self.sent % 8), &command);
        self.sent += 1;
        Wake::Rung
    }
}

impl ErrorType for Host<'_> {
    type Error = Infallible;
}

impl OutputPin for Host<'_> {
    fn set_high(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn set_low(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

impl DelayNs for Host<'_> {
    fn delay_ns(&mut self, _: u32) {}
}
