//! A plan on disk, with a record of what it was made for. `docs/formats.md` describes the bytes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forebay_shared::kv::KvType;
use forebay_shared::plan::container::{ContainerError, MAGIC, Reader, Tag};
use forebay_shared::plan::{Fingerprint, Plan};
use forebay_shared::size::{MIB, Size};
use forebay_shared::verify::{self, Verified, VerifyError};
use serde::{Deserialize, Serialize};

const ORIGIN: Tag = Tag(*b"ORIG");
/// Far more than the most pages that a plan can have take.
const MAX_BYTES: u64 = 1024 * MIB;

/// What a plan was made for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Only for people: a checkpoint may be moved and renamed.
    pub model: String,
    /// Identifies the checkpoint.
    pub checkpoint: Fingerprint,
    /// The board's name.
    pub board: String,
    /// The most tokens in a sequence.
    pub context: u32,
    /// The least `--memory` that the plan keeps within.
    pub memory_bytes: u64,
    /// The part of it that was left for the processes and the tokenizer.
    pub unplaced_bytes: u64,
}

/// A plan file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct PlanFileError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub reason: PlanFileErrorKind,
}

const ADVICE: &str = "make a new one with `forebay plan MODEL -o FILE`";

/// What is wrong with a plan file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum PlanFileErrorKind {
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("{0}\n{ADVICE}")]
    Container(#[from] ContainerError),
    #[error("{0} bytes follow its end\n{ADVICE}")]
    Trailing(usize),
    #[error("it is not safe to run: {0}\n{ADVICE}")]
    Unsafe(#[from] VerifyError),
    #[error("it was made for a program's own graph, and not for a checkpoint\n{ADVICE}")]
    NoOrigin,
    #[error("it was made for {model:?}, and this checkpoint has other {what}\n{ADVICE}")]
    OtherCheckpoint { model: String, what: &'static str },
    #[error("it was made for the board {made_for:?}, and this is {board:?}\n{ADVICE}")]
    OtherBoard { made_for: String, board: String },
    #[error(
        "its program is not this model's: the model's settings differ, or another release made it\n{ADVICE}"
    )]
    OtherProgram,
    #[error("it was made with {flag} {made_with}\nleave {flag} out, or {ADVICE}")]
    OtherFlag { flag: &'static str, made_with: String },
    #[error("it was made with {0}\ngive that here too, or {ADVICE}")]
    OtherRouting(String),
    #[error("it has no room for a draft model\nleave out the draft, or the plan")]
    NoDraft,
    #[error("it was made with --kv-type {0}\ngive that here too, or {ADVICE}")]
    OtherKvType(KvType),
    #[error("it was made with --parallel {0}\ngive that here too, or plan again with more")]
    FewerSequences(u32),
    #[error("it needs {}, and {cap} is {}\nraise that, or {ADVICE}", Size(*needs).as_flag(), Size(*has))]
    DoesNotFit { cap: &'static str, needs: u64, has: u64 },
}

impl PlanFileErrorKind {
    /// Blames the file at `path`.
    pub fn at(self, path: &Path) -> PlanFileError {
        PlanFileError { path: path.to_owned(), reason: self }
    }
}

/// The bytes of a plan file.
pub fn encode(plan: &Verified<Plan>, origin: &Origin) -> Vec<u8> {
    plan.sections().section(ORIGIN, origin).finish()
}

/// Whether a file is meant as a plan, be it damaged.
pub fn is_plan(path: &Path) -> bool {
    let is_named = path.extension().is_some_and(|extension| extension == "plan");
    path.is_file() && (is_named || start_of(path, MAGIC.len() as u64).is_ok_and(|it| it == MAGIC))
}

/// Reads and verifies a plan. One that the library made has no origin.
pub fn read(path: &Path) -> Result<(Verified<Plan>, Option<Origin>), PlanFileError> {
    let read = || {
        // A checkpoint that was named by mistake is not read whole.
        let magic = start_of(path, MAGIC.len() as u64)?;
        let bytes = if magic == MAGIC { start_of(path, MAX_BYTES)? } else { magic };
        let reader = Reader::new(&bytes)?;
        if bytes.len() > reader.stored_bytes() {
            return Err(PlanFileErrorKind::Trailing(bytes.len() - reader.stored_bytes()));
        }
        let plan = Plan::decode(&bytes)?;
        let origin = reader.all(ORIGIN).next().transpose()?;
        Ok((verify::plan(plan)?, origin))
    };
    read().map_err(|reason| reason.at(path))
}

fn start_of(path: &Path, max: u64) -> io::Result<Vec<u8>> {
    // Asked before opening, because opening a pipe waits for a writer.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(max).read_to_end(&mut bytes)?;
    Ok(bytes)
}
