//! The signed tokens and credentials files with which NATS identifies accounts and users.

use std::time::SystemTime;

use base64::prelude::*;
use nkeys::KeyPair;
use serde_json::{Value, json};

/// A token in which `issuer` vouches for `subject`.
pub fn jwt(
    issuer: &KeyPair,
    subject: &KeyPair,
    mut claims: Value,
    expiry: Option<SystemTime>,
) -> String {
    claims["version"] = json!(2);

    // To NATS, an expiry of 0 means never.
    let expiry = expiry.unwrap_or(SystemTime::UNIX_EPOCH);
    let expiry = expiry.duration_since(SystemTime::UNIX_EPOCH).unwrap();

    let header = json!({ "typ": "JWT", "alg": "ed25519-nkey" });
    let payload = json!({
        "iss": issuer.public_key(),
        "sub": subject.public_key(),
        "iat": 1,
        "exp": expiry.as_secs(),
        "nats": claims,
    });
    let signed = format!(
        "{}.{}",
        encode(header.to_string()),
        encode(payload.to_string())
    );
    let signature = encode(issuer.sign(signed.as_bytes()).unwrap());
    format!("{signed}.{signature}")
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// The text of the credentials file of a new user of this account.
pub fn credentials(account: &KeyPair, expiry: Option<SystemTime>) -> String {
    let key = KeyPair::new_user();
    let claims = json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 });
    let user = jwt(account, &key, claims, expiry);
    format!(
        "-----BEGIN NATS USER JWT-----\n{user}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        key.seed().unwrap()
    )
}
