//! What a run of cargo has built, from its JSON messages.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::workspace;

/// The argument that makes cargo print those messages.
pub const MESSAGES: &str = "--message-format=json-render-diagnostics";

/// One crate, built now or earlier.
#[derive(Deserialize)]
pub struct Artifact {
    pub manifest_path: PathBuf,
    pub target: Target,
    pub profile: Profile,
    pub filenames: Vec<PathBuf>,
    pub executable: Option<PathBuf>,
    /// Whether it was built earlier.
    pub fresh: bool,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
}

#[derive(Deserialize)]
pub struct Profile {
    pub test: bool,
}

/// Runs `cargo`, which has [`MESSAGES`] among its arguments.
pub fn of(cargo: &mut Command) -> Result<Vec<Artifact>> {
    in_messages(&String::from_utf8(workspace::output(cargo)?)?)
}

pub fn in_messages(messages: &str) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::new();
    for line in messages.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        if message["reason"] == "compiler-artifact" {
            artifacts.push(serde_json::from_value(message)?);
        }
    }
    Ok(artifacts)
}
