//! The benchmark's saga.

use pavane::prelude::*;

#[derive(Clone, Event, Serialize, Deserialize)]
#[event("orders.requested")]
pub struct Order {
    pub id: String,
    pub sku: String,
    pub customer: String,
    pub quantity: i64,
    pub cents: i64,
    pub decline: bool,
    pub address: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.placed")]
pub struct Placed(pub Order);

#[derive(Event, Serialize, Deserialize)]
#[event("inventory.reserved")]
pub struct Reserved(pub Order);

#[derive(Event, Serialize, Deserialize)]
#[event("payments.charged")]
pub struct Charged(pub Order);

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("payments.declined")]
pub struct Declined {}

saga! {
    pub Checkout(deadline = "60s") {
        Place: Order => Placed;
        Reserve: Placed => Reserved;
        Charge: Reserved => Charged | Declined;
    }
}
