//! A run's summary, as text and as JSON: its speeds, its bottleneck, and what more memory would buy.

use std::fmt;
use std::time::Duration;

use forebay_driver::device::Gpu;
use forebay_driver::engine::TierBytes;
use forebay_driver::pager::ExpertCounters;
use forebay_os::ulimit::Ulimit;
use forebay_planner::{PlanRequest, Traffic};
use forebay_shared::device::Descriptor;
use forebay_shared::size::{MIB, Size};
use serde_json::{Value, json};

use super::bottleneck::{Bottleneck, TokenTime, WaitShares};
use super::engine::{self, EngineReport};
use super::mtp;
use super::routing::{self, RoutingReport};
use crate::scheduler::Timing;
use crate::session::mtp::MtpUse;
use crate::{ExecutionResidency, Finish, KvType, Options, Session};

pub(super) struct Summary {
    model: String,
    descriptor: Descriptor,
    engine: Option<EngineReport>,
    /// Of all multiply-adds.
    engine_share: f64,
    residency: ExecutionResidency,
    budget: PlanRequest,
    is_default_budget: bool,
    context: usize,
    kv_type: KvType,
    chunk: u32,
    reader: String,
    shares_exchange_area: bool,
    pub weights: Traffic,
    planned: TierBytes,
    peak: TierBytes,
    timing: Timing,
    first_token: Duration,
    /// While decoding, as are `experts`, `waits` and the disk's speed.
    pub disk_bytes_per_token: u64,
    spilled_bytes: u64,
    experts: ExpertCounters,
    expert_capacity: usize,
    routing: Option<RoutingReport>,
    mtp: MtpUse,
    waits: WaitShares,
    /// While the disk had reads in flight.
    disk_bytes_per_second: f64,
}

/// For `--json`. Only a signal leaves an answer unfinished.
pub(super) fn finish_name(finish: Option<Finish>) -> &'static str {
    match finish {
        Some(Finish::StopToken) => "stop-token",
        Some(Finish::ContextFull) => "context-full",
        Some(Finish::MaxTokens) => "max-tokens",
        Some(Finish::Processor) => "complete",
        Some(Finish::Failed) | None => "signal",
    }
}

/// What follows a context's length: the type of its KV cache, unless that is the default.
pub(super) fn kv_cache_note(ty: KvType) -> String {
    if ty == KvType::default() { String::new() } else { format!(" ({ty} KV cache)") }
}

fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}

/// The weights that a GPU keeps in the host's RAM, in what the plan has left of the budget.
fn pinned_in_spare_ram(session: &Session, options: &Options) -> u64 {
    let takes_spare_ram = options.engine_memory.is_none()
        && session.gpu.as_ref().is_some_and(Gpu::shares_host_memory);
    let assignment = session.engine.assignment().filter(|_| takes_spare_ram);
    let chips = session.budget.chips / session.budget.machines;
    assignment.map_or(0, |assignment| u64::from(chips) * assignment.pinned_bytes)
}

impl Summary {
    /// Of the requests since the scheduler's last reset. `options` are the session's.
    pub fn new(session: &mut Session, options: &Options, first_token: Duration) -> Self {
        let peak = session.engine.peak_bytes();
        let timing = session.scheduler.timing;
        let engine = &session.engine;
        let planned = engine.planned();
        let residency = &planned.plan.residency;
        let before = timing.after_prefill;
        let after = engine.totals();
        let read = after.disk.streamed_bytes - before.disk.streamed_bytes;
        let seconds = |after: Duration, before| after.saturating_sub(before).as_secs_f64();
        Self {
            model: session.model.name().to_owned(),
            descriptor: *engine.descriptor(),
            engine: EngineReport::of(session),
            engine_share: after.engine_share(),
            residency: residency.mode,
            budget: session.budget.clone(),
            is_default_budget: options.memory.is_none() && options.plan.is_none(),
            context: session.context(),
            kv_type: session.model.kv_type(),
            chunk: planned.chunk,
            reader: engine.reader().to_string(),
            shares_exchange_area: engine.shares_exchange_area(),
            weights: engine.traffic(),
            planned: TierBytes {
                sram: residency.sram_bytes,
                hbm: residency.hbm_bytes,
                host: residency.host_bytes + pinned_in_spare_ram(session, options),
            },
            peak,
            timing,
            first_token,
            disk_bytes_per_token: read.checked_div(timing.tokens_after_prefill as u64).unwrap_or(0),
            spilled_bytes: after.disk.spilled_bytes,
            experts: after.disk.experts - before.disk.experts,
            expert_capacity: engine.expert_capacity(),
            routing: RoutingReport::of(session),
            mtp: session.mtp.clone(),
            waits: WaitShares::between(&before, &after),
            disk_bytes_per_second: ratio(read as f64, seconds(after.disk.busy, before.disk.busy)),
        }
    }

    /// For a batch. The steps after its last prefill are its emptiest, and would overstate what a
    /// token reads, so it counts the bytes of all its decode steps.
    pub fn set_decode_reads(&mut self, bytes: u64) {
        self.disk_bytes_per_token =
            bytes.checked_div(self.timing.decode_tokens as u64).unwrap_or(0);
    }

