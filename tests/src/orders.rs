//! The orders that a load places. An order's number decides its body and its outcome, so a checker
//! knows what the books must say without having seen the load.

use serde_json::{Value, json};

/// How many products, and how many customers, the orders are spread over.
pub const KEYS: usize = 8;
pub const PRICE_CENTS: u64 = 250;
/// How many units each order asks for.
pub const QUANTITY: u64 = 2;
/// The stock of each product and the balance of each account, which no load uses up.
pub const PLENTY: u64 = 1 << 40;

/// Of every ten orders, the first six are confirmed and the other four are each rejected for
/// another reason.
#[derive(Clone, Copy)]
pub struct Order {
    pub number: usize,
}

impl Order {
    pub fn id(self) -> String {
        format!("order-{}", self.number)
    }

    /// Which of the products it orders.
    pub fn product(self) -> usize {
        self.number % KEYS
    }

    /// Which of the customers places it.
    pub fn customer(self) -> usize {
        self.number / 10 % KEYS
    }

    /// The reason that the shop must give for cancelling it, or `None` if it must be confirmed.
    pub fn reason(self) -> Option<&'static str> {
        match self.number % 10 {
            6 => Some("out_of_stock"),
            7 => Some("unknown_customer"),
            8 => Some("insufficient_funds"),
            9 => Some("address_refused"),
            _ => None,
        }
    }

    pub fn is_confirmed(self) -> bool {
        self.reason().is_none()
    }

    /// The status that it must have once it is settled.
    pub fn final_status(self) -> &'static str {
        if self.is_confirmed() {
            "confirmed"
        } else {
            "cancelled"
        }
    }

    /// The body of the request that places it.
    pub fn body(self) -> Value {
        let mut body = json!({
            "customer": format!("customer-{}", self.customer()),
            "country": "NZ",
            "lines": [{ "sku": format!("sku-{}", self.product()), "quantity": QUANTITY }],
        });
        match self.reason() {
            Some("out_of_stock") => body["lines"][0]["quantity"] = json!(2 * PLENTY),
            Some("unknown_customer") => body["customer"] = json!("nobody"),
            Some("insufficient_funds") => body["customer"] = json!("broke"),
            Some("address_refused") => body["country"] = json!("AQ"),
            _ => {}
        }
        body
    }
}
