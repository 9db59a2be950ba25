//! A catalogue and a trickle of orders, so that a first run has something to show.

use std::time::Duration;

use pavane::prelude::*;

use super::flow::{Checkout, Line, PlaceOrder};
use super::inventory::{self, Product};
use super::payments::{self, Account};
use crate::launch::{Running, Setting};

/// Each product's price in cents and stock. The last one soon runs out.
pub const PRODUCTS: [(&str, u64, u64); 4] = [
    ("tea", 450, 100_000),
    ("kettle", 3900, 100_000),
    ("mug", 1200, 100_000),
    ("samovar", 24_000, 6),
];
/// Each account's balance. The last one soon runs out.
pub const ACCOUNTS: [(&str, u64); 4] = [
    ("acme", 1 << 40),
    ("globex", 1 << 40),
    ("initech", 1 << 40),
    ("shoestring", 9000),
];

/// An order that now and then meets each of the rejections. `below` picks a number below its argument.
pub fn order(below: impl Fn(u64) -> u64) -> PlaceOrder {
    let pick = |names: [&'static str; 4], unknown| match below(40) as usize {
        0 => unknown,
        1..4 => names[3],
        other => names[other % 3],
    };
    let line = |_| Line {
        sku: pick(PRODUCTS.map(|(sku, ..)| sku), "unicorn").into(),
        quantity: 1 + below(3),
    };
    let country = if below(12) == 0 { "AQ" } else { "NZ" };
    PlaceOrder {
        customer: pick(ACCOUNTS.map(|(name, _)| name), "nobody").into(),
        country: country.into(),
        lines: (0..=below(3)).map(line).collect(),
    }
}

/// Adds what is missing, in those of the two services that are at hand.
pub async fn seed(inventory: Option<&Service>, payments: Option<&Service>) -> Result<()> {
    for (inventory, (sku, price_cents, stock)) in inventory.into_iter().cycle().zip(PRODUCTS) {
        if inventory.get::<Product>(sku).await?.is_none() {
            inventory::list(inventory, sku, price_cents, stock).await?;
        }
    }
    for (payments, (customer, cents)) in payments.into_iter().cycle().zip(ACCOUNTS) {
        if payments.get::<Account>(customer).await?.is_none() {
            payments::fund(payments, customer, cents).await?;
        }
    }
    Ok(())
}

pub async fn run(services: Running, setting: Setting) -> Result<()> {
    seed(services.get("inventory"), services.get("payments")).await?;
    let Some(orders) = services.get("orders") else {
        return Ok(());
    };
    loop {
        let id = format!("order-{:08x}", fastrand::u32(..));
        orders
            .start::<Checkout>(&id, &order(|bound| fastrand::u64(..bound)))
            .deadline(setting.deadline)
            .await?;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(200..1200))).await;
    }
}
