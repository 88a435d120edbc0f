//! What the server's threads share: settings, the channels between them, and metrics.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Sender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::api_error::ApiError;
use super::metrics::Metrics;
use super::permits::Permits;
use super::request::{Endpoint, Prepared};
use super::settings::Settings;
use super::submission::Submission;

/// A request's body, on its way to the parser thread.
pub(super) struct Unparsed {
    pub endpoint: Endpoint,
    pub body: Vec<u8>,
    pub reply_to: Sender<Result<Prepared, ApiError>>,
}

pub(super) struct Server {
    pub settings: Settings,
    pub context: usize,
    /// When it started, in seconds since 1970.
    pub started: u64,
    pub to_parser: Sender<Unparsed>,
    pub to_engine: Sender<Submission>,
    pub permits: Permits,
    pub is_healthy: AtomicBool,
    pub metrics: Mutex<Metrics>,
}

impl Server {
    pub fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
