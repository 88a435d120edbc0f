//! Drives a board's matrix engine: which operations it gets, how they are cut into tiles, and the
//! pipeline that feeds it.

mod blocking;
mod pipeline;
mod selftest;

use core::ops::Range;

use forebay_shared::device::{EngineCapabilities, GemmLayout};
use forebay_shared::program::{Bank, Op, Unit, WeightId, WeightRecord};
use forebay_shared::weight::WeightType;

pub(super) use self::blocking::{Blocking, Staging, cut};
pub(super) use self::pipeline::{Destination, Pipeline, Tile};
pub(super) use self::selftest::selftest;
use super::operands::Operands;
use crate::board::Board;
use crate::kernels::Shape;
use crate::matrix_engine::MatrixEngine;
use crate::memory::Area;

/// Where it is false, the callers of `to` and `for_rows` drop the tile loop from the image.
const IS_BUILT_IN: bool = cfg!(any(feature = "matrix-engine", not(target_os = "none")));

/// The bits of an activations id that hold the tile's height.
const HEIGHT_BITS: u32 = 16;

type Weights<'w> = dyn Fn(WeightId) -> Option<WeightRecord> + 'w;

/// A matrix engine, and what it takes.
#[derive(Clone, Copy)]
pub(super) struct Attached<'a> {
    pub engine: &'a dyn MatrixEngine,
    pub capabilities: EngineCapabilities,
    reads_hbm: bool,
}

impl<'a> Attached<'a> {
    #[inline(always)]
    pub fn to(board: &'a dyn Board) -> Option<Self> {
        let engine = board.matrix_engine()?;
        if !IS_BUILT_IN {
            panic!(
                "the board has a matrix engine, and its firmware lacks the `matrix-engine` feature"
            );
        }
        let capabilities = engine.capabilities();
        let reads_hbm = capabilities.has(EngineCapabilities::READS_HBM) && !board.info().staged;
        (capabilities.queues > 0).then_some(Self { engine, capabilities, reads_hbm })
    }

    /// Whether the engine can read the area where it lies.
    pub fn reads(&self, area: &Area<'_>) -> bool {
        (self.reads_hbm || area.bank() == Bank::SRAM) && self.aligns(area.addresses().start)
    }

    /// Whether it can also read any part that starts a multiple of `step` bytes further on.
    pub fn reads_parts(&self, area: &Area<'_>, step: usize) -> bool {
        self.reads(area) && self.aligns(step)
    }

    fn aligns(&self, bytes: usize) -> bool {
        bytes.is_multiple_of(self.capabilities.alignment.max(1) as usize)
    }

    fn takes(&self, op: &Op, weights: &Weights<'_>) -> Option<bool> {
        let (layout, id) = match op {
            Op::Pack(_) | Op::Dispatch(_) | Op::ExpertGate(_) => return Some(true),
            Op::MatMul(op) => (GemmLayout::Nt, op.weight),
            Op::ExpertMatMul(op) => (GemmLayout::Nt, op.stack),
            Op::MatMulTransposed(op) => (GemmLayout::Nn, op.weight),
            Op::ExpertMatMulTransposed(op) => (GemmLayout::Nn, op.stack),
            Op::ExpertWeightGradient(op) => (GemmLayout::Tn, op.stack),
            _ => return None,
        };
        let record = weights(id)?;
        let ty = if layout == GemmLayout::Tn { WeightType::F32 } else { record.weight_type()? };
        Some(self.capabilities.takes(layout, ty, record.columns))
    }
}

/// What the first core knows of the engine, from one operation to the next. It changes with
/// each, so it keeps off the cache lines that the other cores read.
#[repr(align(64))]
pub(super) struct EngineState<'a> {
    attached: Option<Attached<'a>>,
    /// That of the running operation.
    unit: Unit,
    /// The addresses of the packed rows that the engine read last, until something writes there.
    packed: Range<usize>,
    /// Their numbers, among all the rows that it has ever read.
    serials: Range<u64>,
    /// What it has been given in this step.
    multiply_adds: u64,
}

impl<'a> EngineState<'a> {
    pub fn new(board: &'a dyn Board) -> Self {
        Self {
            attached: Attached::to(board),
            unit: Unit::CORES,
            packed: 0..0,
            serials: 0..0,
            multiply_adds: 0,
        }
    }

    /// Whether the board can run the operation on this unit.
    pub fn allows(&self, unit: Unit, op: &Op, weights: &Weights<'_>) -> bool {
        let attached = self.attached.as_ref().filter(|_| IS_BUILT_IN);
        unit == Unit::CORES || attached.is_some_and(|it| it.takes(op, weights) == Some(true))
    }

    /// Another plan is being loaded.
    pub fn unpin_all(&self) {
        self.attached.iter().for_each(|attached| attached.engine.unpin_all());
    }

    /// The host may have written any buffer since the last step.
    pub fn begin_step(&mut self) {
        self.packed = 0..0;
        self.multiply_adds = 0;
    }

    /// The engine is given a GEMM of this shape.
    pub fn count(&mut self, Shape { m, n, k }: Shape) {
        self.multiply_adds += m as u64 * n as u64 * k as u64;
    }

    /// Those of this step.
    pub fn multiply_adds(&self) -> u64 {
        self.multiply_adds
    }

    /// An operation starts, on a unit that [`allows`](Self::allows) it.
    pub fn begin_operation(&mut self, unit: Unit, operands: &Operands<'_>) {
        self.unit = unit;
        if !self.packed.is_empty() && operands.writes_within(&self.packed) {
            self.packed = 0..0;
        }
    }

    /// The fewest rows with which the running operation goes to the engine, if it ever does.
    pub fn min_rows(&self) -> Option<usize> {
        let attached =
            self.attached.as_ref().filter(|_| IS_BUILT_IN && self.unit != Unit::CORES)?;
        Some(attached.capabilities.min_rows.max(1) as usize)
    }

    /// The engine, if the running operation multiplies so many rows there.
    #[inline(always)]
    pub fn for_rows(&self, rows: usize) -> Option<Attached<'a>> {
        if IS_BUILT_IN && rows >= self.min_rows()? { self.attached } else { None }
    }

    /// Whether the engine keeps the running operation's weights.
    pub fn pins(&self) -> bool {
        self.unit == Unit::ENGINE_PINNED
    }

    /// Numbers packed rows. They keep their numbers for as long as GEMM after GEMM reads them.
    pub fn number_rows(&mut self, packed: &Area<'_>) -> RowSerial {
        let rows = packed.row_count() as u64;
        if self.packed != packed.addresses() || self.serials.end - self.serials.start != rows {
            self.packed = packed.addresses();
            self.serials = self.serials.end..self.serials.end + rows;
        }
        RowSerial(self.serials.start)
    }
}

/// A number that no other packed row has had.
#[derive(Clone, Copy)]
pub(super) struct RowSerial(u64);

impl RowSerial {
    pub fn after(self, rows: usize) -> Self {
        Self(self.0 + rows as u64)
    }

    /// The id of a tile of `height` rows from this one on.
    pub fn activations_id(self, height: usize) -> Option<u64> {
        (height < 1 << HEIGHT_BITS).then_some(self.0 << HEIGHT_BITS | height as u64)
    }
}
