//! A running board with a blueprint's programs: moves arrays in and out, and runs steps.

use bytemuck::Pod;
use forebay_driver::device::Device;
use forebay_driver::engine::EngineError;
use forebay_driver::pager::{self, Access, AccessKind, Backing, Pager};
use forebay_os::Span;
use forebay_shared::device::{Command, Event};
use forebay_shared::plan::Chip;
use forebay_shared::program::{
    ExpertKernel, ExpertMode, ExpertSet, Op, PageId, PageUse, SgdStep, Tables, View, WeightId,
};
use forebay_shared::weight::WeightType;

use super::Element;
use super::blueprint::{Blueprint, ProgramId};
use crate::Error;

/// Which of the two strategies a program runs under.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pass {
    Forward,
    Backward,
}

/// Stacks of weights, their gradients, and the program that takes one from the other.
pub(super) struct Parameters<const N: usize> {
    pub weights: [WeightId; N],
    pub gradients: [WeightId; N],
    /// Whether a backward pass has written the gradients.
    pub has_gradients: bool,
    learning_rate: View,
    sgd_step: ProgramId,
}

impl<const N: usize> Parameters<N> {
    pub fn new(blueprint: &mut Blueprint<'_>, ty: WeightType, shapes: [[u32; 3]; N]) -> Self {
        let [weights, gradients] =
            [ty, WeightType::F32].map(|ty| shapes.map(|shape| blueprint.stack(ty, shape)));
        let learning_rate = blueprint.buffer(1);
        let ops = (0..N).map(|at| {
            SgdStep { rate: learning_rate, stack: weights[at], gradient: gradients[at] }.into()
        });
        let sgd_step = blueprint.program(&[learning_rate], &Vec::from_iter(ops), &[]);
        Self { weights, gradients, has_gradients: false, learning_rate, sgd_step }
    }

    pub fn sgd_step(&self, board: &mut Board, learning_rate: f32) -> Result<(), Error> {
        self.check_gradients()?;
        board.write(self.learning_rate, &[learning_rate]);
        board.run(self.sgd_step, Pass::Backward, 1, ExpertSet::default())
    }

    pub fn check_gradients(&self) -> Result<(), Error> {
        let missing =
            || Error::usage("the weights have no gradient yet\nrun a backward pass that wants it");
        self.has_gradients.then_some(()).ok_or_else(missing)
    }
}

pub(super) struct Board {
    pub device: Device,
    pub chip: Chip,
    pager: Pager,
    /// For each [`Pass`]. They are decided here, once.
    pub kernels: [ExpertKernel; 2],
    /// A step that failed may have left the weights half written.
    is_broken: bool,
}

impl Board {
    /// For weights of type `ty`.
    pub fn start(blueprint: &Blueprint<'_>, ty: WeightType) -> Result<Self, Error> {
        let (chip, options) = (blueprint.finish()?, blueprint.options);
        let device = Device::for_chip(&blueprint.board, &chip, options.staged)?;
        let [forward, backward] = [options.expert_strategy, options.expert_backward_strategy]
            .map(|strategy| strategy.kernel(device.descriptor(), [ty].into_iter()));
        let kernels = [forward?, backward?];
        let ((queue, direct), spill_folder) =
            (pager::default_queue()?, options.spill_dir.as_deref());
        let backing = Backing { files: &[], spill_folder, queue, direct };
        let pager = Pager::new(&chip, device.memory(), backing, Vec::new())?;
        Ok(Self { device, chip, pager, kernels, is_broken: false })
    }

    pub fn check_rows(&self, rows: usize) -> Result<(), Error> {
        let max = self.chip.plan.programs[0].output_rows as usize;
        let too_many = || {
            Error::usage(format!(
                "the input has {rows} rows, and the board has room for {max}\nsplit it, or make room for more"
            ))
        };
        (rows <= max).then_some(()).ok_or_else(too_many)
    }

    /// Runs a program over `rows` rows, which have `chosen` some experts.
    pub fn run(
        &mut self,
        program: ProgramId,
        pass: Pass,
        rows: usize,
        chosen: ExpertSet,
    ) -> Result<(), Error> {
        self.check_whole()?;
        if rows == 0 {
            return Ok(());
        }
        self.is_broken = true;
        let accesses = self.accesses(program, chosen);
        self.pager.begin_step(&[], accesses.into_iter());
        self.pager.pump()?;
        let (program, experts) =
            (program.0 as u32, ExpertMode::silent(self.kernels[pass as usize]));
        let link = self.device.link();
        link.send(&Command::Step {
            program,
            runs: 0,
            outputs: rows as u32,
            trace: false,
            experts,
        })?;

        let (mut watchdog, mut is_done) = (link.watchdog(), false);
        loop {
            let mut has_heard = false;
            while let Some(event) = link.next_event()? {
                has_heard = true;
                match event {
                    Event::StepDone(_) => is_done = true,
                    // Its page is on the way already.
                    Event::PageFault(_) => {}
                    other => return Err(link.unexpected(&other).into()),
                }
            }
            if self.pager.pump()? || has_heard {
                link.ring();
            }
            if self.pager.is_waiting_for_disk() {
                watchdog.reset();
            } else if is_done {
                self.is_broken = false;
                return Ok(());
            }
            self.pager.watch_disk()?;
            link.sleep(Some(self.pager.poll_fd()), &mut watchdog, "running a step")?;
        }
    }

