//! The HTML page's charts, as inline SVG. A shape's title is its tooltip.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Formatter};

use forebay_shared::plan::{MemoryPlan, Plan, Role, Tier};
use forebay_shared::size::Size;

use super::escape::Escaped;
use super::report::tensor_name;
use super::table::{TIERS, TierNames};

/// The page's width. A longer program scrolls.
const WIDTH: u32 = 1000;
const MIN_OP_WIDTH: u32 = 6;
const BUFFERS_HEIGHT: f64 = 140.0;
const MIN_BUFFERS_HEIGHT: f64 = 56.0;
const WEIGHTS_HEIGHT: f64 = 56.0;

/// A colour for each kind of buffer, which is the same in every layer and program.
pub(super) struct Palette<'a> {
    plan: &'a Plan,
    ranks: BTreeMap<&'a str, usize>,
}

impl<'a> Palette<'a> {
    pub fn of(plan: &'a Plan) -> Self {
        let buffers = plan.memory.iter().flat_map(|program| &program.buffers);
        let kinds: BTreeSet<_> = buffers.map(|it| kind(tensor_name(plan, it.name))).collect();
        Self { plan, ranks: kinds.into_iter().zip(0..).collect() }
    }

    /// Hues are spread evenly, and neighbours also differ in lightness.
    fn colour(&self, name: &str) -> String {
        let rank = self.ranks[kind(name)];
        format!("hsl({} 55% {}%)", 360 * rank / self.ranks.len(), [62, 42, 76][rank % 3])
    }

    pub fn legend(&self, f: &mut Formatter<'_>, program: &MemoryPlan) -> fmt::Result {
        let names = program.buffers.iter().map(|buffer| tensor_name(self.plan, buffer.name));
        writeln!(f, "<ul class=legend>")?;
        for kind in names.map(kind).collect::<BTreeSet<_>>() {
            writeln!(f, "<li style='--colour: {}'>{}", self.colour(kind), Escaped(kind))?;
        }
        writeln!(f, "</ul>")
    }
}

/// `layer.3.packed#2` is of the kind `packed`.
fn kind(name: &str) -> &str {
    let last = name.rsplit('.').next().unwrap_or(name);
    last.split('#').next().unwrap_or(last)
}

/// One tier's buffers, over address and the operations during which it holds any.
pub(super) fn buffers(
    f: &mut Formatter<'_>,
    palette: &Palette<'_>,
    program: &MemoryPlan,
    tier: Tier,
    names: TierNames,
) -> fmt::Result {
    let plan = palette.plan;
    let tier_name = names.name(tier);
    let buffers = program.buffers.iter().filter(|buffer| buffer.tier == tier);
    let Some(one) = buffers.clone().next() else { return Ok(()) };
    if buffers.clone().count() == 1 {
        let name = Escaped(tensor_name(plan, one.name));
        return writeln!(f, "<h3>{tier_name} holds only {name}, of {}</h3>", Size(one.bytes));
    }
    let low = buffers.clone().map(|buffer| buffer.offset).fold(one.offset, u64::min);
    let high = buffers.clone().map(|buffer| buffer.offset + buffer.bytes).fold(low + 1, u64::max);
    let start = buffers.clone().map(|buffer| buffer.first_op).fold(one.first_op, Ord::min);
    let end = buffers.clone().map(|buffer| buffer.last_op).fold(one.last_op, Ord::max);
    let ops = f64::from(end - start) + 1.0;
    let width = (ops * f64::from(MIN_OP_WIDTH)).max(WIDTH.into());
    let share = (high - low) as f64 / program.peak_memory_bytes as f64;
    let height = (BUFFERS_HEIGHT * share).max(MIN_BUFFERS_HEIGHT).round();
    let per_op = width / ops;
    let per_byte = height / (high - low) as f64;

    let hint = if width > WIDTH.into() { "; scroll for the later ones" } else { "" };
    write!(f, "<h3>{tier_name}, {low:#x} to {high:#x}, in operations {start} to {end}{hint}")?;
    writeln!(f, "</h3><div class=scroll>")?;
    writeln!(f, "<svg role=img aria-label=buffers width={width} height={height}>")?;
    for buffer in buffers {
        let name = tensor_name(plan, buffer.name);
        let first = buffer.first_op;
        let last = buffer.last_op;
        writeln!(
            f,
            "<rect x={:.1} y={:.2} width={:.1} height={:.2} fill='{}'>\
             <title>{}: {} at {:#x}, operations {first} to {last}</title></rect>",
            f64::from(first - start) * per_op,
            (high - buffer.offset - buffer.bytes) as f64 * per_byte,
            (f64::from(last - first) + 1.0) * per_op,
            buffer.bytes as f64 * per_byte,
            palette.colour(name),
            Escaped(name),
            Size(buffer.bytes),
            buffer.offset,
        )?;
    }
    writeln!(f, "</svg></div>")
}

/// The class that gives a tier its colour in `page.css`.
fn class(tier: Tier) -> &'static str {
    match tier {
        Tier::Sram => "fast",
        Tier::Hbm => "large",
        Tier::Host => "host",
        _ => "disk",
    }
}

