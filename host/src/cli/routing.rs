//! What the commands say of `--prefer-cached-experts`: its settings, and the choices that it changed.

use std::fmt;

use serde_json::{Value, json};

use super::console::note;
use crate::session::preference::Routing;
use crate::{Model, Session};

/// The key of [`RoutingReport::json`] in a command's object. It is null without the flag.
pub(super) const JSON_KEY: &str = "prefer_cached_experts";

pub(super) struct RoutingReport {
    routing: Routing,
    choices: u64,
    changed_choices: u64,
}

impl RoutingReport {
    /// Of all the session's steps. `None` without the flag.
    pub fn of(session: &Session) -> Option<Self> {
        let totals = session.engine.totals();
        Some(Self {
            routing: session.model.routing()?,
            choices: totals.preferred_choices,
            changed_choices: totals.changed_choices,
        })
    }

    pub fn json(&self) -> Value {
        let mut whole = settings_json(self.routing);
        whole["choices"] = self.choices.into();
        whole["changed_choices"] = self.changed_choices.into();
        whole
    }
}

impl fmt::Display for RoutingReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { routing, choices, changed_choices } = self;
        match routing {
            Routing::Preferring(_) => {
                write!(f, "routing {routing}: {changed_choices} of {choices} choices changed")
            }
            Routing::Exact(_) => write!(f, "routing {routing}"),
        }
    }
}

pub(super) fn settings_json(routing: Routing) -> Value {
    match routing {
        Routing::Preferring(it) => {
            // By way of its digits, so that 0.8 does not become 0.800000011920929.
            let strength = it.strength.to_string().parse::<f64>().ok();
            json!({"is_active": true, "strength": strength, "assumed_cached_experts": it.capacity})
        }
        Routing::Exact(reason) => json!({"is_active": false, "reason": reason}),
    }
}

/// For the commands that have no summary.
pub(super) fn note_settings(model: &Model) {
    model.routing().into_iter().for_each(|routing| note(format_args!("routing {routing}")));
}
