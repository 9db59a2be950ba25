//! A secret field stays masked even if a participant repeats it.

use super::*;

macro_rules! plain_events {
    ($($name:ident = $wire:literal),*) => {$(
        #[derive(Debug, Event, Serialize, Deserialize)]
        #[event($wire)]
        struct $name {}
    )*};
}

plain_events!(
    Asked = "login.asked",
    Begun = "login.begun",
    Checked = "login.checked",
    Refused = "login.refused"
);

#[derive(Event, Serialize, Deserialize)]
#[event("login.unlocked")]
struct Unlocked {
    #[event(secret)]
    pin: String,
}

saga! {
    Login {
        Begin:  Asked    => Begun;
        Unlock: Begun    => Unlocked;
        Check:  Unlocked => Checked | Refused;
    }
}

struct Vault;

#[pavane::handlers]
impl Vault {
    #[step(Login::Unlock, compensate = none)]
    fn unlock(&self) -> Outcome<Unlocked> {
        Ok(Unlocked { pin: PIN.into() })
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_that_a_participant_repeats_is_shown_nowhere() -> Result<()> {
    let gateway = Gateway::start().await;
    let vault = Service::builder("vault", gateway.system.config())
        .handle(Vault)
        .spawn()
        .await?;
    let reply = put(&gateway.saga("login/succeeds?wait=60"), json!({})).await;
    assert_eq!(reply.body["status"], "completed");

    let saga = put(&gateway.saga("login/rejects?wait=60"), json!({}))
        .await
        .body;
    assert_eq!(
        saga["rejection"]["body"],
        json!({ "login.unlocked": { "pin": "•••" } })
    );

    put(&gateway.saga("login/fails-validation"), json!({})).await;
    gateway.parked("fails-validation").await;

    assert!(printed(gateway.system.pavane(&["export", "--with-secrets"]), 0).contains(PIN));

    let export = printed(gateway.system.pavane(&["export"]), 0);
    let log = std::fs::read_to_string(gateway.system.folder().join("gateway.log"))?;
    assert!(!export.contains(PIN), "{export}");
    assert!(log.contains("422"), "{log}");
    assert!(!log.contains(PIN), "{log}");
    Ok(vault.stop().await?)
}
