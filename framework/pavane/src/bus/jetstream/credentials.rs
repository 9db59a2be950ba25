//! What a connection logs in with.
//!
//! The files are read for each connection, so renewed credentials are used without a restart. No
//! error quotes what a file holds, or keeps the error of a parser that might.

use std::path::Path;

use async_nats::{Auth, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;

use crate::config::Nats;
use crate::model::error::{Error, ErrorKind};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// `nonce` is what the server asks a key to sign. A setting of its own overrides what the URL says.
pub(super) fn credentials(
    nats: &Nats,
    servers: &[ServerAddr],
    nonce: &[u8],
) -> Result<Auth, Error> {
    let mut auth = from_url(servers);
    if nats.user.is_some() {
        auth.username.clone_from(&nats.user);
        auth.password.clone_from(&nats.password);
    }
    if nats.token.is_some() {
        auth.token.clone_from(&nats.token);
    }

    if let Some(file) = &nats.nkey_file {
        let text = read("NATS_NKEY", file)?;
        let seed = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        let signed = sign("NATS_NKEY", seed, nonce)?;
        auth.nkey = Some(signed.public_key);
        auth.signature = Some(signed.signature);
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
        auth.signature = Some(sign("NATS_CREDS", seed, nonce)?.signature);
    }
    Ok(auth)
}

/// The credentials in the first server's URL that has any. A user with no password is a token.
fn from_url(servers: &[ServerAddr]) -> Auth {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let found = servers
        .iter()
        .find_map(|server| Some((server.username()?, server.password())));

    let mut auth = Auth::new();
    match found {
        Some((user, Some(password))) => {
            auth.username = Some(decode(user));
            auth.password = Some(decode(password));
        }
        Some((token, None)) => auth.token = Some(decode(token)),
        None => {}
    }
    auth
}

pub(super) fn unreadable(setting: &str, error: std::io::Error) -> Error {
    let message = format!("{setting} cannot be read: {error}");
    Error::new(ErrorKind::InvalidSetting, message).with_source(error)
}

fn read(setting: &str, file: &Path) -> Result<String, Error> {
    std::fs::read_to_string(file).map_err(|error| unreadable(setting, error))
}

struct Signed {
    public_key: String,
    signature: Vec<u8>,
}

fn sign(setting: &str, seed: &str, nonce: &[u8]) -> Result<Signed, Error> {
    let invalid = |_| {
        let message = format!("{setting} holds no valid nkey seed");
        Error::new(ErrorKind::InvalidSetting, message)
    };
    let key = KeyPair::from_seed(seed).map_err(invalid)?;
    Ok(Signed {
        public_key: key.public_key(),
        signature: key.sign(nonce).map_err(invalid)?,
    })
}

/// The line after each `-----BEGIN ...-----` line of a credentials file.
fn blocks(text: &str) -> Vec<&str> {
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    lines
        .windows(2)
        .filter(|pair| pair[0].contains("---BEGIN"))
        .map(|pair| pair[1])
        .collect()
}
