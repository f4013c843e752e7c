//! Each row's ratio as a bar, on a logarithmic axis.

use std::fmt::Write;
use std::ops::RangeInclusive;

use anyhow::Result;

use super::{Results, Row, Target};

const WIDTH: usize = 980;
const TOP: usize = 54;
const ROW_HEIGHT: usize = 20;
const BASELINES_X: usize = 340;
/// The powers of two that are marked. A bar that goes further ends half an octave past them.
const OCTAVES: RangeInclusive<i32> = -4..=1;
const OCTAVE_WIDTH: f64 = 64.0;
const ONE_X: f64 = 870.0;

pub(super) fn draw(results: &Results) -> Result<String> {
    let rows: Vec<_> = results.rows.iter().filter_map(|row| Some((row, row.target?))).collect();
    let bottom = TOP + ROW_HEIGHT * rows.len() + 8;
    let height = bottom + 12;
    let gpu = escape(&results.gpu);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
<text x="12" y="22" font-size="14" font-weight="bold">Our time over the baseline's, on one {gpu}</text>
<text x="{WIDTH}" dx="-12" y="22" text-anchor="end" fill="#555">Left is faster. A black tick is the target; orange misses it.</text>
"##
    );
    for octave in OCTAVES {
        let x = x_of(2f64.powi(octave));
        let label = format!("{}{}", if octave < 0 { "1/" } else { "" }, 1 << octave.abs());
        let colour = if octave == 0 { "#777" } else { "#e2e2e2" };
        writeln!(svg, r#"<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/>"#)?;
        writeln!(svg, r##"<text x="{x}" y="48" text-anchor="middle" fill="#555">{label}</text>"##)?;
    }
    for (index, (row, target)) in rows.into_iter().enumerate() {
        svg += &bar(row, target, TOP + 8 + ROW_HEIGHT * index);
    }
    Ok(svg + "</svg>\n")
}

fn bar(row: &Row, target: Target, y: usize) -> String {
    let [work, baseline] = [&row.work, &row.baseline].map(|text| escape(text));
    let end = x_of(row.ratio());
    let left = end.min(ONE_X);
    let width = (end - ONE_X).abs().max(1.0);
    let colour = if row.is_met { "#2f6fb5" } else { "#d9730d" };
    let tick = x_of(match target {
        Target::Within(most) => most,
        Target::Faster(least) => 1.0 / least,
    });
    format!(
        r##"<g transform="translate(0 {y})"><text x="12" y="10">{work}</text><text x="{BASELINES_X}" y="10" fill="#666">{baseline}</text><rect x="{left:.1}" width="{width:.1}" height="12" fill="{colour}"/><path d="M{tick:.1} -3v18" stroke="#000"/></g>
"##
    )
}

fn x_of(ratio: f64) -> f64 {
    let [least, most] = [*OCTAVES.start(), *OCTAVES.end()].map(f64::from);
    ONE_X + OCTAVE_WIDTH * ratio.log2().clamp(least - 0.5, most + 0.5)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
