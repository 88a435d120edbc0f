//! Serves the host's commands: loads a plan, then runs steps of its programs.
//!
//! The first core alone talks to the host, reads the tables and takes pages. It checks what it has
//! copied out, and hands the other cores nothing but tiles of checked areas.

mod admin;
mod banks;
mod bounce;
mod mailbox;
mod ops;
mod pages;
mod parallel_for;
mod peers;
mod step;
mod tiles;
mod worker;

use forebay_shared::device::{Command, Descriptor, Event, Failure, Table};
use forebay_shared::plan::ChipPlan;
use forebay_shared::plan::container::{Reader, Tag};
use forebay_shared::verify::{self, Verified};

use self::banks::Banks;
use self::mailbox::Mailbox;
use self::parallel_for::Workers;
use self::peers::Peers;
use self::step::{Shape, Step};
use crate::board::{Board, HostLink};
use crate::sram::OutOfSram;
use crate::worker_pool::WorkerPool;

/// The container of a plan with every program slot taken is under half of this.
const CONTAINER_WORDS: usize = 512;

/// What a board keeps from one step to the next.
struct Loaded<'a> {
    plan: Verified<ChipPlan>,
    banks: Banks<'a>,
    peers: Peers<'a>,
}

impl From<OutOfSram> for Failure {
    fn from(OutOfSram { wanted, free }: OutOfSram) -> Self {
        Self::OutOfSram { wanted: wanted as u64, free: free as u64 }
    }
}

/// Announces the board, then serves its host until that hangs up. Call it on the first core.
pub fn serve(board: &dyn Board, pool: &WorkerPool, host: &mut impl HostLink) {
    serve_mailbox(board, pool, Mailbox::new(board, host));
}

/// Not generic, so that the executor is compiled here, once, and not into each board.
fn serve_mailbox<'a>(board: &'a dyn Board, pool: &'a WorkerPool, mut mailbox: Mailbox<'a>) {
    let (info, memory) = (board.info(), board.memory());
    let mut workers = Workers::new(board, pool);
    memory.control().describe(&Descriptor {
        layout: memory.layout(),
        ticks_per_second: info.ticks_per_second,
        cores: info.cores as u32,
        staged: info.staged.into(),
        board: Descriptor::label(info.name),
        kernels: Descriptor::label(info.kernels.isa().name()),
    });
    mailbox.ring();

    let mut loaded = None;
    loop {
        let outcome = mailbox.receive().and_then(|command| match command {
            Command::Load { container } => {
                loaded = None;
                let plan = load(board, container)?;
                let banks = Banks::new(memory, &plan).ok_or(Failure::PlanTooLarge)?;
                workers.assign(&plan)?;
                let peers = Peers::new(memory, plan.exchange);
                loaded = Some(Loaded { plan, banks, peers });
                Ok(Event::Loaded)
            }
            Command::Step { program, runs, outputs, trace, experts } => {
                let loaded = loaded.as_ref().ok_or(Failure::BadStep)?;
                let shape = Shape { program, runs, outputs, experts };
                Step::new(board, loaded, shape, &mut workers, &mut mailbox)?.run(trace)
            }
            Command::Admin(request) => admin::serve(board, &mut mailbox, request),
        });
        let sent = match outcome {
            Ok(event) => mailbox.send(&event),
            Err(Failure::HostGone) => Err(Failure::HostGone),
            Err(failure) => {
                board.log(format_args!("refused a command: {failure}"));
                mailbox.send(&Event::Failed(failure))
            }
        };
        if sent.is_err() {
            if !mailbox.change_host() {
                return;
            }
            loaded = None;
        }
    }
}

fn load(board: &dyn Board, container: Table<u32>) -> Result<Verified<ChipPlan>, Failure> {
    let tables = board.memory().tables();
    let mut words = heapless::Vec::<u32, CONTAINER_WORDS>::new();
    for index in 0..container.capacity() {
        let word = container.get(tables, index).ok_or(Failure::BadContainer)?;
        words.push(word).or(Err(Failure::BadContainer))?;
    }
    let plan: ChipPlan = Reader::new(bytemuck::cast_slice(&words))
        .and_then(|reader| reader.one(Tag::CHIP))
        .or(Err(Failure::BadContainer))?;
    if plan.table_words as usize > tables.len() {
        return Err(Failure::PlanTooLarge);
    }
    verify::chip(plan, tables).map_err(Failure::Unsound)
}
