//! `[device_bytes]`: how much address space each of `[devices]` takes, for a core with an MMU.

use alloc::collections::BTreeMap;
use alloc::string::String;

use serde::Deserialize;

/// Sizes for some keys of `[devices]`. A size of 0 marks a number that is no address.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
#[non_exhaustive]
pub struct DeviceBytes(BTreeMap<String, u64>);

impl DeviceBytes {
    /// The size of a device, if the description gives one.
    pub fn of(&self, device: &str) -> Option<u64> {
        self.0.get(device).copied()
    }

    /// Whether it gives no size at all.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn names_only(&self, devices: &BTreeMap<String, u64>) -> bool {
        self.0.keys().all(|key| devices.contains_key(key))
    }
}