    pub fn prefill_speed(&self) -> f64 {
        ratio(self.timing.prefill_tokens as f64, self.timing.prefill.as_secs_f64())
    }

    pub fn decode_speed(&self) -> f64 {
        ratio(self.timing.decode_tokens as f64, self.timing.decode.as_secs_f64())
    }

    fn tokens_per_step(&self) -> f64 {
        ratio(self.timing.decode_tokens as f64, self.timing.decode_steps as f64)
    }

    pub fn json(&self) -> Value {
        let ExpertCounters { hits, misses, prefetch_hits, wasted_reads } = self.experts;
        let mut whole = json!({
            "residency": self.residency,
            "prefill_tokens_per_second": self.prefill_speed(),
            "decode_tokens_per_second": self.decode_speed(),
            "first_token_seconds": self.first_token.as_secs_f64(),
            "disk_bytes_per_token": self.disk_bytes_per_token,
            "planned_bytes": self.planned,
            "peak_bytes": self.peak,
            "board": Descriptor::text(&self.descriptor.board),
            "kernels": Descriptor::text(&self.descriptor.kernels),
            "reader": self.reader,
            "chips": self.budget.chips,
            "memory_bytes": self.budget.memory,
            "context": self.context,
            "kv_type": self.kv_type.name(),
            "weight_bytes": self.weights.total(),
            "pinned_bytes": self.weights.pinned,
            "spilled_bytes": self.spilled_bytes,
            "experts": {
                "hits": hits,
                "misses": misses,
                "prefetch_hits": prefetch_hits,
                "wasted_reads": wasted_reads,
                // A deprecated alias.
                "foreseen": prefetch_hits,
            },
            "expert_cache_capacity": self.expert_capacity,
            "bound_by": self.bound_by(),
            "decode_steps": self.timing.decode_steps,
            "drafted_tokens": self.timing.drafted_tokens,
            "accepted_tokens": self.timing.accepted_tokens,
            // Deprecated aliases of those three.
            "decode_passes": self.timing.decode_steps,
            "guesses": self.timing.drafted_tokens,
            "right_guesses": self.timing.accepted_tokens,
        });
        whole[routing::JSON_KEY] = self.routing.as_ref().map(RoutingReport::json).into();
        whole[mtp::JSON_KEY] = mtp::json_with_counts(&self.mtp, &self.timing);
        whole["prefill_tokens"] = self.timing.prefill_tokens.into();
        whole["cached_tokens"] = self.timing.cached_tokens.into();
        whole["disk_cached_tokens"] = self.timing.disk_cached_tokens.into();
        engine::add_json(&mut whole, self.engine.as_ref(), self.engine_share);
        whole
    }

    /// `None` without a decoded token to judge by.
    fn bound_by(&self) -> Option<Bottleneck> {
        let on_disk = self.weights.on_disk + self.weights.by_choice + self.spilled_bytes;
        (self.timing.decode_tokens > 0).then(|| self.waits.bottleneck(on_disk > 0))
    }

    fn residency_reason(&self) -> String {
        let weights = Size(self.weights.total());
        let request = &self.budget;
        let budget = format!(
            "{}{}{}",
            Size(request.memory),
            if request.machines > 1 { " a rank" } else { "" },
            if self.is_default_budget { " (what is free, less headroom)" } else { "" }
        );
        let device = match (Descriptor::text(&self.descriptor.board), request.hbm) {
            ("native", Some(cap)) => format!("in the {} of RAM that they may take", Size(cap)),
            _ => "on the chip".to_owned(),
        };
        match self.residency {
            _ if request.residency.is_some() => format!("as asked, in {budget}"),
            ExecutionResidency::FullyResident if request.board.has_own_banks => {
                format!("since {weights} of weights fit on the board")
            }
            ExecutionResidency::LayerwiseHost if request.board.has_own_banks => {
                format!("since {weights} of weights need {budget} of the host beside the board")
            }
            ExecutionResidency::FullyResident => {
                format!("since {weights} of weights fit in {budget}")
            }
            ExecutionResidency::LayerwiseHost => {
                format!("since {weights} of weights fit in {budget}, but not {device}")
            }
            _ if request.host_cache.is_some() => {
                format!("since {weights} of weights do not fit {device}, with the host cache")
            }
            _ => format!("since {weights} of weights do not fit in {budget} beside the rest"),
        }
    }

    /// One that may keep weights on the disk.
    fn ulimit(&self) -> Option<Ulimit> {
        let binds = |limit: &Ulimit| {
            limit.get().is_some_and(|it| it < self.budget.memory + self.weights.total())
        };
        [Ulimit::AddressSpace, Ulimit::FileSize]
            .into_iter()
            .find(binds)
            .filter(|_| self.weights.on_disk > 0)
    }

