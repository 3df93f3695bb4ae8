//! Plots lateness by percentile, as SVG.

use itertools::Itertools;

use crate::report::Table;

const LEFT: f64 = 70.0;
const RIGHT: f64 = 600.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 320.0;
/// Both axes are logarithmic, and have one of these labels for each power of ten.
const PERCENTILES: [&str; 5] = ["0", "90%", "99%", "99.9%", "99.99%"];
const TIMES: [&str; 7] = ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];
const COLOURS: [&str; 7] = [
    "#0072b2", "#009e73", "#56b4e9", "#d55e00", "#000000", "#cc79a7", "#e69f00",
];

/// Draws one line for each contender, over all its runs.
pub fn lateness(table: &Table) -> String {
    let x = |nines: f64| LEFT + (RIGHT - LEFT) * nines / (PERCENTILES.len() - 1) as f64;
    let y = |decades: f64| BOTTOM - (BOTTOM - TOP) * decades / (TIMES.len() - 1) as f64;
    let mut parts = vec![r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned()];
    for (index, label) in PERCENTILES.into_iter().enumerate() {
        let x = x(index as f64);
        parts.push(line([(x, TOP), (x, BOTTOM)], "#ddd", 1));
        parts.push(text((x, BOTTOM + 20.0), "middle", "#333", label));
    }
    for (index, label) in TIMES.into_iter().enumerate() {
        let y = y(index as f64);
        parts.push(line([(LEFT, y), (RIGHT, y)], "#ddd", 1));
        parts.push(text((LEFT - 8.0, y + 4.0), "end", "#333", label));
    }
    let caption = "Share of messages that were at most this late";
    let below = (LEFT.midpoint(RIGHT), BOTTOM + 42.0);
    parts.push(text(below, "middle", "#333", caption));
    for (index, (contender, runs)) in table.0.iter().enumerate() {
        let histograms = runs.iter().filter_map(|it| it.lateness_us.clone());
        let Some(histogram) = histograms.reduce(|sum, run| sum + run) else {
            continue;
        };
        let points = (0..=80).map(|step| {
            let nines = f64::from(step) / 20.0;
            let late_us = histogram.value_at_quantile(1.0 - 10f64.powf(-nines));
            (x(nines), y((late_us as f64 / 100.0).log10().max(0.0)))
        });
        let colour = COLOURS[index % COLOURS.len()];
        parts.push(line(points, colour, 2));
        let legend = (RIGHT + 16.0, TOP + 10.0 + 20.0 * index as f64);
        parts.push(text(legend, "start", colour, &contender.to_string()));
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"700\" height=\"375\" \
         font-family=\"sans-serif\" font-size=\"13\">\n{}\n</svg>\n",
        parts.join("\n")
    )
}

fn line(points: impl IntoIterator<Item = (f64, f64)>, colour: &str, width: u8) -> String {
    let mut points = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}"));
    let points = points.join(" ");
    format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#)
}

fn text((x, y): (f64, f64), anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}
