//! The steps as SQL handlers on the services' own PostgreSQL tables. Each runs one statement,
//! in the transaction that commits Pavane's own records.

use std::collections::BTreeMap;

use pavane::Pool;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection, PgPool};

use crate::flow::*;

pub const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, status text NOT NULL);
    CREATE TABLE IF NOT EXISTS totals (key text PRIMARY KEY, amount bigint NOT NULL)";

async fn set_status(db: &mut PgConnection, id: &str, status: &str) -> sqlx::Result<()> {
    let upsert = "INSERT INTO orders VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET status = $2";
    sqlx::query(upsert)
        .bind(id)
        .bind(status)
        .execute(db)
        .await?;
    Ok(())
}

async fn add_to_total(db: &mut PgConnection, key: &str, amount: i64) -> sqlx::Result<()> {
    let upsert = "INSERT INTO totals VALUES ($1, $2) \
        ON CONFLICT (key) DO UPDATE SET amount = totals.amount + $2";
    sqlx::query(upsert)
        .bind(key)
        .bind(amount)
        .execute(db)
        .await?;
    Ok(())
}

pub struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    async fn place(&self, order: &Order, call: &Call, db: &mut PgConnection) -> Outcome<Placed> {
        set_status(db, call.saga_id(), "created").await?;
        Ok(Placed {
            order: order.clone(),
        })
    }

    async fn confirm(&self, call: &Call, db: &mut PgConnection) -> sqlx::Result<()> {
        set_status(db, call.saga_id(), "confirmed").await
    }

    async fn cancel(&self, call: &Call, db: &mut PgConnection) -> sqlx::Result<()> {
        set_status(db, call.saga_id(), "cancelled").await
    }
}

pub struct Inventory;

#[pavane::handlers]
impl Inventory {
    #[step(Checkout::Reserve, compensate = release)]
    async fn reserve(&self, placed: &Placed, db: &mut PgConnection) -> Outcome<Reserved> {
        add_to_total(db, &placed.order.sku, placed.order.quantity).await?;
        Ok(Reserved {
            order: placed.order.clone(),
        })
    }

    async fn release(&self, reserved: &Reserved, db: &mut PgConnection) -> sqlx::Result<()> {
        add_to_total(db, &reserved.order.sku, -reserved.order.quantity).await
    }
}

pub struct Payments;

#[pavane::handlers]
impl Payments {
    #[step(Checkout::Charge, compensate = refund)]
    async fn charge(
        &self,
        reserved: &Reserved,
        db: &mut PgConnection,
    ) -> Outcome<Charged, Declined> {
        if reserved.order.decline {
            return reject(Declined {});
        }
        add_to_total(db, &reserved.order.customer, reserved.order.cents).await?;
        Ok(Charged {
            order: reserved.order.clone(),
        })
    }

    async fn refund(&self, charged: &Charged, db: &mut PgConnection) -> sqlx::Result<()> {
        add_to_total(db, &charged.order.customer, -charged.order.cents).await
    }
}

pub async fn orders_by_status(orders: &Service) -> Result<BTreeMap<String, i64>> {
    let query = sqlx::query_as("SELECT status, count(*) FROM orders GROUP BY status");
    let rows = query.fetch_all(pool_of(orders)?).await?;
    Ok(rows.into_iter().collect())
}

pub async fn sum_of_totals(service: &Service) -> Result<i64> {
    let query = sqlx::query_scalar("SELECT coalesce(sum(amount), 0)::bigint FROM totals");
    Ok(query.fetch_one(pool_of(service)?).await?)
}

fn pool_of(service: &Service) -> Result<&PgPool> {
    match service.pool() {
        Some(Pool::Postgres(pool)) => Ok(pool),
        _ => fatal("SQL handlers need DATABASE_URL"),
    }
}
