//! The one description of an operation: what it touches, and whether its operands' shapes agree.
//!
//! The planner derives liveness, paging, cost and sharding from it. The verifier asks once for a
//! whole program. The executor asks again for each record that it copies out, so kernels never see
//! shapes that disagree.

mod compression;
mod experts;
mod gradients;
mod sparse;
mod streams;

use heapless::Vec;

use super::*;
use crate::kv::KvType;
use crate::weight::{ActivationFormat, KV_BLOCK_POSITIONS, WeightType, latent_block_bytes};
use crate::{image, only_kinds_in};

/// The widest row, in values. It keeps every size of a row far inside 32 bits.
const MAX_WIDTH: u32 = 1 << 24;

/// Covers the rounding of an operation's few allocations to cache lines.
const SCRATCH_SLACK: usize = 1024;

/// Why an operation cannot run.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, thiserror::Error,
)]
#[non_exhaustive]
pub enum OpError {
    /// A kind, type, format or mode has no meaning.
    #[error("it holds an unknown code")]
    UnknownCode,
    /// An id is past the end of its table.
    #[error("it names a buffer, weight, page set or constant that does not exist")]
    UnknownOperand,
    /// A view leaves its buffer.
    #[error("it reaches outside buffer {0}")]
    OutsideBuffer(u32),
    /// A written view shares columns with another operand.
    #[error("it reads and writes the same columns of buffer {0}")]
    Aliased(u32),
    /// Widths, row sets or page sizes disagree.
    #[error("the shapes of its operands disagree")]
    Shape,
    /// The firmware was built without this kind of operation.
    #[error("the image lacks its kind")]
    KindNotInImage,
    /// The firmware was built without the weight type of this code.
    #[error("the image lacks weight type {0}")]
    TypeNotInImage(u32),
}

/// What an operation does to a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it only.
    Read,
    /// Writes it, and may read it.
    Write,
}

/// A view that an operation uses.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The columns.
    pub view: View,
    /// The buffer that they belong to.
    pub buffer: BufferRecord,
    /// The use.
    pub access: Access,
}

/// Pages that an operation uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageUse {
    /// Every page of a weight, in order.
    Weight(WeightId, WeightRecord),
    /// Every page of those matrices of a stack whose experts have rows.
    Experts(WeightId, WeightRecord),
    /// The pages of a set that the step picks.
    Set(PageSetId, PageSetRecord),
}

impl PageUse {
    /// The numbers of all the pages that may be used.
    pub fn pages(&self) -> core::ops::Range<u32> {
        match self {
            Self::Weight(_, weight) | Self::Experts(_, weight) => {
                weight.first_page.0..weight.page(weight.matrices, 0).0
            }
            Self::Set(_, set) => set.first_page.0..set.first_page.0 + set.pages,
        }
    }
}

/// All that a well-formed operation needs.
#[derive(Clone, Debug)]
pub struct Demands {
    /// The rows that it computes.
    pub rows: Rows,
    /// Its views.
    pub operands: Vec<Operand, 5>,
    /// Its pages, in the order in which it takes them. It takes two weights in lockstep, a page of
    /// each. [`Op::page_access`] says which it writes.
    pub pages: Vec<PageUse, 2>,
    /// The least scratch with which a core can run it, staged or not.
    pub scratch_bytes: usize,
}

impl Op {
    /// Checks the operation against its program's tables, and says what it needs.
    pub fn check(&self, tables: &impl Tables) -> Result<Demands, OpError> {
        let demands = Demands {
            rows: Rows::STEP,
            operands: Vec::new(),
            pages: Vec::new(),
            scratch_bytes: SCRATCH_SLACK,
        };
        let mut checker = Checker { tables, demands };
        checker.op(*self)?;
        checker.finish(matches!(self, Self::Select(_)))
    }

    /// The type of its KV cache, if it is an [`Attention`] with a valid one.
    pub(crate) fn kv_type(&self, tables: &impl Tables) -> Option<KvType> {
        let Self::Attention(op) = self else { return None };
        op.kv_type(&tables.page_set(op.cache)?)
    }

