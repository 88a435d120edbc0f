//! One core's software pipeline: DMA fetches tile `n + 1`, the engine multiplies tile `n`, and the
//! core runs the epilogue of tile `n - 1`.
//!
//! Everything is double-buffered. Tile `n + 1` is fetched once tile `n - 1` has left the engine, so
//! it may take any buffer that tile `n` does not use. Whichever unit is the bottleneck has its next
//! tile queued before it ends this one.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::task::Poll;

use forebay_shared::device::{GemmLayout, HardwareFault};
use forebay_shared::program::Epilogue;

use super::{Attached, Blocking};
use crate::executor::dma::{InFlight, poll_until_done};
use crate::executor::epilogue::epilogue;
use crate::executor::fault::TaskError;
use crate::executor::worker::Core;
use crate::kernels::{Shape, Strided};
use crate::matrix_engine::{
    GemmDescriptor, GemmTicket, MatrixEngine, Operand, QUEUE_DEPTH, WeightKey,
};
use crate::memory::{Area, AreaMut};

/// Long enough for a driver to compile a shader, or for a GPU in software to multiply a large tile.
const TIMEOUT_SECONDS: u64 = 60;

/// A core may have four transfers in flight, and needs one for an epilogue or the bounce buffer.
const MAX_LEFT_IN_FLIGHT: usize = 3;

/// One GEMM for the engine, no larger than its pipeline's blocking.
pub(in crate::executor) struct Tile<'t> {
    pub shape: Shape,
    /// Activations, weights and scales.
    pub operands: [Area<'t>; 3],
    pub activations_id: Option<u64>,
    pub pinned: Option<WeightKey>,
    pub destination: Destination<'t>,
}

/// What becomes of a tile's result.
pub(in crate::executor) struct Destination<'t> {
    /// `None` for further terms of the sums of the tile before it.
    pub out: Option<AreaMut<'t>>,
    pub epilogue: Epilogue,
    pub scale: f32,
}

/// The two blocks of scratch through which one operand passes.
struct Stage<'t> {
    blocks: [NonNull<[u8]>; QUEUE_DEPTH],
    newest: usize,
    /// What the newest block is a copy of. Tiles that share an operand share its copy.
    source: Option<Area<'t>>,
}

/// A tile whose operands are on their way.
struct Fetching<'t> {
    tile: Tile<'t>,
    /// Where the engine reads each operand, unless that is in place.
    copies: [Option<NonNull<[u8]>>; 3],
    transfers: [Option<InFlight<'t>>; 3],
}

/// A tile that the engine has.
struct Running<'t> {
    /// `None` once it has ended.
    ticket: Option<GemmTicket>,
    result: NonNull<[f32]>,
    destination: Destination<'t>,
}

