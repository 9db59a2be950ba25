//! `pavane new` and the manual, as a new user meets them.
//!
//! The recipes have a test program of their own, in `tests/tests/recipes`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pavane_dev::{Nats, Process};
use tempfile::TempDir;

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pavane() -> Command {
    Command::new(env!("CARGO_BIN_EXE_pavane"))
}

/// Runs a command, which must not warn. Returns whether it succeeded, and all that it printed.
fn run(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!printed.contains("warning"), "{printed}");
    (output.status.success(), printed)
}

/// What a command printed. It must succeed.
fn succeed(command: &mut Command) -> String {
    let (has_succeeded, printed) = run(command);
    assert!(has_succeeded, "{printed}");
    printed
}

/// What a command printed. It must fail.
fn fail(command: &mut Command) -> String {
    let (has_succeeded, printed) = run(command);
    assert!(!has_succeeded, "{printed}");
    printed
}

/// A fenced block of code in a page.
struct Block {
    /// The words after the opening fence, such as `rust src/printer.rs`.
    label: String,
    code: String,
}

/// A Markdown file, split into its prose and its fenced blocks.
struct Page {
    prose: String,
    blocks: Vec<Block>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let mut prose = String::new();
        let mut blocks = Vec::new();
        for (index, part) in text.split("\n```").enumerate() {
            if index % 2 == 0 {
                prose.push_str(part);
            } else {
                let (label, code) = part.split_once('\n').unwrap();
                blocks.push(Block {
                    label: label.into(),
                    code: format!("{code}\n"),
                });
            }
        }
        Self { prose, blocks }
    }

    /// The targets of its Markdown links and images, and of its HTML images.
    fn links(&self) -> Vec<&str> {
        let mut links = Vec::new();
        for (opening, closing) in [("](", ')'), ("src=\"", '"')] {
            for rest in self.prose.split(opening).skip(1) {
                links.push(rest.split_once(closing).unwrap().0);
            }
        }
        links
    }

    /// The anchors of its headings, as GitHub makes them.
    fn anchors(&self) -> Vec<String> {
        let mut anchors = Vec::new();
        for heading in self.prose.lines().filter(|line| line.starts_with('#')) {
            let mut title = heading.trim_start_matches('#').trim().to_lowercase();
            title.retain(|char| char.is_alphanumeric() || matches!(char, ' ' | '-' | '_'));
            anchors.push(title.replace(' ', "-"));
        }
        anchors
    }
}

