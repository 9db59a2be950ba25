//! `pavane new`, as a new user meets it.

use std::path::Path;
use std::process::Command;

#[test]
fn a_new_project_builds_and_passes_its_own_tests() {
    let (folder, checkout) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    let new = || {
        Command::new(env!("CARGO_BIN_EXE_pavane"))
            .args(["new", "tickets", "--path"])
            .arg(&checkout)
            .current_dir(&folder)
            .output()
            .unwrap()
    };
    assert!(new().status.success());
    assert!(!new().status.success(), "it wrote over a project");

    // With the checkout's versions and build folder, little has to be compiled.
    std::fs::copy(checkout.join("Cargo.lock"), folder.path().join("tickets/Cargo.lock")).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["test", "--offline"])
        .current_dir(folder.path().join("tickets"))
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    let output = cargo
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("../tests/trybuild"))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("2 passed") && !said.contains("warning"), "{said}");
}
