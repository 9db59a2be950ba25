//! The shop's events, and the flow that they make.

use pavane::prelude::*;
use schemars::JsonSchema;

saga! {
    /// Holds the stock and the money, and books the parcel. Only then do the holds become sales.
    pub Checkout(deadline = "30s") {
        Place:   PlaceOrder    => OrderPlaced;
        Reserve: OrderPlaced   => StockReserved | StockRefused;
        Charge:  StockReserved => PaymentHeld   | PaymentDeclined;
        Ship:    OrderPlaced after Charge => Shipped | AddressRefused;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    pub sku: String,
    pub quantity: u64,
}

pub fn skus(lines: &[Line]) -> impl Iterator<Item = &String> {
    lines.iter().map(|line| &line.sku)
}

#[derive(Clone, Debug, PartialEq, Event, Serialize, Deserialize, JsonSchema)]
#[event("orders.requested")]
pub struct PlaceOrder {
    pub customer: String,
    pub country: String,
    pub lines: Vec<Line>,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("orders.placed")]
pub struct OrderPlaced {
    #[event(searchable)]
    pub customer: String,
    pub country: String,
    pub lines: Vec<Line>,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("orders.confirmed")]
pub struct OrderConfirmed {
    pub customer: String,
    pub lines: Vec<Line>,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("inventory.reserved")]
pub struct StockReserved {
    pub customer: String,
    pub lines: Vec<Line>,
    /// Wide enough for a total that no account can pay.
    pub total_cents: u128,
}

#[derive(Debug, PartialEq, Event, Serialize, Deserialize, JsonSchema)]
#[event("inventory.refused")]
#[serde(rename_all = "snake_case")]
pub enum StockRefused {
    UnknownProduct { sku: String },
    OutOfStock { sku: String },
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("inventory.listed")]
pub struct ProductListed {
    pub price_cents: u64,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("payments.held")]
pub struct PaymentHeld {
    pub customer: String,
    pub cents: u64,
}

#[derive(Debug, PartialEq, Event, Serialize, Deserialize, JsonSchema)]
#[event("payments.declined")]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum PaymentDeclined {
    UnknownCustomer,
    InsufficientFunds,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("shipping.booked")]
pub struct Shipped {
    pub country: String,
}

#[derive(Debug, PartialEq, Event, Serialize, Deserialize, JsonSchema)]
#[event("shipping.refused")]
pub struct AddressRefused {
    pub country: String,
}

#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("customers.changed")]
pub struct CustomerChanged {
    pub name: String,
    #[event(secret)]
    pub email: String,
}
