//! Draws tokens a second against memory as a self-contained SVG.

use std::fmt::{self, Write};

use crate::bench::samples::Samples;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 420.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 150.0;
const TOP: f64 = 92.0;
const BOTTOM: f64 = HEIGHT - 64.0;
const LINE_HEIGHT: f64 = 17.0;
const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";

pub struct Plot<'a> {
    pub title: &'a str,
    pub subtitle: &'a str,
    /// Each cap in MiB, rising, with a note to put under it.
    pub caps: Vec<(f64, String)>,
    pub series: Vec<Series<'a>>,
}

pub struct Series<'a> {
    pub name: &'a str,
    pub colour: &'a str,
    pub is_computed: bool,
    /// One for each cap; empty where the run was killed.
    pub speeds: Vec<&'a Samples>,
}

impl Plot<'_> {
    pub fn svg(&self) -> Result<String, fmt::Error> {
        let speeds = self.series.iter().flat_map(|series| &series.speeds);
        let fastest = speeds.filter_map(|speed| Some(speed.range()?.1)).fold(0.1, f64::max);
        let step = round_step(fastest / 6.0);
        let stages = (fastest / step).ceil();
        let y = |speed: f64| BOTTOM - speed / (stages * step) * (BOTTOM - TOP);

        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{HEIGHT}' \
             viewBox='0 0 {WIDTH} {HEIGHT}' font-family='Helvetica, Arial, sans-serif' \
             font-size='13' role='img'>\n<title>{}</title>\n\
             <rect width='{WIDTH}' height='{HEIGHT}' rx='8' fill='#ffffff'/>\n",
            escape(self.title)
        );
        svg += &text((24.0, 32.0), INK, "font-size='17' font-weight='bold'", self.title);
        svg += &text((24.0, 52.0), FAINT_INK, "", self.subtitle);
        svg += &text((24.0, TOP - 14.0), FAINT_INK, "", "tokens a second");
        for line in 0..=stages as u32 {
            let speed = f64::from(line) * step;
            let colour = if line == 0 { FAINT_INK } else { "#e4e7eb" };
            writeln!(svg, "<path d='M{LEFT} {:.1}H{RIGHT}' stroke='{colour}'/>", y(speed))?;
            let label = (speed as f32).to_string();
            svg += &text((LEFT - 8.0, y(speed) + 4.0), FAINT_INK, "text-anchor='end'", &label);
        }
        for (cap, note) in &self.caps {
            let x = self.x(*cap);
            let centred = "text-anchor='middle'";
            svg += &text((x, BOTTOM + 22.0), INK, centred, &format!("{cap:.0} MiB"));
            svg += &text((x, BOTTOM + 22.0 + LINE_HEIGHT), FAINT_INK, centred, note);
        }
        for series in &self.series {
            self.draw_line(&mut svg, series, &y)?;
        }
        Ok(svg + &self.names(&y) + "</svg>\n")
    }

    fn x(&self, cap: f64) -> f64 {
        let first = self.caps[0].0;
        let last = self.caps[self.caps.len() - 1].0;
        let share = if last > first { (cap - first) / (last - first) } else { 1.0 };
        LEFT + 48.0 + share * (RIGHT - LEFT - 60.0)
    }

    fn draw_line(&self, svg: &mut String, series: &Series, y: &dyn Fn(f64) -> f64) -> fmt::Result {
        let colour = series.colour;
        let mut points = String::new();
        for ((cap, _), speed) in self.caps.iter().zip(&series.speeds) {
            let x = self.x(*cap);
            let Some((median, (least, greatest))) = speed.median().zip(speed.range()) else {
                *svg += &text((x, BOTTOM - 5.0), colour, "text-anchor='middle'", "killed");
                continue;
            };
            write!(points, "{x:.1},{:.1} ", y(median))?;
            if !series.is_computed {
                let low = y(least);
                let middle = y(median);
                let high = y(greatest);
                writeln!(svg, "<path d='M{x:.1} {low:.1}V{high:.1}' stroke='{colour}'/>")?;
                writeln!(svg, "<circle cx='{x:.1}' cy='{middle:.1}' r='4' fill='{colour}'/>")?;
            }
        }
        let stroke = match series.is_computed {
            true => "stroke-width='1.5' stroke-dasharray='5 4'",
            false => "stroke-width='2.5'",
        };
        writeln!(svg, "<polyline points='{points}' fill='none' stroke='{colour}' {stroke}/>")
    }

    /// Each line's name and last value beside its end, moved up where two would touch.
    fn names(&self, y: &dyn Fn(f64) -> f64) -> String {
        let last_speed = |series: &Series| series.speeds.last().and_then(|speed| speed.median());
        let mut ends: Vec<_> = self.series.iter().map(|it| (last_speed(it), it)).collect();
        ends.sort_by(|a, b| a.0.unwrap_or(0.0).total_cmp(&b.0.unwrap_or(0.0)));
        let mut floor = f64::INFINITY;
        let name = |(speed, series): (Option<f64>, &Series)| {
            floor = (y(speed.unwrap_or(0.0)) + 4.0).min(floor - LINE_HEIGHT);
            let value = speed.map_or(String::new(), |speed| format!(" {speed:.1}"));
            let label = format!("{}{value}", series.name);
            text((RIGHT + 10.0, floor), series.colour, "font-weight='bold'", &label)
        };
        ends.into_iter().map(name).collect()
    }
}

fn text((x, y): (f64, f64), colour: &str, style: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' fill='{colour}' {style}>{}</text>\n", escape(words))
}

fn escape(words: &str) -> String {
    words.replace('&', "&amp;").replace('<', "&lt;")
}

/// The least of 1, 2, 5, 10, 20 and so on, in any decade, that is at least `step`.
fn round_step(step: f64) -> f64 {
    let decade = 10f64.powf(step.log10().floor());
    decade * [1.0, 2.0, 5.0].into_iter().find(|digit| digit * decade >= step).unwrap_or(10.0)
}
