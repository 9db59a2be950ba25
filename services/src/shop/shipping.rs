//! The `shipping` service books a parcel to anywhere but Antarctica.
//!
//! It serves the last step, `Ship`. This file shows a step that has nothing to complete, and that
//! needs a compensation although no step follows it.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;

use super::flow::*;
use crate::web::get_or_404;

const ANTARCTICA: &str = "AQ";

/// A booked parcel. Its key is the order's id, which is also the id of the saga.
#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("parcel")]
pub struct Parcel {
    pub country: String,
}

pub struct Shipping;

#[pavane::handlers]
impl Shipping {
    /// Books the parcel. If this rejects, Pavane has `payments`, `inventory` and `orders`
    /// compensate for their steps.
    #[step(Checkout::Ship, compensate = unbook)]
    fn book(
        &self,
        order: &OrderPlaced,
        #[key] parcel: &mut One<Parcel>,
    ) -> Outcome<Shipped, AddressRefused> {
        let country = order.country.clone();
        if country == ANTARCTICA {
            return reject(AddressRefused { country });
        }

        parcel.set(Parcel {
            country: country.clone(),
        });
        Ok(Shipped { country })
    }

    /// Even the last step may succeed in a saga that is aborted: the deadline may pass, or the
    /// customer may cancel, before `orders` has heard of the success.
    fn unbook(&self, #[key] parcel: &mut One<Parcel>) {
        parcel.delete();
    }
}

pub fn routes(shipping: Service) -> Router {
    Router::new()
        .route("/parcels/{order}", get(get_parcel))
        .with_state(shipping)
}

async fn get_parcel(
    State(shipping): State<Service>,
    Path(order_id): Path<String>,
) -> Result<Json<Parcel>, Error> {
    let parcel = get_or_404::<Parcel>(&shipping, &order_id).await?;
    Ok(Json(parcel.value))
}