/// The README and every page under `docs/`.
fn pages() -> Vec<PathBuf> {
    let mut pages = vec![checkout().join("README.md")];
    for entry in fs::read_dir(checkout().join("docs")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// The README's Rust blocks, which together are one program.
fn readme_blocks() -> Vec<String> {
    let readme = Page::read(&checkout().join("README.md"));
    readme
        .blocks
        .into_iter()
        .filter(|block| block.label == "rust")
        .map(|block| block.code)
        .collect()
}

/// One side of a diff: its lines without those that start with `omitted`, and without the margin.
fn side_of_diff(diff: &str, omitted: char) -> String {
    let mut side = String::new();
    for line in diff.lines() {
        if !line.starts_with(omitted) {
            side.push_str(line.get(1..).unwrap_or_default());
            side.push('\n');
        }
    }
    side
}

/// A project that `pavane new` has written into a temporary folder.
struct Project {
    folder: TempDir,
}

impl Project {
    fn new() -> Self {
        let project = Self {
            folder: tempfile::tempdir().unwrap(),
        };
        succeed(&mut project.pavane_new());
        fs::copy(checkout().join("Cargo.lock"), project.path("Cargo.lock")).unwrap();
        project
    }

    fn pavane_new(&self) -> Command {
        let mut command = pavane();
        command.args(["new", "tickets", "--path"]).arg(checkout());
        command.current_dir(&self.folder);
        command
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join("tickets").join(file)
    }

    /// Cargo, with the build folder of the compile-error tests, so that little has to be compiled.
    fn cargo(&self, arguments: &[&str]) -> Command {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../tests/trybuild");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(arguments).arg("--offline");
        cargo.current_dir(self.path(""));
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo.env("CARGO_TARGET_DIR", target);
        // The developer's own settings must not point it at their servers.
        for name in ["NATS_URL", "DATABASE_URL", "PAVANE_DATA"] {
            cargo.env_remove(name);
        }
        cargo
    }

    fn replace(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert_eq!(
            text.matches(old).count(),
            1,
            "{file} must hold this once:\n{old}"
        );
        fs::write(self.path(file), text.replace(old, new)).unwrap();
    }

    /// Writes the files that a page shows, and applies its diffs.
    fn follow(&self, page: &str) {
        for Block { label, code } in Page::read(&checkout().join(page)).blocks {
            match label.split_once(' ') {
                Some(("rust", file)) => fs::write(self.path(file), code).unwrap(),
                Some(("diff", file)) => {
                    self.replace(file, &side_of_diff(&code, '+'), &side_of_diff(&code, '-'));
                }
                _ => assert_eq!(
                    label, "sh",
                    "`.ci/package` runs those, and nothing would run this"
                ),
            }
        }
    }

    fn assert_formatted(&self) {
        let mut cargo = Command::new(env!("CARGO"));
        succeed(cargo.args(["fmt", "--check"]).current_dir(self.path("")));
    }

    /// Runs it from nothing, and returns what its tracker shows of the two bookings once settled.
    fn run_bookings(&self) -> Vec<String> {
        let log = self.path("log");
        if log.exists() {
            fs::remove_file(&log).unwrap();
            fs::remove_dir_all(self.path("data")).unwrap();
        }
        succeed(&mut self.cargo(&["build"]));
        let mut process = Process::start(&mut self.cargo(&["run"]), &log).unwrap();
        process.wait_until(|| tracker_url(&log).is_some()).unwrap();
        let tracker = tracker_url(&log).unwrap();

        let mut shown = Vec::new();
        for id in ["booking-1", "booking-2"] {
            let is_settled = || {
                show_booking(&tracker, id)
                    .to_lowercase()
                    .contains("settled")
            };
            process.wait_until(is_settled).unwrap();
            shown.push(show_booking(&tracker, id));
        }
        shown
    }
}

/// The tracker's address, once the project has printed the link to its second booking.
fn tracker_url(log: &Path) -> Option<String> {
    let printed = fs::read_to_string(log).unwrap();
    let (before_path, _) = printed.split_once("/sagas/booking/booking-2")?;
    let (_, url) = before_path.rsplit_once(' ')?;
    Some(url.to_owned())
}

fn show_booking(tracker: &str, id: &str) -> String {
    let arguments = ["--tracker", tracker, "sagas", "show", "booking", id];
    String::from_utf8(pavane().args(arguments).output().unwrap().stdout).unwrap()
}

/// The parts are one test because they build programs of one name in one folder.
#[test]
fn a_new_project_the_tutorial_and_the_readme_do_as_they_say() {
    let project = Project::new();
    check_new_project(&project);
    check_tutorial(&project);
    check_testing_page(&project);
    check_readme(&project);
}

fn check_new_project(project: &Project) {
    assert!(succeed(&mut project.cargo(&["test"])).contains("2 passed"));
    let second = &project.run_bookings()[1];
    assert!(
        second.starts_with("booking booking-2: compensated"),
        "{second}"
    );
}

fn check_tutorial(project: &Project) {
    project.follow("docs/tutorial.md");
    let printed = succeed(&mut project.cargo(&["test"]));
    assert_eq!(printed.matches("1 passed").count(), 2, "{printed}");

    let first = &project.run_bookings()[0];
    assert!(first.contains("the connection was reset"), "{first}");
    assert!(first.contains("Print succeeded"), "{first}");

    // The tutorial says that a wrong refund fails its test, which then prints the timeline.
    project.replace(
        "src/wallet.rs",
        "checked_add(held.cents)",
        "checked_add(held.cents - 1)",
    );
    let printed = fail(&mut project.cargo(&["test", "--test", "printer"]));
    assert!(printed.contains("wallet.paid"), "{printed}");
}

fn check_testing_page(project: &Project) {
    project.follow("docs/testing.md");
    let printed = succeed(&mut project.cargo(&["test", "--test", "unit", "--test", "harness"]));
    assert_eq!(printed.matches("1 passed").count(), 2, "{printed}");
}

fn check_readme(project: &Project) {
    fs::write(project.path("src/main.rs"), readme_blocks().concat()).unwrap();
    let nats = Nats::start(&project.path("nats")).unwrap();
    let mut cargo = project.cargo(&["run"]);
    let printed = succeed(
        cargo
            .env("NATS_URL", nats.url())
            .env("PAVANE_DATA", "readme"),
    );
    assert!(printed.contains("Aborted(Rejected(TooPoor"), "{printed}");
}

#[test]
fn a_new_project_is_not_written_over_an_old_one() {
    let project = Project::new();
    assert!(fail(&mut project.pavane_new()).contains("cannot be made"));
}

#[test]
fn the_template_the_tutorial_and_the_readme_are_formatted_as_rustfmt_would() {
    let project = Project::new();
    project.assert_formatted();

    project.follow("docs/tutorial.md");
    project.follow("docs/testing.md");
    project.assert_formatted();

    fs::write(project.path("src/main.rs"), readme_blocks().join("\n")).unwrap();
    project.assert_formatted();
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut checked = 0;
    let mut broken = Vec::new();
    for path in pages() {
        for link in Page::read(&path).links() {
            if link.contains("://") {
                continue;
            }
            checked += 1;
            if !resolves(&path, link) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(checked > 0, "no link was found");
    assert!(broken.is_empty(), "these lead nowhere: {broken:#?}");
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() {
        page.to_owned()
    } else {
        page.with_file_name(file)
    };
    if !target.exists() {
        return false;
    }
    anchor.is_empty() || Page::read(&target).anchors().contains(&anchor.to_owned())
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = Page::read(&checkout().join("README.md"));
    for path in pages().iter().skip(1) {
        let link = format!("docs/{}", path.file_name().unwrap().display());
        assert!(readme.links().contains(&link.as_str()), "{link} is missing");
    }
}
