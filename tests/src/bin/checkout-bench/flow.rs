//! The benchmark's saga. Each step passes the whole order on, as the body of its event.

use pavane::prelude::*;

#[derive(Clone, Event, Serialize, Deserialize)]
#[event("orders.requested")]
pub struct Order {
    pub id: String,
    pub sku: String,
    pub customer: String,
    pub quantity: i64,
    pub cents: i64,
    /// Tells `payments` to reject this order.
    pub decline: bool,
    pub address: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.placed")]
#[serde(transparent)]
pub struct Placed {
    pub order: Order,
}

#[derive(Event, Serialize, Deserialize)]
#[event("inventory.reserved")]
#[serde(transparent)]
pub struct Reserved {
    pub order: Order,
}

#[derive(Event, Serialize, Deserialize)]
#[event("payments.charged")]
#[serde(transparent)]
pub struct Charged {
    pub order: Order,
}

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