/// A column for each weight, as wide as it is large, and divided between its tiers.
pub(super) fn weights(
    f: &mut Formatter<'_>,
    plan: &Plan,
    chip: u32,
    names: TierNames,
) -> fmt::Result {
    // Names are numbered in the order of use.
    let mut weights = BTreeMap::<_, BTreeMap<Tier, u64>>::new();
    for part in
        plan.residency.placements().filter(|part| part.role == Role::Weight && part.chip == chip)
    {
        weights.entry(part.tensor).or_default().insert(part.tier, part.bytes);
    }
    writeln!(f, "<ul class=legend>")?;
    let verbs = ["pinned in", "pinned in", "copied from the", "read from the"];
    for (tier, verb) in TIERS.into_iter().zip(verbs) {
        if weights.values().any(|parts| parts.contains_key(&tier)) {
            writeln!(f, "<li class={}>{verb} {}", class(tier), names.name(tier))?;
        }
    }
    writeln!(f, "</ul>")?;

    let size = |parts: &BTreeMap<Tier, u64>| parts.values().map(|&bytes| bytes as f64).sum::<f64>();
    let per_byte = f64::from(WIDTH) / weights.values().map(size).sum::<f64>();
    let mut x = 0.0;

    writeln!(
        f,
        "<svg role=img aria-label=weights viewBox='0 0 {WIDTH} {WEIGHTS_HEIGHT}' shape-rendering=crispEdges>"
    )?;
    for (&tensor, parts) in &weights {
        let width = size(parts) * per_byte;
        let mut y = WEIGHTS_HEIGHT;
        for (&tier, &bytes) in parts {
            let height = WEIGHTS_HEIGHT * bytes as f64 / size(parts);
            let class = class(tier);
            let tier = names.name(tier);
            y -= height;
            writeln!(
                f,
                "<rect class={class} x={x:.3} y={y:.2} width={width:.3} height={height:.2}>\
                 <title>{}: {}, {tier}</title></rect>",
                Escaped(tensor_name(plan, tensor)),
                Size(bytes),
            )?;
        }
        x += width;
    }
    writeln!(f, "</svg>")
}

/// Tokens a second, on a logarithmic scale, against the budget. `curve` is not empty.
pub(super) fn speed(f: &mut Formatter<'_>, curve: &[(u64, f64)], budget: u64) -> fmt::Result {
    const LEFT: f64 = 48.0;
    const RIGHT: f64 = 400.0;
    const TOP: f64 = 22.0;
    const BOTTOM: f64 = 250.0;
    let max_memory = curve[curve.len() - 1].0;
    let speeds = curve.iter().map(|&(_, speed)| speed);
    let slowest = speeds.clone().fold(f64::MAX, f64::min) / 1.5;
    let fastest = speeds.fold(0.0, f64::max) * 1.5;
    let x = |memory: u64| LEFT + (RIGHT - LEFT) * memory as f64 / max_memory as f64;
    let y =
        |speed: f64| BOTTOM - (BOTTOM - TOP) * (speed / slowest).ln() / (fastest / slowest).ln();

    writeln!(
        f,
        "<svg role=img aria-label=speed viewBox='0 0 430 292'>\
         <text x=0 y=10>predicted tokens/s, log scale</text>\
         <text x={} y=287 text-anchor=middle>--memory</text>",
        (LEFT + RIGHT) / 2.0
    )?;
    let digits: &[u32] = match fastest / slowest {
        ..8.0 => &[10, 15, 20, 30, 40, 50, 70],
        ..1000.0 => &[1, 2, 5],
        _ => &[1],
    };
    let ticks = (-9..9).flat_map(|power| {
        digits.iter().filter_map(move |digit| format!("{digit}e{power}").parse().ok())
    });
    for tick in ticks.filter(|tick: &f64| (slowest..fastest).contains(tick)) {
        writeln!(f, "<path class=grid d='M{LEFT} {:.1}H{RIGHT}'/>", y(tick))?;
        writeln!(f, "<text x={} y={:.1} text-anchor=end>{tick}</text>", LEFT - 6.0, y(tick) + 4.0)?;
    }
    for memory in (0..=max_memory).step_by((max_memory / 6).next_power_of_two() as usize) {
        writeln!(f, "<path class=grid d='M{:.1} {TOP}V{BOTTOM}'/>", x(memory))?;
        writeln!(
            f,
            "<text x={:.1} y={} text-anchor=middle>{}</text>",
            x(memory),
            BOTTOM + 17.0,
            Size(memory)
        )?;
    }
    let points: Vec<_> =
        curve.iter().map(|&(memory, speed)| format!("{:.1},{:.1}", x(memory), y(speed))).collect();
    writeln!(f, "<polyline points='{}'/>", points.join(" "))?;
    for &(memory, speed) in curve {
        let (class, radius) = if memory == budget { ("chosen", 6) } else { ("other", 3) };
        let x = x(memory);
        let y = y(speed);
        let memory = Size(memory);
        writeln!(
            f,
            "<circle class={class} cx={x:.1} cy={y:.1} r={radius}><title>{memory}: {speed:.3} tokens/s</title></circle>"
        )?;
    }
    writeln!(f, "</svg>")?;
    if curve.iter().any(|&(memory, _)| memory == budget) {
        writeln!(
            f,
            "<ul class=legend><li class=chosen>this plan<li class=other>other budgets</ul>"
        )?;
    }
    Ok(())
}
