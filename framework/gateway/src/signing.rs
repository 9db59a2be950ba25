//! Standard Webhooks signatures.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::*;
use hmac::{Hmac, Mac};
use pavane::{Error, ErrorKind};
use sha2::Sha256;

use crate::Secrets;

const LEAST_KEY_BYTES: usize = 16;
/// Reads base64 as the verifying libraries do, with or without its padding.
const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// Signs with every key, and a participant accepts a call if any one signature verifies.
#[derive(Default)]
pub struct Signer {
    keys: Vec<Hmac<Sha256>>,
}

impl Signer {
    pub fn new(secrets: &Secrets) -> Result<Self, Error> {
        let Some(secret) = &secrets.signing else {
            let problem = "must be set, to `whsec_` and base64: it signs the calls to participants";
            return Err(invalid("PAVANE_GATEWAY_SECRET", problem));
        };

        let mut signer = Self::default();
        signer.add("PAVANE_GATEWAY_SECRET", secret.trim())?;
        if let Some(previous) = &secrets.previous_signing {
            signer.add("PAVANE_GATEWAY_PREVIOUS_SECRET", previous.trim())?;
        }
        Ok(signer)
    }

    /// Adds the keys that a secret stands for. `setting` is the secret's name, for errors.
    fn add(&mut self, setting: &str, secret: &str) -> Result<(), Error> {
        let encoded = secret.strip_prefix("whsec_");
        let key = match encoded {
            // The decoder's error is dropped, since it quotes a byte of the secret.
            Some(encoded) => LENIENT_BASE64.decode(encoded).map_err(|_| {
                invalid(
                    setting,
                    "starts with `whsec_`, and the rest is not standard base64",
                )
            })?,
            None => secret.into(),
        };
        if key.len() < LEAST_KEY_BYTES {
            let problem = format!(
                "holds {} bytes, and needs at least {LEAST_KEY_BYTES}",
                key.len()
            );
            return Err(invalid(setting, &problem));
        }
        self.add_key(&key);

        // The verifying libraries read a secret without the prefix as base64, while a plain HMAC
        // takes its bytes. Signing with both lets either verify.
        if encoded.is_none()
            && let Ok(decoded) = LENIENT_BASE64.decode(secret)
        {
            self.add_key(&decoded);
        }
        Ok(())
    }

    fn add_key(&mut self, key: &[u8]) {
        let key = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        self.keys.push(key);
    }

    /// The value of the `webhook-signature` header.
    pub fn sign(&self, id: &str, timestamp: u64, body: &[u8]) -> String {
        let mut signatures = Vec::new();
        for key in &self.keys {
            let mut mac = key.clone();
            mac.update(format!("{id}.{timestamp}.").as_bytes());
            mac.update(body);
            let digest = BASE64_STANDARD.encode(mac.finalize().into_bytes());
            signatures.push(format!("v1,{digest}"));
        }
        signatures.join(" ")
    }
}

fn invalid(setting: &str, problem: &str) -> Error {
    Error::new(ErrorKind::InvalidSetting, format!("{setting} {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The base64 of "sixteen bytes ok".
    const ENCODED: &str = "c2l4dGVlbiBieXRlcyBvaw==";
    /// Of `id.7.{}` under that key, by Python's `hmac`.
    const SIGNATURE: &str = "v1,qnGov/zEzePRcYemUkV+2ipIffmmW1Q2Rxjdg/jcH8k=";

    fn signatures(secret: &str, previous: Option<&str>) -> Result<Vec<String>, String> {
        let secrets = Secrets {
            signing: Some(secret.into()),
            previous_signing: previous.map(Into::into),
            token: None,
        };
        let signer = Signer::new(&secrets).map_err(|error| error.to_string())?;
        Ok(signer
            .sign("id", 7, b"{}")
            .split(' ')
            .map(Into::into)
            .collect())
    }

    #[test]
    fn each_spelling_of_a_key_gives_its_signature() {
        let unpadded = ENCODED.trim_end_matches('=');
        for secret in [
            &format!("whsec_{ENCODED}"),
            &format!("whsec_{unpadded}\n"),
            "sixteen bytes ok",
        ] {
            assert_eq!(signatures(secret, None).unwrap(), [SIGNATURE], "{secret}");
        }
        for secret in [ENCODED, unpadded] {
            assert_eq!(signatures(secret, None).unwrap()[1], SIGNATURE, "{secret}");
        }
    }

    #[test]
    fn during_a_rotation_both_secrets_sign() {
        let new = "the secret that follows";
        let expected = [signatures(new, None).unwrap().remove(0), SIGNATURE.into()];
        assert_eq!(signatures(new, Some("sixteen bytes ok")).unwrap(), expected);
    }

    #[test]
    fn a_refusal_names_the_setting_and_the_cause_but_not_the_secret() {
        let error = signatures("whsec_hunter2-hunter2-hunter2-hunter2", None).unwrap_err();
        assert!(
            error.contains("not standard base64") && !error.contains("hunter2"),
            "{error}"
        );
        let error = signatures(ENCODED, Some("hunter2")).unwrap_err();
        assert_eq!(
            error,
            "PAVANE_GATEWAY_PREVIOUS_SECRET holds 7 bytes, and needs at least 16"
        );
    }
}
