//! Buffers with their memory: on the device, or mapped by the host.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk::{self, MemoryPropertyFlags as Memory};

use super::Device;

/// Some bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) buffer: vk::Buffer,
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// The largest alignment that a device may ask of a binding.
    const BINDING_ALIGNMENT: usize = 256;

    /// A part of it. It panics if the range leaves it.
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// The whole words around it, from where a binding may start.
    pub fn bindable(self) -> Self {
        let start = self.start - self.start % Self::BINDING_ALIGNMENT;
        Self { start, len: (self.start + self.len).next_multiple_of(4) - start, ..self }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.start < other.start + other.len
            && other.start < self.start + self.len
    }
}

pub struct Buffer {
    device: Arc<Device>,
    raw: vk::Buffer,
    memory: vk::DeviceMemory,
    len: usize,
}

impl Buffer {
    /// In the device's own memory.
    pub fn on_device(device: &Arc<Device>, len: usize) -> VkResult<Self> {
        Self::new(device, len, &[Memory::DEVICE_LOCAL])
    }

    /// In the first kind of memory among `choices` that the device has.
    fn new(device: &Arc<Device>, len: usize, choices: &[Memory]) -> VkResult<Self> {
        use vk::BufferUsageFlags as Usage;
        let len = len.next_multiple_of(4);
        let mut info = vk::BufferCreateInfo::default()
            .size(len as u64)
            .usage(Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        if device.families.len() > 1 {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT);
            info = info.queue_family_indices(&device.families);
        }
        // SAFETY: `info` is complete.
        let raw = unsafe { device.raw.create_buffer(&info, None) }?;
        let mut buffer = Self { device: Arc::clone(device), raw, memory: Default::default(), len };
        // SAFETY: the buffer is this device's.
        let needs = unsafe { device.raw.get_buffer_memory_requirements(raw) };
        let types = device.adapter.memory.memory_types_as_slice();
        let with = |&flags: &Memory| {
            let allowed = (0..types.len()).filter(|index| needs.memory_type_bits >> index & 1 == 1);
            allowed.into_iter().find(|&index| types[index].property_flags.contains(flags))
        };
        let index = choices.iter().find_map(with).ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(index as u32);
        // SAFETY: the memory is of the size and of a type that the buffer asks for.
        unsafe {
            buffer.memory = device.raw.allocate_memory(&info, None)?;
            device.raw.bind_buffer_memory(raw, buffer.memory, 0)?;
        }
        Ok(buffer)
    }

    /// All of it.
    pub fn span(&self) -> Span {
        Span { buffer: self.raw, start: 0, len: self.len }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: whoever submitted work on it has waited for that. Freeing no memory is allowed.
        unsafe {
            self.device.raw.destroy_buffer(self.raw, None);
            self.device.raw.free_memory(self.memory, None);
        }
    }
}

/// A buffer in coherent host memory, cached if the device allows: reading uncached memory is slow.
pub struct MappedBuffer {
    buffer: Buffer,
    /// Vulkan aligns a mapping to 64 bytes at least.
    start: NonNull<u8>,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for MappedBuffer {}
// SAFETY: a shared reference gives only a raw pointer.
unsafe impl Sync for MappedBuffer {}

impl MappedBuffer {
    pub fn new(device: &Arc<Device>, len: usize) -> VkResult<Self> {
        let coherent = Memory::HOST_VISIBLE | Memory::HOST_COHERENT;
        let buffer = Buffer::new(device, len, &[coherent | Memory::HOST_CACHED, coherent])?;
        let flags = vk::MemoryMapFlags::empty();
        // SAFETY: the memory is visible to the host, and not yet mapped.
        let start = unsafe { device.raw.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, flags) }?;
        let start = NonNull::new(start.cast()).ok_or(vk::Result::ERROR_MEMORY_MAP_FAILED)?;
        Ok(Self { buffer, start })
    }

    /// All of it.
    pub fn span(&self) -> Span {
        self.buffer.span()
    }

    pub fn floats(&self) -> NonNull<[f32]> {
        NonNull::slice_from_raw_parts(self.start.cast(), self.buffer.len / size_of::<f32>())
    }

    /// Where `floats` are in it, if they are.
    pub fn find(&self, floats: NonNull<[f32]>) -> Option<Span> {
        let start = floats.addr().get().checked_sub(self.start.addr().get())?;
        let end = start + floats.len() * size_of::<f32>();
        (end <= self.buffer.len).then(|| self.span().part(start..end))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long. By the contract of `Stream::submit`, the device is not
        // using it.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.buffer.len).as_mut() }
    }
}
