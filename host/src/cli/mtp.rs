//! Says whether the checkpoint's multi-token-prediction (MTP) head is used, and how well it drafts.

use serde_json::{Value, json};

use super::console::note;
use crate::scheduler::Timing;
use crate::session::mtp::MtpUse;

pub(super) const JSON_KEY: &str = "mtp";

/// `None` for a checkpoint without a head.
pub(super) fn state(mtp: &MtpUse) -> Option<String> {
    match mtp {
        MtpUse::Absent => None,
        MtpUse::Used => Some("used".to_owned()),
        MtpUse::Unused(reason) => Some(format!("not used: {reason}")),
    }
}

/// For a command that prints no summary.
pub(super) fn note_use(mtp: &MtpUse) {
    if let Some(state) = state(mtp) {
        note(format_args!("the MTP head is {state}"));
    }
}

pub(super) fn summary(mtp: &MtpUse, timing: &Timing) -> Option<String> {
    let Timing { drafted_candidates: drafted, accepted_candidates: accepted, .. } = timing;
    match mtp {
        MtpUse::Used => Some(format!("used: {accepted} of its {drafted} draft tokens accepted")),
        _ => state(mtp),
    }
}

pub(super) fn json(mtp: &MtpUse) -> Value {
    match mtp {
        MtpUse::Absent => Value::Null,
        _ => json!({"used": *mtp == MtpUse::Used, "reason": mtp.why_unused()}),
    }
}

pub(super) fn json_with_counts(mtp: &MtpUse, timing: &Timing) -> Value {
    let mut whole = json(mtp);
    if *mtp == MtpUse::Used {
        whole["drafted_tokens"] = timing.drafted_candidates.into();
        whole["accepted_tokens"] = timing.accepted_candidates.into();
    }
    whole
}
