//! The staging ring: it cuts a GEMM into steps, and uploads one while the last is multiplied.
//!
//! A step has a slot, with a staging buffer and device memory for weights that are not pinned. A slot
//! is used again only when its last step has ended, so at most one other step is in flight.

use std::ops::Range;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk;
use forebay_firmware::kernels::Shape;
use forebay_firmware::matrix_engine::{GemmDescriptor, WeightKey};

use crate::api::{
    Buffer, Device, Dispatch, Layout, MappedBuffer, Pipeline, Span, Stream, Timeline, Transfer,
    Work,
};
use crate::pinned::PinnedWeights;
use crate::pipelines::{Arguments, TILE, is_quantized};
use crate::{Settings, codebooks};

const SLOTS: usize = 2;
/// The most of each operand in one step.
const OPERAND_BYTES: usize = 8 << 20;
/// Separate scales take at most a sixteenth of their weights.
const SCALE_BYTES: usize = OPERAND_BYTES / 16;
const CODEBOOK_BYTES: usize = 64 << 10;
const SLOT_BYTES: usize = 2 * OPERAND_BYTES + SCALE_BYTES + CODEBOOK_BYTES;

/// What the ring takes of the host's memory, and at most of the device's.
pub const STAGING_BYTES: u64 = (SLOTS * SLOT_BYTES) as u64;
pub const DEVICE_BYTES: u64 = STAGING_BYTES;

struct Slot {
    staging: MappedBuffer,
    weights: Buffer,
    scales: Buffer,
}

/// Fills a slot's staging buffer, and lists the transfers out of it.
struct Uploads<'a> {
    staging: &'a mut MappedBuffer,
    transfers: Vec<Transfer>,
}

impl Uploads<'_> {
    /// The bytes that will go to `to`.
    fn add(&mut self, to: Span) -> &mut [u8] {
        let start = self.transfers.last().map_or(0, |last| last.from.start + last.from.len);
        let range = start.next_multiple_of(64)..start.next_multiple_of(64) + to.len;
        self.transfers.push(Transfer { from: self.staging.span().part(range.clone()), to });
        &mut self.staging.bytes()[range]
    }
}

/// Names the activations that a buffer holds.
#[derive(Clone, PartialEq, Eq)]
struct ActivationsKey {
    id: u64,
    rows: Range<usize>,
    row_bytes: usize,
}

struct Activations {
    buffer: Buffer,
    key: Option<ActivationsKey>,
}

pub struct Ring {
    /// First, so that dropping it waits for the device before any buffer goes.
    stream: Stream,
    slots: [Slot; SLOTS],
    /// The first is the last step's, so the other is free.
    activations: [Activations; SLOTS],
    codebooks: Buffer,
    pinned: PinnedWeights,
    /// The weights that the last step reads.
    last_weights: Option<Span>,
    lose_device_after: Option<u64>,
    uploaded_bytes: u64,
}

impl Ring {
    pub fn new(device: &Arc<Device>, layout: &Arc<Layout>, settings: &Settings) -> VkResult<Self> {
        let slot = || {
            VkResult::Ok(Slot {
                staging: MappedBuffer::new(device, SLOT_BYTES)?,
                weights: Buffer::on_device(device, OPERAND_BYTES)?,
                scales: Buffer::on_device(device, SCALE_BYTES)?,
            })
        };
        let activations = || {
            Buffer::on_device(device, OPERAND_BYTES).map(|buffer| Activations { buffer, key: None })
        };
        Ok(Self {
            stream: Stream::new(layout, SLOTS)?,
            slots: [slot()?, slot()?],
            activations: [activations()?, activations()?],
            codebooks: Buffer::on_device(device, CODEBOOK_BYTES)?,
            pinned: PinnedWeights::new(device, settings.pinned_bytes),
            last_weights: None,
            lose_device_after: settings.lose_device_after,
            uploaded_bytes: 0,
        })
    }

    pub fn timeline(&self) -> &Arc<Timeline> {
        self.stream.timeline()
    }

    /// The bytes of operands that have gone to the device since the last call.
    pub fn take_uploaded_bytes(&mut self) -> u64 {
        std::mem::take(&mut self.uploaded_bytes)
    }

    /// Forgets all operands, because their names now mean others.
    pub fn unpin_all(&mut self) {
        self.pinned.clear();
        self.last_weights = None;
        self.activations.iter_mut().for_each(|activations| activations.key = None);
    }

    /// Submits a GEMM whose result goes to `out`, and returns its last step. The operands are read
    /// before it returns.
    ///
    /// # Safety
    /// `pipeline` is that of the weight type. It and `out` live, and nothing else uses `out`, until
    /// that step has ended; or after an error, until the device is idle.
    pub unsafe fn submit(
        &mut self,
        gemm: &GemmDescriptor,
        pipeline: &Pipeline,
        out: Span,
    ) -> VkResult<u64> {
        let Shape { m, n, k } = gemm.shape;
        assert_eq!(out.len, m * n * size_of::<f32>());
        let max_m = rows_in_a_step(activation_row_bytes(gemm));
        let max_n = rows_in_a_step(gemm.weight_type.row_bytes(k));
        for first_m in (0..m).step_by(max_m) {
            let mut first_n = 0;
            while first_n < n {
                let rows = first_m..m.min(first_m + max_m);
                let columns = first_n..n.min(first_n + max_n);
                // SAFETY: as the caller promises.
                first_n += unsafe { self.step(gemm, pipeline, out, rows, columns) }?;
            }
        }
        Ok(self.stream.submitted())
    }