    /// Predicts the speed at larger budgets. Each extra byte pins a byte that no step then reads.
    fn advice(&self) -> Option<String> {
        let on_disk =
            Some(self.weights.on_disk).filter(|&bytes| bytes > 0 && self.ulimit().is_none())?;
        let memory = self.budget.memory;
        let token = TokenTime {
            seconds: self.decode_speed().recip(),
            reading_seconds: self.disk_bytes_per_token as f64 / self.disk_bytes_per_second,
            stalled_share: self.waits.pages,
        };
        let speed = |more: u64| {
            token.speed_reading_less(
                more as f64 / self.tokens_per_step() / self.disk_bytes_per_second,
            )
        };
        let [half, all] = [on_disk / 2, on_disk].map(|more| {
            let budget = Size((memory + more + more / 64).next_multiple_of(MIB));
            format!("{budget} would give about {:.1}", speed(more))
        });
        Some(format!("{half} tokens/s; {all}"))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, descriptor, residency, context, chunk, reader, weights, timing, .. } =
            self;
        let [board, kernels] =
            [&descriptor.board, &descriptor.kernels].map(|name| Descriptor::text(name));
        let cores = self.budget.cores;
        let staged = if descriptor.staged == 0 { "" } else { ", staged" };
        let kv_cache = kv_cache_note(self.kv_type);
        writeln!(
            f,
            "{model} on {board} ({cores} x {kernels}{staged}), context {context}{kv_cache}"
        )?;
        if let PlanRequest { chips: chips @ 2.., machines, .. } = self.budget {
            let way = if self.shares_exchange_area { "a shared exchange area" } else { "the host" };
            let ranks = format!(" on {machines} ranks; speeds are of all, bytes read of this one");
            let link =
                if machines > 1 { ranks } else { format!(", with collectives through {way}") };
            writeln!(f, "  chips   {chips}{link}")?;
        }
        writeln!(f, "  plan    {residency}, {}", self.residency_reason())?;
        let tiers = [
            (weights.pinned, "pinned"),
            (weights.on_host, "in host RAM"),
            (weights.on_disk + weights.by_row + weights.by_choice, "on disk"),
            (weights.ngram_tables, "of n-gram tables read by row"),
        ];
        let tiers = tiers
            .iter()
            .filter(|(bytes, _)| *bytes > 0)
            .map(|(bytes, tier)| format!("{} {tier}", Size(*bytes)));
        writeln!(f, "  weights {}; {reader}", tiers.collect::<Vec<_>>().join(", "))?;
        if let Some(engine) = &self.engine {
            let percent = 100.0 * self.engine_share;
            writeln!(f, "  engine  {}: {percent:.0}% of the multiply-adds", engine.name())?;
            engine.memory().map_or(Ok(()), |memory| writeln!(f, "          {memory}"))?;
        }
        self.ulimit().map_or(Ok(()), |limit| writeln!(f, "  limit   {limit}"))?;
        self.routing.iter().try_for_each(|routing| writeln!(f, "  {routing}"))?;
        mtp::summary(&self.mtp, timing).map_or(Ok(()), |line| writeln!(f, "  mtp     {line}"))?;
        if self.spilled_bytes > 0 {
            writeln!(f, "  spilled {} of KV cache to disk", Size(self.spilled_bytes))?;
        }
        if let Timing { cached_tokens: cached @ 1.., disk_cached_tokens: loaded, .. } = timing {
            writeln!(f, "  cached  {cached} prompt tokens, {loaded} of them from the disk")?;
        }
        let tokens = timing.prefill_tokens;
        let speed = self.prefill_speed();
        let first = self.first_token.as_secs_f64();
        write!(
            f,
            "  prefill {tokens} tokens at {speed:.*} tokens/s, in chunks of {chunk}; first token after {first:.2} s",
            decimals(speed)
        )?;

        let Some(bound) = self.bound_by() else { return Ok(()) };
        write!(
            f,
            "\n  decode  {} tokens at {:.*} tokens/s, bound by the {bound}",
            timing.decode_tokens,
            decimals(self.decode_speed()),
            self.decode_speed()
        )?;
        if bound == Bottleneck::Disk {
            write!(
                f,
                ": {} a token at {:.2} GB/s",
                Size(self.disk_bytes_per_token),
                self.disk_bytes_per_second / 1e9
            )?;
            self.advice().map_or(Ok(()), |advice| write!(f, "\n  memory  {advice}"))?;
        } else if weights.on_disk > 0 {
            write!(f, ", so more memory would buy little")?;
        }
        let ExpertCounters { hits, misses, prefetch_hits, wasted_reads } = self.experts;
        if hits + misses > 0 {
            let capacity = self.expert_capacity;
            write!(
                f,
                "\n  experts {hits} hits in a cache of {capacity}, {misses} misses ({prefetch_hits} prefetched), {wasted_reads} wasted reads"
            )?;
        }
        if let Timing { drafted_tokens: drafted @ 1.., accepted_tokens: accepted, .. } = timing {
            let tokens = self.tokens_per_step();
            write!(
                f,
                "\n  drafts  {accepted} of {drafted} tokens accepted, for {tokens:.2} tokens a step"
            )?;
        }
        Ok(())
    }
}

/// For a speed in tokens a second, which on a small board is well under 1.
pub(super) fn decimals(speed: f64) -> usize {
    if speed < 1.0 { 3 } else { 1 }
}
