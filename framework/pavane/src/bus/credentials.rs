//! What a connection logs in with. Files are read for each connection, so renewed ones are used without a restart.

use std::path::Path;

use async_nats::{Auth, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;

use crate::Error;
use crate::ErrorKind;
use crate::config::Nats;

/// `nonce` is what the server asks a key to sign. No error quotes a file's contents.
pub(super) fn log_in(nats: &Nats, servers: &[ServerAddr], nonce: &[u8]) -> Result<Auth, Error> {
    let mut auth = Auth::new();
    let decoded = |text: &str| Some(percent_decode_str(text).decode_utf8_lossy().into_owned());
    match servers
        .iter()
        .find_map(|server| Some((server.username()?, server.password())))
    {
        Some((user, Some(password))) => {
            auth.username = decoded(user);
            auth.password = decoded(password);
        }
        Some((token, None)) => auth.token = decoded(token),
        None => {}
    }
    if nats.user.is_some() {
        auth.username.clone_from(&nats.user);
        auth.password.clone_from(&nats.password);
    }
    if nats.token.is_some() {
        auth.token.clone_from(&nats.token);
    }
    if let Some(file) = &nats.nkey_file {
        let seed = read("NATS_NKEY", file)?;
        let (key, signature) = sign(
            "NATS_NKEY",
            seed.trim_start_matches('\u{feff}').trim(),
            nonce,
        )?;
        auth.nkey = Some(key);
        auth.signature = Some(signature);
    }
    if let Some(file) = &nats.credentials_file {
        let text = read("NATS_CREDS", file)?;
        let [jwt, seed, ..] = blocks(&text)[..] else {
            return Err(Error::new(
                ErrorKind::InvalidSetting,
                "NATS_CREDS must be a credentials file, with a user's JWT and seed",
            ));
        };
        auth.jwt = Some(jwt.into());
        auth.signature = Some(sign("NATS_CREDS", seed, nonce)?.1);
    }
    Ok(auth)
}

pub(super) fn unreadable(setting: &str, error: &std::io::Error) -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        format!("{setting} cannot be read: {error}"),
    )
}

fn read(setting: &str, file: &Path) -> Result<String, Error> {
    std::fs::read_to_string(file).map_err(|error| unreadable(setting, &error))
}

/// The public key of a seed, and its signature of the nonce.
fn sign(setting: &str, seed: &str, nonce: &[u8]) -> Result<(String, Vec<u8>), Error> {
    let signed = KeyPair::from_seed(seed).and_then(|key| Ok((key.public_key(), key.sign(nonce)?)));
    signed.map_err(|_| {
        Error::new(
            ErrorKind::InvalidSetting,
            format!("{setting} holds no valid nkey seed"),
        )
    })
}

/// The line after each `-----BEGIN ...-----` line of a credentials file.
fn blocks(text: &str) -> Vec<&str> {
    let lines = text.lines().map(str::trim);
    let pairs = lines.clone().zip(lines.skip(1));
    pairs
        .filter(|(before, _)| before.contains("---BEGIN"))
        .map(|(_, line)| line)
        .collect()
}
