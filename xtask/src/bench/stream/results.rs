//! What the streaming benchmark found, as tables and as a plot.

use super::plot::{Plot, Series};
use crate::bench::samples::Samples;
use crate::bench::table::{MIB, markdown, mebibytes};
use crate::bench::tuned::Tuned;

/// Everything measured at one cap. Speeds are in tokens a second.
#[derive(Default)]
pub struct Row {
    pub percent: u64,
    pub cap_bytes: u64,
    pub forebay: Samples,
    pub llama: Tuned,
    pub accelerate: Tuned,
    pub limit: Samples,
    pub predicted: Samples,
    pub percent_of_limit: Samples,
    pub by_wall_clock: Samples,
    pub disk_gb_per_second: Samples,
    pub read_mib_per_token: Samples,
    pub unpinned_mib: Samples,
    pub peak_mib: Samples,
    pub reader: String,
}

impl Row {
    fn cap(&self) -> String {
        format!("{} MiB ({}%)", self.cap_bytes / MIB, self.percent)
    }
}

pub fn tables(setting: &str, rows: &[Row]) -> String {
    let speeds = markdown(
        [
            "cap",
            "Forebay",
            "llama.cpp",
            "accelerate",
            "against llama.cpp",
            "against accelerate",
            "disk GB/s",
            "the limit",
            "% of the limit",
        ],
        rows.iter().rev().map(|row| {
            [
                row.cap(),
                format!("{:.2}", row.forebay),
                row.llama.summary(),
                row.accelerate.summary(),
                row.forebay.ratio_to(&row.llama.speeds),
                row.forebay.ratio_to(&row.accelerate.speeds),
                format!("{:.2}", row.disk_gb_per_second),
                format!("{:.2}", row.limit),
                format!("{:.0}", row.percent_of_limit),
            ]
        }),
    );
    let checks = markdown(
        [
            "cap",
            "by the wall clock",
            "predicted",
            "predicted / measured",
            "MiB read a token",
            "MiB not pinned",
            "read / not pinned",
            "peak MiB",
            "reader",
            "llama.cpp's flags",
            "accelerate's",
        ],
        rows.iter().rev().map(|row| {
            [
                row.cap(),
                format!("{:.2}", row.by_wall_clock),
                format!("{:.2}", row.predicted),
                row.predicted.ratio_to(&row.forebay),
                row.read_mib_per_token.to_string(),
                row.unpinned_mib.to_string(),
                row.read_mib_per_token.ratio_to(&row.unpinned_mib),
                row.peak_mib.to_string(),
                row.reader.clone(),
                format!("`{}`", row.llama.flags()),
                format!("`{}`", row.accelerate.flags()),
            ]
        }),
    );
    format!(
        "Decode in tokens a second, as median (least-greatest): {setting}.\n\n{speeds}\n\
         Forebay's runs as the kernel saw them, and the peers' best flags:\n\n{checks}"
    )
}

pub fn plot<'a>(setting: &'a str, rows: &'a [Row]) -> Plot<'a> {
    let line = |name, colour, speed: fn(&Row) -> &Samples| Series {
        name,
        colour,
        is_computed: false,
        speeds: rows.iter().map(speed).collect(),
    };
    let limit = Series { is_computed: true, ..line("the limit", "#6e7781", |row| &row.limit) };
    let mut series = vec![limit];
    if rows.iter().any(|row| row.accelerate.has_run()) {
        series.push(line("accelerate", "#8250df", |row| &row.accelerate.speeds));
    }
    if rows.iter().any(|row| row.llama.has_run()) {
        series.push(line("llama.cpp", "#bc4c00", |row| &row.llama.speeds));
    }
    series.push(line("Forebay", "#0969da", |row| &row.forebay));

    let cap = |row: &Row| (mebibytes(row.cap_bytes), format!("{}% of the weights", row.percent));
    let title = "Decode speed under a memory cap";
    Plot { title, subtitle: setting, caps: rows.iter().map(cap).collect(), series }
}
