//! `--prefer-cached-experts`: sizes the model of the expert cache, and rewrites the graph's routers.
//!
//! The size follows from the memory caps and the checkpoint alone. The real cache's also depends on
//! the prompt, the batch and speculation, and none of those may change an answer.

use std::fmt;

use forebay_planner::graph::Preference;
use forebay_planner::plan_file;
use forebay_shared::plan::{Plan, ProgramId};

use super::budget::default_memory;
use super::model::Model;
use super::options::Options;
use crate::error::Error;

/// One part in this many of the memory is taken to hold the KV cache, buffers and the processes.
const OVERHEAD_SHARE: u64 = 8;
/// No expert that can be replaced weighs this many times the mean, so a larger limit does no more.
const MAX_STRENGTH: f32 = 100.0;

/// What has become of the option for one model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Routing {
    Preferring(Preference),
    /// It could change no choice, for this reason, so the graph is the model's own.
    Exact(&'static str),
}

impl Routing {
    pub fn preference(self) -> Option<Preference> {
        match self {
            Self::Preferring(preference) => Some(preference),
            Self::Exact(_) => None,
        }
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preferring(Preference { strength, capacity }) => write!(
                f,
                "prefers cached experts, by {strength} in a modelled cache of {capacity} a layer"
            ),
            Self::Exact(reason) => {
                write!(f, "is exact: --prefer-cached-experts is idle, as {reason}")
            }
        }
    }
}

/// The model with the routing that `options` ask for. One that has its routing already keeps it,
/// so that a restarted board gives the same answers whatever memory is free by then.
pub(crate) fn apply(model: &Model, options: &Options) -> Result<Model, Error> {
    let Some(strength) = checked_strength(options)?.filter(|_| model.routing().is_none()) else {
        return Ok(model.clone());
    };
    let Some(experts) = model.description().graph.preferable_experts() else {
        let reason = "no layer before the last chooses more than two experts";
        return Ok(model.with_routing(Routing::Exact(reason)));
    };
    let capacity = options.assume_cached_experts.map_or_else(|| capacity(model, options), Ok)?;
    let is_assumed = options.assume_cached_experts.is_some();
    Ok(model.with_routing(match capacity {
        _ if is_assumed && !(1..experts).contains(&capacity) => {
            Routing::Exact("--assume-cached-experts names none or all of a layer's experts")
        }
        0 => Routing::Exact("the memory has no room for a cache of experts"),
        _ if capacity >= experts => Routing::Exact("the memory has room for all experts"),
        _ => Routing::Preferring(Preference { strength, capacity }),
    }))
}

/// That of a plan's target model.
pub(crate) fn of_plan(plan: &Plan) -> Option<Preference> {
    let chip = plan.chips.first().filter(|chip| !chip.plan.programs.is_empty())?;
    Preference::of(chip.program(ProgramId::decode(0).index()).ops())
}

fn checked_strength(options: &Options) -> Result<Option<f32>, Error> {
    match options.prefer_cached_experts {
        Some(strength) if !(0.0..=MAX_STRENGTH).contains(&strength) => Err(Error::usage(format!(
            "--prefer-cached-experts is {strength}\ngive 0 to {MAX_STRENGTH}; {} is recommended",
            Options::RECOMMENDED_PREFERENCE
        ))),
        None if options.assume_cached_experts.is_some() => Err(Error::usage(
            "--assume-cached-experts does nothing alone\ngive --prefer-cached-experts too",
        )),
        strength => Ok(strength),
    }
}

fn capacity(model: &Model, options: &Options) -> Result<u32, Error> {
    let mut memory = options.memory;
    if let Some(path) = &options.plan {
        let (plan, origin) = plan_file::read(path)?;
        if let Some(planned) = of_plan(&plan) {
            return Ok(planned.capacity);
        }
        memory = memory.or(origin.map(|origin| origin.memory_bytes));
    }
    let memory = memory.map_or_else(default_memory, Ok)?;
    let chips = u64::from(options.chips.unwrap_or(1));
    let tiers = options
        .hbm
        .zip(options.host_cache)
        .map_or(u64::MAX, |(hbm, host_cache)| hbm.saturating_mul(chips).saturating_add(host_cache));
    let room = memory.min(tiers).saturating_mul(options.machines.into());
    Ok(model.description().graph.experts_within(room - room / OVERHEAD_SHARE))
}