    /// What an image must list to run it: its kind, and any that its KV cache or its scoring needs.
    pub fn kinds(&self, tables: &impl Tables) -> OpKinds {
        let for_cache = (self.kv_type(tables) == Some(KvType::Q8_0)).then_some(OpKind::KvQ8_0);
        let is_softplus = self.route().is_some_and(|it| it.routing.scoring.is_sqrt_softplus());
        let for_scoring = is_softplus.then_some(OpKind::SqrtSoftplus);
        for_cache.into_iter().chain(for_scoring).chain([self.kind()]).collect()
    }

    /// The types of the weights that it uses, each with its tensor's first page. An operation that
    /// fails its check has none.
    pub fn weight_types(&self, tables: &impl Tables) -> impl Iterator<Item = (WeightType, PageId)> {
        let pages = self.check(tables).into_iter().flat_map(|demands| demands.pages);
        pages.filter_map(move |used| match (used, self) {
            (PageUse::Weight(_, it) | PageUse::Experts(_, it), _) => {
                Some((it.weight_type()?, it.first_page))
            }
            (PageUse::Set(_, rows), Self::Lookup(op)) => {
                Some((WeightType::from_code(op.type_code)?, rows.first_page))
            }
            _ => None,
        })
    }
}

impl Convolve {
    /// The most columns that a core convolves at a time.
    pub const TILE_COLUMNS: usize = 256;
}

impl DilatedConvolve {
    /// It keeps the size of the state inside 32 bits.
    pub const MAX_DILATION: u32 = 16;
}

impl LatentAttention {
    /// The scratch that each head of a tile takes, for latents of `width` values.
    pub const fn head_bytes(width: usize) -> usize {
        ActivationFormat::F32.packed_row_bytes(width) + 4 * (width + KV_BLOCK_POSITIONS + 2)
    }
}

struct Checker<'a, T> {
    tables: &'a T,
    demands: Demands,
}

fn shape(holds: bool) -> Result<(), OpError> {
    holds.then_some(()).ok_or(OpError::Shape)
}

fn known(is_known: bool) -> Result<(), OpError> {
    is_known.then_some(()).ok_or(OpError::UnknownCode)
}

fn weight_type(code: u32) -> Result<WeightType, OpError> {
    let ty = WeightType::from_code(code).ok_or(OpError::UnknownCode)?;
    ty.is_in_image().then_some(ty).ok_or(OpError::TypeNotInImage(code))
}

fn divides(part: usize, whole: usize) -> Result<(), OpError> {
    shape(part > 0 && whole.is_multiple_of(part))
}

