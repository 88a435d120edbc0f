//! One core's software pipeline: DMA fetches tile `n + 1`, the engine multiplies tile `n`, and the
//! core runs the epilogue of tile `n - 1`.
//!
//! Everything is double-buffered. Tile `n + 1` is fetched once tile `n - 1` has left the engine, so
//! it may take any buffer that tile `n` does not use.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::task::Poll;

use forebay_shared::device::HardwareFault;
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
    ticket: GemmTicket,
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
    /// The result and workspace of the next tile.
    turn: usize,
    fetching: Option<Fetching<'t>>,
    running: Option<Running<'t>>,
    /// That of the last epilogue.
    out: Option<AreaMut<'t>>,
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
        pipeline.advance(core, None)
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
        let mut pair = |bytes| -> Result<[NonNull<[u8]>; 2], TaskError> {
            Ok([stack.alloc(bytes)?.into(), stack.alloc(bytes)?.into()])
        };
        let workspaces = pair(attached.capabilities.workspace_bytes as usize)?;
        let [activations, weights, scales] = blocking.staged_bytes().map(pair);
        let stages = [activations?, weights?, scales?];
        Ok(Self {
            attached,
            blocking,
            queue,
            stages: stages.map(|blocks| Stage { blocks, newest: 0, source: None }),
            results,
            workspaces,
            turn: 0,
            fetching: None,
            running: None,
            out: None,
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
        next: Option<Tile<'t>>,
    ) -> Result<(), TaskError> {
        core.between_tiles();
        // Queued before the wait for its predecessor, so that the engine does not run dry.
        let started = self.fetching.take().map(|tile| self.start(core, tile)).transpose()?;
        let finished = core::mem::replace(&mut self.running, started);
        if let Some(Running { ticket, .. }) = finished {
            core.in_engine(|| wait(core, self.attached.engine, ticket))?;
        }
        self.is_busy = self.running.is_some();
        self.fetching = next.map(|tile| self.fetch(core, tile)).transpose()?;
        let Some(Running { mut result, destination, .. }) = finished else { return Ok(()) };
        self.out = destination.out.or(self.out.take());
        let out = self.out.as_mut().expect("the first tile has a destination").reborrow();
        // SAFETY: the engine has finished with this buffer, and the running tile has the other.
        epilogue(core, out, unsafe { result.as_mut() }, destination.epilogue, destination.scale)
    }

    fn fetch<'c: 't>(
        &mut self,
        core: &Core<'c>,
        tile: Tile<'t>,
    ) -> Result<Fetching<'t>, TaskError> {
        let mut fetching = Fetching { tile, copies: [None; 3], transfers: [None, None, None] };
        for (index, stage) in self.stages.iter_mut().enumerate() {
            let area = fetching.tile.operands[index];
            if area.dense_bytes() == 0 || self.attached.reads(&area) {
                continue;
            }
            if !stage.source.is_some_and(|source| source.is_same_as(&area)) {
                stage.newest ^= 1;
                stage.source = Some(area);
                // SAFETY: the block is borrowed for `'t`. Only the running tile is in flight, and that
                // reads the other block, if any.
                let block = unsafe { stage.blocks[stage.newest].as_mut() };
                let to = &mut block[..area.dense_bytes()];
                fetching.transfers[index] = Some(core.start_fetch(area, to)?);
            }
            fetching.copies[index] = Some(stage.blocks[stage.newest]);
        }
        Ok(fetching)
    }

    fn start(
        &mut self,
        core: &Core<'_>,
        mut fetching: Fetching<'t>,
    ) -> Result<Running<'t>, TaskError> {
        core.finish_fetches(&mut fetching.transfers)?;
        let Tile { shape, operands, activations_id, pinned, destination } = fetching.tile;
        let [activations, weights, scales] = core::array::from_fn(|index| {
            let area = operands[index];
            let Some(copy) = fetching.copies[index] else { return area.as_strided() };
            // SAFETY: the DMA has filled the block, and no fetch takes it while this tile is in flight.
            let copy = unsafe { copy.as_ref() };
            Strided::new(copy, area.row_bytes(), area.row_count(), area.row_bytes())
        });
        self.turn ^= 1;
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
        Ok(Running { ticket, result, destination })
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
    match poll_until_done(core.chip.board, TIMEOUT_SECONDS, poll) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(HardwareFault::Timeout),
    }
}
