//! `pavane new`: writes a project from the template.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Names that the project cannot have, because it depends on crates of these names.
const RESERVED_NAMES: [&str; 6] = [
    "pavane",
    "pavane-dev",
    "pavane-tracker",
    "serde",
    "tokio",
    "test",
];

/// The folders in `framework` that the project depends on. In the template, `@<folder>@` stands
/// for where Cargo finds that crate.
const CRATE_FOLDERS: [&str; 3] = ["pavane", "dev", "tracker"];

/// Each file's path and text. `@name@` stands for the project's name.
const FILES: [(&str, &str); 9] = [
    ("Cargo.toml", include_str!("../template/Cargo.toml.in")),
    (".gitignore", "/target\n/data\n"),
    ("README.md", include_str!("../template/README.md")),
    ("src/lib.rs", include_str!("../template/src/lib.rs")),
    ("src/flow.rs", include_str!("../template/src/flow.rs")),
    ("src/seats.rs", include_str!("../template/src/seats.rs")),
    ("src/wallet.rs", include_str!("../template/src/wallet.rs")),
    ("src/main.rs", include_str!("../template/src/main.rs")),
    (
        "tests/booking.rs",
        include_str!("../template/tests/booking.rs"),
    ),
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["git", "path"]).required(true))]
pub struct New {
    /// The project's name, and the folder to write it to
    name: String,
    /// Take Pavane from this git repository
    #[arg(long, value_name = "URL")]
    git: Option<String>,
    /// Take Pavane from this checkout
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
}

impl New {
    pub fn run(self) -> Result<()> {
        let name = &self.name;
        validate_name(name)?;
        let source = match &self.path {
            Some(path) => Source::checkout(path)?,
            None => Source::Git(self.git.unwrap_or_default()),
        };

        std::fs::create_dir(name).with_context(|| format!("the folder {name} cannot be made"))?;
        for (file, template) in FILES {
            let path = Path::new(name).join(file);
            if let Some(folder) = path.parent() {
                std::fs::create_dir_all(folder)?;
            }
            std::fs::write(path, fill_in(template, name, &source))?;
        }
        println!("Wrote {name}. Next:\n  cd {name}\n  cargo run");
        Ok(())
    }
}

fn validate_name(name: &str) -> Result<()> {
    let starts_with_letter = name.starts_with(|char: char| char.is_ascii_alphabetic());
    ensure!(
        starts_with_letter && pavane::protocol::check_token(name).is_ok(),
        "the name {name:?} must be ASCII letters, digits, `_` or `-`, and start with a letter"
    );
    ensure!(
        !RESERVED_NAMES.contains(&name),
        "the project needs a crate called {name} itself"
    );
    Ok(())
}

fn fill_in(template: &str, name: &str, source: &Source) -> String {
    let mut text = template.replace("@name@", name);
    for folder in CRATE_FOLDERS {
        text = text.replace(&format!("@{folder}@"), &source.dependency(folder));
    }
    text
}

/// Where the project takes Pavane from.
enum Source {
    Git(String),
    Checkout(PathBuf),
}

impl Source {
    fn checkout(path: &Path) -> Result<Self> {
        let root = path
            .canonicalize()
            .with_context(|| format!("{} cannot be read", path.display()))?;
        ensure!(
            root.join("framework/pavane").is_dir(),
            "--path must be the root of a checkout of Pavane"
        );
        Ok(Self::Checkout(root))
    }

    /// The key and value with which `Cargo.toml` names the crate in this folder.
    fn dependency(&self, folder: &str) -> String {
        match self {
            Self::Git(url) => format!("git = {}", toml::Value::from(url.as_str())),
            Self::Checkout(root) => {
                let path = root.join("framework").join(folder);
                format!("path = {}", toml::Value::from(&*path.to_string_lossy()))
            }
        }
    }
}
