//! A plan as one HTML page, which runs no script and fetches nothing.

use std::fmt;

use forebay_shared::plan::{Chip, MemoryPlan, Tier};
use forebay_shared::size::Size;

use super::charts::{self, Palette};
use super::escape::Escaped;
use super::report::Report;
use super::table::{self, TIERS, TierNames};

const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#;

/// `curve` holds budgets, rising, and their tokens a second.
pub(super) fn page(report: &Report<'_>, curve: &[(u64, f64)]) -> impl fmt::Display {
    fmt::from_fn(|f| write_page(f, report, curve))
}

fn write_page(
    f: &mut fmt::Formatter<'_>,
    report: &Report<'_>,
    curve: &[(u64, f64)],
) -> fmt::Result {
    let plan = &report.planned.plan;
    let names = TierNames::of(&report.board);
    let style = include_str!("page.css");
    writeln!(
        f,
        "{HEAD}\n<title>Plan of {}</title>\n<style>\n{style}</style>",
        Escaped(report.model)
    )?;
    writeln!(
        f,
        "<h1>{}</h1>\n<div class=columns><section><dl>",
        Escaped(&table::headline(report))
    )?;
    for (label, fact) in table::facts(report) {
        writeln!(f, "<dt>{label}<dd>{}", Escaped(&fact))?;
    }
    writeln!(f, "</dl>")?;
    if let [chip] = &plan.chips[..] {
        usage_table(f, chip, names)?;
    }
    if !curve.is_empty() {
        writeln!(f, "</section><section id=speed><h2>Speed against memory</h2>")?;
        charts::speed(f, curve, report.request.memory)?;
    }
    writeln!(f, "</section></div>")?;

    let palette = Palette::of(plan);
    let mut programs = plan.memory.iter();
    for (chip, index) in plan.chips.iter().zip(0..) {
        if plan.chips.len() > 1 {
            writeln!(f, "<h1>Chip {index}</h1>")?;
            usage_table(f, chip, names)?;
        }
        writeln!(f, "<section class=weights><h2>What is pinned and what streams</h2>")?;
        writeln!(f, "<p>Weights in the order of their use, each as wide as it is large.")?;
        charts::weights(f, plan, index, names)?;
        writeln!(f, "</section>")?;
        let programs: Vec<_> = chip.plan.programs.iter().zip(&mut programs).collect();
        for (header, program) in programs.into_iter().rev() {
            buffers(f, &palette, header.step_rows, program, names)?;
        }
    }
    Ok(())
}

fn usage_table(f: &mut fmt::Formatter<'_>, chip: &Chip, names: TierNames) -> fmt::Result {
    writeln!(
        f,
        "<table><tr><th>{}",
        TIERS.map(|tier| format!("<th>{}", names.name(tier))).concat()
    )?;
    for (label, cells) in table::rows(chip) {
        writeln!(f, "<tr><th>{label}<td>{}", cells.join("<td>"))?;
    }
    writeln!(f, "</table>")
}

fn buffers(
    f: &mut fmt::Formatter<'_>,
    palette: &Palette<'_>,
    rows: u32,
    program: &MemoryPlan,
    names: TierNames,
) -> fmt::Result {
    let plural = if rows == 1 { "" } else { "s" };
    writeln!(f, "<section class=buffers><h2>Buffers of a step of {rows} token{plural}</h2>")?;
    writeln!(
        f,
        "<p>Time runs right, addresses rise. {} buffers take {}; at most {} of them, and {}, are live at once.",
        program.buffers.len(),
        Size(program.peak_memory_bytes),
        program.max_live_tensors,
        Size(program.lower_bound_bytes)
    )?;
    palette.legend(f, program)?;
    [Tier::Sram, Tier::Hbm]
        .into_iter()
        .try_for_each(|tier| charts::buffers(f, palette, program, tier, names))?;
    writeln!(f, "</section>")
}
