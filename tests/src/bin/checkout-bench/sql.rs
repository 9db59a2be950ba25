//! The steps as SQL handlers on the services' own PostgreSQL tables.

use std::collections::BTreeMap;

use pavane::Pool;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection};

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
        .await
        .map(drop)
}

async fn add(db: &mut PgConnection, key: &str, amount: i64) -> sqlx::Result<()> {
    let upsert = "INSERT INTO totals VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET amount = totals.amount + $2";
    sqlx::query(upsert)
        .bind(key)
        .bind(amount)
        .execute(db)
        .await
        .map(drop)
}

pub struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    async fn place(&self, order: &Order, call: &Call, db: &mut PgConnection) -> Outcome<Placed> {
        set_status(db, call.saga_id(), "created").await?;
        Ok(Placed(order.clone()))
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
        add(db, &placed.0.sku, placed.0.quantity).await?;
        Ok(Reserved(placed.0.clone()))
    }

    async fn release(&self, done: &Reserved, db: &mut PgConnection) -> sqlx::Result<()> {
        add(db, &done.0.sku, -done.0.quantity).await
    }
}

pub struct Payments;

#[pavane::handlers]
impl Payments {
    #[step(Checkout::Charge, compensate = refund)]
    async fn charge(&self, order: &Reserved, db: &mut PgConnection) -> Outcome<Charged, Declined> {
        if order.0.decline {
            return reject(Declined {});
        }
        add(db, &order.0.customer, order.0.cents).await?;
        Ok(Charged(order.0.clone()))
    }

    async fn refund(&self, done: &Charged, db: &mut PgConnection) -> sqlx::Result<()> {
        add(db, &done.0.customer, -done.0.cents).await
    }
}

/// The counts of orders by status, or the sum of the service's totals under `name`.
pub async fn totals(service: &Service, name: Option<&str>) -> Result<BTreeMap<String, i64>> {
    let Some(Pool::Postgres(pool)) = service.pool() else {
        return fatal("SQL handlers need DATABASE_URL");
    };
    let query = match name {
        Some(name) => {
            sqlx::query_as("SELECT $1::text, coalesce(sum(amount), 0)::bigint FROM totals")
                .bind(name)
        }
        None => sqlx::query_as("SELECT status, count(*) FROM orders GROUP BY status"),
    };
    Ok(query.fetch_all(pool).await?.into_iter().collect())
}
