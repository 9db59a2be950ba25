//! Tables for people, and JSON for scripts.

use std::io::Write;

use anyhow::{Result, ensure};
use pavane::admin::CommandOutcome;
use serde::Serialize;
use serde_json::json;
use tabwriter::TabWriter;

/// The form in which a command prints its result.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints the value as one line of JSON, or else the text for people.
    pub fn show(self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        if self.json {
            print(&(serde_json::to_string(value)? + "\n"))
        } else {
            print(&for_people())
        }
    }

    /// Shows what came of operator commands, and fails if any was refused.
    pub fn outcomes(self, outcomes: &[CommandOutcome]) -> Result<()> {
        self.show(&outcomes, || outcomes.iter().map(outcome_line).collect())?;

        let total = outcomes.len();
        let refused = outcomes
            .iter()
            .filter(|outcome| matches!(outcome, CommandOutcome::Refused(_)))
            .count();
        ensure!(refused == 0, "{refused} of {total} commands were refused");
        Ok(())
    }

    /// Shows the problems that a check found, below its report, and fails if there are any.
    pub fn problems(self, problems: &[String], report: &str) -> Result<()> {
        self.show(&json!({ "problems": problems }), || {
            let mut text = report.to_owned();
            for problem in problems {
                text += &format!("problem: {}\n", escape(problem));
            }
            if problems.is_empty() {
                text += "No problems found.\n";
            }
            text
        })?;
        ensure!(problems.is_empty(), "problems found: {}", problems.len());
        Ok(())
    }
}

fn outcome_line(outcome: &CommandOutcome) -> String {
    match outcome {
        CommandOutcome::Done(done) => format!("done: {}\n", escape(done)),
        CommandOutcome::Refused(why) => format!("refused: {}\n", escape(why)),
        CommandOutcome::Sent => "sent: the service has not answered, \
                                 and carries it out or refuses it when it next runs\n"
            .into(),
    }
}

/// Unlike `print!`, this returns an error where the output is a pipe that has been closed.
pub fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// Makes users' text safe to print: nothing is left in it that a terminal would act on.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for char in text.chars() {
        let changes_direction = matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if char.is_control() || changes_direction {
            escaped.extend(char.escape_default());
        } else {
            escaped.push(char);
        }
    }
    escaped
}

/// A table with aligned columns. Its cells are [escaped](escape).
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut text = headings.join("\t").to_uppercase() + "\n";
    for row in rows {
        let cells: Vec<String> = row.iter().map(|cell| escape(cell)).collect();
        text += &cells.join("\t");
        text += "\n";
    }

    // Writing to memory cannot fail.
    let mut writer = TabWriter::new(Vec::new());
    let _ = writer.write_all(text.as_bytes());
    let aligned = writer.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_move_the_cursor_or_break_its_row() {
        let rows = [["a\tb\n".into(), "\u{1b}[2J\u{202e}é".into()]];
        assert_eq!(
            table(["id", "note"], rows),
            "ID      NOTE\na\\tb\\n  \\u{1b}[2J\\u{202e}é\n"
        );
    }
}
