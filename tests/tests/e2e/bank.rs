//! A small service that tests run in their own process, on real servers.

use pavane::prelude::*;
use pavane::{Config, Error, Pool};
use pavane_tests::eventually;
use pavane_tests::system::System;

use crate::support::wait_until_published;

#[derive(Event, Serialize, Deserialize)]
#[event("deposited")]
pub struct Deposit(pub i64);

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("balance")]
pub struct Balance(pub i64);

/// Adds every deposit to the balance under the key `deposits`.
pub struct Bank;

#[pavane::handlers]
impl Bank {
    #[on]
    fn book(&self, deposit: &Deposit, #[key("deposits")] balance: &mut One<Balance>) {
        balance.or_default().0 += deposit.0;
    }
}

pub async fn spawn(config: Config) -> Result<Service, Error> {
    Service::builder("bank", config).handle(Bank).spawn().await
}

/// The system's settings, with SQLite stores in a folder of this name.
pub fn in_folder(system: &System, folder: &str) -> Config {
    let mut config = system.config();
    config.data = system.folder().join(folder);
    config
}

pub async fn balance(service: &Service, key: &str) -> Option<i64> {
    service
        .get::<Balance>(key)
        .await
        .unwrap()
        .map(|balance| balance.value.0)
}

/// Sets the balance under a key, or deletes it if given `None`.
pub async fn set_balance(service: &Service, key: &str, cents: Option<i64>) -> Result<(), Error> {
    let change = move |balance: &mut One<Balance>, _: &mut Context| {
        **balance = cents.map(Balance);
        Ok(())
    };
    service.update(key, change).await?;
    Ok(())
}

/// Stops the service once all of its commits are in the journal, and closes its SQLite files.
pub async fn stop_and_close(service: Service) {
    wait_until_published(&service).await;

    service.stop().await.unwrap();
    if let Some(Pool::Sqlite(pool)) = service.pool() {
        pool.close().await;
    }
}

/// Emits a deposit, however often that has to be tried, and waits until the deposits have grown.
pub async fn deposit(service: &Service) {
    let total = async || {
        Some(
            service
                .get::<Balance>("deposits")
                .await
                .ok()?
                .map_or(0, |deposits| deposits.value.0),
        )
    };
    let before = eventually("the deposits can be read", total).await;
    eventually("a deposit is taken", async || {
        service.emit(&Deposit(1)).await.ok()
    })
    .await;
    eventually("it is booked", async || {
        total().await.filter(|&now| now > before)
    })
    .await;
}
