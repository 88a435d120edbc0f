//! What the server's threads share: settings, the channels between them, the heap, and metrics.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::SystemTime;

use forebay_os::heap::HeapShare;
use tokio::sync::Semaphore;

use super::engine_loop::Submission;
use super::metrics::Metrics;
use super::parser::Unparsed;
use super::settings::Settings;

pub(super) struct Server {
    pub settings: Settings,
    pub context: usize,
    /// The requests that can run at once.
    pub sequences: usize,
    /// When it started, in seconds since 1970.
    pub started: u64,
    pub to_parser: Sender<Unparsed>,
    pub to_engine: Sender<Submission>,
    /// It parks while it has nothing to compute.
    pub engine_thread: Thread,
    /// One for each request that may run or wait.
    pub permits: Arc<Semaphore>,
    pub max_permits: usize,
    /// A permit for each byte of the bodies that may be arriving, or waiting for the parser.
    pub upload_pool: Arc<Semaphore>,
    pub heap: Arc<HeapShare>,
    /// The requests whose responses have not all gone to the kernel.
    pub open_responses: AtomicUsize,
    pub is_healthy: AtomicBool,
    pub metrics: Mutex<Metrics>,
}

impl Server {
    pub fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Seconds since 1970.
pub(super) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
