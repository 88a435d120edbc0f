//! Owners of Vulkan's objects. Every call to the driver is in here.
//!
//! Each object keeps its parent alive. What the types cannot know is when the device has finished
//! with one, so [`Stream::submit`] is `unsafe`.

mod adapter;
mod buffer;
mod device;
mod instance;
mod pipeline;
mod stream;
#[cfg(test)]
mod tests;

pub use adapter::{Adapter, MatrixShape};
pub use buffer::{Buffer, MappedBuffer, Span};
pub use device::Device;
pub use instance::Instance;
pub use pipeline::{BINDINGS, Layout, Pipeline};
pub use stream::{Dispatch, Stream, Timeline, Transfer, Work};