impl<T: Tables> Checker<'_, T> {
    fn op(&mut self, op: Op) -> Result<(), OpError> {
        only_kinds_in!(
            image::OPERATIONS,
            match op {
                Op::Lookup(op) => {
                    let ty = weight_type(op.type_code)?;
                    let width = self.write(op.out)?;
                    known(op.merge.is_known() && ty.block_scale_bytes() == 0)?;
                    self.page_set(op.rows, ty.lookup_row_bytes(width).ok_or(OpError::Shape)?)?;
                    self.scratch(12 * width);
                }
                Op::Normalize(op) => {
                    let width = self.write(op.values)?;
                    self.norm(op.norm, width)?;
                    self.scratch(4 * width);
                }
                Op::Pack(op) => {
                    let format =
                        ActivationFormat::from_code(op.format_code).ok_or(OpError::UnknownCode)?;
                    let width = self.read(op.input)?;
                    self.packed(op.out, Access::Write, format, width)?;
                    if op.norm.weight != WeightId::NONE {
                        self.norm(op.norm, width)?;
                    }
                    self.scratch(4 * width + format.packed_row_bytes(width));
                }
                Op::MatMul(op) => {
                    let (ty, rows, columns) = self.matrix(op.weight)?;
                    let format = ty.activation_format();
                    known(op.merge.is_known())?;
                    shape(self.write(op.out)? == rows)?;
                    self.packed(op.packed, Access::Read, format, columns)?;
                    let weight_row = ty.row_bytes(columns) + ty.row_scale_bytes(columns);
                    self.scratch(format.packed_row_bytes(columns) + 2 * weight_row);
                }
                Op::MatMulTransposed(op) => {
                    let (ty, rows, columns) = self.matrix(op.weight)?;
                    known(ty.is_float())?;
                    shape(self.read(op.input)? == rows && self.write(op.out)? == columns)?;
                }
                Op::Combine(op) => {
                    let width = self.write(op.out)?;
                    known(op.merge.is_known())?;
                    shape(self.read(op.input)? == width)?;
                    self.scratch(8 * width);
                }
                Op::AddBias(op) => {
                    let width = self.write(op.values)?;
                    shape(self.vector(op.bias)? == width)?;
                    self.scratch(4 * width);
                }
                Op::Activate(op) => {
                    let width = self.write(op.values)?;
                    known(op.function.is_known())?;
                    self.scratch(4 * width);
                }
                Op::UnweightedNorm(op) => {
                    let width = self.write(op.values)?;
                    divides(op.group as usize, width)?;
                    self.scratch(4 * width);
                }
                Op::Scale(op) => {
                    let width = self.write(op.values)?;
                    shape(self.vector(op.factor)? == 1)?;
                    self.scratch(4 * width);
                }
                Op::SoftCap(op) => {
                    let width = self.write(op.values)?;
                    known(op.cap > 0.0)?;
                    self.scratch(4 * width.min(SoftCap::TILE_COLUMNS));
                }
                Op::Clamp(op) => {
                    let width = self.write(op.values)?;
                    known(op.min <= op.max)?;
                    self.scratch(4 * width);
                }
                Op::RopeTable(op) => self.rope_table(&op)?,
                Op::GroupRopeTable(op) => self.group_rope_table(&op)?,
                Op::Rope(op) => self.rope(&op)?,
                Op::RopeTail(op) => self.rope(&op.rope)?,
                Op::Compress(op) => self.compress(&op)?,
                Op::MixStreams(op) => self.mix_streams(&op)?,
                Op::HyperGates(op) => self.hyper_gates(&op)?,
                Op::ScaleByPosition(op) => {
                    let width = self.write(op.values)?;
                    shape(op.period > 0 && self.demands.operands[0].buffer.rows == Rows::STEP)?;
                    self.scratch(4 * width);
                }
                Op::Attention(op) => self.attention(&op)?,
                Op::Exchange(op) => {
                    let width = self.write(op.values)?;
                    let mut parts = op.widths.into_iter();
                    known(op.fold.is_known())?;
                    shape(match op.fold {
                        CollectiveOp::ALL_GATHER => {
                            parts.map(u64::from).sum::<u64>() == width as u64
                        }
                        _ => {
                            op.widest() > 0 && parts.all(|part| part == 0 || part as usize == width)
                        }
                    })?;
                    self.scratch(8 * width.min(Exchange::TILE_COLUMNS));
                }
                Op::Route(op) => self.route(&op)?,
                Op::CacheAwareRoute(op) => self.cache_aware_route(&op)?,
                Op::HashRoute(op) => self.hash_route(&op)?,
                Op::ScaleRoutes(op) => self.scale_routes(&op)?,
                Op::Announce(op) => self.announce(&op)?,
                Op::Dispatch(op) => self.dispatch(&op)?,
                Op::ExpertMatMul(op) => self.expert_mat_mul(&op)?,
                Op::ExpertMatMulKn(op) => self.expert_mat_mul_kn(&op)?,
                Op::ExpertBias(op) => self.expert_bias(&op)?,
                Op::ExpertScale(op) => self.expert_scale(&op)?,
                Op::ExpertGate(op) => self.expert_gate(&op)?,
                Op::Mix(op) => self.mix(&op)?,
                Op::Scatter(op) => self.scatter(&op)?,
                Op::ExpertMatMulTransposed(op) => self.expert_mat_mul_transposed(&op)?,
                Op::ExpertWeightGradient(op) => self.expert_weight_gradient(&op)?,
                Op::GateGradient(op) => self.gate_gradient(&op)?,
                Op::RouteGradient(op) => self.route_gradient(&op)?,
                Op::Descend(op) => self.sgd_step(&op)?,
                Op::Share(op) => known(op.to_host <= 1).and(self.write(op.values).map(drop))?,
                Op::Convolve(op) => self.convolve(&op, 1)?,
                Op::DilatedConvolve(op) => {
                    shape((1..=DilatedConvolve::MAX_DILATION).contains(&op.dilation))?;
                    self.convolve(&op.convolve, op.dilation as usize)?;
                    self.step_rows()?;
                }
                Op::DotGate(op) => {
                    let width = self.read(op.query)?;
                    let groups = self.write(op.out)?;
                    shape(self.read(op.key)? == width)?;
                    divides(groups, width)?;
                    self.scratch(8 * width / groups + 4 * groups);
                }
                Op::Extract(op) => {
                    let all = self.read(op.input)?;
                    let parts = self.write(op.out)?;
                    let groups = op.groups as usize;
                    divides(groups, all)?;
                    divides(groups, parts)?;
                    shape((all / groups).checked_sub(parts / groups) >= Some(op.first as usize))?;
                    self.scratch(4 * (all + parts));
                }
                Op::MatMulHeads(op) => self.head_gemms(&op)?,
                Op::LatentAttention(op) => self.latent_attention(&op)?,
                Op::IndexTopK(op) => self.index_top_k(&op)?,
                Op::SparseAttention(op) => self.sparse_attention(&op)?,
                Op::Concatenate(op) => self.concatenate(&op)?,
                Op::DeltaRule(op) => self.gated_delta_net(&op)?,
                Op::Select(op) => {
                    let width = self.write(op.out)?;
                    shape(self.read(op.input)? == width)?;
                    let [out, input] = [0, 1].map(|index| self.demands.operands[index].buffer.rows);
                    shape(out != Rows::STEP && input == Rows::STEP)?;
                    self.scratch(4 * width);
                }
            },
            return Err(OpError::KindNotInImage)
        );
        // These follow the step's positions, which only step rows have.
        let positional =
            matches!(op, Op::Lookup(_) | Op::RopeTable(_) | Op::Attention(_) | Op::Convolve(_))
                || matches!(op, Op::LatentAttention(_) | Op::DeltaRule(_));
        shape(!positional || self.demands.operands[0].buffer.rows == Rows::STEP)
    }

    fn attention(&mut self, op: &Attention) -> Result<(), OpError> {
        let head_dim = op.head_dim as usize;
        let queries = self.read(op.query)?;
        let keys = self.read(op.key)?;
        divides(2, head_dim)?;
        divides(head_dim, keys)?;
        divides(keys, queries)?;
        shape(self.read(op.value)? == keys && self.write(op.out)? == queries)?;
        shape(self.write(op.softmax)? == 2 * queries / head_dim)?;
        if let Some(sinks) = op.sinks.get() {
            let (ty, rows, columns) = self.matrix(sinks)?;
            known(ty.is_float())?;
            shape(rows == 1 && columns == queries / head_dim)?;
            self.scratch(8 * queries / keys);
        }
        let cache = self.tables.page_set(op.cache).ok_or(OpError::UnknownOperand)?;
        let head_bytes = op.kv_type(&cache).ok_or(OpError::Shape)?.head_block_bytes(head_dim);
        self.page_set(op.cache, keys / head_dim * head_bytes)?;
        let group = queries / keys;
        self.scratch(head_bytes + group * (8 * head_dim + 8));
        Ok(())
    }

    #[inline(always)]
    fn convolve(&mut self, op: &Convolve, dilation: usize) -> Result<(), OpError> {
        let width = self.write(op.values)?;
        let (ty, rows, taps) = self.matrix(op.taps)?;
        known(ty.is_float())?;
        divides(width, taps)?;
        shape(rows == 1 && taps > width)?;
        self.page_set(op.state, 4 * dilation * (taps - width))?;
        self.scratch(4 * (3 + dilation) * (taps / width) * width.min(Convolve::TILE_COLUMNS));
        Ok(())
    }

    fn rope_table(&mut self, op: &RopeTable) -> Result<(), OpError> {
        let width = self.write(op.out)?;
        divides(2, width)?;
        let last = op.frequencies.checked_add(op.out.width / 2 - 1);
        last.and_then(|last| self.tables.constant(last)).ok_or(OpError::UnknownOperand)?;
        if let Some(divisors) = op.divisors.get() {
            shape(self.vector(divisors)? == width / 2)?;
        }
        self.scratch(6 * width);
        Ok(())
    }

    fn rope(&mut self, op: &Rope) -> Result<(), OpError> {
        let width = self.write(op.values)?;
        let rotated = self.read(op.table)?;
        known(op.interleaved <= 1)?;
        divides(op.head_dim as usize, width)?;
        divides(2, rotated)?;
        shape(rotated <= op.head_dim as usize)?;
        self.scratch(4 * (width + rotated));
        Ok(())
    }

    /// For an operation that follows the step's positions or tokens, once it has an operand.
    fn step_rows(&self) -> Result<(), OpError> {
        shape(self.demands.operands[0].buffer.rows == Rows::STEP)
    }

    fn head_gemms(&mut self, op: &MatMulHeads) -> Result<(), OpError> {
        let widths = (self.read(op.input)?, self.write(op.out)?);
        let heads = self.tables.weight(op.weight).map_or(1, |weight| weight.matrices);
        let (ty, rows, columns) = self.matrices(op.weight, heads)?;
        known(op.transposed <= 1)?;
        let (inputs, outputs) = if op.transposed == 1 { (rows, columns) } else { (columns, rows) };
        let all = |each: usize| each.checked_mul(heads as usize);
        shape((all(inputs), all(outputs)) == (Some(widths.0), Some(widths.1)))?;
        let stored = ty.row_bytes(columns) + ty.row_scale_bytes(columns);
        let packed = ty.activation_format().packed_row_bytes(columns);
        self.scratch(4 * (packed + stored + 8 * columns + 4 * rows));
        Ok(())
    }

    fn latent_attention(&mut self, op: &LatentAttention) -> Result<(), OpError> {
        let queries = self.read(op.query)?;
        let rotary = self.read(op.rotary_query)?;
        let width = self.read(op.latent)?;
        let softmax = self.write(op.softmax)?;
        divides(2, softmax)?;
        let heads = softmax / 2;
        divides(heads, queries)?;
        divides(heads, rotary)?;
        shape(self.write(op.out)? == queries && (queries + rotary) / heads == width)?;
        self.page_set(op.cache, latent_block_bytes(width))?;
        self.scratch(latent_block_bytes(width) + 2 * LatentAttention::head_bytes(width));
        Ok(())
    }

    fn gated_delta_net(&mut self, op: &GatedDeltaNet) -> Result<(), OpError> {
        let all = self.read(op.input)?;
        let values = self.write(op.out)?;
        let heads = self.read(op.strength)?;
        let key_dim = op.key_dim as usize;
        known(op.log_rates <= 1 && op.in_turn <= 1)?;
        shape(self.read(op.time)? == heads && self.vector(op.rates)? == heads)?;
        shape(all > values && op.key_dim <= MAX_WIDTH)?;
        divides(heads, values)?;
        divides(2 * key_dim, all - values)?;
        divides((all - values) / (2 * key_dim), heads)?;
        self.page_set(op.state, (4 * key_dim).checked_mul(values).ok_or(OpError::Shape)?)?;
        self.scratch(4 * (key_dim + 2) * (values / heads + 2));
        Ok(())
    }

    fn finish(mut self, changes_rows: bool) -> Result<Demands, OpError> {
        let operands = &self.demands.operands;
        self.demands.rows = operands[0].buffer.rows;
        for (index, a) in operands.iter().enumerate() {
            shape(changes_rows || a.buffer.rows == self.demands.rows)?;
            for b in &operands[..index] {
                let meet = a.view.buffer == b.view.buffer
                    && a.view.column < b.view.column + b.view.width
                    && b.view.column < a.view.column + a.view.width;
                if meet && (a.access == Access::Write || b.access == Access::Write) {
                    return Err(OpError::Aliased(a.view.buffer.0));
                }
            }
        }
        Ok(self.demands)
    }

    fn scratch(&mut self, bytes: usize) {
        self.demands.scratch_bytes += bytes;
    }

    fn read(&mut self, view: View) -> Result<usize, OpError> {
        self.view(view, Access::Read).map(|_| view.width as usize)
    }

    fn write(&mut self, view: View) -> Result<usize, OpError> {
        self.view(view, Access::Write).map(|_| view.width as usize)
    }

    fn view(&mut self, view: View, access: Access) -> Result<BufferRecord, OpError> {
        let buffer = self.tables.buffer(view.buffer).ok_or(OpError::UnknownOperand)?;
        known(buffer.bank.is_known() && buffer.rows.is_known())?;
        shape((1..=MAX_WIDTH).contains(&view.width))?;
        shape(buffer.row_bytes.is_multiple_of(64) && buffer.offset.is_multiple_of(64))?;
        if 4 * (u64::from(view.column) + u64::from(view.width)) > u64::from(buffer.row_bytes) {
            return Err(OpError::OutsideBuffer(view.buffer.0));
        }
        let operand = Operand { view, buffer, access };
        self.demands.operands.push(operand).map_err(|_| OpError::Shape)?;
        Ok(buffer)
    }

    /// Packed rows fill their buffer, so that any run of them is contiguous.
    fn packed(
        &mut self,
        view: View,
        access: Access,
        format: ActivationFormat,
        columns: usize,
    ) -> Result<(), OpError> {
        let buffer = self.view(view, access)?;
        let row_bytes = format.packed_row_bytes(columns);
        shape(buffer.row_bytes as usize == row_bytes && 4 * view.width as usize == row_bytes)
    }

    /// Returns the type, rows and columns of a weight that is not a stack.
    fn matrix(&mut self, id: WeightId) -> Result<(WeightType, usize, usize), OpError> {
        self.matrices(id, 1)
    }

    /// The same for a stack of `count` matrices, all of which are read.
    fn matrices(
        &mut self,
        id: WeightId,
        count: u32,
    ) -> Result<(WeightType, usize, usize), OpError> {
        let weight = self.tables.weight(id).ok_or(OpError::UnknownOperand)?;
        let ty = weight_type(weight.type_code)?;
        let sizes = [count, weight.rows, weight.columns, weight.rows_per_page];
        shape(weight.matrices == count && sizes.iter().all(|size| (1..=MAX_WIDTH).contains(size)))?;
        divides(ty.block_weights(), weight.columns as usize)?;
        shape(weight.pages_suit_scales())?;
        let pages = (weight.runs() * weight.planes()).checked_mul(count);
        pages
            .and_then(|pages| weight.first_page.0.checked_add(pages))
            .ok_or(OpError::UnknownOperand)?;
        self.demands.pages.push(PageUse::Weight(id, weight)).map_err(|_| OpError::Shape)?;
        Ok((ty, weight.rows as usize, weight.columns as usize))
    }

    /// Returns the width of a one-row weight, which a core holds both as stored and decoded.
    fn vector(&mut self, id: WeightId) -> Result<usize, OpError> {
        let (ty, rows, columns) = self.matrix(id)?;
        shape(rows == 1 && ty.block_scale_bytes() == 0)?;
        self.scratch(4 * columns + ty.row_bytes(columns));
        Ok(columns)
    }

    fn norm(&mut self, norm: Norm, width: usize) -> Result<(), OpError> {
        let group = self.vector(norm.weight)?;
        if let Some(bias) = norm.bias.get() {
            shape(self.vector(bias)? == group)?;
        }
        divides(group, width)
    }

    fn page_set(&mut self, id: PageSetId, page_bytes: usize) -> Result<(), OpError> {
        let set = self.tables.page_set(id).ok_or(OpError::UnknownOperand)?;
        shape(set.page_bytes as usize == page_bytes)?;
        set.first_page.0.checked_add(set.pages).ok_or(OpError::UnknownOperand)?;
        self.demands.pages.push(PageUse::Set(id, set)).map_err(|_| OpError::Shape)
    }
}
