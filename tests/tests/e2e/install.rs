//! Finding and downloading `nats-server`, against a mock of its makers' releases.

use std::os::unix::fs::PermissionsExt;

use axum::extract::Path;
use pavane_dev::{NATS_VERSION, NatsInstaller};
use sha2::{Digest, Sha256};

fn server(version: &str) -> String {
    format!("#!/bin/sh\necho 'nats-server: {version}'\n")
}

fn archive() -> Vec<u8> {
    let (mut archive, script) = (
        tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            Default::default(),
        )),
        server(NATS_VERSION),
    );
    let mut header = tar::Header::new_gnu();
    header.set_size(script.len() as u64);
    header.set_mode(0o755);
    archive
        .append_data(&mut header, "release/nats-server", script.as_bytes())
        .unwrap();
    archive.into_inner().unwrap().finish().unwrap()
}

#[test]
fn the_path_comes_first_then_the_cache_then_a_download_that_matches_its_checksum() {
    let release = async |Path((mirror, _, file)): Path<(String, String, String)>| match (
        mirror.as_str(),
        file.as_str(),
    ) {
        (_, "SHA256SUMS") => format!(
            "00  other.zip\n{}  {}\n",
            hex::encode(Sha256::digest(archive())),
            NatsInstaller::archive().unwrap()
        )
        .into(),
        ("good", _) => archive(),
        _ => [archive(), vec![0]].concat(),
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime
        .block_on(pavane::web::listen("127.0.0.1:0"))
        .unwrap();
    let (address, folder) = (listener.local_addr().unwrap(), tempfile::tempdir().unwrap());
    runtime.spawn(
        axum::serve(
            listener,
            axum::Router::new().route("/{mirror}/{version}/{file}", axum::routing::get(release)),
        )
        .into_future(),
    );
    let find = |mirror: &str| {
        NatsInstaller {
            path: folder.path().into(),
            cache: folder.path().join("cache"),
            releases: format!("http://{address}/{mirror}"),
        }
        .find()
    };
    let on_path = folder.path().join("nats-server");
    std::fs::write(&on_path, server("v2.9.10")).unwrap();
    std::fs::set_permissions(&on_path, PermissionsExt::from_mode(0o755)).unwrap();

    assert!(format!("{:#}", find("tampered").unwrap_err()).contains("does not match its checksum"));
    let downloaded = find("good").unwrap();
    assert_eq!(
        std::fs::read_to_string(&downloaded).unwrap(),
        server(NATS_VERSION)
    );
    assert_ne!(
        downloaded.metadata().unwrap().permissions().mode() & 0o100,
        0
    );
    assert_eq!(find("tampered").unwrap(), downloaded);
    std::fs::write(&on_path, server("v2.14.0")).unwrap();
    assert_eq!(find("good").unwrap(), on_path);
}
