//! Finding and downloading `nats-server`, against a mock of its makers' releases.

use std::os::unix::fs::PermissionsExt;

use axum::Router;
use axum::extract::Path;
use axum::routing::get;
use pavane_dev::{NATS_VERSION, NatsInstaller};
use sha2::{Digest, Sha256};

/// A script that prints a version as `nats-server` does.
fn fake_server(version: &str) -> String {
    format!("#!/bin/sh\necho 'nats-server: {version}'\n")
}

fn archive() -> Vec<u8> {
    let gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let mut archive = tar::Builder::new(gzip);
    let script = fake_server(NATS_VERSION);
    let mut header = tar::Header::new_gnu();
    header.set_size(script.len() as u64);
    header.set_mode(0o755);
    archive
        .append_data(&mut header, "release/nats-server", script.as_bytes())
        .unwrap();
    archive.into_inner().unwrap().finish().unwrap()
}

/// The mirror `good` serves the real archive, and any other mirror serves one with a byte added.
async fn serve_release(Path((mirror, _version, file)): Path<(String, String, String)>) -> Vec<u8> {
    let mut archive = archive();
    if file == "SHA256SUMS" {
        let checksum = hex::encode(Sha256::digest(&archive));
        let name = NatsInstaller::archive().unwrap();
        return format!("00  other.zip\n{checksum}  {name}\n").into();
    }
    if mirror != "good" {
        archive.push(0);
    }
    archive
}

#[test]
fn the_path_comes_first_then_the_cache_then_a_download_that_matches_its_checksum() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime
        .block_on(pavane::web::listen("127.0.0.1:0"))
        .unwrap();
    let address = listener.local_addr().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let routes = Router::new().route("/{mirror}/{version}/{file}", get(serve_release));
    runtime.spawn(axum::serve(listener, routes).into_future());

    let find = |mirror: &str| {
        NatsInstaller {
            path: folder.path().into(),
            cache: folder.path().join("cache"),
            releases: format!("http://{address}/{mirror}"),
        }
        .find()
    };
    let on_path = folder.path().join("nats-server");
    std::fs::write(&on_path, fake_server("v2.9.10")).unwrap();
    std::fs::set_permissions(&on_path, PermissionsExt::from_mode(0o755)).unwrap();

    assert!(format!("{:#}", find("tampered").unwrap_err()).contains("does not match its checksum"));

    let downloaded = find("good").unwrap();
    assert_eq!(
        std::fs::read_to_string(&downloaded).unwrap(),
        fake_server(NATS_VERSION)
    );
    assert_ne!(
        downloaded.metadata().unwrap().permissions().mode() & 0o100,
        0
    );
    assert_eq!(find("tampered").unwrap(), downloaded);

    std::fs::write(&on_path, fake_server("v2.14.0")).unwrap();
    assert_eq!(find("good").unwrap(), on_path);
}