/// It keeps its scratch and its tiles' memory borrowed for `'t`. Dropping it stops the DMA and the
/// engine, so it must not be leaked.
pub(in crate::executor) struct Pipeline<'t> {
    attached: &'t Attached<'t>,
    blocking: Blocking,
    queue: usize,
    stages: [Stage<'t>; 3],
    results: [NonNull<[f32]>; QUEUE_DEPTH],
    workspaces: [NonNull<[u8]>; QUEUE_DEPTH],
    /// The place, result and workspace of the tile that the engine gets next.
    turn: usize,
    /// Indexed by `turn`. A tile stays in its place, since moving it costs a small core dearly.
    fetching: [Option<Fetching<'t>>; 2],
    running: Option<Running<'t>>,
    /// That of the last epilogue.
    out: Option<AreaMut<'t>>,
    /// The last result, on its way to a bank that the core cannot reach.
    storing: [Option<InFlight<'t>>; 1],
    /// Whether the engine may have a GEMM whose end has not been seen.
    is_busy: bool,
    scratch: PhantomData<&'t mut [u8]>,
}

impl<'t> Pipeline<'t> {
    /// Runs the tiles that `feed` pushes, on the queue of this core.
    pub fn run<'c: 't>(
        core: &mut Core<'c>,
        attached: &'t Attached<'t>,
        blocking: Blocking,
        feed: impl FnOnce(&mut Core<'c>, &mut Self) -> Result<(), TaskError>,
    ) -> Result<(), TaskError> {
        let mut pipeline = Self::new(core, attached, blocking)?;
        feed(core, &mut pipeline)?;
        pipeline.advance(core, None)?;
        pipeline.advance(core, None)?;
        core.finish_transfers(&mut pipeline.storing)
    }

    fn new<'c: 't>(
        core: &mut Core<'c>,
        attached: &'t Attached<'t>,
        blocking: Blocking,
    ) -> Result<Self, TaskError> {
        let queue = core.index;
        assert!(queue < attached.capabilities.queues as usize);
        let stack = &mut core.stack;
        let results = match attached.engine.result_buffers(queue) {
            Some(buffers) => buffers,
            None => {
                let floats = blocking.max.m * blocking.max.n;
                [stack.alloc(floats)?.into(), stack.alloc(floats)?.into()]
            }
        };
        let mut block = |bytes| stack.alloc(bytes).map(NonNull::<[u8]>::from);
        let mut pair = |bytes| Ok::<_, TaskError>([block(bytes)?, block(bytes)?]);
        let workspaces = pair(attached.capabilities.workspace_bytes as usize)?;
        let [activations, weights, scales] = blocking.staged_bytes();
        let [weights, scales] = [pair(weights)?, pair(scales)?];
        let activations = match blocking.activation_buffers() {
            1 => [stack.alloc(activations)?.into(); QUEUE_DEPTH],
            _ => pair(activations)?,
        };
        let stages = [activations, weights, scales];
        Ok(Self {
            attached,
            blocking,
            queue,
            stages: stages.map(|blocks| Stage { blocks, newest: 0, source: None }),
            results,
            workspaces,
            turn: 0,
            fetching: [None, None],
            running: None,
            out: None,
            storing: [None],
            is_busy: false,
            scratch: PhantomData,
        })
    }

    /// Adds a tile, and moves those before it on by one stage.
    pub fn push<'c: 't>(&mut self, core: &mut Core<'c>, tile: Tile<'t>) -> Result<(), TaskError> {
        self.advance(core, Some(tile))
    }

    fn advance<'c: 't>(
        &mut self,
        core: &mut Core<'c>,
        mut next: Option<Tile<'t>>,
    ) -> Result<(), TaskError> {
        core.between_tiles();
        let this = self.turn;
        if next.is_some() && self.engine_ends_first(core)? {
            self.fetch(core, this ^ 1, next.take())?;
        }
        // Queued before the wait for its predecessor, so that the engine does not run dry.
        let started = self.start(core)?;
        let finished = core::mem::replace(&mut self.running, started);
        if let Some(Running { ticket: Some(ticket), .. }) = finished {
            core.in_engine(|| wait(core, self.attached.engine, ticket))?;
        }
        self.is_busy = self.running.is_some();
        self.turn ^= 1;
        self.fetch(core, this ^ 1, next)?;
        let Some(Running { mut result, destination, .. }) = finished else { return Ok(()) };
        // SAFETY: the engine has finished with this buffer, and the running tile has the other.
        // `start` waits for a store before it gives the buffer to the engine again.
        let result = unsafe { result.as_mut() };
        self.out = destination.out.or(self.out.take());
        // Behind a fetch in the DMA engine's queue, a store that was waited for would let that run dry.
        let is_whole_sum = self.blocking.layout == GemmLayout::Nt;
        let is_plain =
            is_whole_sum && destination.epilogue == Epilogue::STORE && destination.scale == 1.0;
        let fetching = self.fetching.iter().flatten();
        let has_room =
            fetching.flat_map(|it| it.transfers.iter().flatten()).count() < MAX_LEFT_IN_FLIGHT;
        core.finish_transfers(&mut self.storing)?;
        if let Some(out) = self.out.take_if(|out| is_plain && has_room && !core.chip.reaches(out)) {
            self.storing = [Some(core.start_store(result, out)?)];
            return Ok(());
        }
        let out = self.out.as_mut().expect("the first tile has a destination").reborrow();
        epilogue(core, out, result, destination.epilogue, destination.scale)
    }

    /// Waits for the running GEMM or the running fetch. If the GEMM ends first, DMA is the
    /// bottleneck, and is to get its next fetch at once.
    fn engine_ends_first(&mut self, core: &Core<'_>) -> Result<bool, TaskError> {
        let Some(Fetching { transfers, .. }) = &mut self.fetching[self.turn] else {
            return Ok(false);
        };
        let staged = self.stages.iter().filter(|stage| !stage.blocks[0].is_empty()).count();
        let is_fetched_once = self.blocking.activation_buffers() == 1;
        let next_fetches =
            staged - usize::from(is_fetched_once && self.blocking.staging.activations);
        let in_flight = transfers.iter().chain(&self.storing).flatten().count();
        if in_flight + next_fetches > MAX_LEFT_IN_FLIGHT {
            return Ok(false);
        }
        let mut no_ticket = None;
        let ticket = self.running.as_mut().map_or(&mut no_ticket, |running| &mut running.ticket);
        let mut outcome = Ok(());
        let mut has_engine_ended = || {
            let state = ticket.map(|ticket| self.attached.engine.poll(self.queue, ticket));
            if let Some(Poll::Ready(ended)) = state {
                (*ticket, outcome) = (None, ended);
            }
            ticket.is_none()
        };
        let mut is_pending = false;
        for transfer in transfers.iter_mut().flatten() {
            core.in_dma(|| transfer.wait_unless(&mut has_engine_ended))?;
            is_pending |= !transfer.has_ended();
        }
        outcome.map(|()| is_pending).map_err(TaskError::Engine)
    }

    fn fetch<'c: 't>(
        &mut self,
        core: &Core<'c>,
        place: usize,
        tile: Option<Tile<'t>>,
    ) -> Result<(), TaskError> {
        let Some(tile) = tile else { return Ok(()) };
        let fetching = Fetching { tile, copies: [None; 3], transfers: [None, None, None] };
        let fetching = self.fetching[place].insert(fetching);
        for (index, stage) in self.stages.iter_mut().enumerate() {
            let area = fetching.tile.operands[index];
            if area.dense_bytes() == 0 || self.attached.reads(&area) {
                continue;
            }
            if !stage.source.is_some_and(|source| source.is_same_as(&area)) {
                let is_doubled = stage.blocks[0].addr() != stage.blocks[1].addr();
                assert!(is_doubled || stage.source.is_none());
                stage.newest ^= 1;
                stage.source = Some(area);
                // SAFETY: the block is borrowed for `'t`. Only the tile before this one is in
                // flight, and that has the other block, if any.
                let block = unsafe { stage.blocks[stage.newest].as_mut() };
                let to = &mut block[..area.dense_bytes()];
                fetching.transfers[index] = Some(core.start_fetch(area, to)?);
            }
            fetching.copies[index] = Some(stage.blocks[stage.newest]);
        }
        Ok(())
    }

    fn start(&mut self, core: &Core<'_>) -> Result<Option<Running<'t>>, TaskError> {
        let Some(fetching) = &mut self.fetching[self.turn] else { return Ok(None) };
        core.finish_transfers(&mut fetching.transfers)?;
        core.finish_transfers(&mut self.storing)?;
        let Tile { shape, ref operands, activations_id, pinned, ref mut destination } =
            fetching.tile;
        let destination = Destination { out: destination.out.take(), ..*destination };
        let [activations, weights, scales] = core::array::from_fn(|index| {
            let area = operands[index];
            let Some(copy) = fetching.copies[index] else { return area.as_strided() };
            // SAFETY: the DMA has filled the block, and no fetch takes it while this tile is in flight.
            let copy = unsafe { copy.as_ref() };
            Strided::new(copy, area.row_bytes(), area.row_count(), area.row_bytes())
        });
        let floats = shape.m * shape.n;
        assert!(floats <= self.results[self.turn].len());
        let mut result = NonNull::slice_from_raw_parts(self.results[self.turn].cast(), floats);
        // SAFETY: both last for `'t`, and the tile that had them last is past its epilogue.
        let (out, workspace) = unsafe { (result.as_mut(), self.workspaces[self.turn].as_mut()) };
        let Blocking { layout, ty, .. } = self.blocking;
        let mut gemm =
            GemmDescriptor::new(layout, shape, Operand(activations), ty, Operand(weights), out)
                .with_workspace(workspace);
        gemm.activations_id = activations_id;
        gemm.pinned = pinned;
        if operands[2].dense_bytes() > 0 {
            gemm.scales = scales.row(0);
        }
        self.is_busy = true;
        // SAFETY: all of its memory is borrowed for `'t`, and `self` either sees it end or resets
        // the queue when it is dropped.
        let ticket = core.in_engine(|| unsafe { self.attached.engine.start(self.queue, gemm) })?;
        self.fetching[self.turn] = None;
        Ok(Some(Running { ticket: Some(ticket), result, destination }))
    }
}

impl Drop for Pipeline<'_> {
    fn drop(&mut self) {
        if self.is_busy {
            self.attached.engine.reset(self.queue);
        }
    }
}

fn wait(
    core: &Core<'_>,
    engine: &dyn MatrixEngine,
    ticket: GemmTicket,
) -> Result<(), HardwareFault> {
    let poll = || {
        // The host's next pages may come through the bounce buffer meanwhile.
        core.between_tiles();
        engine.poll(core.index, ticket)
    };
    match poll_until_done(core.chip.board, core.chip.control, TIMEOUT_SECONDS, poll) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(HardwareFault::Timeout),
    }
}
