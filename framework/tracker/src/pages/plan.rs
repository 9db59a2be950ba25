//! A plan as a drawing.

use maud::{Markup, html};
use pavane::protocol::{Plan, StepIndex};

const WIDTH: usize = 184;
const HEIGHT: usize = 78;
const GAP: (usize, usize) = (56, 22);
const MOST_CHARS: usize = 26;

/// What a step's box shows below its name.
pub struct Label {
    pub service: String,
    pub note: String,
    pub class: &'static str,
    pub link: Option<String>,
}

fn short(text: &str) -> String {
    if text.chars().count() > MOST_CHARS {
        text.chars().take(MOST_CHARS - 1).chain(['…']).collect()
    } else {
        text.into()
    }
}

/// Each step stands one column to the right of the last of its parents.
pub fn draw(plan: &Plan, label: impl Fn(StepIndex) -> Label) -> Markup {
    let mut order = Vec::from_iter(plan.all().iter());
    order.sort_by_key(|&step| plan.ancestors(step).iter().count());
    let (mut places, mut heights) = (vec![(0, 0); order.len()], vec![0; order.len()]);
    for &step in &order {
        let column = plan
            .step(step)
            .parents
            .iter()
            .map(|parent| places[usize::from(parent)].0 + 1)
            .max()
            .unwrap_or(0);
        places[usize::from(step)] = (column, heights[column]);
        heights[column] += 1;
    }
    let (columns, rows) = (
        heights.iter().filter(|&&height| height > 0).count(),
        heights.iter().copied().max().unwrap_or(1),
    );
    let corner = |step: StepIndex| {
        let (column, row) = places[usize::from(step)];
        (
            2 + column * (WIDTH + GAP.0),
            2 + (2 * row + rows - heights[column]) * (HEIGHT + GAP.1) / 2,
        )
    };
    // An edge that others imply would only cross the boxes between.
    let direct = |step: StepIndex| {
        let parents = plan.step(step).parents;
        parents
            .iter()
            .fold(parents, |direct, parent| direct - plan.ancestors(parent))
    };
    html! {
        .scroll { svg.plan role="img" aria-label="The saga's plan" width=(columns * (WIDTH + GAP.0) - GAP.0 + 4) height=(rows * (HEIGHT + GAP.1) - GAP.1 + 4) {
            @for &step in &order {
                @let (x, y) = corner(step);
                @for parent in direct(step).iter() {
                    @let (from_x, from_y, to_y) = (corner(parent).0 + WIDTH, corner(parent).1 + HEIGHT / 2, y + HEIGHT / 2);
                    @let middle = (from_x + x) / 2;
                    path.edge d=(format!("M{from_x} {from_y} C{middle} {from_y} {middle} {to_y} {x} {to_y} m-7 -4 l7 4 l-7 4")) {}
                }
            }
            @for &step in &order {
                @let ((x, y), label, planned) = (corner(step), label(step), plan.step(step));
                a href=[label.link] { g class={ "step " (label.class) } transform=(format!("translate({x} {y})")) {
                    rect width=(WIDTH) height=(HEIGHT) rx="9" {}
                    text.name x="14" y="24" { (short(&planned.name)) @if planned.pivot { " ◆ pivot" } }
                    text.service x="14" y="43" { (short(&label.service)) }
                    text.note x="14" y="64" { (short(&label.note)) }
                } }
            }
        } }
    }
}
