//! `pavane new`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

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
        let is_word = name.starts_with(|char: char| char.is_ascii_alphabetic())
            && pavane::protocol::check_token(name).is_ok();
        ensure!(
            is_word,
            "the name {name:?} must be ASCII letters, digits, `_` or `-`, and start with a letter"
        );
        ensure!(
            ![
                "pavane",
                "pavane-dev",
                "pavane-tracker",
                "serde",
                "tokio",
                "test"
            ]
            .contains(&name.as_str()),
            "the project needs a crate called {name} itself"
        );
        let checkout = self
            .path
            .map(|path| {
                path.canonicalize()
                    .with_context(|| format!("{} cannot be read", path.display()))
            })
            .transpose()?;
        ensure!(
            checkout
                .as_ref()
                .is_none_or(|path| path.join("framework/pavane").is_dir()),
            "--path must be the root of a checkout of Pavane"
        );
        let source = |folder: &str| match &checkout {
            Some(path) => {
                format!(
                    "path = {}",
                    toml::Value::from(
                        path.join("framework")
                            .join(folder)
                            .to_string_lossy()
                            .as_ref()
                    )
                )
            }
            None => format!(
                "git = {}",
                toml::Value::from(self.git.as_deref().unwrap_or_default())
            ),
        };
        std::fs::create_dir(name).with_context(|| format!("the folder {name} cannot be made"))?;
        for (file, text) in FILES {
            let text = ["pavane", "dev", "tracker"]
                .iter()
                .fold(text.replace("@name@", name), |text, folder| {
                    text.replace(&format!("@{folder}@"), &source(folder))
                });
            let path = Path::new(name).join(file);
            path.parent().map(std::fs::create_dir_all).transpose()?;
            std::fs::write(path, text)?;
        }
        println!("Wrote {name}. Next:\n  cd {name}\n  cargo run");
        Ok(())
    }
}
