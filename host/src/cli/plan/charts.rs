//! The HTML page's charts, as inline SVG. A shape's title is its tooltip.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use forebay_shared::plan::{MemoryPlan, Plan, Role, Tier};
use forebay_shared::size::Size;

use super::escape::Escaped;
use super::report::tensor_name;
use super::table::TierNames;

/// The page's width. A longer program scrolls.
const WIDTH: u32 = 1000;
const MIN_OP_WIDTH: u32 = 6;
const BUFFERS_HEIGHT: f64 = 140.0;
const MIN_BUFFERS_HEIGHT: f64 = 24.0;
const WEIGHTS_HEIGHT: f64 = 56.0;

/// One tier's buffers, over time and address.
pub(super) fn buffers(
    f: &mut Formatter<'_>,
    plan: &Plan,
    program: &MemoryPlan,
    tier: Tier,
    names: TierNames,
) -> fmt::Result {
    let buffers = program.buffers.iter().filter(|buffer| buffer.tier == tier);
    let Some(low) = buffers.clone().map(|buffer| buffer.offset).min() else { return Ok(()) };
    let high = buffers.clone().map(|buffer| buffer.offset + buffer.bytes).fold(low + 1, u64::max);
    let ops =
        program.buffers.iter().map(|buffer| u64::from(buffer.last_op) + 1).fold(1, u64::max) as f64;
    let width = (ops * f64::from(MIN_OP_WIDTH)).max(WIDTH.into());
    let share = (high - low) as f64 / program.peak_memory_bytes as f64;
    let height = (BUFFERS_HEIGHT * share).max(MIN_BUFFERS_HEIGHT).round();
    let per_op = width / ops;
    let per_byte = height / (high - low) as f64;

    writeln!(f, "<h3>{}, {low:#x} to {high:#x}</h3><div class=scroll>", names.name(tier))?;
    writeln!(f, "<svg role=img aria-label=buffers width={width} height={height}>")?;
    for buffer in buffers {
        let name = tensor_name(plan, buffer.name);
        let first = buffer.first_op;
        let last = buffer.last_op;
        writeln!(
            f,
            "<rect x={:.1} y={:.2} width={:.1} height={:.2} fill='hsl({} 55% 58%)'>\
             <title>{}: {} at {:#x}, operations {first} to {last}</title></rect>",
            f64::from(first) * per_op,
            (high - buffer.offset - buffer.bytes) as f64 * per_byte,
            (f64::from(last - first) + 1.0) * per_op,
            buffer.bytes as f64 * per_byte,
            hue(name),
            Escaped(name),
            Size(buffer.bytes),
            buffer.offset,
        )?;
    }
    writeln!(f, "</svg></div>")
}

/// The same value has the same colour in every layer.
fn hue(name: &str) -> u32 {
    name.bytes()
        .filter(u8::is_ascii_alphabetic)
        .fold(0, |hue, letter| (hue * 47 + u32::from(letter)) % 360)
}

/// The class that gives a tier its colour in `page.css`.
pub(super) fn class(tier: Tier) -> &'static str {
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
        "<svg role=img aria-label=speed viewBox='0 0 430 274'><text x=0 y=10>predicted tokens/s</text>"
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
    writeln!(f, "</svg>")
}
