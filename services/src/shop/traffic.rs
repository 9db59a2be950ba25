//! A catalogue, some accounts and a trickle of orders, so that a first run has something to show.
//! The simulation uses the same data.

use std::time::Duration;

use pavane::prelude::*;

use super::flow::{Checkout, Line, PlaceOrder};
use super::inventory::{self, Product};
use super::payments::{self, Account};
use crate::launch::{RunningServices, Settings};

pub struct SeedProduct {
    pub sku: &'static str,
    pub price_cents: u64,
    pub stock: u64,
}

pub struct SeedAccount {
    pub customer: &'static str,
    pub balance_cents: u64,
}

const PLENTY_OF_CENTS: u64 = 1 << 40;

/// The last product soon runs out of stock.
pub const PRODUCTS: [SeedProduct; 4] = [
    SeedProduct {
        sku: "tea",
        price_cents: 450,
        stock: 100_000,
    },
    SeedProduct {
        sku: "kettle",
        price_cents: 3900,
        stock: 100_000,
    },
    SeedProduct {
        sku: "mug",
        price_cents: 1200,
        stock: 100_000,
    },
    SeedProduct {
        sku: "samovar",
        price_cents: 24_000,
        stock: 6,
    },
];

/// The last account soon runs out of money.
pub const ACCOUNTS: [SeedAccount; 4] = [
    SeedAccount {
        customer: "acme",
        balance_cents: PLENTY_OF_CENTS,
    },
    SeedAccount {
        customer: "globex",
        balance_cents: PLENTY_OF_CENTS,
    },
    SeedAccount {
        customer: "initech",
        balance_cents: PLENTY_OF_CENTS,
    },
    SeedAccount {
        customer: "shoestring",
        balance_cents: 9000,
    },
];

/// Seeds the services that run in this process. If `orders` is one of them, it then places orders
/// for ever.
pub async fn run(services: &RunningServices, settings: &Settings) -> Result<()> {
    if let Some(inventory) = services.get("inventory") {
        seed_products(inventory).await?;
    }
    if let Some(payments) = services.get("payments") {
        seed_accounts(payments).await?;
    }

    let Some(orders) = services.get("orders") else {
        return Ok(());
    };
    loop {
        let id = format!("order-{:08x}", fastrand::u32(..));
        let order = random_order(|bound| fastrand::u64(..bound));
        orders
            .start::<Checkout>(&id, &order)
            .deadline(settings.deadline)
            .await?;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(200..1200))).await;
    }
}

/// Adds the products that are missing, and leaves those of an earlier run as they are.
pub async fn seed_products(inventory: &Service) -> Result<()> {
    for seed in PRODUCTS {
        if inventory.get::<Product>(seed.sku).await?.is_none() {
            inventory::set_product(inventory, seed.sku, seed.price_cents, seed.stock).await?;
        }
    }
    Ok(())
}

/// Opens the accounts that are missing, and leaves those of an earlier run as they are.
pub async fn seed_accounts(payments: &Service) -> Result<()> {
    for seed in ACCOUNTS {
        if payments.get::<Account>(seed.customer).await?.is_none() {
            payments::set_balance(payments, seed.customer, seed.balance_cents).await?;
        }
    }
    Ok(())
}

/// An order that usually succeeds, and now and then meets each of the rejections.
///
/// `random_below(n)` returns a random number below `n`. The simulation passes its own, so that a
/// seed always gives the same orders.
pub fn random_order(random_below: impl Fn(u64) -> u64) -> PlaceOrder {
    let country = if random_below(12) == 0 { "AQ" } else { "NZ" };
    let customer = match random_index(&random_below) {
        Some(index) => ACCOUNTS[index].customer,
        None => "nobody",
    };

    let mut lines = Vec::new();
    for _ in 0..1 + random_below(3) {
        let sku = match random_index(&random_below) {
            Some(index) => PRODUCTS[index].sku,
            None => "unicorn",
        };
        lines.push(Line {
            sku: sku.into(),
            quantity: 1 + random_below(3),
        });
    }

    PlaceOrder {
        customer: customer.into(),
        country: country.into(),
        lines,
    }
}

/// Picks one of the four products or accounts. Of 40 picks, one is `None`, and three are the last
/// entry, which runs out.
fn random_index(random_below: impl Fn(u64) -> u64) -> Option<usize> {
    match random_below(40) as usize {
        0 => None,
        1..=3 => Some(3),
        other => Some(other % 3),
    }
}
