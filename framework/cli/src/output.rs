//! Tables for people, and JSON for scripts.

use std::io::Write;

use anyhow::{Result, ensure};
use pavane_tracker::Outcome;
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// Users' text, with nothing left in it that a terminal would obey.
pub fn text(text: &str) -> String {
    let is_obeyed = |char: char| {
        char.is_control() || matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|char| {
            if is_obeyed(char) {
                char.escape_default().to_string()
            } else {
                char.into()
            }
        })
        .collect()
}

pub fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in [head.map(str::to_uppercase)].into_iter().chain(rows) {
        let _ = writeln!(table, "{}", row.map(|cell| text(&cell)).join("\t"));
    }
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into()
}

impl Output {
    pub fn show(self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        print(&if self.json {
            serde_json::to_string(value)? + "\n"
        } else {
            for_people()
        })
    }

    /// Shows what came of orders, and fails if any was refused.
    pub fn outcomes(self, outcomes: &[Outcome]) -> Result<()> {
        let line = |outcome: &Outcome| {
            match outcome {
            Outcome::Done(done) => format!("done: {}\n", text(done)),
            Outcome::Refused(why) => format!("refused: {}\n", text(why)),
            Outcome::Sent => {
                "sent: the service has not answered, and carries it out or refuses it when it next runs\n".into()
            }
        }
        };
        self.show(&outcomes, || outcomes.iter().map(line).collect())?;
        let refused = outcomes
            .iter()
            .filter(|outcome| matches!(outcome, Outcome::Refused(_)))
            .count();
        ensure!(
            refused == 0,
            "{refused} of {} orders were refused",
            outcomes.len()
        );
        Ok(())
    }

    /// Shows the problems that a check found, and fails if there are any.
    pub fn problems(self, problems: &[String], report: &str) -> Result<()> {
        let lines = String::from_iter(
            problems
                .iter()
                .map(|problem| format!("problem: {}\n", text(problem))),
        );
        self.show(&serde_json::json!({ "problems": problems }), || {
            format!(
                "{report}{}",
                if lines.is_empty() {
                    "No problems found.\n"
                } else {
                    &lines
                }
            )
        })?;
        ensure!(problems.is_empty(), "problems found: {}", problems.len());
        Ok(())
    }
}
