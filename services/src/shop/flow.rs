//! The checkout saga and the shop's events. This file is all that the services share.
//!
//! Four services take part in a checkout, and none of them calls another. Each has one step, which
//! reacts to an event and answers with an event:
//!
//! | Step      | Service     | What it does    | After a commit     | After an abort     |
//! |-----------|-------------|-----------------|--------------------|--------------------|
//! | `Place`   | `orders`    | Stores an order | Confirms it        | Cancels it         |
//! | `Reserve` | `inventory` | Holds the stock | Sells the stock    | Releases the stock |
//! | `Charge`  | `payments`  | Holds the money | Captures the money | Releases the money |
//! | `Ship`    | `shipping`  | Books a parcel  |                    | Unbooks the parcel |
//!
//! The service of the first step owns the saga, and gives the verdict. It commits the saga once
//! every step has succeeded, and then each step completes its work. It aborts the saga if a step
//! rejects, the deadline passes or the customer cancels, and then each step that succeeded
//! compensates for its work.
//!
//! The text in `#[event("..")]` is an event's name on the wire. Deriving `JsonSchema` is optional,
//! and puts the event's schema into the output of `shop asyncapi`.

use pavane::prelude::*;
use schemars::JsonSchema;

// Each line reads `Step: trigger => success | rejection`. `Ship` needs the country, which is in
// `OrderPlaced`, and `after Charge` makes it wait for the payment as well.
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

/// The product of each line. Handlers use these as the keys of their entities.
pub fn skus(lines: &[Line]) -> impl Iterator<Item = &String> {
    lines.iter().map(|line| &line.sku)
}

// The request that starts a checkout. Only `orders` sees it, since a request is not published.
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
    // The tracker can find a saga by a searchable field.
    #[event(searchable)]
    pub customer: String,
    pub country: String,
    pub lines: Vec<Line>,
}

// This event belongs to no step. `orders` emits it after a commit, for whoever wants to react.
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

// This event belongs to no saga. Its key is the product's SKU.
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

// This event belongs to no saga. Its key is the customer's id.
#[derive(Debug, Event, Serialize, Deserialize, JsonSchema)]
#[event("customers.changed")]
pub struct CustomerChanged {
    pub name: String,
    // The tracker, exports and error messages mask a secret field.
    #[event(secret)]
    pub email: String,
}
