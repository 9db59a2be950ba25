//! Draws a plan as boxes and arrows, from left to right.

use maud::{Markup, html};
use pavane::protocol::{Plan, StepIndex, StepSet};

const BOX_WIDTH: usize = 184;
const BOX_HEIGHT: usize = 78;
const COLUMN_GAP: usize = 56;
const ROW_GAP: usize = 22;
/// Leaves room for the boxes' outlines.
const MARGIN: usize = 2;
/// How many characters fit on a line of a box.
const MAX_CHARS: usize = 26;

/// What a box says in place of a service, if no service serves its step.
pub const UNSERVED: &str = "nobody serves this";

/// What a step's box shows below its name.
pub struct StepLabel {
    pub service: String,
    pub note: String,
    /// The name of a step's state, which chooses the box's colour.
    pub class: &'static str,
    pub link: Option<String>,
}

pub fn draw(plan: &Plan, label: impl Fn(StepIndex) -> StepLabel) -> Markup {
    let grid = Grid::of(plan);
    html! {
        .scroll {
            svg.plan
                role="img"
                aria-label="The saga's plan"
                width=(grid.width())
                height=(grid.height())
            {
                @for &step in &grid.order {
                    @for parent in direct_parents(plan, step).iter() {
                        (arrow(grid.corner(parent), grid.corner(step)))
                    }
                }
                @for &step in &grid.order {
                    (step_box(plan, step, grid.corner(step), label(step)))
                }
            }
        }
    }
}

/// Where each step stands: one column to the right of the last of its parents.
struct Grid {
    /// The steps, each after all that are upstream of it.
    order: Vec<StepIndex>,
    /// The cell of each step, by the step's index.
    cells: Vec<Cell>,
    /// How many steps each column has.
    column_sizes: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    column: usize,
    row: usize,
}

#[derive(Clone, Copy)]
struct Point {
    x: usize,
    y: usize,
}

impl Grid {
    fn of(plan: &Plan) -> Self {
        let mut order: Vec<StepIndex> = plan.all().iter().collect();
        order.sort_by_key(|&step| plan.ancestors(step).iter().count());

        let mut cells = vec![Cell::default(); order.len()];
        let mut column_sizes = Vec::new();
        for &step in &order {
            let parents = plan.step(step).parents.iter();
            let after_parents = parents.map(|parent| cells[usize::from(parent)].column + 1);
            let column = after_parents.max().unwrap_or(0);
            if column == column_sizes.len() {
                column_sizes.push(0);
            }
            let row = column_sizes[column];
            cells[usize::from(step)] = Cell { column, row };
            column_sizes[column] += 1;
        }
        Self {
            order,
            cells,
            column_sizes,
        }
    }

    fn rows(&self) -> usize {
        self.column_sizes.iter().copied().max().unwrap_or(1)
    }

    fn width(&self) -> usize {
        self.column_sizes.len() * (BOX_WIDTH + COLUMN_GAP) - COLUMN_GAP + 2 * MARGIN
    }

    fn height(&self) -> usize {
        self.rows() * (BOX_HEIGHT + ROW_GAP) - ROW_GAP + 2 * MARGIN
    }

    /// The top left corner of a step's box. A column with fewer boxes than others is centred.
    fn corner(&self, step: StepIndex) -> Point {
        let Cell { column, row } = self.cells[usize::from(step)];
        let row_height = BOX_HEIGHT + ROW_GAP;
        let empty_rows = self.rows() - self.column_sizes[column];
        Point {
            x: MARGIN + column * (BOX_WIDTH + COLUMN_GAP),
            y: MARGIN + row * row_height + empty_rows * row_height / 2,
        }
    }
}

/// Leaves out a parent that is upstream of another, whose arrow would only cross the boxes between.
fn direct_parents(plan: &Plan, step: StepIndex) -> StepSet {
    let parents = plan.step(step).parents;
    let mut direct = parents;
    for parent in parents.iter() {
        direct = direct - plan.ancestors(parent);
    }
    direct
}

/// An arrow between the boxes that have these corners.
fn arrow(from: Point, to: Point) -> Markup {
    let start_x = from.x + BOX_WIDTH;
    let start_y = from.y + BOX_HEIGHT / 2;
    let end_x = to.x;
    let end_y = to.y + BOX_HEIGHT / 2;
    let middle_x = (start_x + end_x) / 2;

    let curve =
        format!("M{start_x} {start_y} C{middle_x} {start_y} {middle_x} {end_y} {end_x} {end_y}");
    let head = "m-7 -4 l7 4 l-7 4";
    html! { path.edge d={ (curve) " " (head) } {} }
}

fn step_box(plan: &Plan, step: StepIndex, corner: Point, label: StepLabel) -> Markup {
    let step = plan.step(step);
    let position = format!("translate({} {})", corner.x, corner.y);
    html! {
        a href=[label.link] {
            g class={ "step " (label.class) } transform=(position) {
                rect width=(BOX_WIDTH) height=(BOX_HEIGHT) rx="9" {}
                text.name x="14" y="24" {
                    (shorten(&step.name))
                    @if step.pivot { " ◆ pivot" }
                }
                text.service x="14" y="43" { (shorten(&label.service)) }
                text.note x="14" y="64" { (shorten(&label.note)) }
            }
        }
    }
}

fn shorten(text: &str) -> String {
    if text.chars().count() <= MAX_CHARS {
        return text.into();
    }
    let start: String = text.chars().take(MAX_CHARS - 1).collect();
    start + "…"
}
