//! `pavane new` and the manual's snippets, as a new user meets them.

use std::fs::{read_to_string, write};
use std::path::{Path, PathBuf};
use std::process::Command;

use pavane_dev::{Nats, Process};

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pavane() -> Command {
    Command::new(env!("CARGO_BIN_EXE_pavane"))
}

/// What a command printed, once it has succeeded or failed as it should.
fn printed(command: &mut Command, succeeds: bool) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() == succeeds && !said.contains("warning"),
        "{said}"
    );
    said
}

/// A page's fenced blocks, each with the words after its fence.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = read_to_string(checkout().join(page)).unwrap();
    let blocks = text
        .split("\n```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap());
    blocks
        .map(|(label, code)| (label.into(), format!("{code}\n")))
        .collect()
}

struct Project(PathBuf);

impl Project {
    /// With the checkout's versions and build folder, little has to be compiled.
    fn cargo(&self, arguments: &[&str]) -> Command {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .args(arguments)
            .arg("--offline")
            .current_dir(&self.0)
            .env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo.env(
            "CARGO_TARGET_DIR",
            Path::new(env!("CARGO_TARGET_TMPDIR")).join("../tests/trybuild"),
        );
        // The developer's own settings must not point it at their servers.
        ["NATS_URL", "DATABASE_URL", "PAVANE_DATA"]
            .into_iter()
            .for_each(|name| _ = cargo.env_remove(name));
        cargo
    }

    fn replace(&self, file: &str, old: &str, new: &str) {
        let text = read_to_string(self.0.join(file)).unwrap();
        assert_eq!(
            text.matches(old).count(),
            1,
            "{file} must hold this once:\n{old}"
        );
        write(self.0.join(file), text.replace(old, new)).unwrap();
    }

    /// Runs it from nothing, and returns what its tracker shows of the two bookings once they are settled.
    fn run(&self) -> [String; 2] {
        let _ = (
            std::fs::remove_dir_all(self.0.join("data")),
            std::fs::remove_file(self.0.join("log")),
        );
        printed(&mut self.cargo(&["build"]), true);
        let mut process = Process::start(&mut self.cargo(&["run"]), &self.0.join("log")).unwrap();
        let tracker = || {
            let log = read_to_string(self.0.join("log")).unwrap();
            Some(
                log.split_once("/sagas/booking/booking-2")?
                    .0
                    .rsplit(' ')
                    .next()?
                    .to_owned(),
            )
        };
        process.wait_until(|| tracker().is_some()).unwrap();
        ["booking-1", "booking-2"].map(|id| {
            let show = || {
                pavane()
                    .args([
                        "--tracker",
                        &tracker().unwrap(),
                        "sagas",
                        "show",
                        "booking",
                        id,
                    ])
                    .output()
            };
            let show = || String::from_utf8(show().unwrap().stdout).unwrap();
            process
                .wait_until(|| show().to_lowercase().contains("settled"))
                .unwrap();
            show()
        })
    }
}

#[test]
fn a_new_project_the_tutorial_and_the_readme_do_as_they_say() {
    let folder = tempfile::tempdir().unwrap();
    let new = |succeeds| {
        printed(
            pavane()
                .args(["new", "tickets", "--path"])
                .arg(checkout())
                .current_dir(&folder),
            succeeds,
        )
    };
    new(true);
    assert!(
        new(false).contains("cannot be made"),
        "it must not write over a project"
    );
    let project = Project(folder.path().join("tickets"));
    std::fs::copy(checkout().join("Cargo.lock"), project.0.join("Cargo.lock")).unwrap();
    assert!(printed(&mut project.cargo(&["test"]), true).contains("2 passed"));
    assert!(project.run()[1].starts_with("booking booking-2: compensated"));

    for (label, code) in blocks("docs/tutorial.md") {
        let side = |other| {
            String::from_iter(
                code.lines()
                    .filter(|line| !line.starts_with(other))
                    .flat_map(|line| [&line[1..], "\n"]),
            )
        };
        match label.split_once(' ') {
            Some(("rust", file)) => write(project.0.join(file), &code).unwrap(),
            Some(("diff", file)) => project.replace(file, &side('+'), &side('-')),
            _ => assert_eq!(
                label, "sh",
                "`.ci/package` runs those, and nothing would run this"
            ),
        }
    }
    assert!(
        printed(&mut project.cargo(&["test"]), true)
            .matches("1 passed")
            .count()
            == 2
    );
    let [first, _] = project.run();
    assert!(
        first.contains("the connection was reset") && first.contains("Print succeeded"),
        "{first}"
    );
    project.replace(
        "src/wallet.rs",
        "checked_add(it.cents)",
        "checked_add(it.cents - 1)",
    );
    assert!(
        printed(&mut project.cargo(&["test", "--test", "printer"]), false).contains("wallet.paid")
    );

    let program = Vec::from_iter(
        blocks("README.md")
            .into_iter()
            .filter(|(label, _)| label == "rust")
            .map(|(_, code)| code),
    );
    assert!(
        program[..2].concat().lines().count() <= 40,
        "two steps with their undo take at most 40 lines"
    );
    write(project.0.join("src/main.rs"), program.concat()).unwrap();
    let nats = Nats::start(&folder.path().join("nats")).unwrap();
    let mut run = project.cargo(&["run"]);
    assert!(
        printed(
            run.env("NATS_URL", nats.url()).env("PAVANE_DATA", "readme"),
            true
        )
        .contains("Aborted(Rejected(TooPoor")
    );
}
