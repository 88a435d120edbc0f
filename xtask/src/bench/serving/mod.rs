//! Serving with streamed weights: speculative decoding, batching, and the server under load.

pub mod batch;
mod load;
pub mod schema;
pub mod serve;
pub mod speculation;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::forebay::Forebay;
use super::table::MIB;
use super::{disk, process};
use crate::cgroup::{Cgroup, Cgroups};

/// A name and a user's message, from those with nothing to copy to those with most.
const PROMPTS: [(&str, &str); 8] = [
    ("story", "Write a story about a lighthouse keeper who finds a message in a bottle."),
    ("explain", "Why is the sky blue? Explain it in detail."),
    ("code", "Write a Python function that returns the n-th Fibonacci number, with a docstring."),
    ("maths", "A train travels 60 km in 45 minutes. What is its speed in km/h? Show each step."),
    (
        "summary",
        "Summarize this: The town council met on Tuesday to discuss the new bridge. Engineers said \
         that the old bridge is no longer safe for lorries, and that a repair would cost almost as \
         much as a new one. Shop owners fear that the works will keep customers away for a year. \
         The council will vote next month, after a public meeting in the library.",
    ),
    (
        "edit",
        "Correct the spelling and repeat the text: The libary opens at nine in the morning and \
         closes at six in the evening. Members can borow up to ten books for three weeks. Books \
         that are returned late cost twenty cents a day. The reading room on the first floor is \
         open to everyone, and has free acess to newspapers and magazines.",
    ),
    ("list", "List ten things to pack for a week of hiking, with a reason for each."),
    ("letter", "Write a polite letter that asks a landlord to repair a broken heater."),
];

/// A model under a cap, which both `--memory` and a cgroup hold it to.
pub struct Capped<'a> {
    pub forebay: &'a Forebay,
    pub cgroups: &'a Cgroups,
    pub model: &'a Path,
    pub mib: u64,
    /// The disk's MB/s.
    pub disk_limit: Option<u64>,
}

impl<'a> Capped<'a> {
    pub fn new(forebay: &'a Forebay, cgroups: &'a Cgroups, model: &'a Path, mib: u64) -> Self {
        Self { forebay, cgroups, model, mib, disk_limit: None }
    }

    pub fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.forebay.binary);
        command.arg(verb).arg(self.model).arg("--json");
        command.args([
            format!("--memory={}MiB", self.mib),
            format!("--cores={}", self.forebay.threads),
        ]);
        command
    }

    /// An empty cgroup, with the model out of the page cache.
    pub fn cgroup(&self) -> Result<Cgroup<'_>> {
        disk::evict(self.model)?;
        self.cgroups.limited_to(self.mib * MIB)?.reading(self.model, self.disk_limit)
    }

    pub fn report<T: DeserializeOwned>(&self, command: &Command) -> Result<T> {
        let cgroup = self.cgroup()?;
        process::run(&mut cgroup.enclose(command))?.json()
    }
}
