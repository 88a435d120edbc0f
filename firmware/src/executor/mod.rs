//! The executor: serves the host's commands, which load a plan and run steps of its programs.
//!
//! The first core alone talks to the host, reads the tables and acquires pages. It checks what it
//! has copied out, and hands the other cores nothing but tiles of checked areas.
//!
//! Each layer imports only those below it:
//!
//! ```text
//! interpreter, admin, timeline     one command, and its timing
//! ops                              one operation
//! step, operands, input            what an operation can reach
//! pages, peers, parallel_for       paging, collectives, the cores
//! engine, epilogue                 the matrix engine's tile loop
//! worker, tiles, banks, mailbox    one core, work sharing, bounds, rings
//! bounce, dma, fault, stopwatch    DMA for the host, waits, errors, time
//! ```

mod admin;
mod banks;
mod bounce;
mod branches;
mod dma;
mod engine;
mod epilogue;
mod fault;
mod input;
mod interpreter;
mod mailbox;
mod operands;
mod ops;
mod pages;
mod parallel_for;
mod peers;
mod step;
mod stopwatch;
mod tiles;
mod timeline;
mod worker;

use forebay_shared::device::{Capabilities, Command, Descriptor, Event, Failure};

use self::engine::Attached;
use self::input::StepCommand;
use self::interpreter::Loaded;
use self::mailbox::Mailbox;
use self::parallel_for::Workers;
use crate::board::{Board, HostLink};
use crate::image;
use crate::sram::OutOfSram;
use crate::worker_pool::WorkerPool;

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
    let info = board.info();
    let memory = board.memory();
    let mut workers = Workers::new(board, pool);
    memory.control().state_capabilities(&capabilities(board));
    memory.control().state_timeout(board.timeout_seconds());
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
                loaded = Some(Loaded::new(board, container, &mut workers)?);
                Ok(Event::Loaded)
            }
            Command::Step { program, runs, branches, outputs, trace, experts } => {
                let loaded = loaded.as_mut().ok_or(Failure::BadStep)?;
                let command = StepCommand { program, runs, branches, outputs, trace, experts };
                loaded.run(command, &mut workers, &mut mailbox).map(Event::StepDone)
            }
            // SAFETY: commands run one at a time, so no step is running.
            Command::Admin(request) => unsafe { admin::serve(board, &mut mailbox, request) },
        });
        board.check_stack();
        let sent = match outcome {
            Ok(event) => mailbox.send(&event),
            Err(Failure::HostGone) => Err(Failure::HostGone),
            Err(failure) => {
                // The host puts the cause into words, which would take 5 KB of an image.
                board.log(format_args!("refused a command"));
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

fn capabilities(board: &dyn Board) -> Capabilities {
    let isa = board.info().kernels.isa();
    let mut all = Capabilities::new(Attached::to(board).map(|engine| engine.capabilities));
    all.operations = image::OPERATIONS.to_words();
    all.weight_types = image::WEIGHT_TYPES;
    all.matrix_instructions =
        image::WEIGHT_TYPES.iter().filter(|&ty| isa.has_matrix_unit_for(ty)).collect();
    all
}
