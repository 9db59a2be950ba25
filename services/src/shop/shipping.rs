//! Books a parcel, to anywhere but Antarctica.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::prelude::*;

use super::flow::*;
use crate::launch::Setting;
use crate::web::found;

#[derive(Debug, Entity, Serialize, Deserialize)]
#[entity("parcel")]
pub struct Parcel {
    pub country: String,
}

pub struct Shipping;

#[pavane::handlers]
impl Shipping {
    #[step(Checkout::Ship, compensate = unbook)]
    fn book(
        &self,
        order: &OrderPlaced,
        #[key] parcel: &mut One<Parcel>,
    ) -> Outcome<Shipped, AddressRefused> {
        let country = order.country.clone();
        if country == "AQ" {
            return reject(AddressRefused { country });
        }
        parcel.set(Parcel {
            country: country.clone(),
        });
        Ok(Shipped { country })
    }

    fn unbook(&self, #[key] parcel: &mut One<Parcel>) {
        parcel.delete();
    }
}

pub fn routes(shipping: Service, _: &Setting) -> Router {
    let show = async |State(shipping): State<Service>, Path(order): Path<String>| {
        found::<Parcel>(&shipping, &order)
            .await
            .map(|it| Json(it.value))
    };
    Router::new()
        .route("/parcels/{order}", get(show))
        .with_state(shipping)
}