    /// The pages that a program takes, in its order.
    fn accesses(&self, program: ProgramId, chosen: ExpertSet) -> Vec<Access> {
        let (program, mut accesses) = (self.chip.program(program.0), Vec::new());
        let mut add = |page, kind| accesses.push(Access { page: PageId(page), kind });
        for op in (0..).map_while(|index| program.op(index)) {
            match (op, &op.check(&program).expect("the programs are verified").pages[..]) {
                (Op::Descend(_), [weights, gradients]) => {
                    for (weights, gradients) in weights.pages().zip(gradients.pages()) {
                        add(weights, AccessKind::Update);
                        add(gradients, AccessKind::Read);
                    }
                }
                (Op::ExpertWeightGradient(_), [all]) => {
                    all.pages().for_each(|page| add(page, AccessKind::Create))
                }
                (_, [PageUse::Experts(_, stack)]) => {
                    let pages =
                        |expert| stack.page(expert as u32, 0).0..stack.page(expert as u32 + 1, 0).0;
                    chosen.iter().flat_map(pages).for_each(|page| add(page, AccessKind::Read));
                }
                (_, others) => others
                    .iter()
                    .flat_map(PageUse::pages)
                    .for_each(|page| add(page, AccessKind::Read)),
            }
        }
        accesses
    }

    /// Fills the first rows of a buffer.
    pub fn write<T: Element>(&self, view: View, values: &[T]) {
        let mut wide = vec![0.0; view.width as usize];
        for (row, values) in self.rows(view).zip(values.chunks_exact(wide.len())) {
            T::widen(values, &mut wide);
            row.copy_in(bytemuck::cast_slice(&wide));
        }
    }

    /// The first rows of a buffer.
    pub fn read<T: Element>(&self, view: View, rows: usize) -> Vec<T> {
        let mut wide = vec![0.0; view.width as usize];
        let mut values = vec![T::zeroed(); rows * wide.len()];
        for (row, values) in self.rows(view).zip(values.chunks_exact_mut(wide.len())) {
            row.copy_out(&mut wide);
            T::narrow(&wide, values);
        }
        values
    }

    fn rows(&self, view: View) -> impl Iterator<Item = Span> {
        let buffer = self.chip.program(0).buffer(view.buffer).expect("the blueprint made the view");
        let (bank, bytes) =
            (&self.device.memory().banks[buffer.bank.index()], 4 * u64::from(view.width));
        let rows = 0..u64::from(self.chip.plan.programs[0].output_rows);
        rows.map(move |row| bank.part(buffer.offset + row * u64::from(buffer.row_bytes), bytes))
    }

    pub fn write_stack<T: Pod>(&mut self, stack: WeightId, values: &[T]) -> Result<(), Error> {
        let mut rest: &[u8] = bytemuck::cast_slice(values);
        for (page, bytes) in self.pages(stack) {
            self.pager.write_state(page, &rest[..bytes])?;
            rest = &rest[bytes..];
        }
        Ok(())
    }

    pub fn clear_stack(&mut self, stack: WeightId) -> Result<(), Error> {
        for (page, bytes) in self.pages(stack) {
            self.pager.write_state(page, &vec![0; bytes])?;
        }
        Ok(())
    }

    pub fn read_stack<T: Pod>(&mut self, stack: WeightId) -> Result<Vec<T>, Error> {
        self.check_whole()?;
        let pages = self.pages(stack);
        let mut values =
            vec![T::zeroed(); pages.iter().map(|(_, bytes)| bytes / size_of::<T>()).sum()];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for (page, bytes) in pages {
            self.pager.read_state(page, &mut rest[..bytes])?;
            rest = &mut rest[bytes..];
        }
        Ok(values)
    }

    /// A stack's pages and their sizes.
    fn pages(&self, stack: WeightId) -> Vec<(PageId, usize)> {
        let record = self.chip.program(0).weight(stack).expect("the blueprint made the stack");
        let pages = PageUse::Experts(stack, record).pages();
        pages
            .map(|page| (PageId(page), self.chip.pages.pages[page as usize].bytes as usize))
            .collect()
    }

    fn check_whole(&self) -> Result<(), EngineError> {
        if self.is_broken { Err(EngineError::Broken) } else { Ok(()) }
    }
}
