//! The count of rooms, cars or seats that a supplier has left, and the routes that set and show it.
//!
//! The three [`suppliers`](super::suppliers) share this code, and each keeps its count in its own
//! store.

use axum::extract::State;
use axum::routing::put;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use pavane::web::Body;
use serde_json::{Value, json};

use crate::amounts::{sum_fits, transfer};

/// A supplier has one [`Capacity`], under this key.
pub const CAPACITY_KEY: &str = "all";

#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("capacity")]
pub struct Capacity {
    available: u64,
    #[serde(default)]
    booked: u64,
}

impl Capacity {
    /// Books this many and returns true, or changes nothing if there are too few.
    pub fn try_book(&mut self, count: u64) -> bool {
        transfer(count, &mut self.available, &mut self.booked).is_ok()
    }

    pub fn unbook(&mut self, count: u64) -> Result<()> {
        transfer(count, &mut self.booked, &mut self.available)
    }
}

/// How many the supplier has left, or `None` if that was never set.
pub async fn available(supplier: &Service) -> Result<Option<u64>, Error> {
    let capacity = supplier.get::<Capacity>(CAPACITY_KEY).await?;
    Ok(capacity.map(|capacity| capacity.value.available))
}

pub async fn set_available(supplier: &Service, available: u64) -> Result<(), Error> {
    let change = move |capacity: &mut One<Capacity>, _: &mut Context| {
        let capacity = capacity.or_default();
        if !sum_fits(&[available, capacity.booked]) {
            let problem = "available is too large, with what is booked";
            return Err(Error::Invalid(problem.to_owned()).into());
        }
        capacity.available = available;
        Ok(())
    };

    supplier.update(CAPACITY_KEY, change).await?;
    Ok(())
}

pub fn routes(supplier: Service) -> Router {
    let path = format!("/capacity/{}", supplier.name());
    Router::new()
        .route(&path, put(put_capacity).get(get_capacity))
        .with_state(supplier)
}

async fn put_capacity(
    State(supplier): State<Service>,
    Body(capacity): Body<Capacity>,
) -> Result<Json<Value>, Error> {
    set_available(&supplier, capacity.available).await?;
    get_capacity(State(supplier)).await
}

async fn get_capacity(State(supplier): State<Service>) -> Result<Json<Value>, Error> {
    let available = available(&supplier).await?.unwrap_or(0);
    Ok(Json(json!({ "available": available })))
}
