//! Charts as SVG text.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const FONT: &str = "sans-serif";
const WIDTH: u32 = 560;
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Colours that colour-blind readers can tell apart too.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
    RGBColor(160, 160, 160),
];
const ROW_HEIGHT: u32 = 20;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn draw(size: (u32, u32), content: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    content(&area)?;
    area.present()?;
    drop(area);
    Ok(svg)
}

fn short(value: f64) -> String {
    let digits = if value.abs() >= 100.0 { 0 } else { 2 - usize::from(value.abs() >= 10.0) };
    let text = format!("{value:.digits$}");
    if digits == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

fn legend<'a>(area: &Area, names: impl Iterator<Item = &'a str>) -> Result<()> {
    for ((name, colour), row) in names.zip(COLOURS).zip(0..) {
        let top = row * ROW_HEIGHT as i32;
        area.draw(&Rectangle::new([(60, top + 3), (72, top + 15)], colour.filled()))?;
        area.draw_text(name, &(FONT, 15).into(), (80, top + 3))?;
    }
    Ok(())
}

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
    /// Whether to join the points with a line.
    pub is_line: bool,
}

/// An axis with its title.
#[derive(Clone, Copy)]
pub enum Axis {
    Linear(&'static str),
    Log(&'static str),
}

impl Axis {
    fn is_log(&self) -> bool {
        matches!(self, Self::Log(_))
    }

    fn place(&self, value: f64) -> f64 {
        if self.is_log() { value.max(1e-3).log10() } else { value }
    }

    fn range(&self, values: impl Iterator<Item = f64> + Clone) -> std::ops::Range<f64> {
        let places = values.map(|value| self.place(value));
        let (low, high) = (places.clone().fold(f64::MAX, f64::min), places.fold(f64::MIN, f64::max));
        if self.is_log() { (low - 0.02).floor()..(high + 0.02).ceil() } else { 0.0..(1.06 * high).max(1e-3) }
    }

    fn label(&self, place: f64) -> String {
        short(if self.is_log() { 10f64.powf(place) } else { place })
    }

    fn ticks(&self, range: &std::ops::Range<f64>) -> usize {
        if self.is_log() { (range.end - range.start) as usize + 1 } else { 8 }
    }
}

/// Draws a line chart, of at most as many series as there are colours.
pub fn lines(title: &str, [x, y]: [Axis; 2], series: &[Series]) -> Result<String> {
    const HEIGHT: u32 = 330;
    draw((WIDTH, HEIGHT + ROW_HEIGHT * series.len() as u32), |area| {
        let (plot, below) = area.split_vertically(HEIGHT);
        let points = || series.iter().flat_map(|series| &series.points);
        let (across, up) = (x.range(points().map(|it| it.0)), y.range(points().map(|it| it.1)));
        let (x_ticks, y_ticks) = (x.ticks(&across), y.ticks(&up));
        let mut builder = ChartBuilder::on(&plot);
        builder.caption(title, (FONT, 19)).margin(10).margin_right(24);
        builder.x_label_area_size(40).y_label_area_size(56);
        let mut chart = builder.build_cartesian_2d(across, up)?;
        let (x_label, y_label) = (|it: &f64| x.label(*it), |it: &f64| y.label(*it));
        let mut mesh = chart.configure_mesh();
        let [x_title, y_title] = [x, y].map(|(Axis::Linear(title) | Axis::Log(title))| title);
        mesh.x_desc(x_title).x_labels(x_ticks).x_label_formatter(&x_label);
        mesh.y_desc(y_title).y_labels(y_ticks).y_label_formatter(&y_label);
        mesh.label_style((FONT, 15)).max_light_lines(0).bold_line_style(GRID).draw()?;
        for (series, colour) in series.iter().zip(COLOURS) {
            let placed = || series.points.iter().map(|point| (x.place(point.0), y.place(point.1)));
            if series.is_line {
                chart.draw_series(LineSeries::new(placed(), colour.stroke_width(2)))?;
            }
            let marked = placed().filter(|_| !series.is_line || series.points.len() <= 12);
            chart.draw_series(marked.map(|point| Circle::new(point, 3, colour.filled())))?;
        }
        legend(&below, series.iter().map(|series| series.name.as_str()))
    })
}

pub struct Bar {
    pub name: String,
    /// The stacked parts: each a value, and an index into [`COLOURS`].
    pub parts: Vec<(f64, usize)>,
    pub margin: Option<f64>,
}

impl Bar {
    fn total(&self) -> f64 {
        self.parts.iter().map(|part| part.0).sum()
    }
}

/// Draws bar charts side by side, each with its title. `key` names the colours.
pub fn bars(panels: &[(String, Vec<Bar>)], key: &[&str]) -> Result<String> {
    const TOP: u32 = 40;
    const START: i32 = 215;
    const LONGEST: f64 = 270.0;
    let height = TOP + ROW_HEIGHT * (1 + panels.iter().map(|(_, bars)| bars.len()).max().unwrap_or(0) as u32);
    draw((WIDTH * panels.len() as u32, height + ROW_HEIGHT * key.len() as u32), |area| {
        let (above, below) = area.split_vertically(height);
        let text = |horizontal| TextStyle::from((FONT, 15)).pos(Pos::new(horizontal, VPos::Center));
        for ((title, bars), panel) in panels.iter().zip(above.split_evenly((1, panels.len()))) {
            panel.titled(title, (FONT, 19))?;
            let largest = bars.iter().map(Bar::total).fold(f64::MIN_POSITIVE, f64::max);
            let at = |value: f64| START + (value.clamp(0.0, 1.08 * largest) / largest * LONGEST) as i32;
            for (bar, row) in bars.iter().zip(0..) {
                let middle = (TOP + ROW_HEIGHT * row + ROW_HEIGHT / 2) as i32;
                let mut reached = 0.0;
                panel.draw_text(&bar.name, &text(HPos::Right), (START - 8, middle))?;
                for (value, colour) in &bar.parts {
                    let corners = [(at(reached), middle - 7), (at(reached + value), middle + 7)];
                    panel.draw(&Rectangle::new(corners, COLOURS[*colour].filled()))?;
                    reached += value;
                }
                let margin = bar.margin.unwrap_or(0.0);
                let error_bar = [(at(reached - margin), middle), (at(reached + margin), middle)];
                panel.draw(&PathElement::new(error_bar, BLACK))?;
                panel.draw_text(&short(reached), &text(HPos::Left), (at(reached + margin) + 6, middle))?;
            }
        }
        legend(&below, key.iter().copied())
    })
}
