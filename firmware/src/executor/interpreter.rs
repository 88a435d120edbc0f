//! The interpreter: loads and verifies a plan, then runs a program's operations in order, checking
//! each again as it is copied out.

use forebay_shared::device::{Failure, StepReport, Table};
use forebay_shared::image;
use forebay_shared::plan::container::{Reader, Tag};
use forebay_shared::plan::{ChipPlan, Program};
use forebay_shared::program::{Op, OpError, OpKinds, Rows, Tables};
use forebay_shared::verify::{self, Verified};

use super::banks::Banks;
use super::engine::EngineState;
use super::fault::in_operation;
use super::input::{Input, StepCommand};
use super::mailbox::Mailbox;
use super::operands::Operands;
use super::ops;
use super::pages::Pages;
use super::parallel_for::Workers;
use super::peers::Peers;
use super::step::Step;
use super::stopwatch::Waits;
use super::timeline::Timeline;
use crate::board::Board;
use crate::image::OPERATIONS;

/// The container of a plan with the most programs is under half of this.
const CONTAINER_WORDS: usize = 512;

/// What a board keeps from one step to the next.
pub(super) struct Loaded<'a> {
    board: &'a dyn Board,
    plan: Verified<ChipPlan>,
    banks: Banks<'a>,
    peers: Peers<'a>,
}

impl<'a> Loaded<'a> {
    /// Verifies the plan in `container`, and gives the workers its cores and their scratch.
    pub fn new(
        board: &'a dyn Board,
        container: Table<u32>,
        workers: &mut Workers<'a>,
    ) -> Result<Self, Failure> {
        let memory = board.memory();
        let plan = verified_plan(board, container)?;
        if const { image::OPERATIONS.without(OPERATIONS).intersects(OpKinds::TRAINING) } {
            refuse_training(board, &plan)?;
        }
        check_units(board, &plan, &workers.engine)?;
        workers.engine.unpin_all();
        let banks = Banks::new(memory, &plan).ok_or(Failure::PlanTooLarge)?;
        workers.assign(&plan)?;
        let peers = Peers::new(memory, &plan);
        Ok(Self { board, plan, banks, peers })
    }

    /// Runs one step.
    pub fn run(
        &mut self,
        command: StepCommand,
        workers: &mut Workers<'a>,
        mailbox: &mut Mailbox<'a>,
    ) -> Result<StepReport, Failure> {
        self.banks.begin_step();
        let Self { board, ref plan, ref banks, ref mut peers } = *self;
        let words = board.memory().tables();
        let header = plan.programs.get(command.program as usize).ok_or(Failure::BadStep)?;
        let input = Input::new(words, plan.step, header, command)?;
        let pages = Pages::new(board, plan.page_table(words), banks, mailbox);
        workers.engine.begin_step();
        let mut step = Step {
            workers,
            pages,
            peers,
            input,
            program: Program { header, words },
            preferred_choices: 0,
            changed_choices: 0,
        };

        let start = board.ticks();
        step.workers.time_tasks(None);
        let timeline = command.trace.then(|| Timeline::new(board, plan.table_words, start));
        let mut timeline = timeline.flatten();
        for index in 0..header.ops.capacity() {
            let bad_op = |error| Failure::BadOp { op: index, error };
            let record = header.ops.get(words, index).ok_or(bad_op(OpError::UnknownCode))?;
            let op = Op::decode(&record).ok_or(bad_op(OpError::UnknownCode))?;
            let demands = op.check(&step.program).map_err(bad_op)?;
            if input.count(demands.rows) > 0 {
                if let Some(timeline) = &mut timeline {
                    timeline.begin_operation(&mut step);
                }
                if let Some(counter) = step.workers.chip().counter() {
                    counter.begin_operation(op.kind());
                }
                // SAFETY: the operands of the operation before this one have been dropped.
                let operands = unsafe { Operands::new(&demands, &input, banks) }?;
                let weights = |id| Some(operands.weight(id).ok()?.record);
                if !step.workers.engine.allows(record.unit(), &op, &weights) {
                    return Err(Failure::NotForEngine { program: command.program, op: index });
                }
                step.workers.engine.begin_operation(record.unit(), &operands);
                ops::run(&mut step, &op, &operands).map_err(|it| in_operation(it, index))?;
                if let Some(timeline) = &mut timeline {
                    timeline.end_operation(&mut step, index)?;
                }
            }
        }

        let result = step.program.buffer(header.result).ok_or(Failure::BadBuffer)?;
        let result = banks.rows(&result, input.count(Rows::OUTPUT)).ok_or(Failure::BadBuffer)?;
        board.clean(result.addresses());

        let mut peak_bytes = banks.peak_bytes();
        peak_bytes[0] += step.workers.peak_scratch_bytes();
        let stalled_ticks = step.pages.stalled_ticks;
        let ticks = board.ticks() - start;
        let longest =
            |a: Waits, b: Waits| Waits { dma: a.dma.max(b.dma), engine: a.engine.max(b.engine) };
        let waits = step.workers.take_waits().fold(Waits::default(), longest);
        if let Some(timeline) = &mut timeline {
            timeline.flush(&mut step)?;
        }
        Ok(StepReport {
            ticks,
            stalled_ticks,
            dma_wait_ticks: waits.dma,
            engine_wait_ticks: waits.engine,
            peak_bytes,
            engine_multiply_adds: step.workers.engine.multiply_adds(),
            preferred_choices: step.preferred_choices,
            changed_choices: step.changed_choices,
        })
    }
}

fn verified_plan(board: &dyn Board, container: Table<u32>) -> Result<Verified<ChipPlan>, Failure> {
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

/// Refuses a plan that gives the matrix engine what it does not take.
fn check_units(
    board: &dyn Board,
    plan: &ChipPlan,
    engine: &EngineState<'_>,
) -> Result<(), Failure> {
    let words = board.memory().tables();
    for (number, header) in (0..).zip(&plan.programs) {
        let program = Program { header, words };
        for (index, record) in (0..).map_while(|at| Some((at, header.ops.get(words, at)?))) {
            let is_allowed = |op| engine.allows(record.unit(), &op, &|id| program.weight(id));
            if !Op::decode(&record).is_some_and(is_allowed) {
                return Err(Failure::NotForEngine { program: number, op: index });
            }
        }
    }
    Ok(())
}

/// Fails at load, before a step could leave weights half updated.
fn refuse_training(board: &dyn Board, plan: &ChipPlan) -> Result<(), Failure> {
    let words = board.memory().tables();
    for header in &plan.programs {
        let program = Program { header, words };
        if (0..)
            .map_while(|index| program.op(index))
            .any(|op| OpKinds::TRAINING.contains(op.kind()))
        {
            board.log(format_args!("the plan trains, and this image lacks the `training` feature"));
            return Err(Failure::Unsupported);
        }
    }
    Ok(())
}