    /// Submits these rows of the result, and as many of these columns as it returns.
    ///
    /// # Safety
    /// As `submit`.
    unsafe fn step(
        &mut self,
        gemm: &GemmDescriptor,
        pipeline: &Pipeline,
        out: Span,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> VkResult<usize> {
        if self.lose_device_after.is_some_and(|steps| self.stream.submitted() >= steps) {
            return Err(vk::Result::ERROR_DEVICE_LOST);
        }
        let tile = gemm.weight_tile();
        let row_bytes = tile.ty.row_bytes(tile.columns);
        let key =
            gemm.pinned.map(|key| WeightKey::new(key.page, key.page_rows, key.row + columns.start));
        let place = key.map(|key| self.pinned.place(key, columns.len(), row_bytes)).transpose()?;
        let n = place.as_ref().map_or(columns.len(), |place| place.rows);

        let index = self.stream.next_slot()?;
        let slot = &mut self.slots[index];
        let mut uploads = Uploads { staging: &mut slot.staging, transfers: Vec::new() };

        let weights = match &place {
            Some(place) => place.span,
            None => slot.weights.span().part(0..n * row_bytes),
        };
        let uploads_weights = !place.is_some_and(|place| place.uploaded);
        if uploads_weights {
            uploads
                .add(weights)
                .copy_from_slice(&tile.data[columns.start * row_bytes..][..weights.len]);
        }

        // Rows that share their scales come with the one row of them.
        let scale_rows =
            if tile.ty.rows_per_scale() > 1 { 0..1 } else { columns.start..columns.start + n };
        let scale_bytes = tile.ty.row_scale_bytes(tile.columns);
        let scales = &tile.scales[scale_rows.start * scale_bytes..scale_rows.end * scale_bytes];
        if !scales.is_empty() {
            uploads.add(slot.scales.span().part(0..scales.len())).copy_from_slice(scales);
        }

        let activations_key = stage_activations(&mut self.activations, gemm, &rows, &mut uploads);
        let operand_bytes: usize = uploads.transfers.iter().map(|transfer| transfer.to.len).sum();
        if self.stream.submitted() == 0 {
            let table = codebooks::table();
            uploads.add(self.codebooks.span().part(0..table.len())).copy_from_slice(&table);
        }

        let arguments = Arguments {
            m: rows.len() as u32,
            n: n as u32,
            k: gemm.shape.k as u32,
            first_weight_byte: (weights.start - weights.bindable().start) as u32,
            first_result: ((out.start - out.bindable().start) / size_of::<f32>()
                + rows.start * gemm.shape.n
                + columns.start) as u32,
            result_stride: gemm.shape.n as u32,
        };
        let work = Work {
            uploads: &uploads.transfers,
            // Pinned rows may share a word with those that the last step reads, or be the same.
            uploads_wait: uploads_weights
                && self.last_weights.is_some_and(|last| last.overlaps(weights)),
            dispatch: Dispatch {
                pipeline,
                bindings: [
                    self.activations[0].buffer.span(),
                    weights.bindable(),
                    slot.scales.span(),
                    self.codebooks.span(),
                    out.bindable(),
                ],
                constants: bytemuck::bytes_of(&arguments),
                workgroups: [rows.len(), n].map(|side| side.div_ceil(TILE) as u32),
            },
            // The steps of one GEMM bind the same result.
            dispatch_waits: rows.start > 0 || columns.start > 0,
        };
        // SAFETY: the arguments describe the bindings. The slot and the activations that were written
        // are not the last step's, and the ring's buffers outlive its stream.
        unsafe { self.stream.submit(index, &work) }?;

        self.activations[0].key = activations_key;
        self.last_weights = Some(weights.bindable());
        self.uploaded_bytes += operand_bytes as u64;
        if let Some(key) = key {
            self.pinned.mark_uploaded(key, n);
        }
        Ok(n)
    }
}

/// Makes the first buffer the one for these rows, and stages them unless it has them. Returns the key
/// that it has once the step is submitted.
fn stage_activations(
    buffers: &mut [Activations; SLOTS],
    gemm: &GemmDescriptor,
    rows: &Range<usize>,
    uploads: &mut Uploads,
) -> Option<ActivationsKey> {
    let row_bytes = activation_row_bytes(gemm);
    let key = gemm.activations_id.map(|id| ActivationsKey { id, rows: rows.clone(), row_bytes });
    let has_them = |buffer: &Activations| key.is_some() && buffer.key == key;
    if !has_them(&buffers[0]) {
        buffers.swap(0, 1);
    }
    if !has_them(&buffers[0]) {
        buffers[0].key = None;
        let staged = uploads.add(buffers[0].buffer.span().part(0..rows.len() * row_bytes));
        for (row, staged) in rows.clone().zip(staged.chunks_exact_mut(row_bytes)) {
            staged.copy_from_slice(&gemm.activations.row(row)[..row_bytes]);
        }
    }
    key
}

fn activation_row_bytes(gemm: &GemmDescriptor) -> usize {
    gemm.shape.k * if is_quantized(gemm.weight_type) { 2 } else { 4 }
}

/// How many rows of an operand fit, in whole tiles if one does.
fn rows_in_a_step(row_bytes: usize) -> usize {
    let rows = OPERAND_BYTES / row_bytes;
    if rows < TILE { rows } else { rows - rows % TILE }
}
